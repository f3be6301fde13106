"""More of Python, against Python itself: look-ups, clean-up, side effects, text and built-ins."""

import collections
import contextlib
import copy
import functools
import itertools
import random
import re

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.language.harness import ints, refused, run, trace

TABLE = {3: 10, 4: 20}
LOG, SEEN, CACHE = [], [], {}
TOTAL = 0


class Cursor:
    at = 0

    def advance(self):
        self.at += 1
        return self.at

    @functools.cached_property
    def width(self):
        return 2


def squared(n):
    if n not in CACHE:
        CACHE[n] = n * n
    return CACHE[n]


def remember(x):
    SEEN.append(x)


@contextlib.contextmanager
def counted(A):
    yield
    A[5] += 1


def membership(A):
    A[0] = (A[2] in TABLE) + 2 * (A[1] in TABLE) + 4 * (A[4] * 4 in TABLE.values())
    A[1] = (A[2] in np.array([[9, 3]])) + 2 * (A[3] in collections.deque([-7]))
    A[4] = (A[2] in {A[5], A[4] - 2}) + 2 * (A[5] not in frozenset({6}))
    A[5] = (A[3] in range(-10, 10**9, 3)) + 2 * (A[2] in range(9, 0, -4)) + 4 * (A[2] in range(0))


def identity(A):
    big = A[2] > 2
    A[0] = (big is True) + 2 * (big is False) + 4 * (A[0] is True) + 8 * (A[1] is not None)


