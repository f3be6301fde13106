"""Inside a kernel, Python means what it means outside, or the program is refused."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    assert_equal,
    blank,
    execute,
    integers,
    on_gpu,
    right_or_refused,
    run,
)

Words = T.Tensor((128,), "int32")


def words():
    return np.zeros(128, np.int32)


def test_a_named_value_is_evaluated_once_where_it_is_written():
    @T.prim_func
    def named(A: Words, B: Words, Counters: Words):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            before = A[tx]
            A[tx] = -1
            ticket = T.atomic_add(Counters[tx], 1, return_prev=True)
            B[tx] = before + ticket + ticket

    a, b, counters = np.arange(128, dtype=np.int32), words(), words() + 500
    run(named, a, b, counters)
    assert_equal(b, np.arange(128) + 1000)
    assert_equal(counters, 501)


def test_a_second_branch_tests_its_condition_again():
    @T.prim_func
    def twice(B: Words):
        with T.Kernel(1):
            flag = T.alloc_shared((1,), "int32")
            flag[0] = 1
            if flag[0] > 0:
                flag[0] = 0
                B[T.get_thread_binding()] += 1
            if flag[0] > 0:
                B[T.get_thread_binding()] += 10

    b = words()
    run(twice, b)
    assert_equal(b, 1)


def test_the_step_of_a_slice_is_honoured_or_refused():
    a, b = np.arange(128, dtype=np.int32), words()
    with right_or_refused():

        @T.prim_func
        def every_other(A: Words, B: Words):
            with T.Kernel(1):
                T.copy(A[0:128:2], B[0:64])  # refused

        run(every_other, a, b)
        assert_equal(b[:64], a[::2])


def test_the_step_of_a_loop_is_honoured():
    @T.prim_func
    def stepping(B: Words):
        with T.Kernel(1):
            for i in T.unroll(1, 20, 3):
                B[i] = i
            for i in range(60, 40, -7):
                B[i] = i

    b = words()
    run(stepping, b)
    assert b[b != 0].tolist() == sorted([*range(1, 20, 3), *range(60, 40, -7)])


def test_division_rounds_towards_minus_infinity():
    @T.prim_func
    def divided(A: Words, D: Words, B: T.Tensor((6, 128), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(128):
                results = [A[i] // 2, A[i] % 2, A[i] // D[i], A[i] % D[i], (i - 70) // 3, A[i] % -5]
                for row, result in enumerate(results):
                    B[row, i] = result

    a, d = np.arange(-64, 64, dtype=np.int32), np.resize(np.int32([2, -2, 7, -3, 1]), 128)
    b = blank((6, 128), "int32")
    run(divided, a, d, b)
    assert_equal(b, [a // 2, a % 2, a // d, a % d, (np.arange(128) - 70) // 3, a % -5])


def test_a_name_rebound_in_a_branch_is_right_or_refused():
    a, b = integers(128, "int32"), words()
    with right_or_refused():

        @T.prim_func
        def magnitude(A: Words, B: Words):
            with T.Kernel(1):
                x = A[T.get_thread_binding()]
                if x < 0:
                    x = -x  # refused
                B[T.get_thread_binding()] = x  # refused

        run(magnitude, a, b)
        assert_equal(b, np.abs(a))


def test_threads_leave_a_while_loop_at_different_times():
    @T.prim_func
    def collatz(B: Words):
        with T.Kernel(1):
            n = T.alloc_var("int32", init=T.get_thread_binding() + 1)
            halvings = T.alloc_var("int32", init=0)
            while n != 1:
                if n % 2 == 1:
                    n = 3 * n + 1
                    continue
                n //= 2
                halvings += 1
                if halvings == 20:
                    break
            B[T.get_thread_binding()] = halvings

    def count(n):
        return 0 if n == 1 else count(3 * n + 1) if n % 2 else 1 + count(n // 2)

    b = words()
    run(collatz, b)
    assert_equal(b, [min(count(n), 20) for n in range(1, 129)])


def test_chained_comparisons_logic_and_elif():
    def classify(x):
        if 10 <= x < 20:
            return 1
        elif x % 3 == 0 and not x > 90:
            return 2
        elif x == 7 or 100 < x <= 110 != x:
            return 3
        return 4 if x % 2 else 5

    @T.prim_func
    def classified(B: Words):
        with T.Kernel(1):
            for x in T.Parallel(128):
                if 10 <= x < 20:
                    B[x] = 1
                elif x % 3 == 0 and not x > 90:
                    B[x] = 2
                elif x == 7 or 100 < x <= 110 != x:
                    B[x] = 3
                else:
                    B[x] = 4 if x % 2 else 5

    b = words()
    run(classified, b)
    assert_equal(b, [classify(x) for x in range(128)])


def test_macros_take_scalars_by_value_unless_they_are_references():
    @T.macro
    def bump(copy, reference: T.Ref):
        reference += 1
        return copy * 100

    @T.prim_func
    def calling(B: Words):
        with T.Kernel(1):
            x = T.alloc_var("int32", init=T.get_thread_binding())
            hundreds = bump(x, x)
            B[T.get_thread_binding()] = hundreds + x

    b = words()
    run(calling, b)
    assert_equal(b, np.arange(128) * 101 + 1)


def test_local_arrays_are_private_to_each_thread():
    @T.prim_func
    def reversed_rows(A: T.Tensor((64, 8), "float16")):
        with T.Kernel(1, threads=(16, 4)):
            row = T.get_thread_binding(1) * 16 + T.get_thread_binding(0)
            own = T.alloc_local((8,), "float16")
            for j in T.vectorized(8):
                own[j] = A[row, j]
            for j in T.serial(8):
                A[row, j] = own[7 - j]

    a = integers((64, 8), high=999)
    expected = a[:, ::-1].copy()
    run(reversed_rows, a)
    assert_equal(a, expected)


def test_persistent_workers_and_swizzled_grids_visit_each_tile_once():
    Visits = T.Tensor((7, 5), "int32")

    @T.prim_func
    def visiting(Persistent: Visits, Swizzled: Visits):
        with T.Kernel(4) as worker:
            for i, j in T.Persistent([7, 5], 4, worker):
                Persistent[i, j] += 1
        with T.Kernel(7, 5) as (i, j):
            T.use_swizzle(3)
            Swizzled[i, j] += 1

    persistent, swizzled = np.zeros((7, 5), np.int32), np.zeros((7, 5), np.int32)
    run(visiting, persistent, swizzled)
    assert_equal(persistent, 1)
    assert_equal(swizzled, 1)


@pytest.mark.skipif(on_gpu(), reason="a failed assertion ends the process's CUDA context")
def test_a_device_assertion_fires_only_when_it_is_false():
    @T.prim_func
    def checked(A: Words):
        with T.Kernel(1):
            T.device_assert(A[T.get_thread_binding()] >= 0, "a negative count")

    kernel, a = tilegen.compile(checked), words()
    execute(kernel, a)
    a[77] = -1
    with pytest.raises(tilegen.KernelError, match="a negative count"):
        execute(kernel, a)
