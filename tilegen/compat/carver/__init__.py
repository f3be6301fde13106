"""TileLang's home for facts about the machine; see `tilegen.carver.arch.driver`."""

from tilegen._moved import tilelang_names

__getattr__ = tilelang_names("carver", __name__)
