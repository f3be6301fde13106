"""Hand-written mma.sync loops, run in the simulator and compared with NumPy."""

import re

import numpy as np
import pytest

import tilegen.language as T
from examples.plugin.quad_mma import QuadMma
from tests.kernels.harness import assert_equal, blank, exact, integers, on, refused, run, sass
from tilegen import emitters, intrinsics, sparse
from tilegen.cuda.intrinsics import get_ldmatrix_offset, get_swizzle_layout, mma_layout
from tilegen.cuda.intrinsics.macro.mma_macro_generator import (
    INT4TensorCoreIntrinEmitter,
    TensorCoreIntrinEmitter,
    TensorCoreIntrinEmitterWithLadderTransform,
)
from tilegen.testing import inferred_layouts

pytestmark = pytest.mark.numeric
SCALAR_ACCESSES = r"\bLDS(\.\w+)* R\d|\bLDL|\bSTL"
HALF = "float16", "float16", "float32"


def sizes(e):
    return e.block_row_warps * e.warp_row_tiles, e.block_col_warps * e.warp_col_tiles


def arrays(e):
    return (
        T.alloc_local(e.warp_rows * e.local_size_a, e.a_dtype),
        T.alloc_local(e.warp_cols * e.local_size_b, e.b_dtype),
        T.alloc_local(e.warp_rows * e.warp_cols * e.local_size_out, e.accum_dtype),
    )


def stored(shape, flipped):
    return shape[::-1] if flipped else shape


