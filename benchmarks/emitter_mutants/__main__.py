from __future__ import annotations

import argparse
import os
import random
import warnings
from collections import Counter
from typing import Any

import tilegen
from benchmarks import emitter_mutants
from benchmarks.emitter_mutants.copies import CopyOracle, RowCopy
from benchmarks.emitter_mutants.faults import Mutant, Subject
from benchmarks.emitter_mutants.oracle import Oracle
from tilegen.hardware.atoms import BF16, E2M1, E4M3, E5M2, F16, F32, F64, MX, NVFP4, S32
from tilegen.testing import check_emitter

SUBJECTS = {
    "mma.sync f16": Subject("mma.sync", "sm_80", (F16, F16, F16)),
    "mma.sync tf32": Subject("mma.sync", "sm_80", (F32, F32, F32)),
    "mma.sync int8": Subject("mma.sync", "sm_80", ("int8", "uint8", S32)),
    "mma.sync int4": Subject("mma.sync", "sm_80", ("int4", "uint4", S32)),
    "mma.sync f64": Subject("mma.sync", "sm_90a", (F64, F64, F64)),
    "mma.sync mxfp8": Subject("mma.sync", "sm_120a", (E4M3, E5M2, F32), MX),
    "mma.sync mxfp4": Subject("mma.sync", "sm_120a", (E2M1, E2M1, F32), MX),
    "wgmma bf16": Subject("wgmma", "sm_90a", (BF16, BF16, F32)),
    "wgmma fp8": Subject("wgmma", "sm_90a", (E4M3, E5M2, F32)),
    "tcgen05 f16": Subject("tcgen05", "sm_100a", (F16, F16, F32)),
    "tcgen05 mxfp8": Subject("tcgen05", "sm_100a", (E4M3, E4M3, F32), MX),
    "tcgen05 nvfp4": Subject("tcgen05", "sm_100a", (E2M1, E2M1, F32), NVFP4),
    "tcgen05.ws int8": Subject("tcgen05.ws", "sm_100a", ("int8", "int8", S32)),
    "fma f32": Subject("fma", "sm_80", (F32, F32, F32)),
    "mma.sp f16": Subject("mma.sp", "sm_80", (F16, F16, F32)),
    "wgmma.sp int8": Subject("wgmma.sp", "sm_90a", ("int8", "int8", S32)),
    "tcgen05.sp bf16": Subject("tcgen05.sp", "sm_100a", (BF16, BF16, F32)),
    "copy f16": Subject(RowCopy.name, "sm_90a", (F16, F16, F32)),
}


def is_caught(subject: Subject, fault: Any) -> bool:
    """The check gets the types, and chooses all else itself."""
    mutant = RowCopy(fault) if subject.emitter == RowCopy.name else Mutant(subject, fault)
    try:
        check_emitter(mutant, subject.target, dtypes=[subject.dtypes])
    except AssertionError as error:
        return "declined every case" not in str(error)
    except tilegen.KernelError:
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=emitter_mutants.__doc__.splitlines()[0])
    parser.add_argument("--sample", type=int, help="how many faults of each subject; else all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--subjects", nargs="+", default=[""], help="parts of their names")
    options, total = parser.parse_args(), Counter[str]()
    os.environ["TILEGEN_DISABLE_CACHE"] = "1"
    warnings.simplefilter("ignore", tilegen.PerformanceWarning)
    for name, subject in SUBJECTS.items():
        if not any(part in name for part in options.subjects):
            continue
        assert not is_caught(subject, None), f"{name} fails the check before any mutation"
        oracle = CopyOracle() if subject.emitter == RowCopy.name else Oracle(subject)
        counts = Counter[str]()
        faults = random.Random(f"{name} {options.seed}").sample(oracle.faults, len(oracle.faults))
        for fault in faults[: options.sample]:
            counts[verdict := oracle.verdict(fault)] += 1
            if verdict == "changes a result":
                counts[verdict := "caught" if is_caught(subject, fault) else "missed"] += 1
            print(f"  {verdict}: {fault}", flush=True)
        print(f"{name}, of {len(faults)} faults: {summary(counts)}", flush=True)
        total += counts
    print(f"In all: {summary(total)}")
    raise SystemExit(total["missed"] > 0)


def summary(counts: Counter[str]) -> str:
    return (
        f"caught {counts['caught']} of the {counts['changes a result']} that change a result; "
        f"{counts['is harmless']} are harmless, and {counts['does not compile']} do not compile"
    )


if __name__ == "__main__":
    main()
