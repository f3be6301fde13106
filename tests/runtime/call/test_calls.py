"""What calls compute. These run on a GPU where there is one."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import tilegen
from tests.runtime import programs
from tilegen.hardware.targets import find_target
from tilegen.runtime.program import ScalarParameter, TensorParameter

pytestmark = pytest.mark.numeric

X = np.arange(70, dtype=np.float32)
MATRIX = np.arange(96, dtype=np.float32).reshape(8, 12)


@pytest.fixture
def hopper(native):
    if not find_target(native).has_tma:
        pytest.skip(f"{native} has neither TMA nor clusters")
    return native


def test_one_kernel_serves_every_size_and_scalar(native):
    kernel = programs.axpy(native)
    for size, a in [(70, 2), (1, 0.5), (0, 1.0), (70, np.float16(-3))]:
        y = np.ones(size, np.float32)
        assert kernel(X[:size], y, a) is None
        np.testing.assert_array_equal(y, 1 + a * X[:size])


def test_steps_run_in_order_on_freshly_zeroed_memory(native):
    kernel = programs.sixfold(native)
    first, second = kernel(X), kernel(-X)
    np.testing.assert_array_equal([first, second], [6 * X, -6 * X])


@pytest.mark.parametrize(
    "view",
    [MATRIX.T, MATRIX[1:, 3:8], MATRIX[::2, ::3], np.broadcast_to(X[:5], (3, 5)), MATRIX[:0]],
    ids=["transposed", "sliced", "stepped", "broadcast", "empty"],
)
def test_strided_views_are_read_and_written_by_stride(native, view):
    rows, columns = view.shape
    frame = np.full((rows + 2, columns + 2), np.nan, np.float32)
    programs.copy2d(native)(view, frame[1:-1, 1:-1])
    np.testing.assert_array_equal(frame, np.pad(view, 1, constant_values=np.nan))
    np.testing.assert_array_equal(programs.copy2d(native, outputs=(1,))(view), view)


def test_disjoint_views_of_one_array_are_not_an_overlap(native):
    whole = MATRIX.copy()
    programs.copy2d(native)(whole[:, :6], whole[:, 6:])
    np.testing.assert_array_equal(whole, np.tile(MATRIX[:, :6], 2))


@pytest.mark.parametrize(
    ("name", "stored", "bits"),
    [
        ("bfloat16", ml_dtypes.bfloat16, 16),
        ("float8_e4m3fn", ml_dtypes.float8_e4m3fn, 8),
        ("float6_e2m3fn", ml_dtypes.float6_e2m3fn, 8),
        ("float4_e2m1fn", np.uint8, 4),
        ("bool", np.bool_, 8),
    ],
)
def test_narrow_dtypes_come_back_as_they_went_in(native, name, stored, bits):
    x = (MATRIX % 7).astype(stored)
    y = programs.identity(name, bits, native)(x)
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())


def test_formulas_mean_what_python_means(native):
    a, b = -7, 2
    cases = {
        ("//", "a", "b"): a // b,
        ("%", "a", "b"): a % b,
        ("+", "a", "b", 10): a + b + 10,
        ("-", ("-", "a"), "b"): -a - b,
        ("*", "a", 2**33): a * 2**33,
        ("min", "a", ("max", "b", 5), 0): min(a, max(b, 5), 0),
        ("|", ("<<", "b", 4), ("&", (">>", "a", 1), 7)): b << 4 | a >> 1 & 7,
        ("^", ("~", "a"), "b"): ~a ^ b,
        ("and", ("<", "a", "b"), ("<=", "b", 2), (">", "b", "a"), (">=", "b", 2), "b"): 1,
        ("or", ("==", "a", "b"), ("not", ("!=", "a", "b"))): 0,
        ("select", ("==", "b", 2), 5, ("//", 1, 0)): 5,
        ("and", 0, ("//", 1, 0)): 0,
    }
    scalars = [ScalarParameter(name, "int32") for name in "ab"]
    assert programs.evaluator(list(cases), scalars, native)(a, b).tolist() == list(cases.values())


def test_a_size_is_found_from_an_offset_or_scaled_dimension(native):
    shape = (("+", "batch", 1), ("*", 2, ("-", "half", "batch")))
    kernel = programs.evaluator(["batch", "half"], [TensorParameter("x", "float32", shape)], native)
    assert kernel(MATRIX).tolist() == [7, 13]


def test_only_steps_whose_condition_holds_are_run_and_the_rest_stays_poisoned(native):
    y = TensorParameter("y", "int64", (2,), written=True)
    steps = [
        programs.step("put", "y", (rest, "int32"), ("n", "int64"), threads=1, condition=condition)
        for rest, condition in enumerate([("not", ("%", "n", 2)), ("%", "n", 2)])
    ]
    kernel = programs.kernel("f", [ScalarParameter("n", "int64"), y], steps, native, outputs=(1,))
    assert [kernel(4).tolist(), kernel(5).tolist()] == [[4, -1], [-1, 5]]


def test_several_outputs_come_back_in_the_order_asked_for(native):
    parameters = [TensorParameter(name, "int64", (), written=True) for name in "ab"]
    steps = [programs.step("put", n, (0, "int32"), (ord(n), "int64"), threads=1) for n in "ab"]
    assert programs.kernel("f", parameters, steps, native, outputs=(1, 0))() == [98, 97]


def test_all_the_shared_memory_of_the_target_can_be_used(native):
    kernel = programs.reverse(find_target(native).shared_bytes, native)
    np.testing.assert_array_equal(kernel(X[:32]), X[31::-1])


def test_a_cooperative_launch(native):
    kernel = programs.reverse(128, native, cooperative=True)
    np.testing.assert_array_equal(kernel(X[:32]), X[31::-1])


def test_clusters(hopper):
    np.testing.assert_array_equal(programs.ranks(8, 4, hopper)(), np.arange(8) % 4)


@pytest.mark.parametrize(
    "x",
    [MATRIX, MATRIX[:3, :5], X[:7].reshape(1, 7), MATRIX[:0], MATRIX[:, :0]],
    ids=["whole", "ragged", "one odd row", "no rows", "no columns"],
)
def test_tensor_maps_fill_with_zeros(hopper, x):
    np.testing.assert_array_equal(programs.tile(hopper)(x), np.pad(x, (0, 8))[:4, :8])


def test_check_reports_on_each_launch_and_changes_no_argument(native):
    x, y = np.ones(64, np.float32), np.ones(64, np.float32)
    (report,) = programs.axpy(native).check(x, y, 2.0, completion="eager")
    assert report.total.global_bytes == 3 * x.nbytes
    assert (y == 1).all()
    assert len(programs.sixfold(native).check(x)) == 2


def test_the_simulator_calls_arguments_and_shared_buffers_by_name(native):
    y = TensorParameter("result", "int64", (1,), written=True)
    stray = programs.step("put", "result", (1, "int32"), (0, "int64"), threads=1)
    with pytest.raises(tilegen.KernelError, match="of result"):
        programs.kernel("stray", [y], [stray], native).check(np.zeros(1, np.int64))
    racy = programs.reverse(128, native, threads=(32, 2, 1), shared_buffers=(("staged", 0, 128),))
    ptx = racy.ptx.replace("bar.sync", "// ")
    with pytest.raises(tilegen.KernelError, match="of staged"):
        tilegen.Kernel(dataclasses.replace(racy.program, ptx=ptx)).check(np.ones(32, np.float32))


def test_workspaces_and_grids_may_follow_the_multiprocessor_count(native, monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    monkeypatch.setenv("TILEGEN_SIM_SMS", "5")
    partial = TensorParameter("partial", "int64", (("*", "#sms", 2),), written=True)
    put = programs.step("put", "partial", (0, "int32"), (0, "int64"), grid=("#sms", 1, 1))
    (launch,) = programs.kernel("k", [], [put], native, workspaces=(partial,)).bind()
    assert (launch.grid, launch.args[0].shape) == ((5, 1, 1), (10,))
