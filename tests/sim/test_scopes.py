"""Memory orders and scopes: what a release and an acquire pass on, and to whom."""

import numpy as np
import pytest

from tests.sim.harness import cuda
from tilegen import KernelError

SPIN = """for (int v = 0; !v;)
  asm volatile("{}.b32 %0, [%1];" : "=r"(v) : "l"(flag) : "memory");"""
#: Threads, blocks and cluster size that put the last thread so far from the first.
APART = {"warp": (33, 1, 1), "block": (1, 2, 2), "cluster": (1, 2, 1)}


def kinds(report):
    return sorted({warning.kind for warning in report.warnings})


def hand_over(write, read, apart, pairs=1):
    """The first thread of each pair writes a value and raises a flag; the other copies it."""
    *before, store = write.split()
    load, *after = read.split()
    before, after = ("".join(f'RUN("{fence};");' for fence in x) for x in (before, after))
    source = f"""KERNEL(int* flag, int* data, int* out) {{
      const int n = blockIdx.y; flag += n;
      if (blockIdx.x == 0 && T == 0) {{
        data[n] = 7 + n; {before} PTX("{store}.b32 [%0], 1;", "l"(flag));
      }} else if (blockIdx.x == gridDim.x - 1 && T == blockDim.x - 1) {{
        {SPIN.format(load)} {after} out[n] = data[n];
      }}
    }}"""
    flag, data, out = np.zeros((3, pairs), "i4")
    threads, blocks, cluster = APART[apart]
    report = cuda(source, flag, data, out, threads=threads, blocks=(blocks, pairs), cluster=cluster)
    assert out.tolist() == list(range(7, 7 + pairs))
    return report


@pytest.mark.parametrize("pairs", [1, 8])
@pytest.mark.parametrize(
    ("write", "read", "reach"),
    [
        ("st.release.gpu", "ld.acquire.gpu", "cluster"),
        ("st.release.sys", "ld.acquire.gpu", "cluster"),
        ("st.release.cluster", "ld.acquire.gpu", "block"),
        ("st.release.gpu", "ld.acquire.cluster", "block"),
        ("st.release.cta", "ld.acquire.gpu", "warp"),
        ("st.release.gpu", "ld.acquire.cta", "warp"),
        ("membar.gl st.volatile", "ld.volatile membar.gl", "cluster"),
        ("membar.cta st.volatile", "ld.volatile membar.gl", "warp"),
        ("membar.gl st.volatile", "ld.volatile membar.cta", "warp"),
        ("fence.acq_rel.cluster st.relaxed.gpu", "ld.relaxed.gpu fence.sc.gpu", "block"),
        ("st.release.gpu", "ld.relaxed.gpu fence.acq_rel.cluster", "block"),
        ("fence.sc.gpu st.relaxed.cta", "ld.acquire.gpu", "warp"),
    ],
)
def test_the_narrowest_scope_decides(write, read, reach, pairs):
    for n, apart in enumerate(APART):
        if n <= list(APART).index(reach):
            assert not hand_over(write, read, apart, pairs).warnings
        else:
            with pytest.raises(KernelError, match=r"race on(.|\n)*(scope|atomics)"):
                hand_over(write, read, apart, pairs)


@pytest.mark.parametrize("read", ["ld.relaxed.gpu", "ld.volatile"])
def test_a_read_that_does_not_acquire(read):
    assert kinds(hand_over("st.release.gpu", read, "warp")) == ["memory order"]
    for apart in ("block", "cluster"):
        with pytest.raises(KernelError, match="may be stale here"):
            hand_over("st.release.gpu", read, apart)


@pytest.mark.parametrize("blocks", [2, 40])
def test_atomics_are_atomic_only_within_their_scope(blocks):
    source, total = "KERNEL(int* total) {{ {}(total, 1); }}", np.zeros(1, "i4")
    cuda(source.format("atomicAdd_block"), total, threads=64)
    cuda(source.format("atomicAdd"), total, threads=64, blocks=blocks)
    assert total[0] == 64 + 64 * blocks
    with pytest.raises(KernelError, match=r"race on(.|\n)*scope"):
        cuda(source.format("atomicAdd_block"), total, threads=64, blocks=blocks)


