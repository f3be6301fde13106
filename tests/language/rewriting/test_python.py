"""A kernel's scalar code does what Python does with the same text, or is refused."""

import numpy as np
import pytest

import tilegen.language as T
from tests.language.harness import ints, refused, run, trace


def snapshots(A):
    old = A[0]
    held = [A[1], {"key": A[2] + 1}]
    A[0], A[1], A[2] = 100, 200, 300
    A[3], A[4], A[5] = old, held[0], held[1]["key"]


def swaps(A):
    A[0], A[1] = A[1], A[0]
    a, b = A[2], A[3]
    a, b = b, a + b
    A[2], A[3] = a, b


def value_held_across_a_loop(A):
    held = (A[0] * 2,)
    for i in range(3):
        A[0] += held[0] + i


def helper_result_outlives_its_source(A):
    def doubled():
        return A[0] * 2

    def overwrite():
        A[0] = 9
        return A[0]

    A[1] = doubled() + overwrite()


def repeated_test(A):
    if A[0] > 0:
        A[0] = 0
        A[1] += 1
    if A[0] > 0:
        A[1] += 10


def rounding_down(A):
    A[0], A[1], A[2] = A[3] // 2, A[3] % 2, A[0] % A[3]
    A[4], A[5] = divmod(A[3], A[5])


def steps(A):
    for i in range(1, 20, 3):
        A[0] += i
    for i in range(A[5], -4, -2):
        A[1] += i * i
    for i in range(9, A[3], A[3] + 2):
        A[2] += i
    for i in range(5, A[3]):
        A[4] += i


def bounds_are_read_once(A):
    for i in range(A[1], A[5]):
        A[1] += i
        A[5] -= 1


def jumps(A):
    for i in range(10):
        if i % 2:
            continue
        if i > A[5]:
            break
        A[0] += i
    for i in [1, 2, 3]:
        if i == 3:
            break
        A[1] += i


def while_loops(A):
    while A[0] < 40:
        A[0] *= 2
    while (doubled := A[1] * 2) < 50:
        A[1] = doubled + 1
    while True:
        A[2] += 5
        if A[2] > 20:
            break
    n = 1
    while n < 8:
        A[4] += n
        n *= 2


def logic(A):
    A[0] = 1 if 0 < A[1] <= 2 < A[2] else 2
    A[1] = A[3] < 0 and not A[4] > 9 or A[5] == 0  # noqa: RUF021
    A[2] = (A[4] - 5) or 77
    A[3] = A[5] and A[3]
    A[4] = A[5] in (1, 6) and A[0] not in [3, 4]
    A[5] = max(A[0], A[3], -2) + min([A[2], 9]) + abs(A[3]) + int(any(A[i] < 0 for i in (2, 3)))


def effects_in_a_lazy_operand(A):
    def bump():
        A[5] += 1
        return A[5]

    A[0] = bump() if A[3] > 0 else 3
    A[1] = bump() if A[3] < 0 else 3
    A[2] = A[3] > 0 and bump() > 0


def sides_see_the_old_name(A):
    x = 1
    if A[3] > 0:
        x = A[0] + 2
        A[1] = x
    elif A[3] > -100:
        A[1] = x
    else:
        x = 4
        A[1] = x


def negative_indices(A):
    A[-1] = A[-3]
    for i in range(2):
        A[i] = A[-1 - i]


def bits_and_powers(A):
    A[0] = (A[1] << 3 | A[2]) ^ ~A[4] & 0xF0
    A[1] = A[3] >> 1
    A[2] = A[2] ** 3 + 2 ** A[4]


@pytest.mark.parametrize(
    "body",
    [
        snapshots,
        swaps,
        value_held_across_a_loop,
        helper_result_outlives_its_source,
        repeated_test,
        rounding_down,
        steps,
        bounds_are_read_once,
        jumps,
        while_loops,
        logic,
        effects_in_a_lazy_operand,
        sides_see_the_old_name,
        negative_indices,
        bits_and_powers,
    ],
)
def test_same_as_python(body):
    expected = [1, 2, 3, -7, 5, 6]
    actual = ints(*expected)
    body(expected)
    run(actual, threads=1)(body)
    assert actual.tolist() == expected


