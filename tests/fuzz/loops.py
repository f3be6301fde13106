"""Composes small pipelined loops of one to four products, and the work that lies between them.

All values are whole numbers, so every order of a sum gives the same result. An operand is *small*,
from -4 to 4, or else the product of two small ones. Whatever feeds back is first made small again,
and a rescale only changes signs, so no sum comes near 2**24.
"""

from dataclasses import dataclass

from tests.fuzz.loop_programs import LoopProgram, Statement, Tile
from tests.fuzz.programs import Step, Tensor
from tests.fuzz.values import parallel

MOST_TRIPS = 6
#: Tensors hold this many tiles along a loop, which may start late or be moved by an outer one.
LENGTH = MOST_TRIPS + 2
#: Registers of each thread that the sums may take before new ones become narrow.
REGISTERS = 64


@dataclass(frozen=True)
class Sum:
    tile: Tile
    #: Whether it goes from trip to trip, or is made anew in each.
    is_carried: bool
    #: Whether float16 holds it, and a product of it is still exact.
    is_modest: bool = False


def small(value):
    return f'(T.cast({value}, "int32") & 7) - 4'


class Composer:
    def __init__(self, random, target):
        self.random, self.pick, self.target = random, random.choice, target
        shapes = [(64, 128)] * 3 + [(128, 128)] * 3 + [(128, 256)] * 4 + [(256, 256)] * 2
        shapes += [(256, 256)] * 5 * (target == "sm_100a")
        self.rows, self.threads = self.pick([*shapes, (64, 256), (192, 128), (256, 128)])
        #: Whether to keep to what attention and GEMMs do. Other things rule out many schedules.
        self.is_orderly = self.chance(0.45)
        self.blocks = self.pick([1, 1, 1, 2, 2, 4 if self.rows == 64 else 2])
        self.policy = self.pick(
            [", policy=T.GemmWarpPolicy.FullRow"] * 2 + [""] * (not self.is_orderly)
        )
        self.tiles, self.rings, self.sums = [], [], []
        self.tensors = [Tensor("Table", (self.blocks + LENGTH,), "int32")]
        self.has_scalar = self.chance(0.2)
        #: The number of the current loop, and the index of the loop around it.
        self.loops, self.outer = 0, None

    def chance(self, probability):
        return self.random.random() < probability

    def weighted(self, choices):
        return self.random.choices(list(choices), list(choices.values()))[0]

    # Tiles and tensors

    def tile(self, prefix, shape, scope, dtype="float16"):
        self.tiles.append(tile := Tile(f"{prefix}{len(self.tiles)}", shape, scope, dtype))
        return tile

    def tensor(self, prefix, shape, dtype):
        self.tensors.append(Tensor(name := f"{prefix}{len(self.tensors)}", shape, dtype))
        return name

    def width(self):
        held = sum(each.tile.shape[0] * each.tile.shape[1] for each in self.sums) // self.threads
        fitting = [n for n in (32, 32, 32, 64) if held + n * self.rows // self.threads <= REGISTERS]
        return self.pick([16, 16, *fitting])

    def trip(self):
        """Which tile of a tensor this trip reads."""
        forms = ["t"] * 8 + [f"{LENGTH - 1} - t", "page"]
        forms += [f"count % {LENGTH}"] * (self.has_scalar and not self.is_orderly)
        return self.pick(forms + [f"t + {self.outer}"] * 8 * bool(self.outer))

    def source(self, tile, trip):
        """A corner of a new input: the block's own rows of it, or a tile that all blocks load."""
        if len(tile.shape) == 1:
            (size,) = tile.shape
            return f"{self.tensor('In', (LENGTH * size,), tile.dtype)}[({trip}) * {size}]"
        rows, columns = tile.shape
        if rows == self.rows and self.chance(0.8):
            name = self.tensor("In", (self.blocks * rows, LENGTH * columns), tile.dtype)
            return f"{name}[bx * {rows}, ({trip}) * {columns}]"
        name = self.tensor("In", (LENGTH * rows - self.pick([0, 0, 5]), columns), tile.dtype)
        return f"{name}[({trip}) * {rows}, 0]"

    def load(self, tile, trip):
        return Statement((f"T.copy({self.source(tile, trip)}, {tile})",), defines=tile.name)

    def each(self, tile, *lines, defines=False):
        return Statement(tuple(parallel(tile.shape, *lines)), defines=tile.name * defines)

    def store(self, tile, trip=None):
        rows, *columns = tile.shape
        dtype = self.pick([tile.dtype] * 3 + ["float32", "int32"])
        shape = (self.blocks * rows - self.pick([0, 0, 3]), *(LENGTH * n for n in columns))
        corner = ", ".join([f"bx * {rows}", *(f"{trip or 0} * {n}" for n in columns)])
        return Statement((f"T.copy({tile}, {self.tensor('Out', shape, dtype)}[{corner}])",))

    # Operands

    def ring(self, shape):
        """A tile that each trip loads. It may be one that an earlier loop loaded too."""
        old = [tile for tile in self.rings if tile.shape == shape and tile not in self.operands]
        tile = self.pick(old) if old and self.chance(0.6) else self.tile("ring", shape, "shared")
        self.rings.append(tile)
        self.operands.append(tile)
        (self.loads if self.chance(0.5) else self.body).append(self.load(tile, self.trip()))
        return tile

    def resident(self, shape, scope):
        tile = self.tile("fixed", shape, scope)
        self.operands.append(tile)
        self.before.append(self.load(tile, self.outer or 0))
        return tile

    def converted(self, shape, scope):
        """A loaded tile after element-wise work, as in a product of quantised weights."""
        old = [tile for tile in self.operands if tile.shape == shape]
        loaded = self.pick(old) if old and self.chance(0.3) else self.ring(shape)
        tile = self.tile("made", shape, scope)
        value = self.pick([f"-{loaded}[i, j]", small(f"{loaded}[i, j] + t")])
        self.body.append(self.each(tile, f"{tile}[i, j] = {value}", defines=True))
        self.operands.append(tile)
        return tile

    def chained(self, result, scope, may_be_modest):
        """An earlier product as an operand."""
        tile = self.tile("p", result.tile.shape, scope)
        self.unused.discard(result.tile.name)
        if may_be_modest and result.is_modest and self.chance(0.4):
            self.body.append(Statement((f"T.copy({result.tile}, {tile})",), defines=tile.name))
            return tile
        through = scope == "shared" and self.chance(0.5)
        made = self.tile("p", tile.shape, "fragment") if through else tile
        line = f"{made}[i, j] = {small(f'{result.tile}[i, j]')}"
        self.body.append(self.each(made, line, defines=True))
        self.body += [Statement((f"T.copy({made}, {tile})",), defines=tile.name)] * through
        self.operands.append(tile)
        return tile

    def left(self):
        """A, and whether it is transposed."""
        own = [tile for tile in self.operands if tile.shape[0] == self.rows]
        wide = [tile for tile in own if tile.shape[1] == 64 and tile.scope == "shared"]
        results = [each for each in self.results if each.tile.shape[0] == self.rows]
        shape, scope = (self.rows, self.pick([16, 16, 32, 32, 32, 64])), self.scope()
        kinds = {"ring": 4, "resident": 3, "converted": 1, "again": 2 * bool(own)}
        kinds |= {"chained": 10 * bool(results), "turned": 3 * bool(wide and self.rows <= 128)}
        kinds |= {"turned": 0, "chained": 30 * bool(results)} if self.is_orderly else {}
        match self.weighted(kinds):
            case "ring":
                return self.ring(shape), False
            case "resident":
                return self.resident(shape, self.pick(["shared", "shared", scope])), False
            case "converted":
                return self.converted(shape, scope), False
            case "again":
                return self.pick(own), False
            case "turned":
                return self.pick(wide), True
        return self.chained(self.pick([*results, results[-1]]), scope, True), False

    def scope(self):
        return self.pick(["fragment", "fragment", *["shared"] * (not self.is_orderly)])

    def right(self, depth):
        """B for a product of that depth, and whether it is transposed."""
        shared = [tile for tile in self.operands if tile.scope == "shared"]
        old = [(t, n == 1) for t in shared for n in (0, 1) if t.shape[n] == depth]
        old = [(tile, turned) for tile, turned in old if tile.shape[1 - turned] <= 64]
        states = [each for each in self.results if each.tile.shape[0] == depth]
        turned = self.chance(0.5)
        shape = (depth, self.width())[:: -1 if turned else 1]
        kinds = {"ring": 12, "resident": 2, "converted": 1}
        kinds |= {"again": 4 * bool(old), "chained": 6 * bool(states)}
        match self.weighted(kinds | ({"converted": 0, "chained": 0} if self.is_orderly else {})):
            case "ring":
                return self.ring(shape), turned
            case "resident":
                return self.resident(shape, "shared"), turned
            case "converted":
                return self.converted(shape, "shared"), turned
            case "again":
                return self.pick(old)
        return self.chained(self.pick(states), "shared", False), False

    # Sums

    def carried(self, shape, prefix="sum"):
        """A new fragment that starts before the loop, and is stored after it."""
        tile = self.tile(prefix, shape, "fragment", "float32")
        start = self.pick([f"T.clear({tile})"] * 4 + [f"T.fill({tile}, -3)", None])
        first = Statement((start,), defines=tile.name) if start else self.load(tile, 0)
        # In nested loops a sum may run through all trips of both.
        is_outermost = self.chance(0.4)
        (self.first if is_outermost else self.before).append(first)
        (self.last if is_outermost else self.after).append(self.store(tile, None))
        if self.outer and not is_outermost and len(shape) == 2:
            self.after[-1] = self.store(tile, self.outer)
        return tile

    def accumulator(self, shape, is_modest, is_last):
        """C, and the product's `clear_accum`."""
        old = [each for each in self.sums if each.is_carried and each.tile.shape == shape]
        if old and self.chance(0.35):
            again = self.pick(old)
            if again not in self.results:
                self.after.append(self.store(again.tile))
            return again, False
        if self.chance(0.8 if is_last else 0.15 if self.is_orderly else 0.3):
            self.sums.append(new := Sum(self.carried(shape), True))
            return new, self.pick([False] * 8 + ["t == 0", "t % 3 == 1"])
        tile = self.tile("s", shape, "fragment", "float32")
        self.sums.append(new := Sum(tile, False, is_modest))
        self.unused.add(tile.name)
        if self.chance(0.08):  # The last trip's value outlives the loop.
            self.after.append(self.store(tile))
        start = self.weighted({"product": 10, "clear": 3, "mask": 2, "load": 1})
        if start == "clear":
            self.body.append(Statement((f"T.clear({tile})",), defines=tile.name))
        elif start == "mask":
            line = f"{tile}[i, j] = T.if_then_else({self.mask(tile)}, 0, -9)"
            self.body.append(self.each(tile, line, defines=True))
        elif start == "load":
            self.body.append(self.load(tile, self.trip()))
        return new, start == "product"

    def add_product(self, is_last):
        a, turn_a = self.left()
        b, turn_b = self.right(a.shape[not turn_a])
        shape = a.shape[turn_a], b.shape[not turn_b]
        c, clear = self.accumulator(shape, a in self.operands, is_last)
        if c.is_carried and self.chance(0.5 if self.results else 0.25):
            self.add_rescale(c.tile)
        flags = {"transpose_A": turn_a, "transpose_B": turn_b, "clear_accum": clear}
        given = "".join(f", {name}={value}" for name, value in flags.items() if value)
        line = f"T.gemm({a}, {b}, {c.tile}{given}{self.policy})"
        self.body.append(Statement((line,), defines=c.tile.name * (clear is True)))
        self.results.append(c)
        works = {self.add_mask: 3, self.add_term: 3, self.add_reduction: 4, self.add_exit: 1}
        for _ in range(self.pick([0, 0, 0, 0, 1] if c.is_carried else [0, 1, 1, 2])):
            self.weighted(works)(c.tile)

    # Element-wise work

    def mask(self, tile):
        column, row = f"t * {tile.shape[1]} + j", f"bx * {tile.shape[0]} + i"
        forms = [f"{column} <= {row}", f"{column} < trips * 13", f"{column} > i - 40"]
        forms += [f"{column} <= {row} and {column} > {row} - 70", f"{column} < {5 * tile.shape[1]}"]
        return self.pick(forms + ["j < count * 3"] * self.has_scalar)

    def add_mask(self, tile):
        line = f"{tile}[i, j] = T.if_then_else({self.mask(tile)}, {tile}[i, j], -9)"
        self.body.append(self.each(tile, line))

    def add_term(self, tile):
        """Adds a small term from a tile that a product may use too, from a vector or a scalar."""
        terms = [f"{other}[i, j]" for other in self.operands if other.shape == tile.shape] * 2
        terms += [small(f"{row}[i]") for row in self.vectors if row.shape == tile.shape[:1]]
        terms += [small(f"{s.tile}[i, j]") for s in self.results if s.tile.shape == tile.shape]
        term = self.pick([*terms, "t", "ring", "vector", *["count"] * 2 * self.has_scalar])
        if term == "ring":
            term = f"{self.ring(tile.shape)}[i, j]"
        elif term == "vector":
            vector = self.tile("vector", tile.shape[1:], self.scope(), "float32")
            self.body.append(self.load(vector, self.trip()))
            term = f"{vector}[j]"
        self.body.append(self.each(tile, f"{tile}[i, j] {self.pick('+-')}= {term}"))

    def add_reduction(self, tile):
        shape, kind = tile.shape[:1], self.pick(["max", "max", "min", "sum"])
        if kind != "sum" and self.chance(0.6):
            row = self.carried(shape, "row")
            self.body.append(Statement((f"T.reduce_{kind}({tile}, {row}, dim=1, clear=False)",)))
        else:
            row, total = self.tile("row", shape, "fragment", "float32"), self.carried(shape, "row")
            line = f"T.reduce_{kind}({tile}, {row}, dim=1)"
            self.body.append(Statement((line,), defines=row.name))
            self.body.append(self.each(total, f"{total}[i] += {small(f'{row}[i]')}"))
        self.vectors.append(row)

    def add_rescale(self, tile):
        rows = [row for row in self.vectors if row.shape == tile.shape[:1]]
        scale = self.tile("scale", tile.shape[:1], "fragment", "float32")
        if rows:
            value = f'T.cast({self.pick(rows)}[i], "int32")'
        else:
            value = f"{self.tensor('In', (LENGTH, *scale.shape), 'int32')}[t, i]"
        self.body.append(self.each(scale, f"{scale}[i] = 1 - 2 * ({value} & 1)", defines=True))
        rescale = self.each(tile, f"{tile}[i, j] *= {scale}[i]")
        self.body.append(self.branch([rescale]) if self.chance(0.2) else rescale)

    def add_exit(self, tile):
        """Makes a trip's value count towards some output."""
        rows, columns = tile.shape
        is_tiny = rows * columns <= 2048  # The interpreter makes single atomics one by one.
        sums = 12 if self.is_orderly else 3
        kind = self.weighted({"sum": sums, "store": 2, "atomic": 2, "atomics": is_tiny})
        if kind == "sum":
            total = self.carried(tile.shape)
            sign = self.pick(["", "", " * (t - 2)"])
            self.body.append(self.each(tile, f"{total}[i, j] += {tile}[i, j]{sign}"))
        elif kind == "store":
            self.body.append(self.store(tile, self.pick(["t", "t", "t", "t // 2"])))
        else:
            out, top = self.tensor("Out", (LENGTH * rows, columns), "float32"), f"t * {rows}"
            whole = f"T.atomic_add({out}[{top} : {top} + {rows}, :], {tile})"
            each = self.each(tile, f"T.atomic_add({out}[{top} + i, j], {tile}[i, j])")
            self.body.append(Statement((whole,)) if kind == "atomic" else each)

    # Control

    def branch(self, steps, otherwise=()):
        tests = ["t % 2 == 0", "t > 0", "t != 2", "t < trips - 1", "t >= bx"]
        tests += ["Table[t] > 1", "Table[t + bx] != 0", "page < 3"] * 2
        test = self.pick(tests + ["count % 2 == 0"] * 3 * self.has_scalar)
        return Step((f"if {test}:",), tuple(steps), tuple(otherwise))

    def disturbed(self, body):
        """The body, perhaps with branches, or with a statement that sees the last trip's value."""
        if self.has_scalar:
            change = self.pick(["count += 1", "count += Table[t]", "count = (count * 3 + t) % 11"])
            body.insert(self.random.randint(0, len(body)), Statement((change,)))
        if self.chance(0.15):
            moved = body.pop(self.random.randrange(len(body)))
            body.insert(self.random.randint(0, len(body)), moved)
        for _ in range(self.pick([0] * 6 + [1, 1, 2])):
            start, middle, stop = sorted(self.random.choices(range(len(body) + 1), k=3))
            if self.chance(0.4):
                start, stop = 0, len(body)
            middle = middle if start < middle and self.chance(0.2) else stop
            if start < middle:
                body[start:stop] = [self.branch(body[start:middle], body[middle:stop])]
        return body

    def ends(self):
        """From none to `MOST_TRIPS` trips. `trips` is an argument, so each call can have others."""
        most, constant = f"T.min(trips, {MOST_TRIPS})", str(self.random.randint(0, MOST_TRIPS))
        forms = ["trips"] * 5 + [most, "1, trips", f"(trips + bx) % {MOST_TRIPS + 1}", constant]
        forms += ["T.min(Table[bx] + 1, trips)", "bx % 2, trips"]
        return self.pick(forms + [f"trips - {self.outer}"] * 4 * bool(self.outer))

    def pipelined(self, index, ends, body):
        stages, self.loops = self.pick([1, 2, 2, 2, 3, 3, 4]), self.loops + 1
        arguments = f"{ends}, num_stages={stages}, schedule=schedules.get({self.loops - 1})"
        return Step((f"for {index} in T.Pipelined({arguments}):",), tuple(body))

    def loop(self, products):
        """A loop, with what comes before and after it."""
        #: The steps outside an outer loop, those inside it, and those of a trip.
        self.first, self.last = [], []
        self.before, self.after = [], []
        self.loads, self.body = [], []
        #: What this trip has so far: small tiles, products, and vectors with a value for each row.
        self.operands, self.results, self.vectors = [], [], []
        #: The products that nothing has read yet.
        self.unused = set()
        self.outer = "u" if self.chance(0.15) else None
        for number in range(products):
            self.add_product(is_last=number == products - 1)
        for result in self.results:
            if result.tile.name in self.unused:
                self.add_exit(result.tile)
        body = self.disturbed([*self.loads, *self.body])
        if "page" in str(body):
            body.insert(0, Statement(("page = Table[t]",)))
        steps = [*self.before, self.pipelined("t", self.ends(), body), *self.after]
        if self.outer:
            ends = self.pick(["2", "2", "T.min(trips, 2)"])
            serial = Step((f"for u in T.serial({ends}):",), tuple(steps))
            steps = [self.pipelined("u", ends, steps) if self.chance(0.3) else serial]
        return [*self.first, *steps, *self.last]

    def steps(self):
        counts = self.pick([[1]] * 3 + [[2]] * 7 + [[3], [3], [4], [1, 1], [2, 1], [1, 2]])
        steps = [step for products in counts for step in self.loop(products)]
        if self.has_scalar:
            out = self.tensor("Out", (self.blocks, 8), "int32")
            steps.append(Statement(tuple(parallel((8,), f"{out}[bx, i] = count"))))
        return tuple(steps)

    def configs(self):
        chances = {
            ("tilegen.persistent", True): 0.5 * (self.blocks > 1),
            ("tilegen.cluster", 2): 0.4 * (self.blocks % 2 == 0 and self.target != "sm_80"),
            ("tilegen.split_masks", True): 0.3,
            ("tilegen.staged_stores", False): 0.1,
            ("tl.enable_fast_math", True): 0.3,
            ("tl.disable_warp_specialized", True): 0.05,
            ("tl.disable_tma_lower", True): 0.05,
        }
        return dict(choice for choice, chance in chances.items() if self.chance(chance))


def random_loops(random, target):
    composer = Composer(random, target)
    steps = composer.steps()
    settings = {
        "target": target,
        "configs": composer.configs(),
        "seed": random.randrange(1000),
        # A short loop is all prologue and epilogue, and a long one goes round every ring.
        "calls": [
            (trips, random.choice(["late", "late", "eager", "shuffled"]))
            for trips in (0, random.randint(1, 3), random.randint(4, MOST_TRIPS))
        ],
    }
    tensors, tiles = tuple(composer.tensors), tuple(composer.tiles)
    return LoopProgram(composer.blocks, composer.threads, tensors, steps, settings, tiles)
