"""The timing model's side of `make bench`. It uses no GPU.

    python -m benchmarks.estimates FOLDER CASE CARD MULTIPROCESSORS

estimates the compiled candidates of one case of a run's journal, and records the times there. Once
the case has been measured, it estimates only the candidate that was chosen.
"""

import sys
from dataclasses import replace
from pathlib import Path

import tilegen
from benchmarks.cases import OURS, describe
from benchmarks.journal import Entry, Journal
from tilegen.cli.inputs import zero_inputs
from tilegen.hardware.machine import find_machine


def missing(journal: Journal, name: str) -> list[Entry]:
    """The case's kernels that are still to be estimated."""
    variants = list(map(describe, journal.cases()[name].candidates))
    if (result := journal.result(name)) is not None:
        variants = [each for each in variants if each == result.get(OURS, {}).get("variant")]
    entries = (Entry(name, OURS, variant) for variant in variants)
    return [e for e in entries if journal.kernel_path(e).exists() and not journal.estimate(e)]


def main(folder: str, name: str, card: str, multiprocessors: str) -> None:
    journal = Journal(Path(folder))
    machine = replace(find_machine(card), multiprocessors=int(multiprocessors))
    case = journal.cases()[name]
    for entry in missing(journal, name):
        try:
            kernel = tilegen.load(journal.kernel_path(entry))
            zeros = zip(
                kernel.program.passed_parameters, zero_inputs(kernel, case.sizes), strict=True
            )
            inputs = [case.tables.get(parameter.name, zero) for parameter, zero in zeros]
            estimate = kernel.estimate(*inputs, gpu=machine)
            found = {"milliseconds": 1e3 * estimate.seconds, "limit": estimate.limit}
        except Exception as error:  # A fault of the model's is no failure of the kernel's.
            found = {"failure": f"{type(error).__name__}: {error}".partition("\n")[0]}
        journal.keep_estimate(entry, found)


if __name__ == "__main__":
    main(*sys.argv[1:])
