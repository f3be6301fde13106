"""Arguments that are not what the kernel takes are refused by name, before anything is written."""

import ml_dtypes
import numpy as np
import pytest

from tests.runtime import programs
from tilegen import ArgumentError, CompileError, sim
from tilegen.runtime import default_target
from tilegen.runtime.program import ScalarParameter, TensorParameter

X = np.arange(64, dtype=np.float32)
MATRIX = X.reshape(8, 8)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda y: (X, y), r"takes 3 arguments \(x, y, a\), not 2"),
        (lambda y: (X.tolist(), y, 1), "argument x: it is a list, not an array"),
        (lambda y: (None, y, 1), "argument x: it is None"),
        (lambda y: (X.astype("f8"), y, 1), "argument x: its dtype is float64, but .* float32"),
        (lambda y: (X.astype(">f4"), y, 1), "argument x: its dtype is >f4"),
        (lambda y: (MATRIX, y, 1), r"argument x: its shape \(8, 8\) has rank 2"),
        (lambda y: (X[:60], y, 1), r"argument y: its shape is \(64,\).*n is 60, from x.shape\[0\]"),
        (lambda y: (X[::2], y[:32], 1), r"argument x: its strides are \(2,\).*contiguous copy"),
        (lambda y: (X[::-1], y, 1), "argument x: .* negative"),
        (lambda y: (np.broadcast_to(X[0], 64), y, 1), r"argument x: its strides are \(0,\)"),
        (lambda y: (np.zeros(64, "f4,u1")["f0"], y, 1), "argument x: .* not whole 4-byte"),
        (lambda y: (X[1:], y[:63], 1), "argument x: its address is 4 bytes past a multiple of 16"),
        (lambda y: (X, read_only(y), 1), "argument y: it is read-only"),
        (lambda y: (X, OnlyDLPack(read_only(y)), 1), "argument y: it is read-only"),
        (lambda y: (y, y, 1), "argument y: the kernel writes it, and it overlaps x"),
        (lambda y: (y[:32], y[28:60], 1), "argument y: .* overlaps x"),
        (lambda y: (X, y, "1"), "argument a: it is a str"),
        (lambda y: (X, y, X), "argument a: it is a ndarray"),
        (lambda y: (X, y, 1e60), r"argument a: 1e\+60 does not fit float32"),
        (lambda y: (X, y, 10**400), "argument a: it cannot be a float32"),
    ],
)
def test_bad_arguments(arguments, message):
    kernel, y = programs.axpy(), np.ones(64, np.float32)
    # Once a good call has filled the caches, they must not let a bad one through.
    kernel.bind(X, y, 1)
    with pytest.raises(ArgumentError, match=f"(?s){message}"):
        kernel(*arguments(y))
    assert (y == 1).all()


def test_passing_an_output_is_explained():
    with pytest.raises(ArgumentError, match="Leave out y"):
        programs.sixfold()(X, X.copy())


def test_a_written_tensor_may_not_overlap_itself():
    y = np.lib.stride_tricks.as_strided(X.copy(), (8, 8), (16, 4))
    with pytest.raises(ArgumentError, match=r"argument y: .* its elements share memory"):
        programs.copy2d()(MATRIX, y)


def test_a_declared_stride_is_checked():
    with pytest.raises(ArgumentError, match=r"argument y: .*\(1, 8\) elements.*\(ym, 1\)"):
        programs.copy2d()(MATRIX, MATRIX.copy().T)


@pytest.mark.parametrize(
    ("shape", "strides"), [((1, 8), (12, 4)), ((8, 1), (4, -28)), ((8, 0), (3, 5))]
)
def test_strides_that_are_never_used_do_not_matter(shape, strides):
    x = np.lib.stride_tricks.as_strided(X, shape, strides)
    np.testing.assert_array_equal(programs.identity("float32", 32)(x), x)


def test_an_unused_stride_meets_a_fast_paths_requirement():
    requirements = ((("==", ("%", "xm", 8), 0), "rows must be 32 bytes apart"),)
    kernel = programs.copy2d(outputs=(1,), requirements=requirements)
    np.testing.assert_array_equal(kernel(X[:7].reshape(1, 7)), [X[:7]])
    with pytest.raises(ArgumentError, match=r"(?s)32 bytes apart.*xm is 7, from x.strides\[0\]"):
        kernel(X[:14].reshape(2, 7))


