"""Composes pipelined products with masks, whose bounds and trips come from sentinels.

These are the programs that the schedule's options rewrite. Each only compares, clamps or divides
its limits, so none overflows whatever they are, and every sum is of small integers.
"""

from tests.fuzz.comparison import OPTIONS
from tests.fuzz.programs import Program, Step, Tensor
from tests.fuzz.values import fold, parallel

TARGETS = ["sm_80", "sm_90a", "sm_90a", "sm_90a", "sm_100a", "sm_100a", "sm_120a"]
LIMITS = ("lo", "hi", "cut")
MOST_TRIPS = 6
ROWS = "policy=T.GemmWarpPolicy.FullRow"


class Composer:
    def __init__(self, random, wish):
        """The program is likely to be one that the option `wish` changes."""
        self.pick, self.random = random.choice, random
        on_hopper = ("ping_pong", "persistent", "panel", "cluster", "specialized", "tma_lower")
        self.target = self.pick(TARGETS[:3] if wish.endswith("overlap") else TARGETS)
        self.target = "sm_90a" if wish.endswith(on_hopper) else self.target
        self.threads = self.pick([128, 128, 256])
        self.m, self.n, self.k = self.threads // 2, self.pick([16, 32, 48]), self.pick([16, 32])
        self.blocks, self.limits = self.pick([3, 4, 5]), self.pick(["int32", "int32", "int64"])
        self.plain = wish.endswith("split_k") or (self.chance(0.4) and "masks" not in wish)
        if wish.endswith("overlap"):  # wgmma's loops are rotated round two products, others' one.
            self.plain, self.k = self.target != "sm_90a", 32
        #: Blocks can share a load only if they make the same trips.
        self.row = "0" if wish.endswith("cluster") or self.chance(0.15) else "bx"
        dynamic, depth = self.chance(0.15), MOST_TRIPS * self.k - self.pick([0, 0, 8])
        rows = self.blocks * self.m
        self.tensors = (
            Tensor("Limits", (self.blocks, len(LIMITS)), self.limits),
            Tensor("A", (rows, depth), "float16", dynamic),
            Tensor("B", (MOST_TRIPS * self.n - self.pick([0, 5]), depth), "float16", dynamic),
            Tensor("Special", (rows, self.n), "float32"),
            Tensor("Out", (rows - self.pick([0, 3]), self.n), self.pick(["float32", "int32"])),
            Tensor("Second", (rows, self.k), "float32"),
            Tensor("Rows", (rows,), "float32"),
            Tensor("Signed", (rows, self.n), "float32"),
            Tensor("SignedRows", (rows,), "float32"),
        )

    def chance(self, probability):
        return self.random.random() < probability

    def limit(self):
        name, far = self.pick(LIMITS), self.pick([2**31 - 1, -(2**31), 2**31 - 40])
        forms = [f"{name} // 2", f"T.ceildiv({name}, 3)", f"T.max({name}, -{2**31 - 1})", str(far)]
        forms += [f'T.cast({name}, "int64")', f"T.min({name}, cut)", str(self.pick([5, 40, 100]))]
        return self.pick([name] * 6 + forms)

    def ends(self):
        """The arguments of a loop that makes from far fewer than no trips to a few."""
        last = self.pick([MOST_TRIPS, 4, 1])
        stop = self.pick([f"T.min(hi, {last})", f"T.min(T.ceildiv(hi, {self.n}), {last})"])
        start = self.pick(["T.max(lo, -1)", f"T.max(lo // {self.n}, 0)", "1"])
        return self.pick([MOST_TRIPS, MOST_TRIPS, 5, stop, stop, f"{start}, {stop}", "hi % 7"])

    def mask(self, depth=1):
        if depth and self.chance(0.35):
            a, b = self.mask(0), self.mask(depth - 1)
            return self.pick([f"({a}) and ({b})", f"({a}) or ({b})", f"not (({a}) or ({b}))"])
        column = f"t * {self.n} + j"
        moving = [column] * 3 + [
            f"{column} - i",
            f"i - ({column})",
            f"({column}) * 3",
            "t",
            "named",
        ]
        sides = self.random.sample([self.pick(moving), self.limit()], 2)
        return f" {self.pick(['<', '<=', '>', '>='])} ".join(sides)

    def masked(self):
        hidden, mask = self.pick(["0", "-0.0", "-9", '-T.infinity("float32")']), self.mask()
        forms = [
            [f"s[i, j] = T.if_then_else({mask}, s[i, j], {hidden})"],
            [f"s[i, j] = {hidden} if {mask} else s[i, j]"],
            [f"if {mask}:", f"    s[i, j] = {hidden}"],
            [f"if cut != 0 and t * {self.n} + j > 300 // T.max(cut, -5):", "    s[i, j] = 0"],
        ]
        lines = self.pick(forms + forms[:3])
        return Step(tuple(parallel((self.m, self.n), f"named = t * {self.n} + j + 1", *lines)))

    def body(self):
        m, n, k = self.m, self.n, self.k
        steps = [
            Step((f"T.copy(A[bx * {m}, t * {k}], a)",)),
            Step((f"T.copy(B[{'0' if self.plain else f't * {n}'}, t * {k}], b)",)),
        ]
        if self.plain:
            return (*steps, Step((f"T.gemm(a, b, c, transpose_B=True, {ROWS})",)))
        steps.append(Step((f"T.gemm(a, b, s, transpose_B=True, clear_accum=True, {ROWS})",)))
        steps += [self.masked() for _ in range(self.pick([1, 1, 2]))]
        steps.append(Step(("T.reduce_max(s, most, dim=1, clear=False)",)))
        value = "T.max(s[i, j], -999)"
        if self.chance(0.35):
            return (*steps, Step(tuple(parallel((m, n), f"c[i, j] += {value}"))))
        steps.append(Step(tuple(parallel((m, n), f"p[i, j] = {fold(value)}"))))
        second = f"T.copy(B[t * {n}, 0], v)", f"T.gemm(p, v, o, {ROWS})"
        return (*steps, Step(second))

    def special_values(self):
        """Arithmetic whose result is an infinity, a NaN or a zero of one sign."""
        x, y = "x[i, j]", f"Special[bx * {self.m} + i, {self.n - 1} - j]"
        forms = [f"{x} * 0.0", f"{x} + 0.0", f"{x} - 0.0", f"0.0 - {x}", f"-{x}", f"{x} - {x}"]
        forms += [f"{x} * {y}", f"{x} + {y}", f"{x} if {x} == {x} else -0.0", f"{x} * 1.0 + -0.0"]
        kind = self.pick(["sum", "max", "min", "absmax"])
        return Step(
            (
                f"T.copy(Special[bx * {self.m}, 0], x)",
                *parallel((self.m, self.n), f"{x} = {self.pick(forms)}"),
                f"T.copy(x, Signed[bx * {self.m}, 0])",
                f"T.reduce_{kind}(x, most, dim=1)",
                f"T.copy(most, {'SignedRows' if kind == 'sum' else 'Rows'}[bx * {self.m}])",
            )
        )

    def steps(self):
        m, n, k = self.m, self.n, self.k
        tiles = {"a": (m, k), "b": (n, k), "v": (n, k)}
        fragments = {"s": (m, n), "c": (m, n), "x": (m, n), "o": (m, k), "most": (m,)}
        allocations = (
            *(f'{name} = T.alloc_shared({shape}, "float16")' for name, shape in tiles.items()),
            *(f'{name} = T.alloc_fragment({s}, "float32")' for name, s in fragments.items()),
            f'p = T.alloc_fragment({(m, n)}, "float16")',
            *(f"{name} = Limits[{self.row}, {place}]" for place, name in enumerate(LIMITS)),
        )
        loop = f"for t in T.Pipelined({self.ends()}, num_stages={self.pick([2, 2, 3, 4])}):"
        before, after = ["T.clear(c)"], [f"T.copy(c, Out[bx * {m}, 0])"]
        if not self.plain:
            before += ["T.clear(o)", 'T.fill(most, -T.infinity("float32"))']
            after += [f"T.copy(o, Second[bx * {m}, 0])", f"T.copy(most, Rows[bx * {m}])"]
        return (
            Step(tuple(before), allocations=allocations),
            Step((loop,), self.body()),
            *(Step((line,)) for line in after),
            *[self.special_values()] * self.chance(0.3),
        )


def extreme_program(random, toggled):
    """A program to compile with each option of `toggled` off and on."""
    composer = Composer(random, toggled[0])
    configs = {key: random.choice(both) for key, both in OPTIONS.items() if random.random() < 0.15}
    if toggled[0].endswith("ping_pong"):
        configs["tilegen.persistent"] = True
    settings = {
        "target": composer.target,
        "completion": random.choice(["late", "eager", "shuffled"]),
        "seed": random.randrange(1000),
        "configs": configs,
        "toggled": toggled,
    }
    return Program(composer.blocks, composer.threads, composer.tensors, composer.steps(), settings)
