"""Small kernels for the simulator, from CUDA C++ or from one line of PTX."""

import functools
import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

from tilegen import Launch, TensorMap, sim
from tilegen.toolkit import nvrtc

COMPLETIONS = ("late", "eager", "shuffled")
WITNESSES = Path(__file__).parents[3] / "shared" / "witnesses"
PRELUDE = r"""
typedef unsigned u32; typedef unsigned long long u64; typedef unsigned char u8;
typedef unsigned short u16;
struct __align__(64) Map { char opaque[128]; };
#define MAP const __grid_constant__ Map
#define KERNEL extern "C" __global__ void kernel
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define RUN(text) asm volatile(text ::: "memory")
#define DEVICE __device__ __forceinline__
#define T threadIdx.x
DEVICE u32 at(const void* p) { return __cvta_generic_to_shared(p); }
DEVICE void init(u64* b, u32 n) {
  PTX("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(at(b)), "r"(n));
#if __CUDA_ARCH__ >= 900
  RUN("fence.mbarrier_init.release.cluster;");
#endif
}
DEVICE void arrive(u64* b) { PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(at(b))); }
DEVICE void expect(u64* b, u32 n) {
  PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(at(b)), "r"(n));
}
DEVICE void wait(u64* b, u32 parity) {
  PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
      "@!p bra again; }", "r"(at(b)), "r"(parity));
}
DEVICE void cluster_sync() { RUN("barrier.cluster.arrive; barrier.cluster.wait;"); }
DEVICE void proxy() { RUN("fence.proxy.async.shared::cta;"); }
DEVICE u32 peer(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
#line 1 "author.py"
"""


@functools.cache
def ptx_of(source, target="sm_90a"):
    """ptxas assembles it too, so every spelling in a test exists."""
    return nvrtc.assemble(PRELUDE + source, target).ptx


def cuda(source, *args, target="sm_90a", threads=32, blocks=1, cluster=1, **options):
    """Runs `KERNEL(...) {...}`; the lines of `source` count from 1."""
    launch = Launch(
        ptx_of(source, target),
        "kernel",
        (*np.ravel(blocks).tolist(), 1, 1)[:3],
        (threads, 1, 1),
        (cluster, 1, 1),
        args=args,
        cooperative=options.pop("cooperative", False),
        programmatic=options.pop("programmatic", False),
        shared_bytes=options.pop("shared_bytes", 0),
    )
    return sim.run(launch, **options)


def module(body, parameters=""):
    return (
        ".version 8.8\n.target sm_100a\n.address_size 64\n"
        f".visible .entry kernel({parameters})\n{{\n{body}\nret;\n}}\n"
    )


def lanewise(instruction, result, *inputs):
    """Runs `instruction`, which writes `d` from `a`, `b` and `c`, on each element of the inputs.

    An instruction without operands gets the usual ones. `p` and `q` are spare predicates.
    """
    output = np.zeros(len(inputs[0]), result)
    arrays = dict(zip("dabc", (output, *map(np.ascontiguousarray, inputs)), strict=False))
    if " " not in instruction:
        instruction += " " + ", ".join(arrays)
    lines = [
        ".reg .b32 i, t; .reg .b64 at; .reg .pred p, q;",
        "mad.lo.u32 i, %ctaid.x, 32, %tid.x;",
        f"setp.ge.u32 p, i, {len(output)}; @p ret;",
    ]
    for name, array in reversed(arrays.items()):
        bits = 8 * array.itemsize
        lines.append(f".reg .b{bits} {name}; ld.param.u64 at, [{name}_array];")
        lines.append(f"mad.wide.u32 at, i, {array.itemsize}, at;")
        load, store = f"ld.global.b{bits} {name}, [at];", f"st.global.b{bits} [at], d;"
        lines.append(f"{instruction}; {store}" if name == "d" else load)
    ptx = module("\n".join(lines), ", ".join(f".param .u64 {name}_array" for name in arrays))
    grid = (-(-len(output) // 32), 1, 1)
    sim.run(Launch(ptx, "kernel", grid, (32, 1, 1), args=tuple(arrays.values())), check=False)
    return output


def witness_names():
    return sorted(path.stem for path in WITNESSES.glob("*.json"))


@functools.cache
def _witness_module():
    if not WITNESSES.is_dir():
        pytest.skip("other compilers' kernels are not beside this checkout")
    spec = importlib.util.spec_from_file_location("witness", WITNESSES / "witness.py")
    sys.modules["witness"] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def load_witness(name):
    """Another compiler's kernel on fresh inputs, and its launch."""
    witness = _witness_module()
    w = witness.load(WITNESSES / f"{name}.json")
    args = [TensorMap(**vars(a)) if isinstance(a, witness.TensorMap) else a for a in w.args]
    return w, Launch(w.ptx, w.entry, w.grid, w.block, w.cluster, w.shared_bytes, args)