@pytest.mark.parametrize("blocks", [2, 40])
def test_the_last_block_reads_a_sum_only_after_every_atomic(blocks):
    source = """KERNEL(int* g) {{
      __shared__ bool last;
      atomicAdd(g, 1); __syncthreads();
      if (T == 0) {{ {0} last = atomicAdd(g + 1, 1) == gridDim.x - 1; {0} }}
      __syncthreads();
      if (last) g[2 + T] = g[0];
    }}"""
    g = np.zeros(66, "i4")
    assert not cuda(source.format("__threadfence();"), g, threads=64, blocks=blocks).warnings
    assert (g[2:] == 64 * blocks).all()
    with pytest.raises(KernelError, match="race on element 0 "):
        cuda(source.format(""), np.zeros_like(g), threads=64, blocks=blocks)


@pytest.mark.parametrize(
    ("arrive", "wait", "sound"),
    [
        ("release.cluster", "acquire.cluster", True),
        ("release.cta", "acquire.cluster", False),
        ("release.cluster", "acquire.cta", False),
        ("relaxed.cluster", "acquire.cluster", False),
    ],
)
def test_an_mbarrier_between_blocks_needs_the_clusters_scope(arrive, wait, sound):
    source = f"""KERNEL(int* out) {{
      __shared__ int box; __shared__ u64 full;
      init(&full, 1); cluster_sync();
      if (blockIdx.x == 0) {{
        PTX("st.shared::cluster.b32 [%0], 7;", "r"(peer(at(&box), 1)));
        PTX("mbarrier.arrive.{arrive}.shared::cluster.b64 _, [%0];", "r"(peer(at(&full), 1)));
      }} else {{
        PTX("{{ .reg .pred p; again: mbarrier.try_wait.parity.{wait}.shared::cta.b64 p, [%0], 0;"
            "@!p bra again; }}", "r"(at(&full)));
        *out = box;
      }}
      cluster_sync();
    }}"""
    out = np.zeros(1, "i4")
    if sound:
        assert not cuda(source, out, threads=1, blocks=2, cluster=2).warnings
        assert out[0] == 7
    else:
        with pytest.raises(KernelError, match="may be stale here"):
            cuda(source, out, threads=1, blocks=2, cluster=2)


def test_a_relaxed_cluster_barrier_passes_on_no_writes():
    source = """KERNEL(int* g) {{
      g[blockIdx.x] = 5; RUN("{}; barrier.cluster.wait;"); g[2 + blockIdx.x] = g[1 - blockIdx.x];
    }}"""
    options = {"threads": 1, "blocks": 2, "cluster": 2}
    for arrive in (
        "barrier.cluster.arrive",
        "fence.acq_rel.cluster; barrier.cluster.arrive.relaxed",
    ):
        assert not cuda(source.format(arrive), np.zeros(4, "i4"), **options).warnings
    with pytest.raises(KernelError, match="may be stale here"):
        cuda(source.format("barrier.cluster.arrive.relaxed"), np.zeros(4, "i4"), **options)


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("__syncwarp()", []),
        ("g[32 + T] = __shfl_xor_sync(~0, T, 1)", ["memory order"]),
        ("g[32 + T] = __ballot_sync(~0, T & 1)", ["memory order"]),
    ],
)
def test_only_a_barrier_orders_the_memory_of_a_warps_lanes(between, expected):
    source = f"""KERNEL(int* g) {{
      __shared__ int s[32]; s[T] = T; RUN(""); {between}; RUN(""); g[T] = s[T ^ 1];
    }}"""
    assert kinds(cuda(source, np.zeros(64, "i4"))) == expected


def test_a_non_coherent_load_must_not_follow_a_write():
    source = """KERNEL(int* a, int* b, int* out) {
      a[T] = T; __syncthreads(); out[T] = __ldg(b + 31 - T);
    }"""
    a, b, out = np.zeros((3, 32), "i4")
    cuda(source, a, b, out)
    with pytest.raises(KernelError, match="stale read of element 31"):
        cuda(source, a, a, out)