def test_rows_that_tma_cannot_address_are_refused():
    with pytest.raises(ArgumentError, match=r"(?s)argument x cannot be moved by TMA.*of 16 bytes"):
        programs.tile()(X[:14].reshape(2, 7))


def test_float4_must_be_packed():
    kernel = programs.identity("float4_e2m1fn", 4)
    with pytest.raises(ArgumentError, match="Pack two to a byte"):
        kernel(np.zeros((2, 8), ml_dtypes.float4_e2m1fn))
    with pytest.raises(ArgumentError, match="Packed rows must be contiguous"):
        kernel(np.zeros((2, 8), np.int8).T)


@pytest.mark.parametrize(
    ("value", "message"),
    [(1.0, "it is a float"), (128, "128 does not fit int8"), (0, "cannot compute 8 // n")],
)
def test_bad_integers(value, message):
    with pytest.raises(ArgumentError, match=message):
        programs.evaluator([("//", 8, "n")], [ScalarParameter("n", "int8")])(value)


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (programs.step("put", "y", ("n", "int32"), (0, "int64")), "does not fit int32"),
        (programs.step("put", "y", grid=(1, "n", 1)), r"the grid would be \(1, 2147483648, 1\)"),
        (programs.step("put", "y", grid=(3, 1, 1), cluster=(2, 1, 1)), "whole number of clusters"),
        (programs.step("put", "y", grid=("k", 1, 1)), "no argument gives a value to k"),
    ],
)
def test_a_late_step_that_cannot_run_stops_the_early_ones(late, message):
    parameters = [TensorParameter("y", "int64", (1,), written=True), ScalarParameter("n", "int64")]
    early = programs.step("put", "y", (0, "int32"), (1, "int64"), threads=1)
    y = np.zeros(1, np.int64)
    with pytest.raises(ArgumentError, match=message):
        programs.kernel("f", parameters, [early, late])(y, 2**31)
    assert y == 0


def test_an_output_cannot_have_a_negative_size():
    parameters = [ScalarParameter("n", "int32"), programs.vector("y")]
    with pytest.raises(ArgumentError, match=r"(?s)y would have shape \(-1,\).*from argument n"):
        programs.kernel("f", parameters, [], outputs=(1,))(-1)


def test_any_dlpack_array_is_used_in_place():
    y = np.ones(64, np.float32)
    programs.axpy()(OnlyDLPack(X), OnlyDLPack(y), 2)
    np.testing.assert_array_equal(y, 1 + 2 * X)
    np.testing.assert_array_equal(programs.copy2d(outputs=(1,))(OnlyDLPack(MATRIX.T)), MATRIX.T)
    scalar = programs.evaluator([3], [TensorParameter("x", "float32", ())])
    assert scalar(OnlyDLPack(np.array(1, np.float32))) == [3]


def test_outputs_go_to_the_library_of_the_inputs():
    class Library(OnlyDLPack):
        def __array_namespace__(self):
            return Library

        @staticmethod
        def from_dlpack(array):
            return Library(np.from_dlpack(array))

    result = programs.sixfold()(Library(X))
    assert isinstance(result, Library)
    np.testing.assert_array_equal(np.from_dlpack(result), 6 * X)


def test_bind_gives_launches_without_running_them():
    y = np.ones(64, np.float32)
    (launch,) = programs.axpy().bind(X, y, 2)
    assert (launch.grid, launch.block) == ((2, 1, 1), (32, 1, 1))
    assert (y == 1).all()
    sim.run(launch)
    np.testing.assert_array_equal(y, 1 + 2 * X)


def test_the_environment_is_read_and_checked(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    monkeypatch.setenv("TILEGEN_TARGET", "sm_100")
    assert default_target().name == "sm_100a"
    kernel = programs.sm_count()
    monkeypatch.setenv("TILEGEN_SIM_SMS", "3")
    assert kernel() == [3]
    monkeypatch.delenv("TILEGEN_SIM_SMS")
    assert kernel() == [132]
    for name in ("TILEGEN_SIM_SMS", "TILEGEN_BACKEND", "TILEGEN_TARGET"):
        monkeypatch.setenv(name, "many")
        with pytest.raises((ArgumentError, CompileError), match=f"{name}.* 'many'"):
            default_target()
            kernel()
