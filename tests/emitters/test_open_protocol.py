"""Plug-ins that the built-in emitters do not foreshadow, written with `tilegen.emitters` alone."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    exact,
    integers,
    on,
    refused,
    run,
    sass,
)
from tilegen import emitters, sim
from tilegen.emitters import (
    Address,
    BulkPlan,
    CopyEmitter,
    Declined,
    Groups,
    InOut,
    InRegisters,
    InShared,
    Layout,
    MmaPlan,
    WarpGrid,
    cast,
    fragments,
    tensor_maps,
)

OPCODE = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"


class Codebook:
    """B is `table[code] - zero`, with four 2-bit codes in a byte and a zero point for each row."""

    name = "own"

    def __init__(self, change=lambda plan: plan):
        self.extras, self.change = {"zero": "n_", "table": "__"}, change

    def plan(self, gemm, target):
        if gemm.dtypes != ("float16", "uint8", "float32") or gemm.k != 4 * gemm.b.shape[1]:
            return Declined("multiplies float16 by bytes of four codes")
        grid = WarpGrid.choose(gemm, 16, 8)
        rows = grid.b(fragments.mma_b(16, 16), 16).select([0, None])
        places = {"table": InShared("float16", True), "zero": InRegisters("float16", rows)}
        c = InRegisters("float32", grid.c(fragments.mma_c()))
        a, b = InShared("float16", gemm.a.k_major), InShared("uint8", gemm.b.k_major)
        return self.change(MmaPlan(OPCODE, a, b, c, gemm.k, 1, detail=grid, extras=places))

    def emit(self, plan, operands, out):
        grid, table, zero = plan.detail, operands.extras["table"], operands.extras["zero"]
        # The two lanes that share a byte each take half of it.
        shared_bytes = Layout([[(8, 4, "lane")], [(2, 1, "reg"), (2, 2, "lane")]], [(2, 1, "lane")])
        for k in range(0, plan.k, 16):
            a = operands.a.fetch(grid.a(fragments.mma_a(16, 16, 16), 16), k)
            codes = operands.b.fetch(grid.b(shared_bytes, 4), k // 4)
            for column in range(0, grid.n, 8):
                b = []
                for byte in (0, 2):
                    pair = cast(codes.get(column, byte), "int32") >> out.lane % 2 * 4
                    halves = [table.load(pair >> n & 3, 0) - zero.get(column, 0) for n in (0, 2)]
                    b.append(out.let(out.value("mov.b32", "uint32", halves)))
                for row in range(0, grid.m, 16):
                    c = operands.c.registers(row, column, 4)
                    out.ptx(OPCODE + " {0}, {1}, {2}, {0}", InOut(c), a.words(row, 0, 8), b)


class Rows(CopyEmitter):
    """`cp.async.bulk` with no tensor map: one instruction for each row."""

    name = "own"

    def plan(self, copy, target):
        is_plain = copy.layout == Layout.dense(copy.shape) and copy.strides[1:] == (1,)
        if not (is_plain and copy.is_inside and copy.vector_bits == 128):
            return Declined("copies whole pieces of 16 bytes to plain rows")
        size = copy.shape[1] * copy.bits // 8
        return BulkPlan(instruction="cp.async.bulk", cost=0, detail=(copy.shape[0], size))

    def emit(self, plan, operands, out):
        rows, size = plan.detail
        with out.loop(rows) as row:
            tile, tensor = map(Address, operands.addresses(out, row, 0))
            if operands.barrier is None:
                out.ptx("cp.async.bulk.global.shared::cta.bulk_group", tensor, tile, size)
            else:
                opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                out.ptx(opcode, tile, tensor, size, Address(operands.barrier))


class Changed:
    """A built-in emitter with some fields of its plan replaced."""

    name = "own"

    def __init__(self, inner, **fields):
        self.inner, self.fields = inner, fields

    def plan(self, gemm, target):
        return replace(emitters.emitters()[self.inner].plan(gemm, target), **self.fields)

    def emit(self, plan, operands, out):
        emitters.emitters()[self.inner].emit(plan, operands, out)


@pytest.fixture(autouse=True)
def _no_plug_in_outlives_its_test():
    yield
    emitters.unregister("own")


def quantised(names=("zero", "table")):
    @T.prim_func
    def main(
        A: T.Tensor((70, 192), "float16"),
        Codes: T.Tensor((40, 48), "uint8"),
        Zero: T.Tensor((40, 3), "int8"),
        Table: T.Tensor((3, 4), "float16"),
        C: T.Tensor((70, 40), "float32"),
    ):
        with T.Kernel(2, 2) as (bx, by):
            a, codes = T.alloc_shared((64, 64), "float16"), T.alloc_shared((32, 16), "uint8")
            zero, table = T.alloc_fragment((32,), "int8"), T.alloc_shared((4,), "float16")
            total = T.alloc_fragment((64, 32), "float32")
            T.clear(total)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[bx * 64, k * 64], a)
                T.copy(Codes[by * 32, k * 16], codes)
                T.copy(Zero[by * 32 : by * 32 + 32, k], zero)
                T.copy(Table[k, :], table)
                extras = dict(zip(names, (zero, table), strict=False))
                T.gemm(a, codes, total, transpose_B=True, extras=extras)  # refused
            T.copy(total, C[bx * 64, by * 32])

    return main


@on("sm_80", "sm_90a")
def test_packed_codes_with_a_table_and_zero_points():
    emitters.register(Codebook)
    a, codes = integers((70, 192)), integers((40, 192), "uint8")
    zero, table = integers((40, 3), "int8"), integers((3, 4), low=-20, high=20)
    packed = sum(codes[:, n::4] << 2 * n for n in range(4))
    run(quantised(), a, packed, zero, table, c := blank((70, 40)), schedules=EVERY_SCHEDULE)
    assert_equal(c, exact(a) @ exact(table[np.arange(192) // 64, codes] - zero.repeat(64, 1)).T)


@on("sm_80")
def test_extras_must_match():
    emitters.register(Codebook)
    with refused("no emitter can", "just the extras zero."):
        tilegen.compile(quantised(["zero"]))
    emitters.register(Codebook(lambda plan: replace(plan, extras={})))
    with refused("bad plan", "the gemm has ['table', 'zero']"):
        tilegen.compile(quantised())
    emitters.register(Codebook(lambda plan: replace(plan, extras=plan.extras | {"zero": plan.c})))
    with refused("bad plan", "zero has a layout of the shape"):
        tilegen.compile(quantised())
    wrong = Codebook()
    wrong.extras = {"zero": "row"}
    with pytest.raises(tilegen.CompileError, match="the axes 'row'"):
        emitters.register(wrong)


def two_products(first, second):
    Square = T.Tensor((64, 64), "float16")

    @T.prim_func
    def main(A: Square, C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            c, d = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True, emitter=first)
            T.gemm(a, a, d, transpose_B=True, clear_accum=True, emitter=second)
            for i, j in T.Parallel(64, 64):
                c[i, j] *= 2
            for i, j in T.Parallel(64, 64):
                C[i, j] = c[i, j] + d[i, j]

    return main


@on("sm_90a")
def test_groups_of_its_own_are_not_counted_with_wgmmas():
    groups = Groups("cp.async.commit_group", "cp.async.wait_group")
    emitters.register(Changed("mma.sync", completion="group", groups=groups, cost=1e9))
    kernel = run(two_products("wgmma", "own"), a := integers((64, 64)), c := blank((64, 64)))
    assert_equal(c, 2 * exact(a) @ exact(a) + exact(a) @ exact(a).T)
    # The first sum is needed while the second runs, and a count of 1 would not cover it.
    waits = re.findall(r"(\S+)\.wait_group\S* (\d)", kernel.ptx.rpartition("mma.sync")[2])
    assert waits[:2] == [("wgmma", "0"), ("cp.async", "0")]


@on("sm_80")
def test_a_stated_rate_is_what_the_timing_model_plays():
    kernel = tilegen.compile(two_products("mma.sync", "mma.sync"))
    arguments = integers((64, 64)), blank((64, 64))
    usual = kernel.estimate(*arguments).cycles
    sim.rate("HMMA.16816", 1000)
    try:
        slow = kernel.estimate(*arguments).cycles
    finally:
        sim.rate("HMMA.16816", None)
    # Each warp has 64 of them.
    assert usual < 64_000 < slow < 80_000
    assert kernel.estimate(*arguments).cycles == usual


def doubling(rows):
    Matrix = T.Tensor((rows, 400), "float16")

    @T.prim_func
    def main(A: Matrix, B: Matrix):
        with T.Kernel(2) as bx:
            a, b = T.alloc_shared((4, 80), "float16"), T.alloc_shared((4, 80), "float16")
            for k in T.Pipelined(5, num_stages=2):
                T.copy(A[bx * 4, k * 80], a)  # refused
                for i, j in T.Parallel(4, 80):
                    b[i, j] = a[3 - i, j] * 2
                T.copy(b, B[bx * 4, k * 80])

    return main


@on("sm_90a")
@pytest.mark.parametrize("rows", [8, 7])
def test_a_copy_plug_in_runs_where_it_accepts(rows):
    emitters.register(Rows)
    a, b = integers((rows, 400)), blank((rows, 400), "float16")
    kernel = run(doubling(rows), a, b, schedules=EVERY_SCHEDULE)
    whole = np.pad(a, [(0, 8 - rows), (0, 0)])
    assert_equal(b, 2 * whole.reshape(2, 4, -1)[:, ::-1].reshape(8, -1)[:rows])
    assert set(re.findall(r"UBLKCP\.[GS]|UTMALDG", sass(kernel))) == (
        {"UBLKCP.S", "UBLKCP.G"} if rows == 8 else {"UTMALDG"}
    )


class RowMaps(Rows):
    """TMA with a tensor map whose box is one row."""

    def plan(self, copy, target):
        if isinstance(declined := super().plan(copy, target), Declined):
            return declined
        (rows, columns), tensor = copy.shape, copy.tensor
        condition = tensor_maps.addressable(tensor.buffer, (1, 0), tensor.starts[1], copy.facts)
        swizzle = tensor_maps.cut_into_boxes(copy).swizzle
        recipe = tensor_maps.TensorMapRecipe(tensor.buffer, (1, 0), (columns, 1), swizzle)
        boxes = tuple(((row, 0), (row, 0)) for row in range(rows))
        return replace(tensor_maps.planned(self, "TMA", recipe, boxes, condition, target), cost=0)

    def emit(self, plan, operands, out):
        top, left = operands.tensor.starts
        for (row, _), corner in plan.boxes:
            tensor_maps.issue(out, plan, operands, [left, top + row], corner)


@on("sm_90a")
def test_a_plug_ins_copies_are_not_planned_again_in_parts():
    """TMA would multicast halves of `row`, and each warp would send its own part of `b`."""
    Square, Matrix = T.Tensor((64, 64), "float16"), T.Tensor((128, 64), "float16")

    @T.prim_func
    def main(A: Square, Row: T.Tensor((64, 192), "float16"), B: Matrix):
        with T.Kernel(2) as bx:
            a, row, b = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            c = T.alloc_fragment((64, 64), "float32")
            T.annotate_layout(dict.fromkeys((row, b), Layout.dense((64, 64))))
            T.copy(A, a)
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(Row[0, k * 64], row)
                T.gemm(a, a, c)
                for i, j in T.Parallel(64, 64):
                    c[i, j] += row[i, j]
            T.copy(c, b)
            T.copy(b, B[bx * 64, 0])

    configs = {"tilegen.cluster": 2}
    usual = tilegen.compile(main, pass_configs=configs)
    assert "MULTICAST" in sass(usual) and "UTMASTG" in sass(usual)
    emitters.register(Rows)
    a, row, b = integers((64, 64)), integers((64, 192)), blank((128, 64), "float16")
    code = sass(run(main, a, row, b, pass_configs=configs))
    assert_equal(b, np.tile(3 * exact(a) @ exact(a) + exact(row).reshape(64, 3, 64).sum(1), (2, 1)))
    assert set(re.findall(r"UBLKCP\.[GS]|MULTICAST|UTMASTG", code)) == {"UBLKCP.S", "UBLKCP.G"}
    emitters.register(RowMaps)
    code = sass(run(main, a, row, again := blank(b.shape, "float16"), pass_configs=configs))
    assert_equal(again, b)
    assert code.count("UTMASTG") == 64 and "MULTICAST" not in code


@on("sm_90a")
@pytest.mark.parametrize("method", ["plan", "emit"])
def test_a_faulty_copy_plug_in_is_named(method):
    emitters.register(type("Faulty", (Rows,), {method: lambda *arguments: 1 / 0}))
    with refused(f"the emitter own failed in {method}()", "Faulty"):
        tilegen.compile(doubling(8))
