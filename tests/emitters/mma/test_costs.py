"""A plan's cost is cycles of one multiprocessor, at the published rates of the instructions."""

import pytest

from tilegen.emitters import GemmRequest, Matrix, MmaPlan
from tilegen.emitters.mma.registry import emitters
from tilegen.hardware.targets import TARGETS


def costs(target, m, n, k, warps=4):
    operand = Matrix("float16", "shared")
    request = GemmRequest(m, n, k, operand, operand, Matrix("float32", "registers"), warps)
    plans = {name: each.plan(request, TARGETS[target]) for name, each in emitters().items()}
    return {name: plan.cost for name, plan in plans.items() if isinstance(plan, MmaPlan)}


def test_one_instruction_costs_its_published_interval():
    # Each of four warps issues one m16n8k16; wgmma and tcgen05 take N / 2 cycles.
    assert costs("sm_80", 64, 8, 16)["mma.sync"] == 8
    assert costs("sm_90a", 64, 8, 16)["mma.sync"] == pytest.approx(6)
    assert costs("sm_90a", 64, 256, 16)["wgmma"] == 128
    assert costs("sm_100a", 128, 256, 16)["tcgen05"] == 128


@pytest.mark.parametrize(
    ("target", "shape", "winner"),
    [
        ("sm_90a", (64, 64, 16), "wgmma"),
        # Half of a wgmma's K would be padding, and three warpgroups would repeat each other.
        ("sm_90a", (64, 64, 8), "mma.sync"),
        ("sm_90a", (64, 128, 64, 12), "mma.sync"),
        ("sm_100a", (128, 128, 64), "tcgen05"),
        ("sm_100a", (32, 128, 64), "tcgen05.ws"),
    ],
)
def test_the_cheapest_plan(target, shape, winner):
    found = costs(target, *shape)
    assert min(found, key=found.get) == winner
