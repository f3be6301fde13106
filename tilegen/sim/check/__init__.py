"""The checker: happens-before over every kind of memory, and the counts of the report."""
