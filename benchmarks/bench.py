"""Checks our kernels on a GPU and times them beside cuBLAS, cuDNN, FlashAttention and Triton.

    python -m benchmarks.bench [PATTERN ...] [--profile] [--rehearse] [--out FOLDER]

Inputs are random and normal. Every element of every contender's result is compared with a float32
reference before it is timed, and again after. Each column shows the fastest of a few variants,
timed afresh: the columns take turns over several rounds, with L2 flushed before each launch. A cell
is the median of the rounds' medians, with half of their range.

Beside our kernels' times stand the timing model's estimates, and their errors. They are made on the
CPU, in time of their own, and one that fails or comes too late is only left out.

PyTorch holds the tensors, so it must be a CUDA build. Any other peer may be missing or fail. The
exit status is 0 if all our kernels were right, 1 if not, and 2 if nothing could be run.
"""

from __future__ import annotations

import argparse
import datetime
import fnmatch
import importlib.metadata
import importlib.util
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tilegen
from benchmarks import estimates, report
from benchmarks.cases import OURS, Case, every_case
from benchmarks.host import Unfit, describe_gpus, run, run_program, workplace
from benchmarks.journal import Entry, Journal
from tilegen.cli.cards import machine_of
from tilegen.hardware.machine import Machine
from tilegen.runtime import default_target
from tilegen.runtime.backend import gpu_for

#: The part of the time limit after which compiling stops.
COMPILING_SHARE = 0.35
#: How long the estimates may take before the GPU starts. It is added to the time limit.
ESTIMATING_SHARE = 0.06
PACKAGES = ("tilegen", "torch", "triton", "nvidia-cublas", "nvidia-cudnn-cu13", "nvidia-cuda-nvrtc")


def select(patterns: list[str], rehearse: bool) -> list[Case]:
    cases = every_case(default_target())
    names = [case.name for case in cases]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise Unfit(f"No case matches {pattern!r}. The cases are:\n" + "\n".join(names))
    cases = [c for c in cases if any(fnmatch.fnmatch(c.name, p) for p in patterns or ["*"])]
    if rehearse:
        return list({case.name: case for case in map(Case.shrunk, cases)}.values())
    return cases


def compile_all(journal: Journal, environment: dict[str, str], end: float) -> None:
    def compile_case(name: str) -> None:
        arguments = ["-m", "benchmarks.kernels", str(journal.folder), name]
        if (outcome := run(arguments, environment, end - time.monotonic())) != "passed":
            print(f"Compiling {name}: {outcome}", flush=True)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_case, journal.cases()))


def estimate_all(journal: Journal, card: Machine, environment: dict[str, str], end: float) -> None:
    def estimate_case(name: str) -> None:
        if estimates.missing(journal, name) and (seconds := end - time.monotonic()) > 0:
            arguments = [str(journal.folder), name, card.name, str(card.multiprocessors)]
            on_cpu = environment | {"TILEGEN_BACKEND": "sim"}
            run(["-m", "benchmarks.estimates", *arguments], on_cpu, seconds)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(estimate_case, journal.cases()))


def supervise(journal: Journal, worker: list[str], environment: dict[str, str], end: float) -> None:
    """Run the worker to its end. When it dies, go on without what it was running."""
    while time.monotonic() < end:
        journal.enter(None)
        outcome = run(worker, environment, end - time.monotonic())
        if outcome == "passed" or (entry := journal.running()) is None:
            return
        if time.monotonic() < end and not journal.failure(entry):
            journal.fail(entry, f"it hung or crashed, and its process {outcome}")


