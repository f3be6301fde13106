"""A struct that a kernel takes by value, as those of CUTLASS do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from tilegen.errors import ArgumentError


@dataclass(frozen=True, eq=False)
class Struct:
    """One of a `Launch`'s arguments: a struct's bytes, and the members that are written over them.

    `members` maps byte offsets to anything that may be an argument. So an array stands for a
    pointer to it, and a `TensorMap` for its 128 bytes:

        Struct(bytes(192), {0: TensorMap(a, box_dim=(64, 64)), 128: out, 136: np.int32(rows)})
    """

    data: bytes = field(repr=False)
    members: Mapping[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "data", memoryview(self.data).tobytes())
        except TypeError:
            raise ArgumentError(
                f"a struct's data is a {type(self.data).__name__}\n"
                "Give its bytes, such as bytes(size) or a ctypes.Structure."
            ) from None
        if not isinstance(self.members, Mapping) or not all(
            isinstance(offset, Integral) for offset in self.members
        ):
            raise ArgumentError(
                "a struct's members are not given by their offsets\n"
                "Give a dict from each one's offset in bytes to its value."
            )

    def packed(self, name: str, encode: Callable[[str, Any], tuple[bytes, int]]) -> bytes:
        """Its bytes. `encode` takes a member's name and value, and gives bytes and an alignment."""
        data, end = bytearray(self.data), 0
        for offset in sorted(self.members):
            member = f"{name} at byte {offset}"
            blob, alignment = encode(member, self.members[offset])
            if offset < 0 or offset + len(blob) > len(data):
                rule = f"The struct has {len(data)} bytes"
            elif offset < end:
                rule = f"The member before it ends at byte {end}"
            elif offset % alignment:
                rule = f"It must start at a multiple of {alignment}"
            else:
                end = offset + len(blob)
                data[offset:end] = blob
                continue
            raise ArgumentError(f"{member} takes {len(blob)} bytes\n{rule}. Check its offsetof().")
        return bytes(data)