def product(e, M, N, K):
    """Stores each grid of warps' partial sum to its own matrix."""
    (m, n), k = sizes(e), e.chunk * e.reduce_k
    flip_a, flip_b = e.a_transposed, not e.b_transposed

    @T.prim_func
    def kernel(
        A: T.Tensor(stored((M, K), flip_a), e.a_dtype),
        B: T.Tensor(stored((N, K), flip_b), e.b_dtype),
        C: T.Tensor((e.reduce_k, M, N), e.accum_dtype),
    ):
        threads = e.threads // e.reduce_k, e.reduce_k
        with T.Kernel(T.ceildiv(M, m), T.ceildiv(N, n), threads=threads) as (bm, bn):
            a = T.alloc_shared(stored((m, k), flip_a), e.a_dtype)
            b = T.alloc_shared(stored((n, k), flip_b), e.b_dtype)
            x, y, total = arrays(e)
            rk = T.get_thread_binding(1)
            T.clear(total)
            for ko in T.Pipelined(T.ceildiv(K, k), num_stages=2):
                T.copy(A[stored((bm * m, ko * k), flip_a)], a)
                T.copy(B[stored((bn * n, ko * k), flip_b)], b)
                for ki in T.serial(e.chunk // e.micro_size_k):
                    e.ldmatrix_a(x, a, ki, rk)
                    e.ldmatrix_b(y, b, ki, rk)
                    e.mma(x, y, total)
            e.stmatrix(total, C[rk, :, :], pid_m=bm, pid_n=bn)

    return kernel


def multiplied(e, a, b):
    (M, K), (N, _) = a.shape, b.shape
    c = blank((e.reduce_k, M, N), e.accum_dtype)
    given = (a.T if e.a_transposed else a).copy(), (b if e.b_transposed else b.T).copy()
    return run(product(e, M, N, K), *given, c), c.sum(0)


def check(e, times=1):
    (m, n), K = sizes(e), 2 * e.chunk * e.reduce_k + 16
    a, b = integers((m + 16, K), e.a_dtype), integers((n - 2, K), e.b_dtype)
    kernel, c = multiplied(e, a, b)
    assert_equal(c, times * exact(a) @ exact(b).T)
    return kernel


@pytest.mark.parametrize(
    ("target", "arguments", "options"),
    [
        ("sm_80", (*HALF, True, False, 3, 1, 16, 24, 32), {}),
        (
            "sm_90a",
            ("bfloat16",) * 2 + ("float32", False, True, 2, 3, 32, 16, 16),
            {"is_m_first": 1},
        ),
        ("sm_80", ("float16",) * 3 + (False, False, 1, 2, 16, 16, 16), {"reduce_k": 2}),
        ("sm_80", ("int8", "uint8", "int32", True, True, 2, 1, 16, 16, 32), {}),
        ("sm_89", ("float8_e4m3fn", "float8_e5m2", "float32", False, False, 1, 2, 16, 8, 32), {}),
        ("sm_100a", ("float32",) * 3 + (False, False, 2, 1, 16, 16, 16), {}),
        ("sm_90a", ("float64",) * 3 + (True, True, 1, 2, 16, 8, 8), {}),
    ],
    indirect=["target"],
)
def test_types_transposes_and_grids(target, arguments, options):
    check(TensorCoreIntrinEmitter(*arguments, **options))


@on("sm_80")
def test_loads_are_ldmatrix_and_registers_stay_packed():
    kernel = check(e := TensorCoreIntrinEmitter(*HALF, False, False, 2, 2, 32, 32, 32))
    code, tiles = sass(kernel), inferred_layouts(product(e, 64, 64, 64), "sm_80")
    assert tiles["a in shared memory"].swizzle and tiles["b in shared memory"].swizzle
    assert "LDSM.16.M88.4" in code and "LDSM.16.MT88.4" in code and "HMMA.16816" in code
    assert not re.search(SCALAR_ACCESSES, code)


@on("sm_80")
def test_bytes_that_hold_two_integers():
    e = INT4TensorCoreIntrinEmitter("int8", "uint8", "int32", False, True, 1, 2, 16, 16, 32)
    a, b = integers((16, 128), "int8", -8, 7), integers((32, 128), "uint8", 0, 15)
    _, c = multiplied(e, *((x[:, ::2] & 15 | x[:, 1::2] << 4).astype(x.dtype) for x in (a, b)))
    assert_equal(c, exact(a) @ exact(b).T)


@on("sm_80")
def test_int4_tensors():
    e = TensorCoreIntrinEmitter("int4", "int4", "int32", False, True, 2, 1, 16, 16, 64)
    a, b = integers((32, 128), "int8", -8, 7), integers((16, 128), "int8", -8, 7)
    c = blank((1, 32, 16), "int32")
    run(product(e, 32, 16, 128), *(x[:, ::2] & 15 | x[:, 1::2] << 4 for x in (a, b)), c)
    assert_equal(c[0], exact(a) @ exact(b).T)


@on("sm_80")
def test_a_subclass_loads_by_the_manuals_formulas_and_changes_the_atom():
    class Doubling(TensorCoreIntrinEmitter):
        @T.macro
        def ldmatrix_b(self, B_local_buf, B_shared_buf, ki, rk=0):
            lane, column, _ = self.extract_thread_binding(self.get_thread_binding())
            for i in T.unroll(self.warp_cols * self.local_size_b):
                # PTX ISA 9.7.14.5.8, for each 8 columns in turn.
                n = column * self.warp_col_tiles + i // 4 * 8 + lane // 4
                B_local_buf[i] = B_shared_buf[n, ki * 16 + lane % 4 * 2 + i % 2 + i % 4 // 2 * 8]

        def mma_atom(self, *arguments):
            super().mma_atom(*arguments)
            super().mma_atom(*arguments)

    check(Doubling(*HALF, False, True, 1, 2, 32, 32, 16), times=2)


class ByInstruction(TensorCoreIntrinEmitter):
    """For 16 x 16 pieces of a B that is N x K."""

    @T.macro
    def ldmatrix_a(self, A_local_buf, A_shared_buf, ki, rk=0):
        lane, _, warp = self.extract_thread_binding(self.get_thread_binding())
        down, across = get_ldmatrix_offset("A", lane, 0, 0, self.a_dtype)
        for i in T.serial(self.warp_rows):
            row, k = warp * self.warp_row_tiles + i * 16 + down, ki * self.micro_size_k + across
            target = T.access_ptr(A_local_buf[i * self.local_size_a], "w")
            T.ptx_ldmatrix(T.bool(False), 4, T.access_ptr(A_shared_buf[row, k], "r"), target)

    @T.macro
    def mma(self, A_local_buf, B_local_buf, C_local_buf):
        types = self.a_dtype_abbrv, self.b_dtype_abbrv, self.accum_dtype_abbrv
        for i, j in T.grid(self.warp_rows, 2 * self.warp_cols):
            a = A_local_buf.data, i * self.local_size_a
            b = B_local_buf.data, j * self.local_size_b // 2
            c = C_local_buf.data, (2 * i * self.warp_cols + j) * self.local_size_out // 2
            T.ptx_mma(self.accum_dtype, self.mma_prefix, "row", "col", *types, *a, *b, *c, False)


@pytest.mark.parametrize(
    ("target", "types"),
    [("sm_80", HALF), ("sm_90a", ("float16",) * 3), ("sm_80", ("uint8", "int8", "int32"))],
    indirect=["target"],
)
def test_a_subclass_issues_its_own_instructions(target, types):
    code = sass(check(ByInstruction(*types, False, True, 2, 2, 32, 16, 32)))
    assert "LDSM.16.M88.4" in code and not re.search(SCALAR_ACCESSES, code)


@on("sm_80")
def test_a_plug_in_of_gemm_serves_the_macros():
    emitters.register(QuadMma)
    try:
        kernel = check(
            TensorCoreIntrinEmitter.using(QuadMma)(*HALF, False, False, 2, 1, 16, 32, 16)
        )
    finally:
        emitters.unregister("quad")
    assert "m8n8k4" in kernel.ptx and "m16n8" not in kernel.ptx


@on("sm_80")
@pytest.mark.parametrize("is_m_first", [False, True])
def test_fragments_pass_between_tile_operations_and_macros(is_m_first):
    e = TensorCoreIntrinEmitter(*HALF, False, False, 2, 2, 32, 16, 32, is_m_first=is_m_first)

    @T.prim_func
    def kernel(
        A: T.Tensor((64, 32), "float16"),
        B: T.Tensor((32, 32), "float16"),
        C: T.Tensor((64, 32), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_fragment((64, 32), "float16"), T.alloc_fragment((64, 32), "float32")
            b, y = T.alloc_shared((32, 32), "float16"), arrays(e)[1]
            if not is_m_first:
                layouts = e.make_mma_load_layout(a, "A"), e.make_mma_store_layout(total)
                T.annotate_layout({a: layouts[0], total: layouts[1]})
            T.copy(A, a)
            T.copy(B, b)
            for i, j in T.Parallel(64, 32):
                total[i, j] = i - j
            for ki in T.serial(2):
                e.ldmatrix_b(y, b, ki)
                e.mma(a, y, total, ki)
            e.stmatrix(total, C)

    a, b, c = integers((64, 32)), integers((32, 32)), blank((64, 32))
    code = sass(run(kernel, a, b, c))
    assert_equal(c, exact(a) @ exact(b) + np.subtract(*np.indices(c.shape)))
    places = [place for place in inferred_layouts(kernel, "sm_80") if place[:2] in ("a ", "to")]
    assert sorted(places) == ["a in registers", "total in registers"] and "LDL" not in code


@on("sm_80")
@pytest.mark.parametrize(
    ("dtype", "e_dtype", "flip"),
    [("float16", "uint8", True), ("int8", "int32", False), ("float32", "int16", False)],
)
def test_a_sparse_operand(dtype, e_dtype, flip):
    types = dtype, e_dtype, dtype, "int32" if dtype == "int8" else "float32"
    e = intrinsics.SparseTensorCoreIntrinEmitter(*types, flip, not flip, flip, 2, 1, 32, 16, 64)
    a, b = sparse.prune(integers((64, 64), dtype)), integers((16, 64), dtype)
    given = [x.T.copy() if flip else x for x in (*sparse.compress(a, e_dtype), b)]

    @T.prim_func
    def kernel(
        A: T.Tensor(given[0].shape, dtype),
        E: T.Tensor(given[1].shape, e_dtype),
        B: T.Tensor(given[2].shape, dtype),
        C: T.Tensor((64, 16), e.accum_dtype),
    ):
        with T.Kernel(1, threads=64):
            tiles = [T.alloc_shared(x.shape, x.dtype) for x in (A, E, B)]
            (x, y, total), places = arrays(e), T.alloc_local(2 * e.local_size_e, e_dtype)
            for pair in list(zip((A, E, B), tiles, strict=True)):
                T.copy(*pair)
            T.clear(total)
            for ki in T.serial(64 // e.micro_size_k):
                e.ldmatrix_a(x, tiles[0], ki)
                e.ldmatrix_e(places, tiles[1], ki)
                e.ldmatrix_b(y, tiles[2], ki)
                e.mma_sp(x, places, y, total)
            e.stmatrix(total, C)

    run(kernel, *given, c := blank((64, 16), e.accum_dtype))
    assert_equal(c, exact(a) @ exact(b).T)


def rearranged(b, kind):
    """B as [n piece, k piece, 16, 16], with each piece in the order of the kind."""
    pieces = b.reshape(-1, 16, b.shape[1] // 16, 16).swapaxes(1, 2)
    lane, i = np.indices((32, 8))
    held = pieces[..., lane // 4 + i // 4 * 8, lane % 4 * 2 + i % 2 + i % 4 // 2 * 8]
    by_word = held.reshape(*pieces.shape[:2], 32, 4, 2).swapaxes(2, 3)
    return (pieces, by_word, held)[kind - 1].reshape(pieces.shape).copy()


@on("sm_90a")
@pytest.mark.parametrize(("kind", "packing"), [(1, 1), (2, 1), (3, 2)])
def test_rearranged_weights(kind, packing):
    options = {"transform_kind_b": kind, "num_elems_per_byte": packing}
    e = TensorCoreIntrinEmitterWithLadderTransform(*HALF, False, True, 1, 2, 16, 32, 32, **options)
    shape, dtype = (4, 2, 16, 16 // packing), "uint8" if packing > 1 else "float16"

    @T.prim_func
    def kernel(
        A: T.Tensor((16, 32), "float16"),
        B: T.Tensor(shape, dtype),
        C: T.Tensor((16, 64), "float16"),
    ):
        with T.Kernel(1, threads=64):
            a, b = T.alloc_shared((16, 32), "float16"), T.alloc_shared(shape, dtype)
            c, codes = T.alloc_shared((1, 4, 16, 16), "float16"), T.alloc_local(8, "uint8")
            x, y, total = arrays(e)
            T.annotate_layout({a: intrinsics.make_mma_swizzle_layout(a)})
            T.copy(A, a)
            T.copy(B, b)
            T.clear(total)
            for ki in T.serial(2):
                e.ldmatrix_a(x, a, ki)
                e.ldmatrix_b(codes if packing > 1 else y, b, ki)
                for i in T.unroll(16 * (packing > 1)):
                    y[i] = codes[i // 2] >> i % 2 * 4 & 15
                e.mma(x, y, total)
            e.stmatrix(total, c)
            for i, j in T.Parallel(16, 64):
                C[i, j] = c[0, j // 16, i, j % 16]

    a, b, c = integers((16, 32)), integers((64, 32), dtype, 0, 15), blank((16, 64), "float16")
    given = rearranged(b, kind)
    code = sass(run(kernel, a, given[..., ::2] | given[..., 1::2] << 4 if kind == 3 else given, c))
    assert_equal(c, exact(a) @ exact(b).T)
    assert "STSM" in code


def test_index_maps_are_the_manuals():
    """PTX ISA 9.7.14.5.8 and 9.7.14.5.15, and the 64-byte swizzle of 5.5.7."""
    assert [intrinsics.get_mma_micro_size(x)[2] for x in ("float16", "int8")] == [16, 32]
    lane, i = np.indices((32, 8))
    place = lane // 4 + i % 4 // 2 * 8, lane % 4 * 2 + i % 2 + i // 4 * 8
    assert_equal(np.array(intrinsics.mma_store_index_map(lane, i)), place)
    assert_equal(np.array(mma_layout.shared_16x16_to_mma_32x8_layout_sr_a(*place)), (lane, i))
    rows = get_ldmatrix_offset("A", lane, i, 0, "int8")
    assert_equal(np.array(rows), (lane % 16, lane // 16 * 16 + i))
    row, column = np.indices((8, 64))
    swizzled = column ^ row // 2 * 8
    found = get_swizzle_layout(row, column, 64, "float16", 64)
    assert_equal(np.array(found), (column // 32, row, swizzled % 32))
    found = intrinsics.get_swizzle_layout(row, column, 64, "float16", 64)
    assert_equal(np.array(found), (row, swizzled))


def misuse(mistake, threads=128, dtype="float16"):
    e = TensorCoreIntrinEmitter(dtype, dtype, "float32", False, True, 2, 2, 32, 32, 32)

    @T.prim_func
    def kernel(C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=threads):
            x, y, total = arrays(e)
            mistake(e, x, y, total, T.alloc_shared((64, 32), dtype))
            e.stmatrix(total, C)

    run(kernel, blank((64, 64)))


def shared(*shape, dtype="float16"):
    return T.alloc_shared(shape, dtype)


def fragment(*shape):
    return T.alloc_fragment(shape, "float32")


# fmt: off
MISTAKES = {
    "at least float16[64, 32]": lambda e, x, y, c, s: e.ldmatrix_a(x, shared(32, 64), 0),  # refused
    "be float16": lambda e, x, y, c, s: e.ldmatrix_b(y, shared(64, 32, dtype="int8"), 0),  # refused
    "in shared memory": lambda e, x, y, c, s: e.mma(s, y, c),  # refused
    "in local memory": lambda e, x, y, c, s: e.ldmatrix_a(x, y, 0),  # refused
    "32 elements": lambda e, x, y, c, s: e.mma(x, y, c[:16]),  # refused
    "from 32 to 48": lambda e, x, y, c, s: e.ldmatrix_a(x, s, 2),  # refused
    "float32[64, 64]": lambda e, x, y, c, s: e.mma(x, y, fragment(64, 32)),  # refused
    "multiple of 16": lambda e, *_: type(e)(*HALF, False, True, 2, 2, 16, 16, 24),  # refused
    "8 x 8 in each warp": lambda e, *_: type(e)(*HALF),  # refused
    "Accumulate in int32": lambda e, *_: type(e)("int8", "int8", warp_row_tiles=16),  # refused
    "no emitter 'other'": lambda e, *_: e.using("other")(),  # refused
}
# fmt: on


@on("sm_80")
@pytest.mark.parametrize("words", MISTAKES)
def test_mistakes_are_refused_at_their_line(words):
    with refused(words):
        misuse(MISTAKES[words])


@on("sm_80")
def test_the_threads_and_the_target_must_suit():
    with refused("threads=128"):
        misuse(lambda e, x, y, c, s: e.ldmatrix_a(x, s, 0), threads=64)  # refused

    def into_a_fragment(e, x, y, c, s):
        T.clear(total := fragment(64, 64))
        e.mma(x, y, total)  # refused

    with refused("128 threads", "thread_var"):
        misuse(into_a_fragment, threads=256)
    with refused("sm_89"):
        misuse(lambda e, x, y, c, s: e.mma(x, y, c), dtype="float8_e4m3fn")  # refused


@on("sm_90a")
def test_fragments_in_a_role_that_starts_at_another_thread():
    def function(first):
        @T.prim_func
        def kernel(
            A: T.Tensor((64, 16), "float16"),
            B: T.Tensor((16, 64), "float16"),
            C: T.Tensor((64, 64), "float32"),
        ):
            with T.Kernel(1, threads=384):
                index = T.get_thread_binding() - first
                e = TensorCoreIntrinEmitter(*HALF, False, False, 2, 4, 32, 16, thread_var=index)
                a, b, total = shared(2, 64, 16), shared(16, 72), fragment(64, 64)
                x, y = T.alloc_local((2, 8), "float16"), T.alloc_local((3, 8), "float16")
                T.copy(A, a[1])
                T.copy(B, b[:, 8:])
                with T.ws(1, 2):
                    T.clear(total)
                    e.ldmatrix_a(x, a[1], 0)
                    e.ldmatrix_b(y[2], b[0, 8], 0)
                    e.mma(x, y[2], total)  # refused
                    T.copy(total, C)

        return kernel

    a, b, c = integers((64, 16)), integers((16, 64)), blank((64, 64))
    run(function(128), a, b, c)
    assert_equal(c, exact(a) @ exact(b))
    with refused("thread_var"):
        run(function(0), a, b, c)
