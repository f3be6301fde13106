"""Kernels as torch.library operators."""

import pytest

import tilegen
import tilegen.language as T
from tests.runtime import programs
from tilegen import ArgumentError

pytestmark = [pytest.mark.torch, pytest.mark.numeric]


def differences():
    """Scaled steps between neighbours and a copy, as outputs, and a running count, in place."""
    n = T.dynamic("n")

    @T.prim_func
    def steps(
        x: T.Tensor((n + 1,), "float32"),
        count: T.Tensor((1,), "int32"),
        scale: T.float32,
        increment: T.int32,
        y: T.Tensor((n,), "float32"),
        twice: T.Tensor((2, n), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
            for i in T.Parallel(32):
                j = 32 * block + i
                if j < n:
                    y[j] = scale * (x[j + 1] - x[j])
                    twice[0, j] = x[j]
                    twice[1, j] = x[j]
                if j == 0:
                    count[0] += increment

    return tilegen.compile(steps, out_idx=[-2, -1])


@pytest.fixture
def steps(torch):
    return tilegen.torch.custom_op("tilegen_tests::steps", differences())


def test_pytorchs_own_checks_of_schema_fake_and_dynamic_shapes(torch, device, native, steps):
    x, count = torch.randn(40, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    torch.library.opcheck(steps, (x, count, 0.5, 3))
    axpy = tilegen.torch.custom_op("tilegen_tests::axpy", programs.axpy(native))
    torch.library.opcheck(axpy, (x, x.clone(), 2.0))
    strided = tilegen.torch.custom_op("tilegen_tests::copy", programs.copy2d(native, outputs=(1,)))
    torch.library.opcheck(strided, (x.reshape(5, 8).T,))


def test_packed_outputs_are_traced_with_half_their_last_size(torch, native):
    kernel = programs.identity("float4_e2m1fn", 4, native)
    x = torch.zeros(3, 8, dtype=torch.uint8)
    real, traced = kernel(x), tilegen.torch.custom_op("tilegen_tests::f4", kernel)(x.to("meta"))
    assert (traced.dtype, traced.shape, traced.stride()) == (real.dtype, (3, 8), (8, 1))


def test_one_full_graph_serves_every_size_and_keeps_the_mutation(torch, device, steps):
    from torch._dynamo.testing import CompileCounterWithBackend

    def model(x, count):
        y, twice = steps(x * x, count, 0.5, x.shape[0])
        return y + twice.sum(0), count + 1

    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    count, total = torch.zeros(1, dtype=torch.int32, device=device), 0
    for size in (9, 16, 5):
        x, total = torch.arange(float(size), device=device), total + size
        result, after = compiled(x, count)
        torch.testing.assert_close(result, 0.5 * (x * x).diff() + 2 * x[:-1] ** 2)
        assert (count.item(), after.item()) == (total, total + 1)
    assert backend.frame_count == 1


def test_export_with_a_size_that_depends_on_data(torch, device, native, tmp_path):
    sixfold = tilegen.torch.custom_op("tilegen_tests::sixfold", programs.sixfold(native))

    class Model(torch.nn.Module):
        def forward(self, x):
            return sixfold(x[x > 0])

    shapes = [{0: torch.export.Dim("n")}]
    exported = torch.export.export(Model(), (torch.ones(8, device=device),), dynamic_shapes=shapes)
    assert "tilegen_tests.sixfold" in str(exported)
    x = torch.arange(-20.0, 50, device=device)
    torch.testing.assert_close(exported.module()(x), 6 * x[21:])


def test_an_operator_takes_a_gradient_and_autograd_sees_its_writes(torch, native):
    sixfold = tilegen.torch.custom_op("tilegen_tests::sixfold", programs.sixfold(native))
    sixfold.register_autograd(lambda context, gradient: sixfold(gradient.contiguous()))
    x, weights = torch.ones(8, requires_grad=True), torch.arange(8.0)
    loss = (sixfold(x) * weights).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], 6 * weights)
    tilegen.torch.custom_op("tilegen_tests::axpy", programs.axpy(native))(x.detach(), weights, 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_misuse_is_named(torch, native, steps):
    for name, kernel, message in [
        ("plain", programs.axpy(native), "name is 'plain'"),
        ("a::b", differences, "not a compiled kernel"),
        ("a::b", programs.sm_count(native), "takes no tensor"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            tilegen.torch.custom_op(name, kernel)
    with pytest.raises(ArgumentError, match="argument x: it has rank 2"):
        steps(torch.ones(2, 2, device="meta"), torch.ones(1, device="meta"), 1.0, 1)
