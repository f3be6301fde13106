"""Integer arithmetic for the host, under TileLang's import path."""

from tilegen.integers import cdiv, next_power_of_2

__all__ = ["cdiv", "next_power_of_2"]
