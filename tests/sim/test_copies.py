"""cp.async, bulk and tensor copies, mbarriers and distributed shared memory."""

import numpy as np
import pytest

from tests.sim import matrices as mx
from tests.sim.harness import COMPLETIONS, cuda
from tilegen import KernelError, TensorMap

TILE_BYTES = 8192


def tensor_kernel(rank, reduction=""):
    """Loads a box and shows its shared bytes, then stores it through a second map."""
    coordinates = mx.registers(3, rank)
    store = f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.{reduction}"
    if not reduction:
        store = f"cp.async.bulk.tensor.{rank}d.global.shared::cta"
    return f"""KERNEL(MAP from, MAP to, int* c, int* e, u32 bytes, u8* image) {{
      __shared__ __align__(1024) u8 tile[{TILE_BYTES}]; __shared__ u64 full;
      if (T == 0) init(&full, 1);
      __syncthreads();
      if (T == 0) {{
        expect(&full, bytes);
        PTX("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%0], [%1, {coordinates}], [%2];",
            "r"(at(tile)), "l"(&from), "r"(at(&full)), {mx.constraints("r", "c", rank)});
      }}
      wait(&full, 0);
      for (int n = T; n < e[5]; n += 64) image[n] = tile[n];
      if (T == 0 && e[0] >= 0) {{
        PTX("{store}.bulk_group"
            " [%1, {coordinates}], [%0];",
            "r"(at(tile)), "l"(&to), "r"(0), {mx.constraints("r", "e", rank)});
        RUN("cp.async.bulk.commit_group;");
        RUN("cp.async.bulk.wait_group.read 0;");
      }}
    }}"""


def through_shared(
    source, destination, start, end, size, *, shown=None, reduction="", edit=("", ""), **options
):
    image = np.zeros(shown or size, "u1")
    ends = np.int32([*end, *[0] * (5 - len(end)), len(image)])
    kernel = tensor_kernel(len(start), reduction).replace(*edit)
    cuda(
        kernel,
        source,
        destination,
        np.int32(start),
        ends,
        np.uint32(size),
        image,
        threads=64,
        **options,
    )
    return image


@pytest.mark.parametrize("rank", range(1, 6))
def test_boxes_are_filled_and_clipped_at_the_edges(rank):
    shape, box = (3, 4, 3, 5, 20)[-rank:], (2, 3, 2, 4, 16)[-rank:]
    start, end = (-1, 2, 0, -2, 8)[-rank:], (2, 0, 1, 3, 12)[-rank:]
    a, out = np.arange(1, 1 + np.prod(shape), dtype="i4").reshape(shape), np.full(shape, -1, "i4")
    maps = [TensorMap(x, box_dim=box[::-1]) for x in (a, out)]
    image = through_shared(*maps, start[::-1], end[::-1], 4 * np.prod(box))

    def window(corner):
        return tuple(slice(4 + at, 4 + at + n) for at, n in zip(corner, box, strict=True))

    tile, stored = np.pad(a, (4, 8))[window(start)], np.pad(np.full(shape, -1), (4, 8))
    np.testing.assert_array_equal(image.view("i4").reshape(box), tile)
    stored[window(end)] = tile
    np.testing.assert_array_equal(out, stored[(slice(4, -8),) * rank])


@pytest.mark.parametrize(
    ("mode", "width", "atom"), [(1, 32, 16), (2, 64, 16), (3, 128, 16), (4, 128, 32), (6, 128, 64)]
)
def test_swizzles(mode, width, atom):
    a = mx.RANDOM.integers(0, 256, (32, width), "u1")
    out = np.zeros_like(a)
    maps = [TensorMap(x, box_dim=(width, 32), swizzle=mode) for x in (a, out)]
    image = through_shared(*maps, (0, 0), (0, 0), a.size, target="sm_100a").reshape(32, -1, atom)
    for row, piece in np.ndindex(image.shape[:2]):
        moved = piece ^ row * width // 128 % (width // atom)
        np.testing.assert_array_equal(image[row, moved], a[row, piece * atom :][:atom])
    np.testing.assert_array_equal(out, a)


