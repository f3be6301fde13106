"""TMA's latency, the time between its instructions, and the rate at which it moves rows."""

from dataclasses import replace

from benchmarks.microbenchmarks.barriers import mbarrier_latency
from benchmarks.microbenchmarks.memory import walk
from benchmarks.microbenchmarks.rig import MAP_ROW_BYTES, Figure, Rig, Source, probe

#: Of the tensor, which stays in L2.
_ROWS = 4096

_LOADS = r"""
DEVICE void expect(u32 mbarrier, u32 bytes) {
  PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(mbarrier), "r"(bytes));
}

// Loads the `number`th box, counting round the tensor, from row `first` on into a slot.
DEVICE void load(const TensorMap* map, u32 first, u32 number, u32 slot, u32 mbarrier) {
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];",
      "r"(shared_address(dynamic_shared) + slot * SLOT_BYTES), "l"(map), "r"(0),
      "r"(first + number * BOX_ROWS % ROWS), "r"(mbarrier));
}

PROBE(const __grid_constant__ TensorMap map) {
  __shared__ u64 landed;
  const u32 mbarrier = shared_address(&landed);
  if (!elect()) return;
  init_mbarrier(mbarrier);
  Timer timer;
  timer.start();
  EACH_TRIP { TRIP }
  timer.stop();
  timer.report(records, 0, true);
}"""
# COUNT is even, so the parity is that of `i`.
_ONE_AT_A_TIME = r"""COUNT_TIMES {
  expect(mbarrier, BOX_BYTES);
  load(&map, value, trip * COUNT + i, 0, mbarrier);
  wait(mbarrier, i % 2);
}"""
_ALL_AT_ONCE = r"""
  expect(mbarrier, COUNT * BOX_BYTES);
  COUNT_TIMES load(&map, value, trip * COUNT + i, i, mbarrier);
  wait(mbarrier, trip % 2);
"""


def _cost(rig: Rig, trip: str, row_bytes: int, rows: int, first_row: int = 0) -> float:
    """The cycles that one more load of such a box adds to a trip."""
    slot_bytes = max(row_bytes * rows, 128)
    sizes = {"ROWS": _ROWS, "BOX_ROWS": rows, "BOX_BYTES": row_bytes * rows}
    sizes["SLOT_BYTES"] = slot_bytes
    text = "".join(f"#define {name} {size}\n" for name, size in sizes.items())
    source = Source(text + _LOADS.replace("{ TRIP }", f"{{ {trip} }}"), "UTMALDG")
    # The rig triples the count, and the slots must fit shared memory then too.
    count = min(source.count, (rig.target.shared_bytes - 1024) // (3 * slot_bytes))
    source = replace(
        source, count=count, shared_bytes=3 * count * slot_bytes, box=(row_bytes, rows)
    )
    return rig.cost(source, data=rig.filled(_ROWS * MAP_ROW_BYTES, 0x5A), value=first_row)


@probe(lambda target: target.has_tma)
def tma_latency(rig: Rig) -> Figure:
    """One load of 16 bytes after another, each waited for, less the parts that have other rows."""
    whole = _cost(rig, _ONE_AT_A_TIME, 16, 1)
    parts = {
        "L2": walk(rig, "cycle"),
        "issue": tma_issue_cycles(rig).value,
        "mbarrier": mbarrier_latency(rig).value,
    }
    return Figure(whole - sum(parts.values()), {"a load and its wait": whole, **parts})


@probe(lambda target: target.has_tma)
def tma_issue_cycles(rig: Rig) -> Figure:
    """One thread issues many loads of 16 bytes, and waits for them together."""
    return Figure(_cost(rig, _ALL_AT_ONCE, 16, 1))


@probe(lambda target: target.has_tma)
def tma_row_bytes(rig: Rig) -> Figure:
    """The most bytes that TMA writes in a cycle, over boxes of 64 rows of several widths.

    L2's port may be slower than TMA. So the boxes are also taken from beyond the tensor's end,
    where TMA makes up zeros. The details are the cycles for each row.
    """
    rates, details = [], {}
    for place, first_row in (("from L2", 0), ("of zeros", _ROWS)):
        for row_bytes in (32, 64, 128, 256)[: rig.size(4, 1)]:
            cycles = _cost(rig, _ALL_AT_ONCE, row_bytes, 64, first_row) / 64
            details[f"{row_bytes} bytes {place}"] = cycles
            rates.append(row_bytes / cycles)
    return Figure(max(rates), details)
