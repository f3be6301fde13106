"""PyTorch's tensors, on the CPU and, where there is one, on a GPU."""

import pytest

from tests.runtime import programs
from tests.runtime.call.test_arguments import OnlyDLPack
from tilegen import ArgumentError, Graph
from tilegen.runtime.call.arrays import view_of

pytestmark = [pytest.mark.torch, pytest.mark.numeric]


def test_tensors_are_written_in_place_and_outputs_are_tensors(torch, device, native):
    x, y = torch.arange(70.0, device=device, requires_grad=True), torch.ones(70, device=device)
    programs.axpy(native)(x, y, torch.tensor(2.0))
    torch.testing.assert_close(programs.sixfold(native)(y), 6 * (1 + 2 * x), atol=0, rtol=0)
    assert programs.sixfold(native)(x[:0]).shape == (0,)


def test_views_are_read_by_stride(torch, device, native):
    view = torch.arange(96.0, device=device).reshape(8, 12)[1:, 3:8].T
    assert torch.equal(programs.copy2d(native, outputs=(1,))(view), view)


@pytest.mark.parametrize(
    ("name", "stored", "bits"),
    [
        ("bfloat16", "bfloat16", 16),
        ("float8_e4m3fn", "float8_e4m3fn", 8),
        ("float4_e2m1fn", "float4_e2m1fn_x2", 4),
        ("float6_e3m2fn", "uint8", 8),
    ],
)
def test_narrow_dtypes_directly_and_through_dlpack(torch, device, native, name, stored, bits):
    raw = torch.arange(64, dtype=torch.uint8, device=device).reshape(4, 16)
    x, kernel = raw.view(getattr(torch, stored)), programs.identity(name, bits, native)
    y = kernel(x)
    assert (y.dtype, y.shape) == (x.dtype, x.shape)
    assert torch.equal(y.view(torch.uint8), raw)
    y = torch.from_dlpack(view_of(kernel(OnlyDLPack(x))))
    assert torch.equal(y.view(torch.uint8), raw)


def test_tensors_with_no_plain_memory_are_refused(torch, native):
    negated = torch.ones(1, dtype=torch.complex64).conj().imag
    for x in (torch.ones(4, device="meta"), torch.ones(4).to_sparse(), negated):
        with pytest.raises(ArgumentError, match="argument x: it is"):
            programs.sixfold(native)(x)


def test_the_profiler_supplies_tensors(torch, native):
    programs.reverse(128, native).get_profiler().assert_allclose(lambda x: torch.flip(x, [0]))
    programs.identity("bfloat16", 16, native).get_profiler().assert_allclose(
        torch.clone, [torch.randn(4, 8).bfloat16()]
    )


def test_a_side_stream_orders_the_kernel_after_its_inputs(torch, cuda, native):
    kernel, x = programs.sixfold(native), torch.zeros(70, device=cuda)
    kernel(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert kernel(x.add_(1)).tolist() == [6] * 70


def test_a_captured_graph_holds_the_kernel(torch, cuda, native):
    kernel, x = programs.sixfold(native), torch.zeros(70, device=cuda)
    kernel(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = kernel(x)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [6 * value] * 70


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_tensor_that_is_being_traced_is_refused_with_a_remedy(torch, native):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(), pytest.raises(ArgumentError, match=r"tilegen\.torch\.custom_op"):
        programs.sixfold(native)(torch.ones(4))


def test_our_graphs_take_tensors_and_views_but_no_other_work_of_pytorch(torch, device, native):
    kernel, x, graph = programs.sixfold(native), torch.zeros(2, 64, device=device), Graph()
    with graph.capture():
        y = kernel(kernel(x.reshape(-1))[64:])
        with pytest.raises(ArgumentError, match="PyTorch's mul would run now"):
            kernel(2 * y)
    x.fill_(2)
    graph.instantiate().launch()
    assert y.tolist() == [72] * 64
