"""Textures and surfaces: arrays that a kernel reaches through the texture units."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from tilegen.errors import ArgumentError

#: In the order of `CUfilter_mode` and `CUaddress_mode`.
FILTERS = ("point", "linear")
BOUNDARIES = ("wrap", "clamp", "mirror", "border")


def _require(name: str, value: object, options: Collection[object]) -> None:
    if value not in options:
        raise ArgumentError(f"{name} is {value!r}\nUse one of {', '.join(map(str, options))}.")


@dataclass(frozen=True, eq=False)
class Surface:
    """An array that a kernel may load and store. Several `channels` are its last dimension."""

    array: Any = field(repr=False)
    channels: int = 1

    def __post_init__(self) -> None:
        _require("channels", self.channels, (1, 2, 4))


@dataclass(frozen=True, eq=False)
class Texture:
    """An array that a kernel samples. `normalized` coordinates run from 0 to 1."""

    array: Any = field(repr=False)
    channels: int = 1
    filter: str = "point"
    boundary: str = "clamp"
    normalized: bool = False

    def __post_init__(self) -> None:
        _require("channels", self.channels, (1, 2, 4))
        _require("filter", self.filter, FILTERS)
        _require("boundary", self.boundary, BOUNDARIES)
        if self.boundary in ("wrap", "mirror") and not self.normalized:
            raise ArgumentError(
                f"the boundary {self.boundary} needs normalized coordinates\nPass normalized=True."
            )
