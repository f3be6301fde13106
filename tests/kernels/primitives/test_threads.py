"""Inline PTX, warp instructions, mbarriers, atomics and narrow floats."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    integers,
    on,
    on_both,
    run,
    sass,
)

pytestmark = pytest.mark.numeric
LANES = np.arange(32)


@on_both
def test_inline_ptx_takes_and_gives_typed_values():
    @T.prim_func
    def kernel(X: T.Tensor((32,), "float32"), Out: T.Tensor((9, 32), "float64")):
        with T.Kernel(1, threads=32):
            tx, pair = T.get_thread_binding(), T.alloc_local((2,), "int32")
            lane = T.ptx("mov.u32 $0, %laneid;", returns="int32")
            half, odd = T.ptx(
                """
                cvt.rz.f16.f32 $0, $2;  // Towards zero.
                { .reg .b32 low; and.b32 low, $3, $4; setp.ne.s32 $1, low, 0; }
                """,
                *(X[tx], tx, 1),
                returns=["float16", "bool"],
            )
            T.ptx("mov.b64 $0, $1", T.ptx_out(pair), T.int64(7) << 32 | tx)
            T.ptx("@$1 add.s32 $0, $0, $0", T.ptx_inout(pair[1]), odd)
            wide = T.ptx("mov.b64 $0, $1", [tx, lane], returns="int64")
            byte = T.ptx("cvt.sat.s8.s32 $0, $1", tx * -9, returns="int8")
            loaded = T.ptx("ld.global.f32 $0, [$1 + 4]", T.ptx_in(X[tx // 2]), returns="float32")
            for row, value in enumerate([lane, half, odd, pair[0], pair[1], wide, byte, loaded]):
                Out[row, tx] = value
            for i in T.Parallel(32):
                Out[8, i] = T.ptx("fma.rn.f32 $0, $1, $2, $2", X[i], 2.0, returns="float32")

    x, out = (LANES + 2048.75).astype(np.float32), blank((9, 32), "float64")
    run(kernel, x, out)
    rows = [LANES, 2048 + LANES // 2 * 2, LANES % 2, LANES, 7 + LANES % 2 * 7, LANES * (2**32 + 1)]
    assert_equal(out, np.stack([*rows, np.maximum(LANES * -9, -128), x[LANES // 2 + 1], 2 * x + 2]))


@on_both
def test_declared_regions_get_barriers_and_keep_row_major_addresses():
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float32"), Out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=64):
            tx, tile = T.get_thread_binding(), T.alloc_shared((64, 64), "float32")
            T.copy(A, tile)
            code = "{ .reg .b32 at; mad.lo.s32 at, $2, 260, $1; ld.shared.f32 $0, [at]; }"
            diagonal = T.ptx(code, T.ptx_in(tile), tx, returns="float32")
            T.ptx("st.shared.f32 [$0], $1", T.ptx_out(tile[63 - tx, 5]), diagonal)
            for i, j in T.Parallel(64, 64):
                Out[i, j] = tile[j, i]

    a, out = integers((64, 64), "float32", 0, 999), blank((64, 64))
    run(kernel, a, out, schedules=EVERY_SCHEDULE)
    a[::-1, 5] = a.diagonal().copy()
    assert_equal(out, a.T)


@on("sm_80", "sm_90a", "sm_100a")
def test_votes_matches_and_reductions(target):
    operations = {"add": np.add, "min": np.minimum, "max": np.maximum}
    operations |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

    @T.prim_func
    def kernel(X: T.Tensor((64,), "int32"), Out: T.Tensor((15, 64), "int64")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            x = X[tx]
            values = [vote(x > 0) for vote in (T.any_sync, T.all_sync, T.uniform_sync)]
            values += [T.ballot_sync(x > 0), T.match_any_sync(x)]
            values += [T.redux(name, x) for name in operations]
            values += [T.shfl_xor(x, 5), T.redux("min", T.uint32(x))]
            values += [T.redux("add", T.int32(T.elect_sync())) if target != "sm_80" else 1]
            values += [T.redux("max", x * 0.5) * 2 if target == "sm_100a" else values[7]]
            for row, value in enumerate(values):
                Out[row, tx] = value

    x, out = integers((2, 32), "int32", -9, 9), blank((15, 2, 32), "int64")
    x[0, :2], x[1] = (-1, 1), abs(x[1]) + 1
    kernel = run(kernel, x.ravel(), out.reshape(15, 64))
    for warp, held in enumerate(x):
        rows = [
            True,
            warp == 1,
            warp == 1,
            (held > 0) @ 2**LANES,
            (held[:, None] == held) @ 2**LANES,
        ]
        rows += [function.reduce(held) for function in operations.values()]
        rows += [held[LANES ^ 5], held.view(np.uint32).min(), 1, held.max()]
        assert_equal(out[:, warp], np.stack([row + 0 * LANES for row in rows]))
    assert "REDUX" in sass(kernel)


@on_both
def test_matrices_load_and_store(target):
    @T.prim_func
    def kernel(
        A: T.Tensor((32, 8), "int16"),
        Words: T.Tensor((7, 32), "uint32"),
        Out: T.Tensor((32, 8), "int16"),
    ):
        with T.Kernel(1, threads=32):
            tx, tile = T.get_thread_binding(), T.alloc_shared((32, 8), "int16")
            T.copy(A, tile)
            words = T.ldmatrix(tile[tx, 0])
            more = [*T.ldmatrix(tile[tx, 0], 2, trans=True), *T.ldmatrix(tile[31 - tx, 0], 1)]
            for row, word in enumerate([*words, *more]):
                Words[row, tx] = word
            if target != "sm_80":
                T.stmatrix(tile[tx, 0], words, trans=True)
            T.copy(tile, Out)

    a = np.arange(256, dtype=np.int16).reshape(4, 8, 8)
    words, out = blank((7, 32), "uint32"), blank((32, 8), "int16")
    run(kernel, a.reshape(32, 8), words, out)
    expected = np.stack([*a, a[0].T, a[1].T, a[3, ::-1]])
    assert_equal(words.view(np.int16).reshape(7, 8, 8), expected)
    assert_equal(out.reshape(4, 8, 8), a if target == "sm_80" else a.transpose(0, 2, 1))


@on_both
def test_the_mbarrier_family(target):
    @T.prim_func
    def kernel(Out: T.Tensor((7,), "int32")):
        with T.Kernel(1, threads=32):
            barrier = T.alloc_barrier(2)
            if T.get_thread_binding() == 0:
                T.mbarrier_arrive_drop(barrier)
                Out[0] = T.mbarrier_test_wait(barrier, 0)
                T.mbarrier_arrive(barrier)
                Out[1] = T.mbarrier_test_wait(barrier, 0)
                T.mbarrier_arrive(barrier)
                Out[2] = T.mbarrier_test_wait(barrier, 1)
                T.mbarrier_inval(barrier)
                T.mbarrier_init(barrier, 3)
                Out[3] = T.mbarrier_test_wait(barrier, 0)
                if target != "sm_80":
                    T.fence_proxy("mbarrier_init")
                    T.mbarrier_expect_tx(barrier, 64)
                    T.mbarrier_arrive_count(barrier, 3)
                    Out[4] = T.mbarrier_try_wait(barrier, 0)
                    T.mbarrier_complete_tx(barrier, 64)
                    Out[5] = T.mbarrier_try_wait(barrier, 0)

    run(kernel, out := blank(7, "int32"))
    assert list(out[:6]) == [0, 1, 1, 0, *([111, 111] if target == "sm_80" else [0, 1])]


@on("sm_90a")
def test_named_barriers_and_register_budgets_hand_data_between_roles():
    @T.prim_func
    def kernel(Out: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            tx, tile = T.get_thread_binding(), T.alloc_shared((128,), "int32")
            if tx < 128:
                T.dec_max_nreg(24)
                tile[tx] = tx * 3
                T.named_barrier_arrive(2, 256)
            else:
                T.inc_max_nreg(40)
                T.sync_threads(2, 256)
                Out[tx - 128] = tile[255 - tx]

    run(kernel, out := blank(128, "int32"), schedules=EVERY_SCHEDULE)
    assert_equal(out, np.arange(128)[::-1] * 3)


@on_both
@pytest.mark.parametrize("ordering", ["orders", "fences", "none"])
def test_a_lock_between_blocks_needs_orders_or_fences(ordering):
    take, give = ("acquire", "release") if ordering == "orders" else ("relaxed", "relaxed")

    @T.prim_func
    def kernel(Lock: T.Tensor((1,), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(3, threads=32) as block:
            if T.get_thread_binding() == 0:
                while True:
                    if T.atom("cas", Lock[0], 0, 1, order=take) == 0:
                        break
                if ordering == "fences":
                    T.fence("gpu")
                Total[0] += block + 1
                if ordering == "fences":
                    T.fence("sys", "sc")
                T.atom("exch", Lock[0], 0, order=give, scope="sys")

    lock, total = np.zeros((2, 1), np.int32)
    if ordering == "none":
        with pytest.raises(tilegen.KernelError, match="race on element 0 of Total"):
            tilegen.compile(kernel).check(lock, total)
    else:
        run(kernel, lock, total)
        assert (lock, total) == (0, 6)


WORDS = ["int32", "uint32", "int64", "uint64"]
#: From the manual's tables: operation, dtype, elements, lowest capability, also in shared memory.
ATOMICS = [
    *((op, t, 1, 80, True) for op in ("add", "min", "max", "and", "or", "xor") for t in WORDS),
    *((op, "uint32", 1, 80, True) for op in ("inc", "dec")),
    *((op, t, 1, 80, True) for op in ("exch", "cas") for t in [*WORDS, "float32", "float64"]),
    *(("cas", t, 1, 80, True) for t in ("uint16", "float16")),
    *((op, "uint64", 2, 90, True) for op in ("exch", "cas")),
    *(("add", t, 1, 80, True) for t in ("float32", "float64")),
    *(("add", t, n, low, True) for t, low in (("float16", 80), ("bfloat16", 90)) for n in (1, 2)),
    *(("add", "float32", n, 90, False) for n in (2, 4)),
    *(("add", t, n, 90, False) for t in ("float16", "bfloat16") for n in (4, 8)),
    *((op, "float16", n, 90, False) for op in ("min", "max") for n in (2, 4, 8)),
    ("max", "bfloat16", 8, 90, False),
]
MEANINGS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, x: np.where(old >= x, 0, old + 1),
    "dec": lambda old, x: np.where((old == 0) | (old > x), x, old - 1),
    "exch": lambda old, x: x,
    "cas": lambda old, x: x if (old == 6).all() else old,
}


@on_both
@pytest.mark.parametrize("space", ["global", "shared"])
def test_every_atomic_that_ptx_has(target, space):
    capability = int(target[3:5])
    forms = [f[:3] for f in ATOMICS if f[3] <= capability and (f[4] or space == "global")]
    orders, scopes = ["relaxed", "release", "acquire", "acq_rel"], ["cta", "gpu", "sys", "cluster"]
    Rows = T.Tensor((len(forms), 32), "uint8")

    def apply(memory, Old):
        for row, (operation, dtype, n) in enumerate(forms):
            cells, old = T.view(memory, dtype=dtype), T.view(Old, dtype=dtype)
            values = [[6] * n] * (operation == "cas") + [list(range(3, 3 + n))]
            how = {"order": orders[row % 4], "scope": scopes[row % (capability // 10 - 5)]}
            found = T.atom(operation, cells[row, :n], *values, **how)
            for i, value in enumerate(found if n > 1 else [found]):
                old[row, i] = value
            if operation not in ("exch", "cas"):
                T.red(operation, cells[row, n : 2 * n], *values, order=orders[row % 2])

    @T.prim_func
    def kernel(Memory: Rows, Old: Rows):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(Memory.shape, "uint8")
            if space == "shared":
                T.copy(Memory, tile)
            if T.get_thread_binding() == 0:
                apply(tile if space == "shared" else Memory, Old)
                T.atom("add", T.view(Old, dtype="int32")[len(forms), 0], 1)  # Dropped.
            if space == "shared":
                T.copy(tile, Memory)

    starts = [integers(32 // T.dtype(dtype).bytes, dtype, -7, 7) for _, dtype, _ in forms]
    for row, start in enumerate(starts):
        start[: 2 * (forms[row][0] == "cas" and row % 3 > 0)] = 6
    memory = np.stack([start.view(np.uint8) for start in starts])
    run(kernel, memory, old := np.zeros_like(memory))
    for (operation, _, n), start, after, found in zip(forms, starts, memory, old, strict=True):
        expected, x = start.copy(), np.arange(3, 3 + n).astype(start.dtype)
        for first in (0,) if operation in ("exch", "cas") else (0, n):
            expected[first : first + n] = MEANINGS[operation](start[first : first + n], x)
        assert_equal(after.view(start.dtype), expected, f"{operation} {start.dtype} x {n}")
        assert_equal(found.view(start.dtype)[:n], start[:n])


NARROW = ["float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@on("sm_80", "sm_89", "sm_100a", "sm_120a")
def test_narrow_floats_convert_as_ml_dtypes_does_over_every_code():
    names = [*NARROW, "float8_e8m0fnu"]
    Table = T.Tensor((len(names), 1024), "float32")

    @T.prim_func
    def kernel(X: Table, Wide: Table, Codes: T.Tensor((len(names), 1024), "uint8")):
        with T.Kernel(8, threads=128) as block:
            i = block * 128 + T.get_thread_binding()
            for row, name in enumerate(names):
                code = T.uint8(i % 2 ** T.dtype(name).bits)
                Wide[row, i] = T.ptx("mov.b16 $0, $1", code, returns=name)
                Codes[row, i] = T.ptx("mov.b16 $0, $1", T.cast(X[row, i], name), returns="uint8")

    x, wide = blank((2, len(names), 1024))
    tables = []
    for row, name in enumerate(names):
        codes = (np.arange(1024) % 2 ** T.dtype(name).bits).astype(np.uint8)
        tables.append(values := codes.view(getattr(ml_dtypes, name)).astype(np.float32))
        finite = np.unique(values[np.isfinite(values)])
        ties = (finite[:-1] / 2 + finite[1:] / 2).astype(np.float32)
        x[row] = np.resize([*finite, *ties], 1024)
        near = np.concatenate([np.nextafter(ties, np.float32(t)) for t in (-np.inf, np.inf)])
        x[row, -len(near) :] = near
    run(kernel, x, wide, codes := blank(x.shape, "uint8"))
    for row, name in enumerate(names):
        assert_equal(wide[row], tables[row], name)
        assert_equal(*(np.signbit(v[~np.isnan(v)]) for v in (wide[row], tables[row])), name)
        assert_equal(codes[row], x[row].astype(getattr(ml_dtypes, name)).view(np.uint8), name)


GATED = {
    "T.elect_sync": lambda t: T.elect_sync(),
    "T.stmatrix": lambda t: T.stmatrix(t.tile[0], [T.uint32(1)]),
    "T.fence of a cluster": lambda t: T.fence("cluster"),
    "T.fence_proxy": lambda t: T.fence_proxy("async.global"),
    "T.cluster_wait": lambda t: T.cluster_wait(),
    "T.cluster_load": lambda t: T.cluster_load(t.tile[0], 0),
    "T.pdl_sync": lambda t: T.pdl_sync(),
    "T.mbarrier_try_wait": lambda t: T.mbarrier_try_wait(t.barrier, 0),
    "T.bulk_copy": lambda t: T.bulk_copy(t.tile, t.A),
    "T.tensor_load": lambda t: T.tensor_load(t.rows, 0, t.tile, t.barrier),
    "T.red with add": lambda t: T.red("add", t.A[0:2], [1, 2]),
    "T.atom with or": lambda t: T.atom("or", T.view(t.A, dtype="int32")[0], 1, scope="cluster"),
    "this inline PTX": lambda t: T.ptx("fence.proxy.async", target="sm_90"),
}
MISUSED = {
    "names $2, but has 2": lambda t: T.ptx("mov.b32 $0, $2", 1, returns="int32"),
    "balanced braces": lambda t: T.ptx("{ trap;"),
    "is in fragment memory": lambda t: T.ptx_in(T.alloc_fragment((32,), "float32")),
    "PTX has no min of A": lambda t: T.atom("min", t.A[0], 1),
    "PTX has no add of tile": lambda t: T.atom("add", t.tile[0:2], [1, 2]),
    "is given 1 values": lambda t: T.atom("cas", t.A[0], 1),
    "cannot be 'acquire'": lambda t: T.red("add", t.A[0], 1, order="acquire"),
    "rank is 1": lambda t: T.cluster_load(t.tile[0], 1),
    "12 bytes of tile": lambda t: T.bulk_copy(t.tile[:3], t.A[:3]),
    "from global to shared memory with no options": lambda t: T.bulk_copy(t.A, t.tile),
    "moves a box of rows": lambda t: T.tensor_store(t.rows, 0, t.tile[:16]),
    "2 coordinates": lambda t: T.tensor_store(t.rows, (0, 0), t.tile),
    "is a T.TensorMap, not a tensor": lambda t: t.rows[0],
    "needs a T.Texture": lambda t: T.tex(t.A, 0),
}


def error_of(function, target="sm_90a"):
    with pytest.raises(tilegen.CompileError) as caught:

        @T.prim_func
        def kernel(A: T.Tensor((32,), "float32"), rows: T.TensorMap((32,), "float32")):
            with T.Kernel(1, threads=32):
                tile, barrier = T.alloc_shared((32,), "float32"), T.alloc_barrier(1)
                function(SimpleNamespace(A=A, rows=rows, tile=tile, barrier=barrier))

        tilegen.compile(kernel, target=target)
    assert caught.value.span.line == function.__code__.co_firstlineno
    return caught.value.message


@pytest.mark.parametrize("name", GATED)
def test_a_newer_primitive_names_the_lowest_target_that_has_it(name):
    message = error_of(GATED[name], "sm_89")
    assert message.startswith(name) and "needs sm_90a, not sm_89" in message


def test_a_later_target_may_lack_a_primitive():
    assert "needs sm_100a, not sm_120a" in error_of(lambda t: T.redux("max", 1.0), "sm_120a")


@pytest.mark.parametrize("words", MISUSED)
def test_misuse_is_refused_at_its_line_with_a_remedy(words):
    headline, remedy = error_of(MISUSED[words]).split("\n", 1)
    assert words in headline + remedy