def profile(
    journal: Journal, worker: list[str], environment: dict[str, str], out: Path, end: float
) -> bool:
    """Hand the fastest of our kernels for the journal's one case to Nsight Compute."""
    (name,) = journal.cases()
    if not (variant := (journal.result(name) or {}).get(OURS, {}).get("variant")):
        return False
    entry = Entry(name, OURS, variant)
    steps = tilegen.load(journal.kernel_path(entry)).program.steps
    # Its default would lower the card's clocks, and with them change what limits a kernel.
    command = ["ncu", "--set", "full", "--clock-control", "none", "--force-overwrite"]
    command += ["--kernel-name", f"regex:^({'|'.join(step.entry for step in steps)})$"]
    command += ["--export", str(out / name), "--page", "details"]
    command += [sys.executable, *worker, "--once", *entry]
    outcome = run_program(command, environment, end - time.monotonic())
    print(f"Nsight Compute {outcome}; its report is {out / name}.ncu-rep")
    return outcome == "passed"


def modelled_card() -> Machine:
    gpu = gpu_for(default_target())
    return machine_of(gpu) if gpu else default_target().machine


def machine(gpu: str, card: Machine) -> dict[str, str]:
    found = {"gpu": gpu, "target": default_target().name, "date": str(datetime.date.today())}
    found["model"] = f"{card.name} with {card.multiprocessors} SMs at {card.clock_mhz:g} MHz"
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return found | {name: installed[name] for name in PACKAGES if name in installed}


def bench(options: argparse.Namespace) -> bool:
    start, out = time.monotonic(), options.out.resolve()
    end = start + options.seconds
    gpu = "none" if options.rehearse else describe_gpus("bench")
    cases = select(options.patterns, options.rehearse)
    if options.profile and len(cases) != 1:
        raise Unfit(f"--profile takes one case, not {len(cases)}; name one, as gemm-8192x8192x512.")
    if options.profile and not shutil.which("ncu"):
        raise Unfit("--profile needs Nsight Compute's ncu on PATH.")
    if importlib.util.find_spec("torch") is None:
        raise Unfit("bench needs PyTorch; `make bench` installs it where there is a network.")
    out.mkdir(parents=True, exist_ok=True)

    with workplace() as (folder, environment):
        journal = Journal(folder)
        journal.begin(cases)
        environment["TILEGEN_TARGET"] = default_target().name
        worker = ["-m", "benchmarks.measure", str(folder), f"--rounds={options.rounds}"]
        if options.rehearse:
            environment |= {"TILEGEN_BACKEND": "sim", "TRITON_INTERPRET": "1"}
            worker.append("--device=cpu")
        print(f"Compiling {sum(len(case.candidates) for case in cases)} kernels", flush=True)
        compile_all(journal, environment, start + COMPILING_SHARE * options.seconds)
        card, paused = modelled_card(), time.monotonic()
        estimate_all(journal, card, environment, paused + ESTIMATING_SHARE * options.seconds)
        end += time.monotonic() - paused
        supervise(journal, worker, environment, end)
        # Chosen kernels that the first round did not reach may use time that the GPU left over.
        spare = min(end, time.monotonic() + ESTIMATING_SHARE * options.seconds)
        estimate_all(journal, card, environment, spare)
        data = report.collect(journal, machine(gpu, card))
        (out / "bench.json").write_text(json.dumps(data, indent=1) + "\n")
        (out / "bench.svg").write_text(report.plot(data) + "\n")
        profiled = not options.profile or profile(journal, worker, environment, out, end)
    print(f"{report.table(data)}\nWritten to {out} after {time.monotonic() - start:.0f} s")
    return profiled and report.is_sound(data)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="PATTERN", help="cases to run, such as 'attention-128-*'")
    add("--out", type=Path, default=Path(os.environ.get("OUT") or "bench-results"))
    add("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    add("--seconds", type=float, default=450, help="the time limit; what is done by then is kept")
    add("--profile", action="store_true", help="also run one case under Nsight Compute")
    add("--rehearse", action="store_true", help="with no GPU: check small sizes, and time nothing")
    try:
        return int(not bench(parser.parse_args(argv)))
    except Unfit as error:
        print(error)
        return 2


if __name__ == "__main__":
    sys.exit(main())
