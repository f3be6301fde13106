"""A struct that is passed by value, with pointers and tensor maps among its members."""

import numpy as np
import pytest

from tests.sim.harness import ptx_of
from tilegen import ArgumentError, Launch, TensorMap, sim

SOURCE = """struct Rows { float* out; int count; };
struct Params { Map maps[2]; const int* extra; Rows rows; float scale; };
KERNEL(const __grid_constant__ Params p) {
  __shared__ __align__(128) float tile[32]; __shared__ u64 full;
  if (T == 0) init(&full, 1);
  proxy(); __syncthreads();
  for (int row = 0; row < p.rows.count + *p.extra; ++row) {
    if (T == 0) {
      expect(&full, 128);
      PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          "[%0], [%1, {0, %2}], [%3];", "r"(at(tile)), "l"(p.maps + row % 2), "r"(row),
          "r"(at(&full)));
    }
    wait(&full, row % 2);
    p.rows.out[32 * row + T] = p.scale * tile[T];
    __syncthreads();
  }
}"""


def launch_of(argument):
    return Launch(ptx_of(SOURCE), "kernel", block=(32, 1, 1), args=[argument])


def parameters(a, b, out, extra):
    data = np.zeros(80, np.float32)
    data[70] = 2
    maps = {128 * n: TensorMap(x, box_dim=(32, 1)) for n, x in enumerate((a, b))}
    rows = sim.Struct(bytes(16), {0: out, 8: np.int32(4)})
    return sim.Struct(data, maps | {256: np.int32([extra]), 264: rows})


def test_members_stand_for_pointers_maps_and_numbers():
    a, b = np.random.default_rng(0).random((2, 6, 32), np.float32)
    out = np.zeros_like(a)
    sim.run(launch_of(parameters(a, b, out, 2)))
    np.testing.assert_array_equal(out, 2 * np.where(np.arange(6)[:, None] % 2, b, a))


def test_an_estimate_follows_a_structs_members():
    a, b, out = np.zeros((3, 400, 32), np.float32)
    short, long = (sim.estimate(launch_of(parameters(a, b, out, n))) for n in (96, 396))
    assert (short.dram_bytes, long.dram_bytes) == (100 * 256 + 4, 400 * 256 + 4)
    assert long.cycles > 3 * short.cycles


@pytest.mark.parametrize(
    ("data", "members", "message"),
    [
        (bytes(64), {}, "has 64 bytes, but the parameter .* has 320"),
        (bytes(320), {320: None}, "argument 0 at byte 320 takes 8 bytes\n *The struct has 320"),
        (bytes(320), {-8: None}, "The struct has 320"),
        (bytes(320), {0: None, 4: np.int32(1)}, "ends at byte 8"),
        (bytes(320), {4: np.zeros(1)}, "multiple of 8"),
        (bytes(320), {32: TensorMap(np.zeros(32, np.float32), box_dim=[32])}, "multiple of 64"),
        (bytes(320), {0: 1}, "at byte 0 is a int"),
        (bytes(320), {"out": None}, "offset"),
        (320, {}, "data is a int"),
    ],
)
def test_a_struct_that_does_not_fit_is_refused(data, members, message):
    with pytest.raises(ArgumentError, match=message):
        sim.run(launch_of(sim.Struct(data, members)))
