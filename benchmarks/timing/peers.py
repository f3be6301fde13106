"""Estimates TileLang's and Triton's plain GEMM and attention beside ours. These are not speeds.

The kernels, sizes and tiles are those of `benchmarks.instructions`, each on its usual card.
`--peers-python` compiles the peers' kernels into bench-results/peers, where later runs find them.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu_pack import ROOT
from benchmarks.instructions import FAST_MATH, SUBJECTS, run_with_peers
from benchmarks.timing.harness import AbsentError, Selection, build, zeros_for
from tilegen import Launch, TensorMap, sim
from tilegen.hardware.machine import find_machine

FOLDER = ROOT / "bench-results" / "peers"


def _argument(spec: dict[str, Any], tensors: dict[str, np.ndarray]) -> Any:
    match spec["kind"]:
        case "pointer":
            return tensors[spec["tensor"]]
        case "tensor map":
            return TensorMap(tensors[spec["tensor"]], **spec["fields"])
        case "scalar":
            return np.dtype(spec["dtype"]).type(spec["value"])
    return None


def load(path: Path, tensors: dict[str, np.ndarray], multiprocessors: int) -> Launch:
    """The launch of a record that `peer_launches` wrote, on the tensors that it names."""
    record = json.loads(path.read_text())
    if record.pop("persistent", False):
        record["grid"][0] = min(record["grid"][0], multiprocessors)
    record["args"] = [_argument(spec, tensors) for spec in record["args"]]
    return Launch(ptx=path.with_suffix(".ptx").read_text(), **record)


def run(selection: Selection) -> bool:
    if selection.peers_python:
        run_with_peers(selection.peers_python, "-m", "benchmarks.timing.peer_launches", str(FOLDER))
    if not (versions := FOLDER / "versions.json").exists():
        raise AbsentError("the peers' kernels have not been compiled; give --peers-python")
    print(", ".join(map(" ".join, json.loads(versions.read_text()).items())))
    print(f"{'Estimates':26}microseconds  over ours  tensor cores")
    for subject in selection.of(SUBJECTS):
        kernel = build(subject.function(), subject.target, FAST_MATH)
        names = [parameter.name for parameter in kernel.program.parameters]
        tensors = dict(zip(names, zeros_for(kernel), strict=True))
        found = {"tilegen": (ours := kernel.estimate(*tensors.values()))}
        for path in sorted((FOLDER / str(subject)).glob("*.json")):
            launch = load(path, tensors, find_machine(ours.gpu).multiprocessors)
            cubin = path.with_suffix(".cubin").read_bytes()
            found[path.stem] = sim.estimate(launch, ours.gpu, cubin=cubin)
        print(f"{subject}, {ours.gpu} at {ours.clock_mhz:.0f} MHz")
        for name, each in found.items():
            print(
                f"  {name:24}{each.seconds * 1e6:12.0f}{each.seconds / ours.seconds:11.2f}"
                f"{each.tensor_use:14.0%}  {each.limit}"
            )
    return True
