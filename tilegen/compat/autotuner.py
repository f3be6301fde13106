"""The autotuner, under TileLang's import path."""

from tilegen._moved import tilelang_names
from tilegen.tune.api import AutoTuner, autotune, get_autotune_inputs, set_autotune_inputs

__all__ = ["AutoTuner", "autotune", "get_autotune_inputs", "set_autotune_inputs"]


__getattr__ = tilelang_names("autotuner", __name__)