def test_floats_are_not_simplified():
    A = np.array([np.inf, np.nan, 0.0, -0.0, -7.5, 2.0], np.float32)
    B = np.zeros(7, np.float32)

    @run(A, B)
    def _(A, B):
        B[0], B[1], B[2], B[3] = A[0] * 0.0, A[1] - A[1], -A[2], A[3] + 0.0
        B[4], B[5], B[6] = A[4] // A[5], A[4] % A[5], T.max(A[1], 3)

    assert np.isnan(B[:2]).all() and np.signbit(B[2:4]).tolist() == [True, False]
    assert B[4:].tolist() == [-7.5 // 2, -7.5 % 2, 3]


def test_mixed_types():
    A, H, B = np.array([200, 3], np.uint8), np.array([0.5], np.float16), np.zeros(7, np.float64)

    @run(A, H, B)
    def _(A, H, B):
        B[0], B[1], B[2] = A[0] + 100, (A[1] & 15) - 8, 1 << A[1] + A[1] + A[1]
        B[3], B[4] = H[0] * 1e6, T.uint32(1) * A[1] > -1
        B[5], B[6] = A[1] * 2**40, T.reinterpret(H[0], T.uint16)

    assert B.tolist() == [300, -5, 512, 5e5, 1, 3 * 2**40, 0x3800]


def test_variables_and_references():
    A = ints(3, 0, 0, 0, 0)

    @T.macro
    def grow(by_value, by_reference: T.Ref):
        by_value += 1
        by_reference += by_value
        return by_value

    @run(A, threads=1)
    def _(A):
        total, other = T.alloc_var(T.int32, 10), T.alloc_var(T.int32)
        before = total
        for i in range(A[0]):
            fresh = T.alloc_var(T.int32)
            fresh += i
            total += fresh
        total, other = other, total
        A[1] = grow(other, total) + grow(1, A[2])
        A[3], A[4] = before, total * 100 + other

    assert A.tolist() == [3, 16, 2, 10, 1413]


def test_a_recurrence_in_a_plain_function_stays_small():
    A = np.array([3], np.uint32)

    @run(A, threads=1)
    def _(A):
        A[0] = squared_often(A[0])

    assert A[0] == pow(3, 2**60, 2**32)


def squared_often(x):
    for _ in range(60):
        x = x * x
    return x


def constant_rebound(A):
    z = 0
    if A[0] < 5:
        z = 1  # here
    A[1] = z


def set_in_both_sides(A):
    if A[0] < 5:  # noqa: SIM108
        z = 1
    else:
        z = 2  # here
    A[1] = z


def carried(A):
    z = 0
    for _ in range(2):
        A[z] = 1
        z += 2  # here


def accumulated(A):
    z = A[0]
    for i in range(4):
        z = z + A[i]  # here


def index_after_its_loop(A):
    for z in range(4):  # here
        A[z] = 0
    A[0] = z


def list_changed(A):
    z = []
    for i in range(4):
        z.append(A[i])  # here


def list_indexed(A):
    for z in range(2):
        A[z] = [5, 6][z]  # here


def early_return(A):
    if A[0]:
        return  # here
    A[1] = 1


def unrolled_break(A):
    for i in [0, 1]:
        if A[i]:
            break  # here


def parallel_break(A):
    for i in T.Parallel(4):
        if A[i]:
            break  # here


def plain_branch(x):
    return 1 if x > 0 else 2  # here


def endless(A):
    while True:  # here
        A[0] += 1


def true_division(A):
    A[0] = A[1] / 2  # here


def misspelt(A):
    T.fil(A, 0)  # here


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (constant_rebound, ["`z`", "T.alloc_var"]),
        (set_in_both_sides, ["`z`"]),
        (carried, ["`z`", "next trip"]),
        (accumulated, ["`z`", "T.alloc_var"]),
        (index_after_its_loop, ["`z`"]),
        (list_changed, ["`z`", "T.alloc_local"]),
        (list_indexed, ["an integer", "run time"]),
        (early_return, ["return"]),
        (unrolled_break, ["unrolled"]),
        (parallel_break, ["T.Parallel"]),
        (endless, ["never ends"]),
        (true_division, ["//"]),
        (misspelt, ["fil"]),
    ],
)
def test_refused_where_python_would_differ(body, words):
    with refused(*words):
        trace(body, ints(1, 2, 3, 4))


def test_a_plain_function_cannot_branch():
    def body(A):
        A[0] = plain_branch(A[1])

    with refused("@T.macro"):
        trace(body, ints(1, 2))
