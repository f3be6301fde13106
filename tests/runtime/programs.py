"""Programs over hand-written CUDA, so that the runtime is tested apart from the compiler."""

import dataclasses
from functools import cache

from tilegen.hardware.targets import find_target
from tilegen.launch import DataType
from tilegen.runtime import Kernel
from tilegen.runtime.program import (
    SM_COUNT,
    PointerArgument,
    Program,
    ScalarArgument,
    ScalarParameter,
    Step,
    TensorMapArgument,
    TensorParameter,
)
from tilegen.toolkit.nvrtc import assemble

PORTABLE = r"""
extern "C" __global__ void axpy(const float* x, float* y, float a, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
extern "C" __global__ void copy2d(const float* x, float* y, int columns, long long x_row,
                                  long long x_column, long long y_row) {
  for (int j = threadIdx.x; j < columns; j += blockDim.x)
    y[blockIdx.x * y_row + j] = x[blockIdx.x * x_row + j * x_column];
}
extern "C" __global__ void copy_bytes(const unsigned char* x, unsigned char* y, int n) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = x[i];
}
extern "C" __global__ void put(long long* y, int index, long long value) { y[index] = value; }
extern "C" __global__ void reverse(const float* x, float* y, int offset) {
  extern __shared__ float staged[];
  staged[offset + threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = staged[offset + 31 - threadIdx.x];
}
"""
HOPPER = r"""
struct __align__(64) Map { unsigned char opaque[128]; };
extern "C" __global__ void tile(const __grid_constant__ Map map, float* y) {
  __shared__ __align__(128) float box[4 * 8];
  __shared__ __align__(8) unsigned long long full;
  unsigned destination = __cvta_generic_to_shared(box), barrier = __cvta_generic_to_shared(&full);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(barrier) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 128;"
                 :: "r"(barrier) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %3}], [%2];"
                 :: "r"(destination), "l"(&map), "r"(barrier), "r"(0) : "memory");
  }
  asm volatile("{ .reg .pred p; wait: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0;"
               " @!p bra wait; }" :: "r"(barrier) : "memory");
  y[threadIdx.x] = box[threadIdx.x];
}
extern "C" __global__ void ranks(int* y) {
  asm volatile("mov.u32 %0, %%cluster_ctarank;" : "=r"(y[blockIdx.x]));
}
"""


@cache
def assembly(target):
    return assemble(PORTABLE + HOPPER * find_target(target).has_tma, target)


def kernel(name, parameters, steps, target="sm_90a", **fields):
    built = assembly(target)
    program = Program(name, target, tuple(parameters), steps=tuple(steps), **fields)
    return Kernel(
        dataclasses.replace(program, cuda_source=PORTABLE, ptx=built.ptx, cubin=built.cubin)
    )


def step(entry, *arguments, threads=32, **fields):
    """A bare name among the arguments is a pointer, and a pair a scalar and its dtype."""
    kinds = {str: PointerArgument, tuple: lambda pair: ScalarArgument(*pair)}
    arguments = tuple(kinds.get(type(item), lambda same: same)(item) for item in arguments)
    return Step(entry, threads=threads, arguments=arguments, **fields)


def axpy_step(x, y, a):
    grid = (("//", ("+", "n", 31), 32), 1, 1)
    return step("axpy", x, y, (a, "float32"), ("n", "int32"), grid=grid)


def vector(name, **fields):
    return TensorParameter(name, "float32", ("n",), **fields)


def axpy(target="sm_90a"):
    """y += a * x, in place."""
    parameters = [vector("x"), vector("y", written=True), ScalarParameter("a", "float32")]
    return kernel("axpy", parameters, [axpy_step("x", "y", "a")], target)


def sixfold(target="sm_90a"):
    """6 * x, by two launches that are right only if the workspace and the output start at zero."""
    parameters = [vector("x"), vector("y", written=True, zeroed=True)]
    steps = [axpy_step("x", "twice", 2), axpy_step("twice", "y", 3)]
    workspaces = (vector("twice", zeroed=True),)
    return kernel("sixfold", parameters, steps, target, outputs=(1,), workspaces=workspaces)


def copy2d(target="sm_90a", **fields):
    """y = x, with any strides but y's last."""
    x = TensorParameter("x", "float32", ("m", "n"), ("xm", "xn"), alignment_bytes=4)
    y = TensorParameter("y", "float32", ("m", "n"), ("ym", 1), written=True, alignment_bytes=4)
    scalars = [("n", "int32"), ("xm", "int64"), ("xn", "int64"), ("ym", "int64")]
    steps = [step("copy2d", "x", "y", *scalars, grid=("m", 1, 1))]
    return kernel("copy2d", [x, y], steps, target, **fields)


def identity(dtype, bits, target="sm_90a"):
    parameters = [TensorParameter(name, dtype, ("m", "n"), written=name == "y") for name in "xy"]
    count = (("//", ("*", "m", "n", bits), 8), "int32")
    return kernel(
        "identity", parameters, [step("copy_bytes", "x", "y", count)], target, outputs=(1,)
    )


def evaluator(formulas, parameters, target="sm_90a", **fields):
    """Returns the formulas' values, by way of the device."""
    y = TensorParameter("y", "int64", (len(formulas),), written=True)
    steps = [
        step("put", "y", (index, "int32"), (formula, "int64"), threads=1)
        for index, formula in enumerate(formulas)
    ]
    return kernel("evaluate", [y, *parameters], steps, target, outputs=(0,), **fields)


def sm_count(target="sm_90a"):
    return evaluator([SM_COUNT], [], target)


def reverse(shared_bytes, target="sm_90a", **fields):
    """Reverses 32 floats through the last bytes of dynamic shared memory."""
    parameters = [TensorParameter(name, "float32", (32,), written=name == "y") for name in "xy"]
    offset = (shared_bytes // 4 - 32, "int32")
    steps = [step("reverse", "x", "y", offset, shared_bytes=shared_bytes, **fields)]
    return kernel("reverse", parameters, steps, target, outputs=(1,))


def tile(target="sm_90a"):
    """The top left 4 x 8 of a matrix by TMA, with zeros where the matrix ends."""
    x = TensorParameter("x", "float32", ("m", "n"), ("row", 1))
    y = TensorParameter("y", "float32", (4, 8), written=True)
    source = TensorMapArgument("x", DataType.FLOAT32, ("n", "m"), (("*", "row", 4),), (8, 4))
    return kernel("tile", [x, y], [step("tile", source, "y")], target, outputs=(1,))


def ranks(blocks, cluster, target="sm_90a", outputs=(0,)):
    y = TensorParameter("y", "int32", (blocks,), written=True)
    steps = [step("ranks", "y", threads=1, grid=(blocks, 1, 1), cluster=(cluster, 1, 1))]
    return kernel("ranks", [y], steps, target, outputs=outputs)
