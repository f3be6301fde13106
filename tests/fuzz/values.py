"""The sizes, tiles and expressions that `tests.fuzz.generator` builds its programs from."""

import math
from dataclasses import dataclass

from tests.fuzz.programs import Tensor

SMALL, WIDE, TOTAL = range(3)
DTYPES = ["float16"] * 5 + ["bfloat16", "float32", "float32", "int32", "int8", "float8_e4m3fn"]
BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int8": 1, "float8_e4m3fn": 1}
TENSOR_CORE_SIZES = [16, 16, 32, 32, 48, 64]
ODD_SIZES = [2, 3, 5, 7, 8, 12, 17, 24, 33, 40]
#: Leaves room for the compiler's own scratch on the targets with least shared memory.
SHARED_BYTES = 56 * 1024
#: Keeps compile times short, and most programs within their registers.
ELEMENTS_PER_THREAD = 16
TABLE_LENGTH = 16


@dataclass(frozen=True)
class Tile:
    name: str
    shape: tuple[int, ...]
    dtype: str
    scope: str
    level: int

    def at(self, indices):
        return f"{self.name}[{', '.join(map(str, indices))}]"

    def part(self, starts, extents):
        pairs = zip(starts, extents, strict=True)
        return self.at(f"{start}:{start + extent}" for start, extent in pairs)


def fold(value):
    return f'(T.cast({value}, "int32") % 7 - 3)'


def parallel(extents, *body):
    names = ", ".join("ij"[: len(extents)])
    header = f"for {names} in T.Parallel({', '.join(map(str, extents))}):"
    return [header, *(f"    {line}" for line in body)]


class Values:
    """Sizes, tiles, tensors and expressions, drawn from what is in scope."""

    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.blocks = self.pick([1, 1, 1, 2, 2, 3, 4])
        self.threads = self.pick([32, 48, 64, 96, 128, 128, 128, 128, 128, 256, 256])
        self.dtype = self.pick(DTYPES)
        self.sizes = self.draw_sizes()
        tables = {"Table": "int32", "Limits": self.pick(["int32", "int64"])}
        self.tensors = [Tensor(name, (TABLE_LENGTH,), dtype) for name, dtype in tables.items()]
        self.tiles, self.trips, self.steps = [], [], []
        #: The chance that a tile is allocated at the top of the kernel.
        self.hoists = 0.8
        self.names, self.depth, self.shared_bytes, self.stages = 0, 0, 0, 1

    def chance(self, probability):
        return self.random.random() < probability

    def draw_sizes(self):
        """M, N and K, from which every tile takes its shape."""
        odd = self.pick([0, 0, 0.3, 1])
        while True:
            sizes = [self.pick(ODD_SIZES if self.chance(odd) else TENSOR_CORE_SIZES) for _ in "mnk"]
            if self.threads >= 128 and not odd:
                sizes[0] = self.pick([64, self.threads // 2])
            if math.prod(sorted(sizes)[1:]) <= ELEMENTS_PER_THREAD * self.threads:
                return sizes

    def shape(self):
        return tuple(self.random.sample(self.sizes, self.pick([1, 2, 2, 2, 2])))

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def tensor(self, prefix, shape, dtype):
        self.tensors.append(Tensor(self.name(prefix), tuple(shape), dtype, self.chance(0.08)))
        return self.tensors[-1].name

    def ragged(self, size):
        return max(1, size + self.pick([0, 0, 0, 0, 0, 16, 8, -8, -1, 3]))

    def new_tile(self, shape, dtype=None, scope=None, level=SMALL):
        dtype = dtype or self.pick(["float32", "float32", "int32"] if level else DTYPES)
        scope = scope or self.pick(["shared", "fragment"])
        size = math.prod(shape) * BYTES[dtype] * self.stages
        if scope == "shared" and self.shared_bytes + size > SHARED_BYTES:
            scope = "fragment"
        self.shared_bytes += size * (scope == "shared")
        return Tile(self.name(scope[0]), tuple(shape), dtype, scope, level)

    def find(self, most=TOTAL, besides=None, rank=None, **wanted):
        """A tile in scope with the wanted attributes, more often a recent one; or None."""
        fitting = [
            tile
            for tile in self.tiles
            if tile.level <= most
            and tile != besides
            and rank in (None, len(tile.shape))
            and all(getattr(tile, key) == value for key, value in wanted.items())
        ]
        return self.pick(fitting + fitting[-2:] * 2) if fitting else None

    def counter(self):
        """An expression that is the same in all threads, and from 0 to about 6."""
        index = (
            self.trips[-1] if self.trips and self.chance(0.8) else self.pick(["bx", *self.trips])
        )
        return self.pick([index] * 4 + [f"Table[{index}]", f"Table[Table[{index}] + 5]"])

    def limit(self):
        """A value that is often at an end of its type, and so may only be compared or clamped."""
        return f"Limits[{self.random.randrange(TABLE_LENGTH)}]"

    def condition(self):
        if self.chance(0.15):
            return f"{self.counter()} {self.pick(['<', '>='])} {self.limit()}"
        test = self.pick(["% 2 == 0", "% 3 != 1", "> 0", "< 2", "!= 1"])
        return f"{self.pick([self.counter(), f'Table[{self.random.randrange(16)}]'])} {test}"

    def index(self, size, loops):
        """An index below `size`, from `loops`, which maps names to extents."""
        equal = [name for name, extent in loops.items() if extent == size]
        if equal and self.chance(0.75):
            return self.pick(equal)
        a, b = self.pick(list(loops)), self.pick(list(loops))
        options = [f"{a} + 1", f"{a} // 2", f"{a} * 3 + {b}", f"{a} ^ 1", f"{size - 1} - {a}"]
        options += [f"{a} + {self.counter()}", f"Table[{a} % {TABLE_LENGTH}] * 5", self.counter()]
        return f"({self.pick(options)}) % {size}"

    def element(self, tile, loops):
        if tile.shape == tuple(loops.values()) and self.chance(0.7):
            return tile.at(loops)
        return tile.at(self.index(size, loops) for size in tile.shape)

    def term(self, loops, target, dtype):
        """A small value for an element of `target`, which is read only at that same element."""
        tile = self.find(besides=target)
        if target in self.tiles and self.chance(0.3):
            tile, value = target, target.at(loops)
        elif tile and self.chance(0.85):
            value = self.element(tile, loops)
        else:
            source = self.tensor("In", map(self.ragged, loops.values()), self.pick(DTYPES))
            tile, value = None, f"{source}[{', '.join(loops)}]"
        return f'T.cast({fold(value) if tile and tile.level else value}, "{dtype}")'

    def small_value(self, loops, target):
        dtype = "float32" if "float8" in target.dtype or self.chance(0.3) else target.dtype
        a, b = self.term(loops, target, dtype), self.term(loops, target, dtype)
        b = b if b != a else "1"  # Or `a - b` would wipe out every trace of an earlier error.
        mask = f"{self.pick(list(loops))} + {self.counter()} < {self.pick(list(loops))} * 2"
        if self.chance(0.25):
            mask = f"{self.pick(list(loops))} + {self.counter()} * 32 >= {self.limit()}"
        return self.pick(
            [
                a,
                f"T.max({a}, -{b})",
                f"T.if_then_else({mask}, {a}, {b})",
                f"T.min(T.max({a} - {b}, -4), 4)",
                fold(f"{a} * {b} + {a}"),
            ]
        )
