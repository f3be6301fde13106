"""Hand-written wgmma and tcgen05 loops, run in the simulator and compared with NumPy."""

import importlib
import inspect

import ml_dtypes
import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import (
    assert_equal,
    exact,
    integers,
    on,
    refused,
    run,
    sass,
)
from tilegen import emitters, mx
from tilegen.cuda.intrinsics.macro.tcgen05_macro_generator import SwizzleMode, lift
from tilegen.cuda.intrinsics.macro.tcgen05_macro_generator import TensorCoreIntrinEmitter as Tcgen05
from tilegen.intrinsics import TensorCoreIntrinEmitter as Mma
from tilegen.intrinsics import make_mma_swizzle_layout
from tilegen.intrinsics.wgmma_macro_generator import TensorCoreIntrinEmitter as Wgmma
from tilegen.testing import inferred_layouts

pytestmark = pytest.mark.numeric
HALF = "float16", "float16", "float32"
FP4 = "float4_e2m1fn"


def stored(shape, flipped):
    return shape[::-1] if flipped else shape


def looping(e, step, threads, trips=3, blocks=1, stages=2):
    """`step(a, b, total, k, done)` multiplies one trip's tiles. Two blocks make a pair."""
    m, n, k = e.block_row_warps * e.warp_row_tiles, e.block_col_warps * e.warp_col_tiles, e.chunk
    flip_a, flip_b, in_tmem = e.a_transposed, not e.b_transposed, isinstance(e, Tcgen05)
    step = T.macro(step)

    @T.prim_func
    def kernel(
        A: T.Tensor(stored((blocks * m, trips * k), flip_a), e.a_dtype),
        B: T.Tensor(stored((n, trips * k), flip_b), e.b_dtype),
        C: T.Tensor((blocks * m, n), e.accum_dtype),
    ):
        with T.Kernel(blocks, threads=threads, cluster_dims=blocks) as bx:
            a = T.alloc_shared(stored((m, k), flip_a), e.a_dtype)
            b = T.alloc_shared(stored((n // blocks, k), flip_b), e.b_dtype)
            result, done = T.alloc_fragment((m, n), e.accum_dtype), T.alloc_barrier(1)
            total = T.alloc_tmem((m, n), e.accum_dtype) if in_tmem else result
            T.annotate_layout({total: e.make_mma_store_layout(total)})
            if flip_a:
                T.annotate_layout({a: make_mma_swizzle_layout(a)})
            for ko in T.Pipelined(trips, num_stages=stages) if stages else T.serial(trips):
                T.copy(A[stored((bx * m, ko * k), flip_a)], a)
                T.copy(B[stored((bx * n // 2, ko * k), flip_b)], b)
                if blocks > 1:
                    T.cluster_sync()
                step(a, b, total, ko, done)
                if in_tmem:
                    T.mbarrier_wait_parity(done, ko % 2)
            if in_tmem:
                T.copy(total, result)
            T.copy(result, C[bx * m, 0])

    return kernel


def check(e, step, threads=128, expected=lambda a, b: a @ b.T, **options):
    function = looping(e, step, threads, **options)
    a, b, c = (integers(tensor.whole().extents, tensor.dtype) for tensor in function.params)
    kernel = run(function, *(mx.pack_fp4(x) if x.dtype == FP4 else x for x in (a, b)), c)
    a, b = exact(a.T if e.a_transposed else a), exact(b if e.b_transposed else b.T)
    assert_equal(c, expected(a, b))
    return kernel


@on("sm_90a")
@pytest.mark.parametrize(
    ("arguments", "wait"),
    [
        ((*HALF, True, False, 8, 2, 16, 32, 32), 1),
        (("int8", "int8", "int32", False, True, 4, 2, 32, 16, 32), -1),
        (("float32",) * 3 + (False, True, 4, 1, 16, 24, 16), 0),
    ],
)
def test_wgmma_keeps_the_authors_grid(arguments, wait):
    e = Wgmma(*arguments)

    def step(a, b, total, k, done):
        e.wgmma(a, b, total, k == 0, wait)
        if wait < 0:
            T.warpgroup_wait(0)

    kernel = check(e, step, e.threads, stages=2 * (wait >= 0))
    assert "GMMA" in sass(kernel)
    places = inferred_layouts(looping(e, step, e.threads), "sm_90a")
    assert [place for place in places if "result" in place] == ["result in registers"]


@on("sm_90a")
@pytest.mark.parametrize("macro", ["wgmma", "wgmma_rs"])
def test_wgmma_from_registers(macro):
    e = Wgmma(*HALF, False, False, 4, 1, 32, 64, 32)

    def step(a, b, total, k, done):
        doubled = T.alloc_fragment(a.shape, "float16")
        T.annotate_layout({doubled: e.make_mma_load_layout(doubled)})
        for i, j in T.Parallel(*a.shape):
            doubled[i, j] = a[i, j] * 2
        getattr(e, macro)(doubled, b, total, clear_accum=k == 0)

    check(e, step, expected=lambda a, b: 2 * a @ b.T)


@on("sm_90a")
@pytest.mark.parametrize("in_registers", [False, True])
def test_wgmma_step_by_step(in_registers):
    e = Wgmma(*HALF, False, False, 4, 1, 16, 64, 32)

    def step(a, b, total, k, done):
        x, y = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
        params = e.compute_wgmma_a_desc_params(a), e.compute_wgmma_b_desc_params(b)
        e.init_wgmma_a_desc(x, a, params[0])
        e.init_wgmma_b_desc(y, b, params[1])
        held = T.alloc_fragment(a.shape, "float16")
        if in_registers:
            T.copy(a, held)
            e.wgmma_fence_a(held)
        e.wgmma_fence_c(total)
        e.wgmma_arrive()
        for i, ki in T.grid(e.wgmma_num_inst_m, e.wgmma_num_k_atoms):
            if in_registers:
                e.wgmma_rs_atom(held, y, total, i, 0, ki, params[1], k == 0)
            else:
                e.wgmma_ss_atom(x, y, total, i, 0, ki, *params, k == 0)
        e.wgmma_commit()
        e.wgmma_wait(0)

    check(e, step)


@on("sm_100a")
@pytest.mark.parametrize(
    ("arguments", "blocks", "opcode"),
    [
        ((*HALF, True, False, 2, 2, 64, 32, 32), 1, "mma.cta_group::1"),
        (("int8", "int8", "int32", False, True, 1, 1, 64, 64, 32), 1, "mma.ws"),
        ((*HALF, False, True, 1, 1, 128, 64, 16), 2, "mma.cta_group::2"),
    ],
)
def test_tcgen05_runs_the_instruction_of_its_meta(arguments, blocks, opcode):
    e = Tcgen05(*arguments)
    e.get_tcgen5_mma_meta(e.block_row_warps * e.warp_row_tiles, 64, e.chunk, blocks == 1)

    def step(a, b, total, k, done):
        e.tcgen05mma(A_region=a, B_buf=b, C_region=total, mbar=done, clear_accum=k == 0)

    kernel = check(e, step, blocks=blocks, stages=2 * (blocks == 1))
    assert opcode in e.tcgen05_prefix and e.tcgen05_prefix in kernel.ptx


@pytest.mark.parametrize(
    ("target", "macros"), [("sm_90a", Wgmma), ("sm_100a", Tcgen05)], indirect=["target"]
)
def test_a_plug_in_that_completes_later_serves_the_macros(target, macros):
    class Twice(type(emitters.emitters()[macros.emitter])):
        def __init__(self):
            super().__init__()
            self.name = "twice"

        def emit(self, plan, operands, out):
            super().emit(plan, operands, out)
            super().emit(plan, operands, out)

    def step(a, b, total, k, done):
        if macros is Wgmma:
            e.wgmma(a, b, total, k == 0)
        else:
            e.tcgen05mma_ss(a, b, total, done, k == 0)

    emitters.register(Twice)
    try:
        e = macros.using("twice")(*HALF, False, True, 4, 1, 32, 32, 32)
        # The first trip clears C both times.
        check(e, step, expected=lambda a, b: 2 * a @ b.T - a[:, :32] @ b[:, :32].T)
    finally:
        emitters.unregister("twice")


@on("sm_100a")
@pytest.mark.parametrize("by_atoms", [False, True])
def test_tcgen05_from_tensor_memory_in_one_warp(by_atoms):
    e = Tcgen05(*HALF, False, True, 1, 1, 128, 32, 32)

    def step(a, b, total, k, done):
        held, in_tmem = T.alloc_fragment(a.shape, "float16"), T.alloc_tmem(a.shape, "float16")
        T.annotate_layout({in_tmem: e.make_mma_store_layout(in_tmem, operand="A")})
        T.copy(a, held)
        T.copy(held, in_tmem)
        if T.get_thread_binding() < 32:
            if by_atoms:
                y, bits = T.alloc_tcgen05_smem_desc(), e.compute_tcgen05_instr_desc()
                params = (
                    e.compute_tcgen05_a_tmem_params(in_tmem),
                    e.compute_tcgen05_b_desc_params(b),
                )
                e.init_tcgen05_b_desc(y, b, params[1])
                c = e.compute_tcgen05_c_tmem_params(total)
                for ki in T.unroll(e.tcgen05_num_k_atoms):
                    e.tcgen05_ts_atom(y, 0, 0, ki, *params, c, bits, k == 0)
                e.tcgen05_atom_arrive(done)
            else:
                e.tcgen05mma(in_tmem, b, total, done, k == 0)

    check(e, step)


@on("sm_100a")
def test_tcgen05_instruction_by_instruction_with_a_negated_operand():
    e = Tcgen05(*HALF, False, True, 2, 1, 128, 32, 32)
    negated = e.get_tcgen5_instr_desc(128, 32, 16, True, True, 1, -1)

    def step(a, b, total, k, done):
        x, y = T.alloc_tcgen05_smem_desc(), T.alloc_tcgen05_smem_desc()
        params = e.compute_tcgen05_a_desc_params(a), e.compute_tcgen05_b_desc_params(b)
        e.init_tcgen05_a_desc(x, a, params[0])
        e.init_tcgen05_b_desc(y, b, params[1])
        c = e.compute_tcgen05_c_tmem_params(total)
        for i, ki in T.grid(e.tcgen05_num_inst_m, e.tcgen05_num_k_atoms):
            e.tcgen05_ss_atom(x, y, i, 0, ki, *params, c, negated, k == 0)
        e.tcgen05_atom_arrive(done)

    check(e, step, expected=lambda a, b: -a @ b.T)


@on("sm_100a")
@pytest.mark.parametrize(
    ("form", "b"),
    [
        ("ids", "float8_e5m2"),
        ("ids", FP4),
        ("granularity", "float8_e5m2"),
        ("atoms", "float8_e5m2"),
    ],
)
def test_block_scales_in_each_form(form, b):
    e = Tcgen05(FP4 if b == FP4 else "float8_e4m3fn", b, "float32", False, True, 1, 1, 128, 128, 64)

    def step(a, b, total, k, done):
        words, scales = T.alloc_shared(128, "uint32"), T.alloc_tmem((128, 4), "uint32")
        for row in T.Parallel(128):
            # The bytes of row r stand for 1, 2, 4 and 8, times 2 ** (r % 3).
            words[row % 32 * 4 + row // 32] = T.uint32(0x8281807F) + T.uint32(row % 3) * 0x01010101
        T.tcgen05_cp_warpx4(words, scales)
        if form == "ids":
            e.tcgen05mma_blockscaled(a, b, total, scales, scales, done, k == 0, k + 1, 2 - k)
        elif form == "atoms":
            x, y = T.alloc_tcgen05_smem_desc(), T.alloc_tcgen05_smem_desc()
            params = e.compute_tcgen05_a_desc_params(a), e.compute_tcgen05_b_desc_params(b)
            e.init_tcgen05_a_desc(x, a, params[0])
            e.init_tcgen05_b_desc(y, b, params[1])
            c, data = e.compute_tcgen05_c_tmem_params(total), scales.data
            for ki in (0, 1):
                bits = e.get_tcgen5_blockscaled_instr_desc(128, 128, 1, 1, 1, 1, 3 * ki, 2 - ki)
                e.tcgen05_blockscaled_atom(x, y, data, data, 0, 0, ki, *params, c, bits, k == 0)
            e.tcgen05_atom_arrive(done)
        else:
            e.tcgen05mma_blockscaled(a, b, total, scales, scales, done, k * 64, 32, 64, k == 0)

    def expected(a, b):
        rows, k = np.arange(128)[:, None] % 3, np.arange(128)
        ids = {
            "ids": (k // 64 + 1, 2 - k // 64),
            "atoms": (k // 32 % 2 * 3, 2 - k // 32 % 2),
            "granularity": (k // 32, k // 64),
        }[form]
        return a * 2.0 ** (rows + ids[0]) @ (b * 2.0 ** (rows + ids[1])).T

    check(e, step, expected=expected, trips=2)


def test_instructions_and_descriptors_are_tilelangs():
    """The numbers are those that TileLang 0.1.16 gives."""
    e = Tcgen05("bfloat16", "bfloat16", "float32")
    assert e.get_tcgen5_mma_meta(128, 384, 64, True) == e.meta == (128, 192, 16, 0, 0)
    assert e.get_tcgen5_mma_meta(64, 192, 64, True) == (64, 64, 16, 1, 0)
    assert e.get_tcgen5_mma_meta(128, 256, 64, False) == (256, 256, 16, 0, 1)
    assert int(e.get_tcgen5_instr_desc(128, 256, 16, True, False, -1, 1)) == 0x8412490
    e = Tcgen05(ml_dtypes.float8_e5m2, "float4_e2m1fn", "float32", chunk=32)
    assert e.get_tcgen5_blockscaled_instr_desc(256, 128, True, True, 1, 1, 3, 2).value == 0x70A014A0


def test_the_interface_of_tcgen05():
    e = Tcgen05()
    assert isinstance(e, Mma) and e.a_shared_layout is e.b_shared_layout is None
    assert list(inspect.signature(e.tcgen05mma_blockscaled).parameters)[5:] == (
        ["mbar", "clear_accum", "sf_a_id", "sf_b_id"]
    )
    found = [(mode, mode.swizzle_byte_size(), mode.swizzle_atom_size()) for mode in SwizzleMode]
    assert found == [(0, 1, 1), (2, 128, 8), (4, 64, 4), (6, 32, 2)]
    kinds = [
        [m.is_none(), m.is_swizzle_128b(), m.is_swizzle_64b(), m.is_swizzle_32b()]
        for m in SwizzleMode
    ]
    assert_equal(np.array(kinds), np.eye(4, dtype=bool))
    assert (lift(5) + 1).value == 6


@pytest.mark.parametrize("package", ["cuda.intrinsics.macro", "intrinsics"])
def test_both_paths_give_the_same_classes(package):
    for family, macros in {"mma": Mma, "wgmma": Wgmma, "tcgen05": Tcgen05}.items():
        module = importlib.import_module(f"tilegen.{package}.{family}_macro_generator")
        assert module.TensorCoreIntrinEmitter is macros
        assert " ".join(inspect.signature(macros).parameters) == (
            "a_dtype b_dtype accum_dtype a_transposed b_transposed block_row_warps block_col_warps "
            "warp_row_tiles warp_col_tiles chunk reduce_k num_elems_per_byte is_m_first thread_var"
        )


def tmem(*shape):
    return T.alloc_tmem(shape, "float32")


# fmt: off
MISTAKES = {
    "in tmem memory": lambda e, a, b, c, bar: e.tcgen05mma(a, b, a, bar),  # refused
    "A of tcgen05mma_ts": lambda e, a, b, c, bar: e.tcgen05mma_ts(a, b, c, bar),  # refused
    "float32[128, 32]": lambda e, a, b, c, bar: e.tcgen05mma(a, b, tmem(128, 64), bar),  # refused
    "T.alloc_tmem": lambda e, a, b, c, bar: e.make_mma_store_layout(a),  # refused
    "no load layout": lambda e, a, b, c, bar: e.make_mma_load_layout(a),  # refused
    "a barrier": lambda e, a, b, c, bar: e.tcgen05mma(a, b, c, a),  # refused
    "Try M": lambda e, *_: e.get_tcgen5_mma_meta(48, 64, 64, True),  # refused
    "n cannot be 20": lambda e, *_: e.get_tcgen5_instr_desc(128, 20, 16, 1, 1, 1, 1),  # refused
    "whole warpgroups": lambda *_: Wgmma(*HALF, False, True, 2, 2, 32, 32),  # refused
}
# fmt: on


@pytest.mark.parametrize("words", MISTAKES)
def test_mistakes_are_refused_at_their_line(words):
    e = Tcgen05(*HALF, False, True, 1, 1, 128, 32, 32)

    def step(a, b, total, k, done):
        MISTAKES[words](e, a, b, total, done)

    with refused(words):
        looping(e, step, 128)
