"""Composes random tile programs that are valid, free of races, and exact in every dtype.

All values are integers. A *small* tile holds -4 to 4, which every dtype represents. A *wide* one is
32 bits, and a step may only add small terms to it, so no program of this length comes near 2**24.
A *total* is a sum of wide values and never feeds back. `% 7 - 3` makes any value small again
without hiding an error in it.
"""

import math
import re

from tests.fuzz.comparison import OPTIONS
from tests.fuzz.programs import Program, Step, render
from tests.fuzz.values import DTYPES, SMALL, TABLE_LENGTH, TOTAL, WIDE, Values, fold, parallel

TARGETS = ["sm_80"] * 4 + ["sm_90a"] * 6 + ["sm_100a"] * 3 + ["sm_86", "sm_89", "sm_120a"]


class Generator(Values):
    """Each `add_*` method appends steps to the open block."""

    def emit(self, *lines, defines=None):
        if defines is None or defines in self.tiles:
            self.steps.append(Step(lines))
            return defines
        allocation = f'{defines.name} = T.alloc_{defines.scope}({defines.shape}, "{defines.dtype}")'
        hoisted = self.chance(self.hoists)
        self.steps.append(
            Step(lines, allocations=(allocation,)) if hoisted else Step((allocation, *lines))
        )
        self.tiles.append(defines)
        return defines

    def destination(self, level=SMALL, besides=None):
        old = self.find(level=level, besides=besides) if self.chance(0.5) else None
        return old or self.new_tile(self.shape(), level=level)

    def add_load(self, tile=None):
        tile = tile or self.destination()
        axis = self.random.randrange(len(tile.shape))
        shape = [self.ragged(size * (4 if n == axis else 1)) for n, size in enumerate(tile.shape)]
        corner = [self.pick([0] * 10 + [8, 1, -2]) for _ in shape]
        corner[axis] = f"{self.counter()} * {tile.shape[axis]} + {corner[axis]}"
        dtype = tile.dtype if self.chance(0.85) else self.pick(DTYPES)
        if self.chance(0.15):
            shape, corner = [3, *shape], [self.counter(), *corner]
        source = self.tensor("In", shape, dtype)
        if self.chance(0.8):
            return self.emit(
                f"T.copy({source}[{', '.join(map(str, corner))}], {tile.name})", defines=tile
            )
        names = "ij"[: len(tile.shape)]
        offsets = [self.pick(["i", f"Table[i % {TABLE_LENGTH}] * 3 + i"]), *names[1:]]
        offsets = ["0"] * (len(shape) - len(names)) + offsets
        place = ", ".join(f"{c} + {o}" for c, o in zip(corner, offsets, strict=True))
        return self.emit(
            *parallel(tile.shape, f"{tile.at(names)} = {source}[{place}]"), defines=tile
        )

    def box(self, tile, extents):
        pairs = zip(tile.shape, extents, strict=True)
        starts = [self.pick([0, size - n, self.random.randint(0, size - n)]) for size, n in pairs]
        return tile.part(starts, extents)

    def some_of(self, shape):
        return [
            self.pick([size, max(1, size // 2), self.random.randint(1, size)]) for size in shape
        ]

    def add_fill(self):
        tile = self.destination(self.pick([SMALL, WIDE]))
        place = self.box(tile, self.some_of(tile.shape)) if tile in self.tiles else tile.name
        self.emit(f"T.fill({place}, {self.random.randint(-4, 4)})", defines=tile)

    def add_copy(self):
        source = self.find(WIDE) or self.add_load()
        old = self.find(level=source.level, rank=len(source.shape))
        if old and self.chance(0.6):
            extents = self.some_of(map(min, source.shape, old.shape))
            self.emit(f"T.copy({self.box(source, extents)}, {self.box(old, extents)})")
        else:
            tile = self.new_tile(source.shape, level=source.level)
            self.emit(f"T.copy({source.name}, {tile.name})", defines=tile)

    def add_elementwise(self, tile=None):
        tile = tile or self.destination(self.pick([SMALL, SMALL, WIDE]))
        exists = tile in self.tiles
        extents = self.some_of(tile.shape) if exists and self.chance(0.2) else tile.shape
        loops = dict(zip("ij", extents, strict=False))
        value, sign = self.small_value(loops, tile), "="
        if tile.level and exists:
            sign = self.pick(["+=", "-="])
        elif tile.level and (wide := self.find(level=WIDE)):
            value = f"{self.element(wide, loops)} + {value}"
        body = [f"{tile.at(loops)} {sign} {value}"]
        if exists and self.chance(0.25):
            test = f"if {self.term(loops, tile, 'float32')} > 0:"
            body = self.pick([[test, f"    {body[0]}"], [test, "    continue", *body]])
        elif not exists and self.chance(0.15):
            inner = self.term(loops | {"n": 3}, tile, "int32")
            body = ['v = T.alloc_var("int32")', "for n in T.serial(3):", f"    v += {inner}"]
            body += [f"{tile.at(loops)} = {fold('v')}"]
        return self.emit(*parallel(extents, *body), defines=tile)

    def add_view(self):
        """A copy between a tile and one of another shape, through a view of either."""
        source = self.find(WIDE, rank=2) or self.add_load(self.new_tile(self.sizes[:2]))
        shape = self.pick([source.shape[::-1], (math.prod(source.shape),)])
        tile = self.new_tile(shape, level=source.level)
        sides = [
            (f"T.reshape({source.name}, {shape})", tile.name),
            (source.name, f"T.reshape({tile.name}, {source.shape})"),
        ]
        self.emit(f"T.copy({', '.join(self.pick(sides))})", defines=tile)

    def add_range(self):
        """Some of the warps do a step by themselves."""
        first = self.random.randrange(0, self.threads, 32)
        last = self.random.randrange(first, self.threads, 32) + 32
        kinds = [self.add_elementwise, self.add_reduction, self.add_copy, self.add_gemm]
        outer, self.steps = self.steps, []
        self.hoists = 1.0
        self.pick(kinds)()
        outer.append(Step((f"if {first} <= tx < {last}:",), tuple(self.steps)))
        self.steps, self.hoists = outer, 0.8

    def add_reduction(self):
        source = self.find(WIDE, rank=2) or self.add_load(self.new_tile(self.sizes[:2]))
        dim, kind = self.pick([0, 1, 1]), self.pick(["sum", "sum", "max", "min", "absmax"])
        shape, level = (source.shape[1 - dim],), source.level + (kind == "sum")
        old = self.find(shape=shape, level=level) if level < TOTAL and self.chance(0.7) else None
        dtype = source.dtype if level == source.level and "float8" not in source.dtype else None
        tile = old or self.new_tile(shape, dtype or "float32", self.pick([None, "fragment"]), level)
        if "float8" not in tile.dtype:
            call = f"T.reduce_{kind}({source.name}, {tile.name}, dim={dim}, clear={not old})"
            self.emit(call, defines=tile)

    def operand(self, shape, scopes, fresh):
        """A small tile or slice of that shape or its transpose, and whether it is transposed."""
        transposed = self.chance(0.35)
        shape = shape[::-1] if transposed else shape
        old = None if fresh else self.find(SMALL, rank=2, dtype=self.dtype)
        if old and all(size >= n for size, n in zip(old.shape, shape, strict=True)):
            return (old.name if old.shape == shape else self.box(old, shape)), transposed
        tile = self.new_tile(shape, self.dtype, self.pick(scopes))
        return self.add_load(tile).name, transposed

    def accumulator(self, shape):
        return self.new_tile(shape, "int32" if "int" in self.dtype else "float32", "fragment", WIDE)

    def add_gemm(self, fresh=False):
        m, n, k = self.sizes
        c = self.accumulator((m, n))
        old = self.find(shape=c.shape, dtype=c.dtype, scope=c.scope, level=WIDE)
        if old and not fresh and self.chance(0.5):
            narrow = self.new_tile(old.shape, self.dtype, self.pick(["fragment"] * 3 + ["shared"]))
            lines = parallel(old.shape, f"{narrow.at('ij')} = {fold(old.at('ij'))}")
            a, transpose_a = self.emit(*lines, defines=narrow).name, False
            n, k, c = k, n, self.accumulator((m, k))
            old = self.find(shape=c.shape, dtype=c.dtype, scope=c.scope, level=WIDE)
        else:
            a, transpose_a = self.operand((m, k), ["shared"] * 4 + ["fragment"], fresh)
        b, transpose_b = self.operand((k, n), ["shared"] * 9 + ["fragment"], fresh)
        clear = self.pick([False] * 5 + [True, self.condition()]) if old else True
        policy = self.pick(["Square", "FullRow", "FullRow", "FullCol"])
        options = f"{transpose_a}, {transpose_b}, T.GemmWarpPolicy.{policy}, clear_accum={clear}"
        self.emit(f"T.gemm({a}, {b}, {(old or c).name}, {options})", defines=old or c)

    def add_attention(self):
        """A loop of two products, with a mask and running row statistics between them."""
        m, n, k = self.sizes
        q = self.add_load(self.new_tile((m, k), self.dtype, "shared"))
        scores, out = self.accumulator((m, n)), self.accumulator((m, k))
        weights = self.new_tile((m, n), self.dtype, "fragment")
        most, total = self.accumulator((m,)), self.accumulator((m,))
        for tile in (out, most, total):
            self.emit(f"T.clear({tile.name})", defines=tile)
        trip, stages = self.name("k"), self.pick([1, 2, 2, 3])
        count = self.pick([1, 3, 4, "bx + 2", f"T.ceildiv((bx + 1) * {m}, {n})", "Table[bx]"])
        outer = self.steps, list(self.tiles), self.trips, self.stages
        self.steps, self.trips, self.stages = [], [*self.trips, trip], self.stages * stages
        rows, column = "policy=T.GemmWarpPolicy.FullRow", f"{trip} * {n} + j"
        keys = self.add_load(self.new_tile((n, k), self.dtype, "shared"))
        product = f"T.gemm({q.name}, {keys.name}, {scores.name}, transpose_B=True, {rows}"
        mask = self.pick([f"bx * {m} + i >= {column}", f"{column} < {2 * n + 3}"])
        s, early = scores.at("ij"), self.chance(0.5)
        masked = parallel((m, n), f"{s} = T.if_then_else({mask}, {0 if early else s}, -9)")
        lines = [*masked, f"{product})"] if early else [f"{product}, clear_accum=True)", *masked]
        self.emit(*lines, defines=scores)
        self.emit(f"T.reduce_max({scores.name}, {most.name}, dim=1, clear=False)")
        weight = fold(f"{s} - {most.at('i')}")
        self.emit(*parallel((m, n), f"{weights.at('ij')} = {weight}"), defines=weights)
        self.emit(f"T.reduce_sum({weights.name}, {total.name}, dim=1, clear=False)")
        self.emit(*parallel((m, k), f"{out.at('ij')} += {fold(most.at('i'))}"))
        values = self.add_load(self.new_tile((n, k), self.dtype, "shared"))
        self.emit(f"T.gemm({weights.name}, {values.name}, {out.name}, {rows})")
        body = tuple(self.steps)
        self.steps, self.tiles, self.trips, self.stages = outer
        self.steps.append(
            Step((f"for {trip} in T.Pipelined({count}, num_stages={stages}):",), body)
        )
        self.add_store(out)
        self.add_store(total)

    def add_store(self, tile=None):
        tile = tile or self.find() or self.add_load()
        dtype = tile.dtype if tile.level or self.chance(0.7) else self.pick(DTYPES)
        slots, slot = (3, f"({' + '.join(self.trips)}) % 3") if self.trips else (1, "0")
        transposed = self.chance(0.15)
        shape = map(self.ragged, tile.shape[::-1] if transposed else tile.shape)
        out, names = (
            self.tensor("Out", (self.blocks, slots, *shape), dtype),
            "ij"[: len(tile.shape)],
        )
        if transposed:
            store = f"{out}[bx, {slot}, {', '.join(names[::-1])}] = {tile.at(names)}"
            self.emit(*parallel(tile.shape, store))
            return
        corner = f"{out}[bx, {slot}, {', '.join(self.pick('000000081') for _ in names)}]"
        self.emit(f"T.copy({tile.name}, {corner})")
        if self.chance(0.1):
            again = self.new_tile(tile.shape, tile.dtype, level=tile.level)
            self.add_store(self.emit(f"T.copy({corner}, {again.name})", defines=again))

    def add_atomics(self):
        tile = self.find(WIDE) or self.add_load()
        loops = dict(zip("ij", tile.shape, strict=False))
        shared = self.find(level=WIDE, scope="shared", besides=tile)
        if shared and self.chance(0.6):
            value = f'T.cast({fold(tile.at(loops))}, "{shared.dtype}")'
            self.emit(
                *parallel(tile.shape, f"T.atomic_add({self.element(shared, loops)}, {value})")
            )
            return
        dtype = "int32" if "int" in tile.dtype else "float32"
        out = self.tensor("Out", map(self.ragged, tile.shape), dtype)
        if self.chance(0.5):
            self.emit(f"T.atomic_add({out}[{', '.join('0' * len(loops))}], {tile.name})")
        else:
            place = ", ".join(self.index(size, loops) for size in tile.shape)
            value = f'T.cast({fold(tile.at(loops))}, "{dtype}")'
            kind = self.pick(["add", "add", "max", "min"]) if dtype == "int32" else "add"
            self.emit(*parallel(tile.shape, f"T.atomic_{kind}({out}[{place}], {value})"))

    def add_thread_code(self):
        """Each thread reads or writes a shared tile by itself, or some warps fill one."""
        tile = self.find(SMALL, scope="shared")
        tile = tile or self.add_load(self.new_tile(self.shape(), scope="shared"))
        if tile.scope != "shared":
            return
        test = self.pick(["tx % 2 == 0", "tx < 19", "Table[tx % 16] > 1", "tx >= 32"])
        own = self.tensor("Out", (self.blocks, self.threads), "float32")
        read = f'T.cast({self.element(tile, {"tx": self.threads})}, "float32")'
        last = tile.shape[-1]
        place = tile.at([f"tx // {last}", f"tx % {last}"][-len(tile.shape) :])
        warps = 32 * self.random.randint(1, self.threads // 32)
        source = self.tensor("In", tile.shape, tile.dtype)
        options = [
            [f"if {test}:", f"    {own}[bx, tx] += {read}", "else:", f"    {own}[bx, tx] -= 1"],
            [f"if {test} and tx < {math.prod(tile.shape)}:", f"    {place} = tx % 5 - 2"],
            ["for n in T.serial(tx % 3):", f"    {own}[bx, tx] += {read} * n + 1"],
            [f"if tx < {warps}:", f"    T.copy({source}, {tile.name})"],
        ]
        self.emit(*self.pick(options))

    def add_branch(self):
        header = f"if {self.condition()}:"
        body = self.block(self.pick([1, 2]))
        self.steps.append(Step((header,), body, self.block(1) if self.chance(0.3) else ()))

    def add_loop(self):
        pipelined, multiplies = self.chance(0.75), self.chance(0.6)
        if multiplies:
            c = self.accumulator(self.sizes[:2])
            self.emit(f"T.clear({c.name})", defines=c)
        start = self.pick([0, 0, 0, 1, 3])
        count = self.pick([0, 1, 2, 3, 3, 4, 5, self.counter(), f"Table[{self.counter()} + 2]"])
        stages, trip = self.pick([1, 2, 2, 3, 3, 4]) if pipelined else 1, self.name("k")
        ends = f"{start}, {start} + {count}"
        if self.chance(0.15):
            ends = f"T.max({self.limit()}, 0) if bx else 0, T.min(T.ceildiv({self.limit()}, 8), 5)"
        kind = f"T.Pipelined({{}}, num_stages={stages})" if pipelined else "T.serial({})"
        header = f"for {trip} in {kind.format(ends)}:"
        outer = self.stages
        self.trips, self.stages = [*self.trips, trip], outer * stages
        first = (lambda: self.add_gemm(fresh=True)) if multiplies else self.add_load
        body = self.block(self.pick([0, 1, 1, 2]), first)
        if self.chance(0.12):
            body = (Step((f"if {self.condition()}:",), body),)
        elif self.chance(0.08):
            leave = Step((f"if {self.condition()}:", f"    {self.pick(['break', 'continue'])}"))
            cut = self.random.randint(0, len(body))
            body = (*body[:cut], leave, *body[cut:])
        self.trips, self.stages = self.trips[:-1], outer
        self.steps.append(Step((header,), body))

    def block(self, length, first=None):
        """Random steps, then a store of each tile whose last mention is not a read by another."""
        outer_tiles, outer_steps = list(self.tiles), self.steps
        self.steps, self.depth = [], self.depth + 1
        kinds = [self.add_elementwise] * 3 + [self.add_gemm, self.add_reduction, self.add_copy] * 2
        kinds += [self.add_load, self.add_fill, self.add_atomics, self.add_thread_code]
        kinds += [self.add_view, self.add_range]
        kinds += [self.add_loop] * {1: 6, 2: 2}.get(self.depth, 0)
        kinds += [self.add_attention] * 2 * (self.depth == 1)
        kinds += [self.add_branch, self.add_store] * (self.depth < 3)
        for add in [first] * bool(first) + self.random.choices(kinds, k=length):
            add()
        text = "\n".join(render(self.steps))
        for tile in self.tiles[len(outer_tiles) :]:
            if is_unread(tile.name, text) or self.chance(0.1):
                self.add_store(tile)
        steps, self.steps = tuple(self.steps), outer_steps
        self.tiles, self.depth = outer_tiles, self.depth - 1
        return steps


def is_unread(name, text):
    """Whether the last line of `text` that mentions a tile may be one that only writes it."""
    last = [line.strip() for line in text.splitlines() if re.search(rf"\b{name}\b", line)][-1]
    if last.startswith("T.gemm"):
        return bool(re.search(rf"\b{name}, (True|False)", last))
    return not re.match(rf"T\.(copy|reduce_\w+)\({name},|(?!{name}\b)\w+\[.* = ", last)


def random_program(random):
    generator = Generator(random)
    steps = generator.block(random.randint(2, 4))
    settings = {
        "target": random.choice(TARGETS),
        "completion": random.choice(["late", "late", "eager", "shuffled"]),
        "seed": random.randrange(1000),
        "configs": {
            key: random.choice([*both, both[1]])
            for key, both in OPTIONS.items()
            if random.random() < 0.2
        },
    }
    return Program(generator.blocks, generator.threads, tuple(generator.tensors), steps, settings)
