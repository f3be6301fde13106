"""Runs the passes in order: times each, verifies its result, and keeps that for a dump."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilegen.ir.nodes import MAKER, Kernel
from tilegen.passes.pipeline import PASSES
from tilegen.passes.program import Pass, TileProgram, name_of
from tilegen.passes.verifier import verify


@dataclass
class Log:
    """What happened while one function was compiled."""

    #: Whether to keep the programs and the texts, which only a dump needs.
    is_kept: bool = False
    is_verified: bool = field(default_factory=lambda: os.environ.get("TILEGEN_VERIFY_IR") == "1")
    #: CPU seconds by pass or other step, summed over all launches, variants and attempts.
    seconds: dict[str, float] = field(default_factory=dict)
    #: For each launch and whether it is the fast variant: its input, and then each pass's result.
    #: A further attempt, with more frugal options, replaces the one before.
    programs: dict[tuple[Kernel, bool], list[TileProgram]] = field(default_factory=dict)
    #: What follows the passes, by the suffix of its file.
    texts: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        start = time.process_time()
        try:
            yield
        finally:
            self.seconds[step] = self.seconds.get(step, 0) + time.process_time() - start


def run_pass(step: Pass, program: TileProgram) -> TileProgram:
    """`step(program)`, with the statements that it adds marked as its own."""
    token = MAKER.set(name_of(step))
    try:
        return step(program)
    finally:
        MAKER.reset(token)


def run_passes(program: TileProgram, log: Log) -> TileProgram:
    history = [program]
    if log.is_kept:
        log.programs[program.source, program.speculative] = history
    for count, step in enumerate(PASSES, 1):
        with log.timing(name_of(step)):
            result = run_pass(step, program)
        history += [result] if log.is_kept else []
        if log.is_verified:
            with log.timing("the verifier"):
                verify(result, PASSES[:count], unchanged=result is program)
        program = result
    return program
