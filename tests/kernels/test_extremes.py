"""What the compiler derives never overflows or runs ahead of a guard, unless the source does."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    agrees,
    assert_equal,
    blank,
    call,
    exact,
    execute,
    integers,
    on,
    on_both,
    run,
)

MAX, MIN = 2**31 - 1, -(2**31)


def extremes(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return sorted({low, low + 1, low + 40, 0, 70, 130, high // 2 + 1, high - 40, high - 1, high})


def summed_tiles(dtype, bounds, add):
    """Sums six products of ones by the macro `add`, once for each of the bounds."""

    @T.prim_func
    def program(
        A: T.Tensor((64, 96), "float16"),
        Bounds: T.Tensor((len(bounds),), dtype),
        C: T.Tensor((len(bounds), 64, 32), "float32"),
    ):
        with T.Kernel(len(bounds)) as bx:
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((32, 16), "float16")
            s, c = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            bound = Bounds[bx]
            T.clear(c)
            for k in T.Pipelined(6, num_stages=2):
                T.copy(A[0, k * 16], a)
                T.copy(A[0, k * 16], b)
                T.gemm(a, b, s, transpose_B=True, clear_accum=True)
                add(c, s, k, bound)
            T.copy(c, C[bx, :, :])

    c = blank((len(bounds), 64, 32))
    run(program, np.ones((64, 96), np.float16), np.array(bounds, dtype), c)
    return c[:, 0]


def masked_sum(dtype, keep):
    """Sums six tiles of ones where `keep(column, bound)` holds, for each of several bounds."""

    @T.macro
    def add(c, s, k, bound):
        for i, j in T.Parallel(64, 32):
            c[i, j] += T.if_then_else(keep(k * 32 + j, bound), s[i, j], 0)

    return extremes(dtype), summed_tiles(dtype, extremes(dtype), add)


@on("sm_90a")
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    "keep",
    [
        lambda column, bound: column < bound,
        lambda column, bound: bound <= 100 - column,
        lambda column, bound: (column > bound) & (column <= bound // 2 + 100),
        lambda column, bound: (column * 3 >= bound) & (column < MAX) & (-column > MIN),
    ],
    ids=["before", "reflected", "window", "literals"],
)
def test_a_mask_holds_whatever_its_bound(dtype, keep):
    bounds, sums = masked_sum(dtype, keep)
    kept = [[keep(column, bound) for column in range(192)] for bound in bounds]
    assert_equal(sums, 16 * np.reshape(kept, (-1, 6, 32)).sum(axis=1))


@on_both
@pytest.mark.parametrize(
    "is_taken",
    [
        lambda k, bound, least: k >= bound,
        lambda k, bound, least: (k < bound // 2) | (k == 4) | (k > bound + 1),
        lambda k, bound, least: (bound < 1) | (least(k + 1, bound) < 3),
    ],
    ids=["after", "around", "all or some"],
)
def test_a_branch_around_a_mask_is_taken_in_its_own_trips(is_taken):
    @T.macro
    def add(c, s, k, bound):
        if is_taken(k, bound, T.min):
            for i, j in T.Parallel(64, 32):
                s[i, j] = T.if_then_else(j % 6 == k, 0.0, s[i, j])
        for i, j in T.Parallel(64, 32):
            c[i, j] += s[i, j]

    sums = summed_tiles("int32", bounds := [MIN, -1, 0, 1, 3, 5, 6, MAX - 1], add)
    hidden = [[is_taken(j % 6, bound, min) for j in range(32)] for bound in bounds]
    assert_equal(sums, 16 * (6 - np.array(hidden)))


@on_both
def test_a_mask_in_an_inner_pipelined_loop_uses_that_loops_trip():
    @T.prim_func
    def nested(A: T.Tensor((64, 128), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for outer in range(4):
                T.copy(A[0, outer * 32], a)
                T.gemm(a, a, c, transpose_B=True)
                for inner in T.Pipelined(2, num_stages=2):
                    T.copy(A[0, inner * 64], b)
                    for i, j in T.Parallel(64, 64):
                        c[i, j] += T.if_then_else(inner * 64 + j < outer * 40, b[i, j], 0)

            T.copy(c, C)

    agrees(nested)


def ranges(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    ends = [low, low + 1, max(low, -3), 0, 5, high - 2, high]
    return [(start, stop) for start in ends for stop in ends]


@pytest.mark.parametrize(
    ("dtype", "step"),
    [
        *(("int32", step) for step in (1, -1, 3, 2**30, -(2**30), MAX)),
        *(("int64", step) for step in (1, -7)),
        ("uint32", 2**30),
    ],
)
@pytest.mark.parametrize("known", [True, False], ids=["literal step", "run-time step"])
def test_a_range_between_any_two_ends(dtype, step, known):
    pairs = ranges(dtype)
    Ends, Seen = T.Tensor((len(pairs), 2), dtype), T.Tensor((len(pairs), 5), "int64")

    @T.prim_func
    def first_indices(E: Ends, stride: T.int32, S: Seen):
        with T.Kernel(1, threads=64):
            tx, count = T.get_thread_binding(), T.alloc_var("int32")
            for index in range(E[tx, 0], E[tx, 1], step if known else stride):
                S[tx, count] = index
                count += 1
                if count == 5:
                    break

    seen, expected = (np.full((len(pairs), 5), 111, np.int64) for _ in range(2))
    run(first_indices, np.array(pairs, dtype), step, seen)
    for row, (start, stop) in zip(expected, pairs, strict=True):
        first = range(start, stop, step)[:5]
        row[: len(first)] = first
    assert_equal(seen, expected)


@pytest.mark.parametrize("ends", [(0, 2**32, 2**30), (MIN, MAX, 2**30), (MAX - 1, MAX + 3, 1)])
def test_a_literal_range_that_outgrows_32_bits(ends):
    @T.prim_func
    def indices(S: T.Tensor((4,), "int64")):
        with T.Kernel(1, threads=32):
            count = T.alloc_var("int32")
            for index in range(*ends):
                S[count] = index // 3
                count += 1

    run(indices, seen := blank(4, "int64"))
    assert_equal(seen, [index // 3 for index in range(*ends)])


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_ceildiv_at_the_limits_of_its_type(dtype):
    values = extremes(dtype)
    Values, Results = T.Tensor((len(values),), dtype), T.Tensor((len(values), 4), dtype)

    @T.prim_func
    def rounded_up(X: Values, D: T.Tensor((1,), dtype), Y: Results):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(len(values)):
                Y[i, 0], Y[i, 1] = T.ceildiv(X[i], 64), T.ceildiv(X[i], 48)
                Y[i, 2], Y[i, 3] = T.ceildiv(X[i], D[0]), T.ceildiv(T.max(X[i], 0), 100)

    y = blank((len(values), 4), dtype)
    run(rounded_up, np.array(values, dtype), np.array([77], dtype), y)
    pairs = (((x, 64), (x, 48), (x, 77), (max(x, 0), 100)) for x in values)
    assert y.tolist() == [[-(-a // b) for a, b in row] for row in pairs]


def test_a_comparison_is_not_decided_by_a_constant_that_wrapped():
    n = T.dynamic("n")

    @T.prim_func
    def compare(A: T.Tensor((n,), "int32"), m: T.int32, B: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=32):
            if (n + T.max(m, 0)) // 3 < 1_000_000_000:
                B[0] = 1
            if n * 2 - 5 < MAX:
                B[1] = 1
            if n * 4 // 3 > 1_000_000_000:
                B[2] = 1
            for _ in range(m):
                B[3] += 1
            if m > 0:
                B[3] = 7

    run(compare, integers(6, "int32"), -2, b := np.zeros(4, np.int32))
    assert_equal(b, [1, 1, 0, 0])


@on_both
@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        ("int32", [1, 2**26, MAX, MIN, -(2**26) + 1]),
        ("int64", [1, 2**26, 2**40, -(2**40), 2**25]),
    ],
)
def test_a_tile_far_outside_its_tensor_is_zeros(dtype, rows):
    @T.prim_func
    def gather(
        A: T.Tensor((128, 64), "float16"),
        Rows: T.Tensor((5,), dtype),
        B: T.Tensor((5, 64, 64), "float16"),
    ):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            for k in T.Pipelined(5, num_stages=2):
                T.copy(A[Rows[k] * 64, 0], tile)
                T.copy(tile, B[k, :, :])

    a, b = integers((128, 64), low=1), blank((5, 64, 64), "float16")
    run(gather, a, np.array(rows, dtype), b)
    assert_equal(b[0], a[64:])
    assert_equal(b[1:], 0)


@on_both
@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_a_region_does_not_wrap_round_from_an_unsigned_corner(dtype):
    @T.prim_func
    def gather(
        A: T.Tensor((128, 64), "float16"),
        Rows: T.Tensor((2,), dtype),
        B: T.Tensor((2, 64, 64), "float16"),
    ):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[Rows[k] : Rows[k] + 64, :], tile)
                T.copy(tile, B[k, :, :])

    a, b = integers((128, 64), low=1), blank((2, 64, 64), "float16")
    run(gather, a, np.array([8, np.iinfo(dtype).max], dtype), b)
    assert_equal(b, [a[8:72], a[:64] * 0])


def test_the_parts_of_an_address_do_not_wrap_by_themselves():
    @T.prim_func
    def far(
        A: T.Tensor((40002 * 131072,), "int8"),
        Narrow: T.Tensor((8, 2**27), "int8"),
        shift: T.int32,
        B: T.Tensor((2, 64, 128), "int8"),
    ):
        with T.Kernel(1):
            for i, j in T.Parallel(2, 128):
                B[0, i, j] = A[(i + 40000) * 131072 + j]
            for i, j in T.Parallel(64, 128):
                B[1, i, j] = Narrow[i - shift, j]

    a, narrow = np.zeros((40002, 131072), np.int8), np.zeros((8, 2**27), np.int8)
    a[-2:, :128], narrow[:, :128] = integers((2, 128), "int8", 1), integers((8, 128), "int8", 1)
    run(far, a.ravel(), narrow, 50, b := blank((2, 64, 128), "int8"))
    assert_equal(b[0, :2], a[-2:, :128])
    assert_equal(b[1], np.pad(narrow[:, :128], ((50, 6), (0, 0))))


def test_a_load_through_a_null_address_stays_behind_its_condition():
    @T.prim_func
    def optional(Addresses: T.Tensor((1,), T.ptr), given: T.int32, B: T.Tensor((256,), "float32")):
        with T.Kernel(1):
            bias = T.make_tensor(Addresses[0], (256,), "float32")
            for i in T.Parallel(256):
                B[i] = bias[i] if given != 0 else 2.0

    run(optional, np.zeros(1, np.int64), 0, b := blank(256))
    assert_equal(b, 2)


def test_a_loop_that_its_condition_rules_out_does_not_run_idle():
    @T.prim_func
    def rotate(A: T.Tensor((128,), "int32"), n: T.int32):
        with T.Kernel(1):
            tx, tile = T.get_thread_binding(), T.alloc_shared((128,), "int32")
            T.copy(A, tile)
            if tx % 2 == 0 and n < 100:
                for _ in range(n):
                    tile[tx] = tile[(tx + 2) % 128]
            T.copy(tile, A)

    kernel, a = tilegen.compile(rotate), np.arange(128, dtype=np.int32)
    call(kernel, a, MAX)
    assert_equal(a, np.arange(128))
    call(kernel, a, 3)
    assert_equal(a[::2], np.roll(np.arange(0, 128, 2), -3))


@on("sm_80", "sm_90a", "sm_100a")
def test_a_product_of_no_trips_leaves_its_sum_as_it_was():
    K = T.dynamic("K")

    @T.prim_func
    def product(
        A: T.Tensor((64, K), "float16"), trips: T.int32, C: T.Tensor((2, 64, 64), "float32")
    ):
        with T.Kernel(1):
            a = T.alloc_shared((64, 32), "float16")
            kept, cleared = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.copy(C[0, :, :], kept)
            for k in T.Pipelined(trips, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, kept, transpose_B=True)
            T.copy(kept, C[0, :, :])
            T.clear(cleared)
            for k in T.Pipelined(T.truncdiv(trips, 1), num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, cleared, transpose_B=True)
            T.copy(cleared, C[1, :, :])

    kernel = tilegen.compile(product)
    before = np.resize(np.float32([-0.0, np.inf, 1e-40, 3]), (64, 64))
    for trips in (0, -1, MIN):
        c = np.array([before, before])
        call(kernel, integers((64, 64)), trips, c)
        assert_equal(c.view(np.int32), np.array([before, np.zeros_like(before)]).view(np.int32))


def test_a_masked_row_under_fast_math_with_the_least_float_as_its_maximum():
    @T.prim_func
    def weights(A: T.Tensor((64, 16), "float16"), P: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, s = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            most = T.alloc_fragment((64,), "float32")
            T.fill(most, T.min_value("float32"))
            T.copy(A, a)
            T.gemm(a, a, s, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(64, 64):
                s[i, j] = T.if_then_else(j < i, s[i, j], -T.infinity("float32"))
            T.reduce_max(s, most, dim=1, clear=False)
            for i, j in T.Parallel(64, 64):
                P[i, j] = T.exp(s[i, j] - most[i])

    p = blank((64, 64))
    run(weights, np.ones((64, 16), np.float16), p, pass_configs={"tl.enable_fast_math": True})
    np.testing.assert_allclose(exact(p), np.tri(64, k=-1), rtol=1e-5)


def test_a_grid_in_panels_over_more_elements_than_32_bits_count():
    @T.prim_func
    def visit(m: T.int32, n: T.int32, Seen: T.Tensor((3, 8), "int32")):
        with T.Kernel(T.ceildiv(m * n, 2**30), 3, threads=32) as (bx, by):
            T.use_swizzle(2)
            Seen[by, bx] += 1

    run(visit, 70_000, 70_000, seen := np.zeros((3, 8), np.int32))
    assert_equal(seen, np.broadcast_to(np.arange(8) < 5, (3, 8)))


def test_a_parallel_loop_that_counts_in_64_bits(monkeypatch):
    monkeypatch.setenv("TILEGEN_DISABLE_CACHE", "1")
    # 2**31 would take days.
    monkeypatch.setattr("tilegen.emitters.thread.parallel._MOST_NARROW", 100)

    @T.prim_func
    def shift(A: T.Tensor((1001, 12), "int32"), B: T.Tensor((1001, 12), "int32")):
        with T.Kernel(1, threads=96):
            for i, j in T.Parallel(1001, 12):
                B[i, j] = A[i + 1, j] + i

    agrees(shift)


@on("sm_90a")
def test_more_tiles_than_32_bits_count_are_refused_rather_than_skipped():
    @T.prim_func
    def product(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32"), n: T.int32):
        with T.Kernel(n, 4096) as (bx, by):
            a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[by * 64, k * 32], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C[bx * 64, by * 64])

    kernel = tilegen.compile(product, pass_configs={"tilegen.persistent": True})
    with pytest.raises(tilegen.ArgumentError, match="fewer than 2"):
        kernel(integers((64, 64)), blank((64, 64)), 2**20)


@on_both
def test_a_split_sum_reads_its_number_of_trips_once():
    @T.prim_func
    def product(A: T.Tensor((64, 192), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            trips = T.alloc_var("int32", 6)
            T.clear(c)
            for k in T.Pipelined(trips, num_stages=2):
                trips = 0
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    a, c = integers((64, 192)), blank((64, 64))
    run(product, a, c, pass_configs={"tilegen.split_k": 2})
    assert_equal(c, exact(a) @ exact(a).T)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_a_slice_between_any_two_ends(dtype):
    pairs = ranges(dtype)
    Ends, Tiles = T.Tensor((len(pairs), 2), dtype), T.Tensor((len(pairs), 32), "int32")

    @T.prim_func
    def windows(A: T.Tensor((64,), "int32"), E: Ends, B: Tiles):
        with T.Kernel(len(pairs), threads=32) as bx:
            T.copy(A[E[bx, 0] : E[bx, 1]], B[bx, :])

    a, b = integers(64, "int32", 1, 99), blank((len(pairs), 32), "int32")
    run(windows, a, np.array(pairs, dtype), b)
    inside = [
        [range(start, start + 32), range(max(start, 0), min(stop, 64))] for start, stop in pairs
    ]
    assert_equal(b, [[a[i] if i in kept else 0 for i in row] for row, kept in inside])


def test_a_mask_is_exact_for_any_run_time_bound():
    """Its terms are gathered into one bound for each thread, whose sum must not overflow."""

    @T.prim_func
    def masked(Y: T.Tensor((3, 40, 72), "float32"), low: T.int32, high: T.int32, far: T.int64):
        with T.Kernel(3) as block:
            tile = T.alloc_fragment((40, 72), "float32")
            for i, j in T.Parallel(40, 72):
                key = block * 8 + j
                seen = low < key - 2 * i and not key >= high
                tile[i, j] = T.if_then_else(seen, 1.0, 0.0) + T.if_then_else(
                    T.cast(i + j, "int64") <= far or high - 1 < i, 2.0, 0.0
                )
            T.copy(tile, Y[block, :, :])

    kernel, (block, i, j) = tilegen.compile(masked), np.indices((3, 40, 72))
    most, key = 2**31 - 1, block * 8 + j
    for low, high, far in [(-9, 37, 50), (-most - 1, most, -(2**63)), (most, 1 - most, 2**63 - 1)]:
        result = np.zeros((3, 40, 72), np.float32)
        execute(kernel, result, low, high, far)
        seen = (low < key - 2 * i) & (key < high)
        assert_equal(result, (seen + 2 * ((i + j <= far) | (high - 1 < i))).astype(np.float32))


@on("sm_90a")
def test_a_distance_from_a_run_time_place_is_converted_exactly():
    @T.macro
    def add(c, s, k, bound):
        for i, j in T.Parallel(64, 32):
            distance = k * 32 + j - (bound + i)
            c[i, j] += s[i, j] * T.cast(T.abs(distance) % 64 + (j - 2 * i), "float32")

    sums = summed_tiles("int32", bounds := [MIN + 300, -7, 0, 70, MAX - 300], add)
    columns = np.arange(192).reshape(6, 32)
    assert_equal(sums, [16 * (abs(columns - b) % 64 + columns % 32).sum(axis=0) for b in bounds])