@pytest.mark.parametrize("reduction", ["", "add"])
def test_a_store_is_clipped_in_units_of_16_bytes(reduction):
    a, whole = np.arange(1, 65, dtype="f2").reshape(2, 32), np.zeros((2, 32), "f2")
    maps = [TensorMap(a, box_dim=(32, 2)), TensorMap(whole, None, (19, 2), (64,), (32, 2))]
    through_shared(*maps, (0, 0), (0, 0), a.nbytes, reduction=reduction)
    np.testing.assert_array_equal(whole, np.where(np.arange(32) < 24, a, 0))
    maps[1] = TensorMap(whole[:, :19], box_dim=(32, 2))
    with pytest.raises(KernelError, match="stray access to element 51"):
        through_shared(*maps, (0, 0), (0, 0), a.nbytes, reduction=reduction)


def test_element_strides_and_nan_fill():
    a = np.arange(9 * 8, dtype="f2").reshape(9, 8)
    source = TensorMap(a[:, :5], box_dim=(8, 11), element_strides=(1, 3), oob_fill=1)
    image = through_shared(source, source, (0, -2), (-1, 0), 4 * 16).view("f2").reshape(4, 8)
    expected = np.full((4, 8), np.nan)
    expected[1:, :5] = a[1::3, :5]
    np.testing.assert_array_equal(image, expected)


@pytest.mark.parametrize(("code", "bits"), [(13, 4), (14, 4), (15, 6)])
def test_packed_types(code, bits):
    row = 256 * bits // 8
    buffer = mx.RANDOM.integers(0, 256, 4 * row + 32, "u1")
    a = buffer[-buffer.ctypes.data % 32 :][: 4 * row].reshape(4, row)
    source = TensorMap(a, code, (256, 4), (row,), (128, 2))
    shown = row if code == 13 else 256
    image = through_shared(source, source, (128, 1), (-1, 0), row, shown=shown, target="sm_100a")
    np.testing.assert_array_equal(
        image.reshape(16, -1)[:, : 2 * bits].reshape(2, -1), a[1:3, row // 2 :]
    )


@pytest.mark.parametrize(
    ("name", "kind", "function"),
    [
        ("add", "f32", np.add),
        ("add", "bf16", np.add),
        ("max", "f16", np.maximum),
        ("min", "s32", np.minimum),
        ("xor", "s32", np.bitwise_xor),
    ],
)
def test_tensor_reductions(name, kind, function):
    a, out = mx.matrix(kind, 4, 16), mx.matrix(kind, 4, 16)
    expected = function(a, out)
    through_shared(
        *(TensorMap(x, box_dim=(16, 4)) for x in (a, out)), (0, 0), (0, 0), a.nbytes, reduction=name
    )
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("completion", COMPLETIONS)
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("&full, bytes", "&full, bytes + 16", "deadlock(.|\n)*16 bytes pending"),
        ("&full, bytes", "&full, bytes - 16", "deadlock(.|\n)*-16 bytes pending"),
        ("&full, bytes", "&full, 0", "race on"),
        ("init(&full, 1)", "init(&full, 2)", "deadlock(.|\n)*1 of 2 arrivals"),
        ("wait(&full, 0)", "wait(&full, 1)", "race on|deadlock"),
        ("__syncthreads();", "", "race on the mbarrier|there is no mbarrier"),
        ("cp.async.bulk.wait_group.read 0;", "", "may exit while this still uses"),
        ('RUN("cp.async.bulk.commit_group;");', "tile[0] = 77;", "race on byte 0"),
        ('"r"(c[0])', '"r"(c[0] + 1)', "multiple of 16 bytes"),
        ('"r"(at(tile))', '"r"(at(tile + 64))', "misaligned"),
        (
            "wait(&full, 0);",
            "wait(&full, 0); __syncthreads(); full = 0; wait(&full, 0);",
            "overwritten",
        ),
    ],
)
def test_mistakes_with_tensor_copies(old, new, message, completion):
    maps = [TensorMap(mx.matrix("f32", 4, 16), box_dim=(16, 4)) for _ in "ab"]
    with pytest.raises(KernelError, match=message):
        through_shared(*maps, (0, 0), (0, 0), 256, edit=(old, new), completion=completion)


