"""The hand-scheduled attention for Blackwell is right, and is the schedule that it describes."""

import numpy as np
import pytest

import tilegen
from benchmarks import sass
from examples.attention_blackwell import CONFIGS, attention, reference
from tests.kernels import harness
from tests.kernels.harness import EVERY_SCHEDULE, blank, normal, on, uniform, unit_roundoff
from tests.kernels.speed.programs import FLOAT32_NOISE


@pytest.mark.numeric
@on("sm_100a")
@pytest.mark.parametrize(("tokens", "dim", "causal"), [(264, 128, True), (200, 64, False)])
def test_it_is_right_while_the_maximum_grows(tokens, dim, causal):
    shape = (1, tokens, 1, dim)
    q, k, v, out = normal(shape), normal(shape), uniform(shape), blank(shape, "float16")
    # In the second tile of keys the maxima jump, by more than the slack for only some of the rows.
    k[:, 128:] *= np.float16(4)
    kernel = tilegen.compile(attention.get_tir(1, 1, tokens, dim, causal), None, None, CONFIGS)
    harness.execute(kernel, q, k, v, out, schedules=EVERY_SCHEDULE)
    harness.assert_rounded(
        out, reference(q, k, v, causal), unit_roundoff("float16") + FLOAT32_NOISE
    )


def test_its_roles():
    kernel = attention(2, 16, 8192, 128, causal=True)
    code = sass.read(harness.sass(kernel))
    assert (kernel.resources.spill_bytes, kernel.resources.tmem_columns) == (0, 512)
    issuer = code.role("UTCHMMA")
    assert issuer.count(r"UTCHMMA tmem") == issuer.count(r"UTCHMMA gdesc") == 2 * 8
    assert not issuer.find("LDTM|UTMALDG|MUFU")
    for softmax in (loops := code.loops_with("MUFU.EX2")):
        # A quarter of the 128 exponentials are polynomials.
        assert softmax.count("MUFU.EX2") == 96 + 1 and softmax.find("STTM")
        assert not softmax.find(r"SHFL|BAR\b")
    assert len(loops) == 2
