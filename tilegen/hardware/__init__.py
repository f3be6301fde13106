"""Facts about the hardware: targets and their limits, data types, and descriptor bit fields."""
