"""An instruction writes the registers that it was given, however they are passed to its wrapper."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tilegen.emitters import InOut, register, unregister
from tilegen.emitters.mma.fma import Fma

COUNT = 40


class Numbering(Fma):
    """Puts 1, 2, 3... in the registers of C that `order` names, with one asm statement."""

    name = "numbering"

    def __init__(self, order):
        self.order = order

    def emit(self, plan, operands, out):
        words = operands.c.fragment.words()
        moves = "".join(f"mov.b32 %{n}, {n + 1}; " for n in range(len(self.order)))
        out.ptx("{{ " + moves + "/* {0} */ }}", InOut([words[i] for i in self.order]))


def numbered(order):
    @T.prim_func
    def kernel(C: T.Tensor((32, COUNT), "int32")):
        with T.Kernel(1, threads=32):
            a, b = T.alloc_shared((32, 1), "int32"), T.alloc_shared((1, COUNT), "int32")
            c = T.alloc_fragment((32, COUNT), "int32")
            T.clear(a)
            T.clear(b)
            T.clear(c)
            T.gemm(a, b, c, emitter="numbering")
            T.copy(c, C)

    register(Numbering(order))
    try:
        return tilegen.compile(kernel, out_idx=[0], target="sm_80")()
    finally:
        unregister("numbering")


@pytest.fixture(scope="module")
def register_of_each_element():
    """Counted from 1. Backwards, no register follows another, so each is passed by itself."""
    return COUNT + 1 - numbered(range(COUNT)[::-1])


@pytest.mark.parametrize(
    "order",
    [range(COUNT), range(3, 30), [*range(20, 40), *range(20)], [39, *range(16), 17, 18]],
    ids=["all", "from the middle", "two runs", "a run among others"],
)
def test_long_runs_of_registers_keep_their_order(order, register_of_each_element):
    held = np.zeros(COUNT + 1, np.int32)
    held[np.array(order) + 1] = np.arange(len(order)) + 1
    np.testing.assert_array_equal(numbered(order), held[register_of_each_element])
