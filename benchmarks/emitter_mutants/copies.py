"""A copy plug-in that can have one fault, and whether that changes an ordinary kernel's result."""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np

import tilegen
import tilegen.language as T
from tilegen import sim
from tilegen.emitters import Address, BulkPlan, CopyEmitter, Declined, Layout, register, unregister
from tilegen.layout import make_full_bank_swizzled_layout

_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
_STORE = "cp.async.bulk.global.shared::cta.bulk_group"
_FAULTS = (
    "exchanges neighbouring rows",
    "repeats rows after 32",
    "takes the tensor's rows to be as long as the tile's",
    "starts 16 bytes late",
    "ignores the swizzle",
    "ignores the tensor's edges",
)


class RowCopy(CopyEmitter):
    """`cp.async.bulk` with no tensor map: one instruction for each row."""

    name = "rows"

    def __init__(self, fault: str | None) -> None:
        self.fault = fault

    def _has(self, is_load: bool, words: str) -> bool:
        way = "a load" if is_load else "a store"
        return bool(self.fault and self.fault.startswith(way) and words in self.fault)

    def plan(self, copy: Any, target: Any) -> BulkPlan | Declined:
        is_plain = copy.layout == Layout.dense(copy.shape) or self._has(copy.is_load, "swizzle")
        is_inside = copy.is_inside or self._has(copy.is_load, "edges")
        if not (is_plain and is_inside and copy.strides[1:] == (1,) and copy.vector_bits == 128):
            return Declined("copies whole pieces of 16 bytes to plain rows")
        return BulkPlan(instruction="cp.async.bulk", cost=0, detail=copy)

    def emit(self, plan: BulkPlan, operands: Any, out: Any) -> None:
        (rows, columns), bits, is_load = plan.detail.shape, plan.detail.bits, plan.detail.is_load
        with out.loop(rows) as row:
            index = [row, 128 // bits * self._has(is_load, "late")]
            if self._has(is_load, "exchanges"):
                index[0] = row ^ 1
            if self._has(is_load, "repeats"):
                index[0] = row % 32
            if self._has(is_load, "as long"):
                index = [0, row * columns]
            tile = Address(operands.addresses(out, row, 0)[0])
            tensor, size = Address(operands.addresses(out, *index)[1]), columns * bits // 8
            if is_load:
                out.ptx(_LOAD, tile, tensor, size, Address(operands.barrier))
            else:
                out.ptx(_STORE, tensor, tile, size)


def _doubles(plug_in: RowCopy, is_swizzled: bool, width: int) -> bool:
    """Whether a kernel that doubles the first 192 columns of a matrix agrees with NumPy."""
    Matrix = T.Tensor((97, width), "float16")

    @T.prim_func
    def main(A: Matrix, B: Matrix, Sums: T.Tensor((96, 192), "float16")):
        with T.Kernel(2) as x:
            a, b = T.alloc_shared((48, 64), "float16"), T.alloc_shared((48, 64), "float16")
            for tile in (a, b):
                swizzled = make_full_bank_swizzled_layout(tile)
                T.annotate_layout({tile: swizzled if is_swizzled else Layout.dense((48, 64))})
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[x * 48, k * 64], a)
                for i, j in T.Parallel(48, 64):
                    b[i, j] = Sums[x * 48 + i, k * 64 + j] = a[i, j] * 2
                T.copy(b, B[x * 48, k * 64])

    register(plug_in)
    try:
        kernel = tilegen.compile(main, target="sm_90a")
    finally:
        unregister(plug_in.name)
    a, b = np.random.default_rng(0).normal(size=(2, 97, width)).astype(np.float16)
    sums, expected = np.zeros((96, 192), np.float16), b.copy()
    expected[:96, :192] = 2 * a[:96, :192]
    for launch in kernel.bind(a, b, sums):
        sim.run(launch, check=False)
    return np.array_equal(b, expected) and not sums[:, width:].any()


class CopyOracle:
    def __init__(self) -> None:
        self.faults = [" ".join(each) for each in product(("a load", "a store"), _FAULTS)]
        assert self.verdict(None) == "is harmless"

    def verdict(self, fault: str | None) -> str:
        kernels = (False, 256), (True, 256), (False, 176)
        try:
            is_right = all(_doubles(RowCopy(fault), *each) for each in kernels)
        except tilegen.KernelError:
            return "changes a result"
        except tilegen.CompileError:
            return "does not compile"
        return "is harmless" if is_right else "changes a result"