def short_circuits(A):
    def bump(by):
        A[5] += by
        return A[5] > 7

    A[0] = any(bump(k) for k in (1, 2, 3))
    A[1] = all(A[2] // d > 0 for d in (1, 4, 0) if d or A[2] is None)
    A[2] = any(k == 2 or A[4] < 0 for k in itertools.count())


def builtins(A):
    A[0], A[1] = divmod(17, A[3])
    A[2] = round(A[4] * 0.5) + round(A[3] * 0.5) + max([A[5], 2], default=0) + sum([A[3], A[4]])


cached_square, larger = functools.cache(lambda n: n * n), max


def indirect_calls(A):
    A[0], A[1] = cached_square(A[2]) + cached_square(A[4]), larger(A[3], cached_square(2))


def negative_exponents(A):
    A[0] = 64 * 2 ** -A[2] + 27 * (A[2] ** -1 > 0.25)
    for head in range(3):
        A[1] += 512 * 2 ** (-8 * (head + 1) // 3)


def clean_up_without_a_jump(A):
    for i in range(3):
        try:
            for j in range(4):
                if j > i:
                    break
                A[0] += 1
        finally:
            A[1] += 1
        with contextlib.nullcontext(), contextlib.suppress(KeyError):
            if i == 1:
                continue
            A[2] += TABLE[7]
        with counted(A):
            pass


def python_exceptions(A):
    try:
        step = TABLE[9]
    except KeyError as error:
        step = error.args[0]
    else:
        step = 0
    A[0] += step


def harmless_effects(A):
    cursor = Cursor()
    for i in range(3):
        LOG.append("traced")
        own = Cursor()
        A[own.advance()] += squared(7) + cursor.width * i
    A[0] = cursor.advance() + squared(7)


def generators(A):
    def evens():
        for i in range(6):
            if i % 2 == 0:
                yield i

    for i in evens():
        A[0] += A[i + 1]


def patterns(A):
    match (A[0], 2):
        case (first, n) if n > 1:
            A[1] = first + n
    match {"k": A[2]}:
        case {"k": value, **rest}:
            A[2] = value * 2 + len(rest)


def slices_of_slices(A):
    for i in range(2):
        A[0] += A[1:5][-1 - i] * (i + 1)
    A[1] = A[2:4][0:9][-1]


def targets_in_order(A):
    i = 0
    i = A[i] = 2
    i, A[i], *rest = 4, 9, A[1]
    A[0] = copy.deepcopy(rest)[0]


def walrus(A):
    A[0] = sum([(last := A[k] * 2) for k in (1, 2)]) + last


@pytest.mark.parametrize(
    "body",
    [
        *(
            membership,
            identity,
            short_circuits,
            builtins,
            indirect_calls,
            negative_exponents,
            targets_in_order,
            clean_up_without_a_jump,
        ),
        *(python_exceptions, harmless_effects, generators, patterns, slices_of_slices, walrus),
    ],
)
def test_same_as_python(body):
    expected = [1, 2, 3, -7, 5, 6]
    run(actual := ints(*expected), threads=1)(body)
    body(expected)
    assert actual.tolist() == expected


def test_floats_follow_python_at_the_edges():
    def body(A, B):
        for k in list(range(len(A) // 2)):
            a, b = A[2 * k], A[2 * k + 1]
            B[4 * k], B[4 * k + 1], B[4 * k + 2], B[4 * k + 3] = max(a, b), min(a, b), a % b, a // b

    edges = [np.nan, np.inf, -np.inf, 4.0, -2.0, 0.75]
    A = np.array([*itertools.product([*edges, 0.0, -0.0], edges)], np.float32).ravel()
    run(A, B := np.zeros(2 * len(A), np.float32), threads=1)(body)
    body(A.tolist(), expected := [0.0] * len(B))
    assert list(map(repr, B.tolist())) == list(map(repr, expected))


def test_int_of_a_byte_does_not_wrap():
    @run(np.array([200], np.uint8), B := ints(0), threads=1)
    def _(A, B):
        B[0] = int(A[0]) + int(A[0])

    assert B[0] == 400


def test_a_typed_constant_is_its_number():
    @run(A := ints(0, 0))
    def _(A):
        A[0], A[1] = TABLE.get(T.int32(3), -1), len(f"{T.int32(100)}")

    assert A.tolist() == [10, 3]


def test_values_formatted_for_printing(capfd):
    @T.prim_func
    def main(A: T.Tensor((2,), T.int32)):
        with T.Kernel(1, threads=1):
            for i in range(2):
                T.print(f"<{i}: {A[i]}>")
            T.print("last", A[1])

    tilegen.compile(main)(ints(7, 8))
    assert re.findall(r"<.*>|last.*(?=: 8)", capfd.readouterr().out)[:2] == ["<0: 7>", "<1: 8>"]


def looked_up(A):
    A[0] = TABLE.get(A[1], -1)  # here


def counted_distinct(A):
    A[0] = len({A[1], A[2]})  # here


def pair_in_a_set(A):
    pairs = {(1, 2)}
    A[0] = (A[0], A[1]) in pairs  # here


def refusal_swallowed(A):
    try:
        A[0] = [5, 6][A[1]]  # here
    except Exception:
        A[0] = 0


def compared_by_identity(A):
    A[0] = A[1] is A[2]  # here


def compared_with_an_array(A):
    A[0] = A[1] == np.array(2)  # here


def tile_compared(A):
    if A == 0:  # here
        A[0] = 1


def slice_tested(A):
    if A[0:1]:  # here
        A[0] = 1


def outside_a_slice(A):
    A[0] = A[0:2][3]  # here


def matched_truth(A):
    match A[0] > 0:  # here
        case True:
            A[1] = 1


def made_text(A):
    for i in range(2):
        A[i] = {"w1": 1}.get(f"w{i}", 0)  # here


def digits(A):
    A[0] = len(str(A[1]))  # here


def skipped_finally(A):
    for i in range(3):
        try:
            break  # here
        finally:
            A[i] += 1


def skipped_exit(A):
    while A[0] < 9:
        with counted(A):
            if A[1]:
                break  # here


def caught_division(A):
    try:  # here
        A[0] = A[1] // A[2]
    except ArithmeticError:
        A[0] = 0


def caught_index(A):
    with contextlib.suppress(IndexError):  # here
        A[0] = A[A[1]]


def caught_outside(A):
    try:  # here
        if A[0]:
            A[1] = TABLE[0]
    except KeyError:
        A[1] = 0


def method_in_a_loop(A):
    cursor = Cursor()
    for i in range(3):
        A[i] = cursor.advance()  # here


def method_in_a_branch(A):
    cursor = Cursor()
    if A[0]:
        cursor.advance()  # here
    A[1] = cursor.at


def changed_by_an_alias(A):
    rows = [[], []]
    if A[0]:
        row = rows[0]  # here
        row += [1]
    A[1] = len(rows[0])


def changed_by_a_helper(A):
    if A[0]:
        remember(1)  # here
    A[1] = len(SEEN)


def global_assigned(A):
    global TOTAL
    for _ in range(3):
        TOTAL += 1  # here


def iterator_advanced(A):
    sides = itertools.cycle((0, 1))
    for i in range(3):
        A[i] = next(sides)  # here


def random_numbers(A):
    for i in range(3):
        A[i] = random.randrange(9)  # here


def default_changed(A):
    def count(seen=[]):  # noqa: B006
        seen.append(1)
        return len(seen)

    for i in range(3):
        A[i] = count()  # here


def changed_by_a_view(A):
    whole = np.zeros(2)
    part = whole[:1]
    if A[0]:
        part.fill(1)  # here
    A[1] = whole[0]


def given_to_numpy(A):
    A[0] = np.max([A[1], A[2]])  # here


def deleted(A):
    table = dict(TABLE)
    if A[0]:
        del table[3]  # here


def defined_in_a_branch(A):
    def f():
        return 1

    if A[0]:

        def f():  # here
            return 2

    A[1] = f()


def carried_past_an_equal_value(A):
    z = 0
    for i in range(3):
        A[i] = z
        z = 0
        z = 1  # here


def signed_zero(A):
    z = 0.0
    if A[0]:
        z = -0.0  # here
    A[1] = z


def walrus_in_a_branch(A):
    if A[0]:
        [(z := k) for k in (1,)]
    else:
        [(z := k) for k in (2,)]  # here
    A[1] = z


def generator_summed(A):
    def ones():
        for _ in range(3):
            yield 1  # here

    A[0] = sum(ones())


@pytest.mark.parametrize(
    ("body", "words"),
    [
        *((body, "key of a dict") for body in (looked_up, counted_distinct, pair_in_a_set)),
        (refusal_swallowed, "an integer"),
        (compared_by_identity, "=="),
        (compared_with_an_array, "a number"),
        *((body, "is a tile") for body in (tile_compared, slice_tested)),
        (outside_a_slice, "outside"),
        (matched_truth, "`match`"),
        *((body, "text") for body in (made_text, digits)),
        *((body, "clean-up") for body in (skipped_finally, skipped_exit)),
        *((body, "no exceptions") for body in (caught_division, caught_index)),
        (caught_outside, "is caught"),
        *((body, "next trip") for body in (method_in_a_loop, iterator_advanced, random_numbers)),
        *((body, "once") for body in (method_in_a_branch, changed_by_an_alias, deleted)),
        *((body, "once") for body in (changed_by_a_helper, global_assigned, generator_summed)),
        *((body, "once") for body in (default_changed, changed_by_a_view)),
        (given_to_numpy, "True or False"),
        (defined_in_a_branch, "`f`"),
        *((body, "`z`") for body in (carried_past_an_equal_value, signed_zero, walrus_in_a_branch)),
    ],
)
def test_refused_where_python_would_differ(body, words):
    with refused(words):
        trace(body, ints(1, 2, 3, 4, 5, 6))