GROUPS = """KERNEL(int4* in, int4* out, int limit) {
  __shared__ int4 tile[2][64];
  for (int n = 0; n < 2; ++n) {
    PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;",
        "r"(at(&tile[n][T])), "l"(in + 64 * n + T),
        "r"(max(0, min(16, limit - 16 * int(64 * n + T)))));
    RUN("cp.async.commit_group;");
  }
  RUN("cp.async.wait_group 1;");
  out[T] = tile[0][T];
  RUN("cp.async.commit_group; cp.async.wait_group 1;");
  __syncthreads();
  out[64 + T] = tile[1][T ^ 32];
}"""


@pytest.mark.parametrize("completion", COMPLETIONS)
def test_copy_groups_and_zero_fill(completion):
    a, out = np.arange(1, 402, dtype="i4"), np.full(512, -1, "i4")
    options = {"target": "sm_80", "threads": 64, "completion": completion}
    cuda(GROUPS, a, out, np.int32(a.nbytes), **options)
    np.testing.assert_array_equal(out, np.pad(a, (0, 111)).reshape(4, -1)[[0, 1, 3, 2]].ravel())
    for old, new in (
        ("wait_group 1", "wait_group 2"),
        ("__syncthreads();", ""),
        ("cp.async.commit_group; ", ""),
    ):
        with pytest.raises(KernelError, match=r"race on(.|\n)*cp.async.cg"):
            cuda(GROUPS.replace(old, new), a, out, np.int32(a.nbytes), **options)


def test_an_unchecked_run_shows_a_missing_wait_as_poison():
    out = np.zeros(512, "i4")
    cuda(
        GROUPS.replace("wait_group 1", "wait_group 2"),
        np.ones(512, "i4"),
        out,
        np.int32(2048),
        threads=64,
        check=False,
    )
    assert (out == -1).all()


@pytest.mark.parametrize("completion", COMPLETIONS)
def test_copies_can_arrive_at_an_mbarrier(completion):
    source = """KERNEL(int* in, int* out) {
      __shared__ int tile[32]; __shared__ u64 full;
      if (T == 0) init(&full, 32);
      __syncthreads();
      if (T < 32) {
        PTX("cp.async.ca.shared.global [%0], [%1], 4;", "r"(at(tile + T)), "l"(in + T));
        PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(at(&full)));
      } else { wait(&full, 0); out[T - 32] = tile[63 - T]; }
    }"""
    a, out = np.arange(32, dtype="i4"), np.zeros(32, "i4")
    cuda(source, a, out, threads=64, completion=completion)
    np.testing.assert_array_equal(out, a[::-1])


CLUSTER = """KERNEL(int* in, int* out) {
  __shared__ __align__(16) int tile[3][32]; __shared__ u64 full;
  const u32 rank = blockIdx.x % 4, next = (rank + 1) % 4;
  if (T == 0) init(&full, 1);
  tile[0][T] = 100 * rank;
  cluster_sync(); // start
  if (T == 0) expect(&full, 256);
  if (T == 0 && rank == 2) PTX(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    " [%0], [%1], 128, [%2], 15;", "r"(at(tile[1])), "l"(in), "r"(at(&full)));
  PTX("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];",
      "r"(peer(at(tile[2] + T), next)), "r"(1000 * rank), "r"(peer(at(&full), next)));
  wait(&full, 0);
  int far;
  asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(far) : "r"(peer(at(tile[0] + T), next)));
  out[32 * blockIdx.x + T] = far + tile[1][T] + tile[2][T];
  cluster_sync(); // end
}"""


@pytest.mark.parametrize("completion", COMPLETIONS)
def test_distributed_shared_memory(completion):
    a, out, rank = np.arange(32, dtype="i4"), np.zeros((8, 32), "i4"), np.arange(8)[:, None]
    options = {"blocks": 8, "cluster": 4, "completion": completion}
    assert not cuda(CLUSTER, a, out, **options).warnings
    np.testing.assert_array_equal(out, a + 100 * ((rank + 1) % 4) + 1000 * ((rank - 1) % 4))
    for where, message in (("start", "no mbarrier|race on"), ("end", "has exited|may exit while")):
        with pytest.raises(KernelError, match=message):
            cuda(CLUSTER.replace(f"cluster_sync(); // {where}", ""), a, out, **options)
