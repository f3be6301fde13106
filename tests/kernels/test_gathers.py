"""Tiles that are filled page by page, through tables, or from rows that TMA cannot address."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from benchmarks import sass as listing
from benchmarks.movement.cases import CASES
from examples.gemm import matmul
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    exact,
    integers,
    on,
    run,
    sass,
)

ROWS, WIDTH, TRIPS, STORED = 64, 64, 5, 384
LENGTH = ROWS * TRIPS - 19


def summed(load, page, threads=128, dtype="float16"):
    """Out = the sum over the trips of b @ a.T, where `load` fills a and b."""
    Cache = T.Tensor((STORED // page, page, WIDTH), dtype)

    @T.prim_func
    def main(
        A: Cache,
        B: Cache,
        Table: T.Tensor((2, ROWS * TRIPS // page), "int32"),
        length: T.int32,
        Out: T.Tensor((2, ROWS, ROWS), "float32"),
    ):
        with T.Kernel(2, threads=threads) as bx:
            a = T.alloc_shared((ROWS, WIDTH), "float16")
            b = T.alloc_shared((ROWS, WIDTH), "float16")
            total = T.alloc_fragment((ROWS, ROWS), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(length, ROWS), num_stages=2):
                load(A, B, Table, a, b, bx, k * ROWS, length, page)
                T.gemm(b, a, total, transpose_B=True)
            T.copy(total, Out[bx, :, :])

    return main


@T.macro
def pages_in_one_loop(A, B, Table, a, b, bx, first, length, page):
    for part in T.serial(ROWS // page):
        number = Table[bx, first // page + part]
        T.copy(A[number, :, :], a[part * page : (part + 1) * page, :])
        T.copy(B[number, :, :], b[part * page : (part + 1) * page, :])
    for i, j in T.Parallel(ROWS, WIDTH):
        a[i, j] = T.if_then_else(first + i < length, a[i, j], 0)
        if first + i >= length:
            b[i, j] = 0


@T.macro
def pages_one_by_one(A, B, Table, a, b, bx, first, length, page):
    for Cache, tile in ((A, a), (B, b)):
        for row in (32, 0):
            T.copy(Cache[Table[bx, (first + row) // page], :, :], tile[row : row + page, :])
        for i, j in T.Parallel(ROWS, WIDTH):
            tile[i, j] = T.if_then_else(first + i >= length, 0, tile[i, j])


@T.macro
def elements_under_a_branch(A, B, Table, a, b, bx, first, length, page):
    T.clear(b)
    for i, j in T.Parallel(ROWS, WIDTH):
        at = first + i
        if at < length:
            a[i, j] = A[Table[bx, at // page], at % page, j]
            b[i, j] = B[Table[bx, at // page], at % page, j]
        else:
            a[i, j] = 0


@T.macro
def through_tiles_of_indices(A, B, Table, a, b, bx, first, length, page):
    numbers = T.alloc_shared((ROWS // page,), "int32")
    slots = T.alloc_fragment((ROWS,), "int32")
    T.copy(Table[bx, first // page], numbers)
    for i in T.Parallel(ROWS):
        slots[i] = T.if_then_else(first + i < length, numbers[i // page], -1)
    for Cache, tile in ((A, a), (B, b)):
        for i, j in T.Parallel(ROWS, WIDTH):
            tile[i, j] = Cache[slots[i], i % page, j]


def check(load, page, dtype="float16", schedules=("late",), **more):
    """Pages repeat, two do not exist, and the last one ends in NaN."""
    a, b = integers((2, STORED // page, page, WIDTH), dtype)
    table = np.random.randint(1, len(a), (2, ROWS * TRIPS // page)).astype(np.int32)
    table[:, 1:3], table[:, LENGTH // page :] = (-1, len(a)), 0
    a[0, LENGTH % page :] = b[0, LENGTH % page :] = np.nan
    exists = ((table >= 0) & (table < len(a)))[..., None, None]
    x, y = (np.where(exists, exact(c)[table % len(a)], 0).reshape(2, -1, WIDTH) for c in (a, b))
    x[:, LENGTH:] = y[:, LENGTH:] = 0
    x, y = (each.reshape(2, TRIPS, ROWS, WIDTH) for each in (x, y))
    out, function = blank((2, ROWS, ROWS)), summed(load, page, dtype=dtype)
    kernel = run(function, a, b, table, LENGTH, out, schedules=schedules, **more)
    assert_equal(out, (y @ x.mT).sum(1))
    kernel(a, b, table, 0, out)
    assert_equal(out, np.zeros_like(out))
    return kernel


def assert_only_multiplies(kernel):
    loops = listing.read(sass(kernel)).loops_with(listing.MMA)
    assert loops and not any(loop.count(r"(LDG|LDGSTS)\b") for loop in loops)


@on("sm_80", "sm_90a", "sm_100a")
@pytest.mark.parametrize(
    ("load", "page"),
    [
        (pages_in_one_loop, 16),
        (pages_one_by_one, 32),
        (elements_under_a_branch, 4),
        (through_tiles_of_indices, 1),
    ],
)
def test_a_paged_tile_is_loaded_ahead(load, page, target):
    kernel = check(load, page, schedules=EVERY_SCHEDULE if page == 16 else ("late",))
    assert "LDGSTS" in sass(kernel)
    assert "UTMALDG" in sass(kernel) or page < 16 or target == "sm_80"
    if target != "sm_80":
        assert_only_multiplies(kernel)


@on("sm_90a", "sm_100a")
def test_pages_that_are_converted_on_their_way():
    assert_only_multiplies(check(pages_in_one_loop, 16, "float32"))


@on("sm_90a")
def test_two_warpgroups_that_take_tiles_in_turn_share_the_load_role(monkeypatch):
    monkeypatch.setenv("TILEGEN_SIM_SMS", "1")
    configs = {"tilegen.persistent": True, "tilegen.ping_pong": True}
    assert check(elements_under_a_branch, 8, pass_configs=configs).resources.threads == 384


def product(M, N, K):
    @T.prim_func
    def main(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((K, N), "float16"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(M, 128), threads=256) as (bx, by):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((128, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=3):
                T.copy(A[by * 128, k * 32], a)
                T.copy(B[k * 32, bx * 64], b)
                T.gemm(a, b, total)
            T.copy(total, C[by * 128, bx * 64])

    return main


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize("K", [132, 131])
def test_unaligned_rows_beside_a_tile_that_tma_shares(K, monkeypatch):
    monkeypatch.setenv("TILEGEN_SIM_SMS", "2")
    a, b, c = integers((300, K)), integers((K, 72)), blank((300, 72))
    configs = {"tilegen.persistent": True, "tilegen.cluster": 2}
    kernel = run(product(300, 72, K), a, b, c, pass_configs=configs, schedules=EVERY_SCHEDULE[:2])
    assert_equal(c, exact(a) @ exact(b))
    assert_only_multiplies(kernel)


@on("sm_90a")
def test_a_tile_that_keeps_some_of_its_old_rows_is_not_given_versions():
    @T.macro
    def stale(A, B, Table, a, b, bx, first, length, page):
        T.copy(B[first // page, :, :], b)
        for i, j in T.Parallel(ROWS, WIDTH):
            if i < 40 or first == 0:
                a[i, j] = A[first // page, i, j]

    a, b = integers((2, STORED // ROWS, ROWS, WIDTH))
    out, table = blank((2, ROWS, ROWS)), np.zeros((2, TRIPS), np.int32)
    tilegen.compile(summed(stale, ROWS))(a, b, table, ROWS * TRIPS, out)
    seen = exact(a[:TRIPS])
    seen[:, 40:] = seen[0, 40:]
    assert_equal(out[0], (exact(b[:TRIPS]) @ seen.mT).sum(0))


@on("sm_100a")
@pytest.mark.parametrize("gathers_first", [True, False])
def test_a_pair_shares_the_mmas_of_rows_that_come_by_cp_async(gathers_first):
    """Out = X[Rows] @ W.T, where `count` of the rows are wanted; or else its transpose."""
    tokens, shape = 128, (256, 256)

    @T.prim_func
    def main(
        X: T.Tensor((100, 3, 600), "float16"),
        W: T.Tensor((256, 600), "float16"),
        Rows: T.Tensor((2 * tokens,), "int64"),
        count: T.int32,
        Out: T.Tensor(shape, "float32"),
    ):
        with T.Kernel(2, 2, threads=128) as (bx, by):
            x, w = T.alloc_shared((tokens, 64), "float16"), T.alloc_shared((128, 64), "float16")
            total = T.alloc_fragment((tokens, 128), "float32")
            T.clear(total)
            for k in T.Pipelined(10, num_stages=3):
                for i, j in T.Parallel(tokens, 64):
                    row = Rows[by * tokens + i]
                    value = X[row // 4, row % 4, k * 64 + j]
                    x[i, j] = T.if_then_else(by * tokens + i < count, value, 0)
                T.copy(W[bx * 128, k * 64], w)
                T.gemm(*((x, w) if gathers_first else (w, x)), total, transpose_B=True)
            T.copy(total, Out[by * tokens, bx * 128] if gathers_first else Out[bx * 128, by * 128])

    x, w, rows = (
        integers((100, 3, 600)),
        integers((256, 600)),
        np.random.randint(0, 400, 2 * tokens),
    )
    rows[:5] = -1, 400, 2**34, 9, 9
    wanted = (rows >= 0) & (rows < 400) & (rows % 4 < 3) & (np.arange(len(rows)) < len(rows) - 3)
    expected = np.where(wanted[:, None], exact(x)[rows // 4 % 100, rows % 4 % 3], 0) @ exact(w).T
    arguments = x, w, rows, len(rows) - 3, (out := blank(shape))
    kernel = run(main, *arguments, schedules=EVERY_SCHEDULE, pass_configs={"tilegen.cluster": 2})
    assert_equal(out if gathers_first else out.T, expected)
    code = sass(kernel)
    assert "LDGSTS" in code and "MMA.2CTA" in code


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_the_variant_for_unaligned_rows_costs_the_fast_one_nothing(target):
    m, n, k = T.dynamic("m, n, k")
    kernel = tilegen.compile(matmul.get_tir(m, n, k), target=target)
    assert not kernel.resources.spill_bytes and kernel.schedules[0].prefetch == (target == "sm_80")


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_the_variant_for_sizes_that_tma_cannot_count_does_not_spill(target):
    m, n, k = T.dynamic("m, n, k")
    assert not tilegen.compile(matmul.get_tir(m, 8 * n, 8 * k), target=target).resources.spill_bytes


def test_the_variant_for_unaligned_rows_does_not_spill_at_short_steps():
    function = matmul.get_tir(*T.dynamic("m, n, k"), block_K=32)
    assert not tilegen.compile(function, target="sm_90a").resources.spill_bytes


@T.macro
def scaled_by_their_page(A, B, Table, a, b, bx, first, length, page):
    for Cache, tile in ((A, a), (B, b)):
        for i, j in T.Parallel(ROWS, WIDTH):
            number = Table[bx, (first + i) // page]
            value = (
                T.float32(Cache[number, i % page, j]) * (T.abs(number) + 1) / (T.abs(number) + 1)
            )
            tile[i, j] = T.if_then_else(first + i < length, value, 0)


@pytest.mark.parametrize(
    ("target", "load"),
    [
        ("sm_90a", pages_in_one_loop),
        ("sm_89", elements_under_a_branch),
        ("sm_100a", scaled_by_their_page),
    ],
    indirect=["target"],
)
def test_pages_of_fp8_arrive_as_bytes_and_are_converted_afterwards(target, load):
    code = listing.read(sass(check(load, 32, "float8_e4m3fn")))
    loops = code.loops_with("LDGSTS|UTMALDG")
    assert loops and not any(loop.count(r"STS\b") for loop in loops)


@on("sm_100a")
@pytest.mark.parametrize(("rows", "columns"), [(128, 256), (16, 128)], ids=["wide", "thin"])
def test_tma_gathers_the_rows_that_it_has_time_for(rows, columns, monkeypatch):
    """The wide product keeps its rows for a whole tile. The thin one has new ones in each trip."""
    monkeypatch.setenv("TILEGEN_SIM_SMS", "2")
    is_thin, (m, n, k) = rows == 16, (4 * rows, 256, 3 * 64)
    count, stored = (k, (50, 3, n)) if is_thin else (m, (50, 3, k))

    @T.macro
    def gather(X, Rows, wanted, tile, row, column):
        for i, j in T.Parallel(*tile.shape):
            value = X[Rows[row + i] // 4, Rows[row + i] % 4, column + j]
            tile[i, j] = T.if_then_else(row + i < wanted, value, 0)

    @T.prim_func
    def main(
        X: T.Tensor(stored, "float16"),
        W: T.Tensor((m, k) if is_thin else (k, n), "float16"),
        Rows: T.Tensor((count,), "int64"),
        wanted: T.int32,
        Out: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(n // columns, m // rows, threads=128) as (bx, by):
            a, b = T.alloc_shared((rows, 64), "float16"), T.alloc_shared((64, columns), "float16")
            total = T.alloc_fragment((rows, columns), "float32")
            T.clear(total)
            for step in T.Pipelined(3, num_stages=2):
                if is_thin:
                    T.copy(W[by * rows, step * 64], a)
                    gather(X, Rows, wanted, b, step * 64, bx * columns)
                else:
                    gather(X, Rows, wanted, a, by * rows, step * 64)
                    T.copy(W[step * 64, bx * columns], b)
                T.gemm(a, b, total)
            T.copy(total, Out[by * rows, bx * columns])

    x, w = integers(stored), integers((m, k) if is_thin else (k, n))
    picks = np.random.randint(0, 200, count)
    picks[:5] = -1, 200, 2**34, 9, 9
    is_seen = (picks >= 0) & (picks < 200) & (picks % 4 < 3) & (np.arange(count) < count - 40)
    picked = np.where(is_seen[:, None], exact(x)[picks // 4 % 50, picks % 4 % 3], 0)
    arguments = x, w, picks, count - 40, (out := blank((m, n)))
    options = {"tilegen.persistent": True, "tilegen.cluster": 1 if is_thin else 2}
    kernel = run(main, *arguments, schedules=EVERY_SCHEDULE, pass_configs=options)
    assert_equal(out, exact(w) @ picked if is_thin else picked @ exact(w))
    assert "GATHER4" in sass(kernel) and "LDGSTS" in sass(kernel)
    assert_only_multiplies(kernel)


@on("sm_100a")
def test_pages_that_the_author_keeps_from_tma_go_by_cp_async():
    @T.macro
    def without_tma(A, B, Table, a, b, bx, first, length, page):
        for Cache, tile in ((A, a), (B, b)):
            for part in T.serial(ROWS // page):
                source = Cache[Table[bx, first // page + part], :, :]
                T.copy(source, tile[part * page : (part + 1) * page, :], disable_tma=True)
            for i, j in T.Parallel(ROWS, WIDTH):
                tile[i, j] = T.if_then_else(first + i < length, tile[i, j], 0)

    assert "UTMALDG" not in sass(check(without_tma, 32))


@on("sm_90a")
def test_small_pages_of_rows_that_are_no_whole_lines_meet_in_no_bank():
    case, sizes = CASES["paged-decoding"], {"dim": 96, "page": 2, "tokens": 136}
    _, reports = case.simulate(case.compile("sm_90a", small=True, **sizes), **sizes)
    assert not any(report.bank_conflicts for report in reports)


@on("sm_90a", "sm_100a")
def test_two_products_of_one_gathered_tile_wait_for_one_slot():
    @T.prim_func
    def main(
        X: T.Tensor((90, 320), "float16"),
        W: T.Tensor((2, 64, 320), "float16"),
        Rows: T.Tensor((128,), "int32"),
        Out: T.Tensor((128, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((128, 64), "float16")
            gate, up = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            first, second = (T.alloc_fragment((128, 64), "float32") for _ in range(2))
            T.clear(first)
            T.clear(second)
            for k in T.Pipelined(5, num_stages=2):
                for i, j in T.Parallel(128, 64):
                    x[i, j] = X[Rows[i], k * 64 + j]
                T.copy(W[0, :, k * 64 : k * 64 + 64], gate)
                T.copy(W[1, :, k * 64 : k * 64 + 64], up)
                T.gemm(x, gate, first, transpose_B=True)
                T.gemm(x, up, second, transpose_B=True)
            for i, j in T.Parallel(128, 64):
                Out[i, j] = first[i, j] * second[i, j]

    x, w, rows = integers((90, 320)), integers((2, 64, 320)), integers((128,), "int32", 0, 89)
    kernel = run(main, x, w, rows, out := blank((128, 64)), schedules=EVERY_SCHEDULE)
    assert_equal(out, (exact(x)[rows] @ exact(w).mT).prod(0))
    (loop,) = listing.read(sass(kernel)).loops_with(listing.MMA)
    assert loop.count(r"SYNCS\.PHASECHK") == 1
