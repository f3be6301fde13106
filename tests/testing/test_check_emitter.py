"""`check_emitter` passes right emitters, fails wrong ones, and says what is wrong with them."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilegen
from tests.emitters.test_open_protocol import Codebook, Rows
from tilegen.emitters import Declined, InRegisters, Layout, RegisterOperand, emitters
from tilegen.testing import check_emitter

EXAMPLE = Path(__file__).parents[2] / "examples/plugin/short_mma.py"
BYTES, HALVES = [("int8", "int8", "int32")], [("float16", "float16", "float32")]
SMALL = {"shapes": [(16, 32, 32)], "transposes": ["nt"]}


def short(*edits):
    """The example plug-in, with some of its text replaced."""
    text = EXAMPLE.read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    exec(compile(text, "edited", "exec"), names := {"__name__": "edited"})
    return names["ShortMma"]


def failure(emitter, target="sm_80", **choices):
    with pytest.raises(AssertionError, match="Mismatched") as caught:
        check_emitter(emitter, target, **SMALL | choices)
    return "\n".join([str(caught.value), *caught.value.__notes__])


class Wrapped:
    """A built-in emitter whose operands, or whose instructions, pass through a function."""

    name = "wrapped"

    def __init__(self, inner, operands=lambda x: x, instruction=lambda out, *x: x, takes=None):
        self.inner, self.takes = emitters()[inner], takes
        self.operands, self.instruction = operands, instruction
        self.extras = getattr(self.inner, "extras", {})

    def plan(self, gemm, target):
        if self.takes and not self.takes(gemm):
            return Declined("is for other products")
        return self.inner.plan(gemm, target)

    def emit(self, plan, operands, out):
        change = self.instruction

        class Changing:
            def __getattr__(self, name):
                return getattr(out, name)

            def ptx(self, *instruction):
                out.ptx(*change(out, *instruction))

        self.inner.emit(plan, self.operands(operands), Changing())


def test_the_example_meets_every_situation():
    (line,) = check_emitter(
        runpy.run_path(str(EXAMPLE))["ShortMma"], "sm_80", **SMALL, dtypes=BYTES
    )
    for words in (
        "B in registers",
        "1 warp",
        "warps 4 to 7",
        "at run time",
        "both negated",
        "slices",
    ):
        assert words in line


def test_a_misplaced_element_is_named_and_drawn():
    old, new = 'A = Layout([[GROUP], [IN_GROUP, (4, 1, "reg")]', '[(4, 1, "reg"), IN_GROUP]'
    text = failure(short((old, f"A = Layout([[GROUP], {new}")), dtypes=BYTES)
    # Lane 0 holds columns 0, 4, 8 and 12 where the instruction expects 0, 1, 2 and 3.
    assert re.search(r"A\[0, 4\] \(.*lane 0, element 1\) is used where A\[0, 1\] .* belongs", text)
    assert re.search(r"The layout of A.*\n(.*\n)+ +1 .*t4 e0 .*t5 e0 <-1,4 ", text)


def test_a_lost_step_of_k_is_named():
    text = failure(short(("range(0, plan.k, 16)", "range(0, plan.k - 16, 16)")), dtypes=BYTES)
    assert "wrong at k = 16-31." in text and re.search(r"A\[0, 16\] .* is left out", text)


def test_lost_bits_are_shown():
    def halve(out, opcode, c, a, b):
        return opcode, c, [out.value("and.b32", "uint32", word, 0x0F0F0F0F) for word in a], b

    text = failure(Wrapped("mma.sync", instruction=halve), dtypes=BYTES)
    own, seen = re.search(r"A\[.* the bits (\d{8}); (\d{8}) would give", text).groups()
    assert seen == "0000" + own[4:] != own


@pytest.mark.parametrize(
    "operation, constants, probe",
    [
        ("add.rn.ftz.f16x2", [0x80008000], "each value of A"),
        ("min.NaN.f16x2", [0x7BFF7BFF], "infinities and NaNs in A"),
    ],
)
def test_an_emitter_that_is_wrong_only_at_the_ends_of_the_range(operation, constants, probe):
    def change(out, opcode, c, a, b):
        held = [out.value("mov.b32", "uint32", each) for each in constants]
        return opcode, c, [out.value(operation, "uint32", word, *held) for word in a], b

    assert probe in failure(Wrapped("mma.sync", instruction=change), dtypes=HALVES)


def test_an_emitter_that_damages_its_operand():
    class Damaging(Wrapped):
        def emit(self, plan, operands, out):
            super().emit(plan, operands, out)
            if isinstance(operands.a, RegisterOperand):
                operands.a.set(0, 0, operands.a.get(0, 1))

    assert "run twice" in failure(Damaging("mma.sync"), dtypes=HALVES)


def test_an_emitter_that_rounds_to_tf32_without_leave():
    class Rounding(Wrapped):
        def plan(self, gemm, target):
            return super().plan(replace(gemm, tf32=True), target)

    assert "no tf32" in failure(Rounding("mma.sync"), dtypes=[("float32",) * 3])


def test_faults_that_only_a_pair_or_k_start_shows():
    choices = {"shapes": [(128, 32, 64)], "dtypes": [("float8_e4m3fn",) * 2 + ("float32",)]}
    forgetful = Wrapped("tcgen05", lambda x: replace(x, k_start=0), takes=lambda x: x.scale_a)
    text = failure(forgetful, "sm_100a", **choices)
    assert "scales in tensor memory" in text and re.search(r"scale_A\[0, 0\]", text)

    def unnegated(out, opcode, c, a, b, shape, *rest):
        return opcode, c, a, b, shape | (1 << 13) * ("group::2" in opcode), *rest

    text = failure(Wrapped("tcgen05", instruction=unnegated), "sm_100a", **choices)
    assert "a pair of blocks" in text and "has the wrong sign" in text


def test_a_plan_that_the_compiler_refuses_for_other_warps_is_a_warning():
    class FourWarps(Wrapped):
        def plan(self, gemm, target):
            return super().plan(replace(gemm, warps=4), target)

    with pytest.warns(UserWarning, match="(?s)bad plan.*8 warps"):
        assert check_emitter(FourWarps("mma.sync"), "sm_80", **SMALL, dtypes=HALVES)


def test_sparse_metadata():
    assert check_emitter("mma.sp", "sm_80", **SMALL, dtypes=HALVES)

    def stuck(out, opcode, c, a, b, metadata, selector):
        return opcode, c, a, b, out.value("mov.b32", "uint32", 0x44444444), selector

    assert "The layout of metadata" in failure(Wrapped("mma.sp", instruction=stuck), dtypes=HALVES)


class Described(Codebook):
    def plan(self, gemm, target):
        return Declined("needs whole steps of K") if gemm.k % 16 else super().plan(gemm, target)

    def operand_shapes(self, m, n, k, dtypes):
        extras = {"zero": ((n, 1), "float16"), "table": ((4, 1), "float16")}
        return {"B": ((n, k // 4), "uint8"), **extras}

    def reference(self, a, b, zero, table):
        codes = b[..., None] >> np.arange(0, 8, 2) & 3
        return a, table[codes.reshape(len(b), -1), 0] - zero


def test_extras_of_an_emitters_own():
    dtypes = [("float16", "uint8", "float32")]
    assert check_emitter(Described, "sm_80", **SMALL, dtypes=dtypes)

    class Misplaced(Described):
        def plan(self, gemm, target):
            plan = super().plan(gemm, target)
            zero = plan.extras["zero"].layout
            rows = [*zero.dims[0][:-1], (2, 4, "lane"), (4, 8, "lane")]
            place = InRegisters("float16", Layout([rows, []], zero.replicas, shape=zero.shape))
            return replace(plan, extras=plan.extras | {"zero": place})

    text = failure(Misplaced, dtypes=dtypes)
    used, due = re.search(
        r"on the rows (\d) .* of zero, and should on the rows (\d) ", text
    ).groups()
    assert int(used) == int(due) % 2 * 4 + int(due) // 2
    with pytest.raises(tilegen.ArgumentError, match="operand_shapes and reference"):
        check_emitter(Codebook, "sm_80")


def test_a_copy_plug_in():
    choices = {"shapes": [(8, 8, 64)], "dtypes": HALVES}
    assert len(check_emitter(Rows, "sm_90a", **choices)) == 4

    class Late(Rows):
        def emit(self, plan, operands, out):
            row, column = operands.tensor.starts
            tensor = replace(operands.tensor, starts=(row, column + 8))
            super().emit(plan, replace(operands, tensor=tensor), out)

    text = failure(Late, "sm_90a", **choices)
    assert "tiles[0, 0] gets tensor[2, 24], and should get tensor[2, 16]" in text


@pytest.mark.parametrize(
    "choices", [{"shapes": [(8, 0, 8)]}, {"dtypes": [("half",) * 3]}, {"transposes": "nt"}]
)
def test_bad_arguments(choices):
    with pytest.raises(tilegen.ArgumentError):
        check_emitter("fma", "sm_80", **choices)
