"""The products that an emitter is checked on.

A case is a shape and dtypes, and a value for each of `OPTIONS`. There are thousands and each takes
a compilation, so few are chosen: the emitter meets every value that it accepts, and each case
pairs up the values that have met least so far.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, islice, product
from types import SimpleNamespace
from typing import Any, NamedTuple

from tilegen.emitters import (
    Declined,
    GemmRequest,
    InShared,
    InTensorMemory,
    Matrix,
    MmaEmitter,
    MmaPlan,
    Target,
    emitters,
)
from tilegen.emitters.mma.protocol import extras_of
from tilegen.errors import ArgumentError, CompileError
from tilegen.hardware.atoms import E2M1, E8M0, F8F6F4, F16, F32, K_BITS, MX, NVFP4, Scaling
from tilegen.hardware.dtypes import DTYPES, packed_bits
from tilegen.passes.mma.plans import ask

Shape = tuple[int, int, int]
Types = tuple[str, str, str]

TRANSPOSES = ("nn", "nt", "tn", "tt")
#: Each option's values, the plainest first, with the words that describe them.
OPTIONS: dict[str, dict[Any, str]] = {
    "pair": {False: "", True: "a pair of blocks"},
    "others": {
        "shared": "",
        "registers": "other operands in registers",
        "tensor": "scales in tensor memory",
    },
    "a": {"shared": "", "registers": "A in registers", "tensor": "A in tensor memory"},
    "b": {"shared": "", "registers": "B in registers"},
    "c": {"registers": "", "tensor": "C in tensor memory"},
    "warps": {(0, 4): "", (0, 8): "8 warps", (0, 1): "1 warp", (4, 4): "warps 4 to 7"},
    "policy": {"square": "", "full_row": "split by rows", "full_col": "split by columns"},
    "tf32": {True: "", False: "no tf32"},
    "clear": {"never": "", "run time": "cleared at run time", "always": "cleared"},
    "negate": {"": "", "a": "A negated", "b": "B negated", "ab": "both negated"},
    "sliced": {False: "", True: "slices of wider tiles"},
}
#: An emitter that declines the plainest case may yet accept it with one of these changes.
_STARTS: tuple[dict[str, Any], ...] = (
    {},
    {"a": "registers"},
    {"b": "registers"},
    {"c": "tensor"},
    {"warps": (0, 1)},
    {"warps": (0, 8)},
    {"pair": True},
    {"others": "tensor"},
    {"others": "registers"},
)
#: Beyond these, slices of wider tiles might not fit, and a lone warp would spill for minutes.
_MOST_SLICED_BYTES, _MOST_FOR_A_WARP = 48 << 10, 2048


class Operand(NamedTuple):
    shape: tuple[int, int]
    dtype: str


@dataclass(frozen=True)
class Case:
    dtypes: Types
    shape: Shape
    transposes: str
    scaling: Scaling | None = None
    #: A is 2:4 sparse, and comes with metadata.
    is_sparse: bool = False
    #: An emitter with other extras, which gives their `operand_shapes` and their `reference`.
    describer: Any = field(default=None, compare=False)
    pair: bool = False
    #: The memory that the kernel's author holds each operand in. The others are scales or extras.
    others: str = "shared"
    a: str = "shared"
    b: str = "shared"
    c: str = "registers"
    #: The first, and how many.
    warps: tuple[int, int] = (0, 4)
    policy: Any = "square"
    tf32: bool = True
    clear: str = "never"
    negate: str = ""
    sliced: bool = False

    @property
    def combination(self) -> str:
        shape, (a, b, c) = " x ".join(map(str, self.shape)), self.dtypes
        return f"{shape}, {a} x {b} into {c}, {self.transposes}"

    @property
    def situation(self) -> str:
        words = [
            f"{self.scaling.dtype} scales for each {self.scaling.block}" if self.scaling else ""
        ]
        words += [values[getattr(self, option)] for option, values in OPTIONS.items()]
        return ", ".join(filter(None, words)) or "plain"

    def __str__(self) -> str:
        return f"{self.combination}, {self.situation}"

    @property
    def plainly(self) -> Case:
        return replace(self, **{option: next(iter(values)) for option, values in OPTIONS.items()})

    @property
    def kind(self) -> tuple[object, ...]:
        """Two kinds of case seldom share an instruction, so each must meet every option."""
        return self.scaling, DTYPES[self.dtypes[0]].bits

    @property
    def is_explicit(self) -> bool:
        """Whether only a kernel that issues its MMAs by hand can ask for this."""
        return self.pair or self.others == "tensor"

    @property
    def operands(self) -> dict[str, Operand]:
        """Each as one block stores it, but with K last in A and B."""
        (m, n, k), (a, b, c) = self.shape, self.dtypes
        found = {"A": ((m, k), a), "B": ((n // (1 + self.pair), k), b), "C": ((m, n), c)}
        if scaling := self.scaling:
            count = k // scaling.block
            found |= {
                "scale_A": ((m, count), scaling.dtype),
                "scale_B": ((n, count), scaling.dtype),
            }
        if self.is_sparse:
            found |= {"A": ((m, k // 2), a), "metadata": ((m, k // (4 * self.group)), "int16")}
        if self.describer:
            found |= self.describer.operand_shapes(m, n, k, self.dtypes)
        return {name: Operand((rows, cols), dtype) for name, ((rows, cols), dtype) in found.items()}

    @property
    def group(self) -> int:
        """A sparse A stores half of each so many elements."""
        return 2 if self.dtypes[0] == F32 else 4

    @property
    def is_possible(self) -> bool:
        """Whether the language can say this, in a kernel of a sensible size."""
        (m, n, k), (a_bits, b_bits, _) = self.shape, map(packed_bits, self.dtypes)
        operands, has_extras = self.operands, self.is_sparse or bool(self.describer)
        by_hand = self.b == "shared" and self.a != "registers" and self.warps == (0, 4)
        faults = (
            any(
                0 in shape or shape[not self.is_flipped(name)] * packed_bits(dtype) % 8
                for name, (shape, dtype) in operands.items()
            ),
            any(k % (operands[name].shape[1] or 1) for name in "AB"),
            self.is_sparse and k % (4 * self.group),
            has_extras and self.is_explicit,
            self.scaling and k % self.scaling.block,
            len(operands) == 3 and self.others != "shared",
            self.pair and (n % 4 or (self.scaling and self.others != "tensor")),
            self.others == "tensor" and self.scaling not in (MX, NVFP4),
            self.is_explicit and (not by_hand or self.c == "tensor" or not self.tf32),
            self.negate and (self.is_explicit or self.scaling),
            not self.tf32 and F32 not in self.dtypes[:2],
            self.sliced and (m * a_bits + n * b_bits) * k // 4 > _MOST_SLICED_BYTES,
            self.sliced and "shared" not in (self.a, self.b),
            self.warps[1] == 1 and (m * n > _MOST_FOR_A_WARP or "tensor" in (self.a, self.c)),
        )
        return not any(faults)

    def is_flipped(self, name: str) -> bool:
        """Whether the kernel stores an operand with K first."""
        return (name, True) in (("A", self.transposes[0] == "t"), ("B", self.transposes[1] == "n"))

    @property
    def request(self) -> GemmRequest:
        spaces: Any = {"A": self.a, "B": self.b, "C": "tensor" if self.is_explicit else self.c}
        held = {
            name: Matrix(dtype, spaces.get(name, self.others), not self.is_flipped(name), shape)
            for name, (shape, dtype) in self.operands.items()
        }
        (first, count), (a, b, c) = self.warps, (held.pop(name) for name in "ABC")
        request = GemmRequest(
            *self.shape, a, b, c, count, first, self.policy, self.tf32, pair=self.pair
        )
        if not self.scaling:
            return replace(request, extras=held)
        of_a, of_b = (
            replace(x, dtype="uint32") if x.space == "tensor" else x for x in held.values()
        )
        return replace(request, scale_a=of_a, scale_b=of_b, scale_blocks=(self.scaling.block,) * 2)

    def suits(self, plan: MmaPlan) -> bool:
        """Tiles in tensor memory, and the operands of an explicit MMA, are never copied."""
        request = self.request
        for name in "abc":
            held, place = getattr(request, name), getattr(plan, name)
            if held.space == "tensor":
                placed = isinstance(place, InTensorMemory) and held.k_major
            elif self.is_explicit:
                placed = isinstance(place, InShared) and place.k_major == held.k_major
            else:
                continue
            if not placed or place.dtype != held.dtype or (name != "c" and plan.k != request.k):
                return False
        return True


class Answer(NamedTuple):
    emitter: MmaEmitter
    plan: MmaPlan


def _more_shapes(dtypes: Types) -> list[Shape]:
    """Deeper than a swizzle is wide, taller and wider than any instruction, and odd all round."""
    step = K_BITS // packed_bits(dtypes[0])
    return [(128, 64, 8 * step), (256, 64, 2 * step), (64, 288, 2 * step), (7, 13, 11)]


def _more_dtypes() -> Iterator[Types]:
    integers = "int8", "uint8", "int4", "uint4"
    yield from product(integers, integers, ["int32"])
    yield from ((a, b, c) for c in (F32, F16) for a, b in product(F8F6F4, repeat=2))


def _extras_form(emitter: Any) -> dict[str, Any]:
    """The fields that every case of an emitter with extras has."""
    names = set(extras_of(emitter))
    if all(hasattr(emitter, method) for method in ("operand_shapes", "reference")):
        return {"describer": emitter}
    if names - {"metadata"}:
        raise ArgumentError(
            f"the check cannot know what {emitter.name} does with {' and '.join(sorted(names))}\n"
            "Give it the methods operand_shapes and reference; see Checking in docs/emitters.md."
        )
    return {"is_sparse": True} if names else {}


class Chooser:
    """Finds the cases for an emitter by asking it for plans, which needs no compilation."""

    def __init__(
        self,
        name: str,
        target: Target,
        dtypes: Sequence[Types],
        shapes: Sequence[Shape],
        transposes: Sequence[str],
        *,
        more_shapes: bool,
        more_dtypes: bool,
    ) -> None:
        self.name, self.target = name, target
        self._family = [x for x in emitters().values() if f"{x.name}.".startswith(f"{name}.")]
        self._family = [x for x in self._family if x.name == name or not extras_of(x)]
        if not self._family:
            raise CompileError(f"there is no emitter {name!r}\nUse one of {', '.join(emitters())}.")
        self._extras = _extras_form(emitters().get(name))
        self._dtypes, self._shapes, self._transposes = dtypes, shapes, transposes
        self._has_more_shapes, self._has_more_dtypes = more_shapes, more_dtypes
        #: How often each value of an option, and each two, have been used in each kind of case.
        self._met: Counter[object] = Counter()
        self._answers: dict[GemmRequest, Answer | None] = {}
        #: Why the emitter last declined a plain case.
        self.reason = "no case was given"
        #: The compiler's complaints about plans for unusual requests. They change no result.
        self.bad_plans: list[str] = []

    def cases(self) -> Iterator[Case]:
        """Each combination that was asked for, each other type and scaling, and then the rest."""
        kinds: dict[object, list[Case]] = {}
        for case in self._first_cases():
            kinds.setdefault(case.kind, []).append(case)
            yield case
        for alike in kinds.values():
            forms = list(dict.fromkeys((case.dtypes, case.scaling) for case in alike))
            for option, values in self._options(alike[0].dtypes).items():
                for value in values:
                    if not self._met[alike[0].kind, (option, value)]:
                        found = (self._pick(*form, {option: value}) for form in forms)
                        yield from islice(filter(None, found), 1)

    def _first_cases(self) -> Iterator[Case]:
        done = set()
        for dtypes, shape, letters in product(self._dtypes, self._shapes, self._transposes):
            self.answer(Case(dtypes, shape, letters, **self._extras), is_plain=True)
            fixed = {"shape": shape, "transposes": letters}
            found = (self._pick(dtypes, each, fixed) for each in self._scalings(dtypes))
            if case := next(filter(None, found), None):
                done.add((dtypes, case.scaling))
                yield case
        others = _more_dtypes() if self._has_more_dtypes else ()
        for dtypes in dict.fromkeys([*self._dtypes, *others]):
            for scaling in self._scalings(dtypes):
                if (dtypes, scaling) not in done and (case := self._pick(dtypes, scaling, {})):
                    yield case

    def _scalings(self, dtypes: Types) -> list[Scaling | None]:
        """No block scales, and those that `T.gemm_scaled` takes with these types."""
        a, b, c = dtypes
        if a not in F8F6F4 or c != F32 or self._extras:
            return [None]
        return [None, MX, NVFP4, Scaling(E8M0, 16)] if a == b == E2M1 else [None, MX]

    def _options(self, dtypes: Types) -> dict[str, Sequence[Any]]:
        shapes = [*self._shapes, *(_more_shapes(dtypes) if self._has_more_shapes else ())]
        others = {option: list(values) for option, values in OPTIONS.items()}
        return {"shape": shapes, "transposes": self._transposes, **others}

    def _pick(self, dtypes: Types, scaling: Scaling | None, fixed: dict[str, Any]) -> Case | None:
        """An accepted case with the `fixed` options, whose other values have met least."""
        options = self._options(dtypes) | {option: [value] for option, value in fixed.items()}
        starts = (
            replace(Case(dtypes, shape, letters, scaling, **self._extras), **change | fixed)
            for change, shape, letters in product(_STARTS, options["shape"], options["transposes"])
        )
        case = next(filter(self.answer, starts), None)
        if case is None:
            return None
        settled = list(fixed)
        for option in (option for option in options if option not in fixed):
            settled.append(option)
            variants = (replace(case, **{option: value}) for value in options[option])
            ranked = sorted(variants, key=lambda x: sum(self._met[k] for k in _keys(x, settled)))
            case = next(filter(self.answer, ranked))
        self._met.update(_keys(case, settled))
        return case

    def answer(self, case: Case, *, is_plain: bool = False) -> Answer | None:
        """The cheapest plan for a case, if it has one that the check can run."""
        needs_tmem = case.is_explicit or "tensor" in (case.a, case.c)
        if not case.is_possible or (needs_tmem and not self.target.has_tcgen05):
            return None
        request = case.request
        if is_plain or request not in self._answers:
            plans = ((each, self._ask(each, case, is_plain)) for each in self._family)
            answers = (Answer(each, plan) for each, plan in plans if plan)
            self._answers[request] = min(answers, key=lambda x: x.plan.cost, default=None)
        answer = self._answers[request]
        return answer if answer and case.suits(answer.plan) else None

    def _ask(self, emitter: MmaEmitter, case: Case, is_plain: bool) -> MmaPlan | None:
        nowhere: Any = SimpleNamespace(span=None)
        try:
            answer = ask(emitter, case.request, self.target, nowhere)
        except CompileError as error:
            if is_plain:
                error.add_note(f"The emitter {self.name} was checked with {case}.")
                raise
            self.bad_plans.append(
                f"{error.message}\nIt should plan for this, or decline it: {case}."
            )
            return None
        if isinstance(answer, Declined):
            if is_plain and emitter is self._family[0]:
                self.reason = answer.reason
            return None
        return answer


def _keys(case: Case, options: Sequence[str]) -> list[object]:
    """What a case counts towards: each value of these options, and each two values."""
    values = [(option, getattr(case, option)) for option in sorted(options)]
    return [(case.kind, each) for each in (*values, *combinations(values, 2))]
