"""Each invariant is broken on purpose, by a pass that is put into the pipeline after its own."""

from dataclasses import fields, replace

import pytest

import tilegen
from tests.passes.harness import attention, gemm, traced
from tilegen.hardware.targets import Threads
from tilegen.ir.expr import const, variable
from tilegen.ir.nodes import Break, Copy, For, Gemm, If, Intrinsic, Let, Parallel, Store, While
from tilegen.ir.walk import rewrite
from tilegen.passes import driver
from tilegen.passes.driver import Log, run_passes
from tilegen.passes.nodes import (
    Barrier,
    BulkCopy,
    Concurrent,
    Mma,
    MmaWait,
    Producer,
    RingStep,
    ThreadGroup,
    TileLoop,
)
from tilegen.passes.pipeline import PASSES
from tilegen.passes.verifier import INVARIANTS, BrokenInvariant


def each(kind, change):
    return lambda program: program.with_body(
        rewrite(program.body, lambda stmt: change(stmt) if isinstance(stmt, kind) else [stmt])
    )


def adding(make):
    return lambda program: program.with_body((*program.body, make(program)))


def demoted(stmt, kind):
    return kind(**{field.name: getattr(stmt, field.name) for field in fields(kind)})


def some_tensor(program):
    return next(iter(program.written))


def without_layouts(scope):
    return lambda program: replace(
        program, layouts={b: layout for b, layout in program.layouts.items() if b.scope != scope}
    )


def all_at_zero(program):
    starts = dict.fromkeys(program.arena.starts, 0)
    return replace(program, arena=replace(program.arena, starts=starts))


SABOTAGE = [
    ("well_formed", adding(lambda _: Let(variable("x"), variable("unbound")))),
    ("well_formed", adding(lambda _: Let(variable("x"), const(1, "int64")))),
    ("well_formed", adding(lambda _: Break())),
    ("well_formed", adding(lambda _: If(const(1), ()))),
    ("well_formed", adding(lambda _: ThreadGroup(Threads(128, 32), ()))),
    ("well_formed", each(Store, lambda s: [replace(s, indices=s.indices[1:])])),
    ("well_formed", each(Store, lambda s: [replace(s, value=const(0))])),
    ("well_formed", each(Parallel, lambda s: [replace(s, body=(s,))])),
    ("well_formed", each(For, lambda s: [s, *s.body])),
    ("well_formed", each(Copy, lambda s: [replace(s, src=s.src.buffer.whole())])),
    ("conditions_read_nothing", adding(lambda p: While(some_tensor(p).load([0, 0]) > 0, ()))),
    ("operations_exist", adding(lambda _: Intrinsic("clc_is_canceled"))),
    ("collectives_have_warps", adding(lambda _: ThreadGroup(Threads(0, 1), (Barrier(),)))),
    ("syncs_are_barriers", adding(lambda _: Intrinsic("sync_threads"))),
    ("gemms_have_plans", each(Mma, lambda s: [demoted(s, Gemm)])),
    ("gemms_have_plans", each(Mma, lambda s: [replace(s, a=s.c)])),
    ("copies_are_plain", each(Copy, lambda s: [replace(s, src=s.dst)])),
    ("loops_have_layouts", each(Parallel, lambda s: [replace(s, layout=None)])),
    ("fragments_are_placed", without_layouts("fragment")),
    ("tiles_have_layouts", without_layouts("shared")),
    ("roles_stand_first", adding(lambda _: Producer(()))),
    ("roles_stand_first", each(Producer, lambda s: [replace(s, body=(Barrier(), *s.body))])),
    ("rings_are_complete", each(RingStep, lambda s: [s] * (s.step != "release"))),
    ("copies_have_plans", each(BulkCopy, lambda s: [demoted(s, Copy)])),
    ("roles_loop_over_tiles", each(TileLoop, lambda s: [demoted(s, For)])),
    ("mmas_are_waited_for", each(MmaWait, lambda s: [])),
    ("tiles_have_addresses", all_at_zero),
    ("tiles_have_addresses", lambda p: replace(p, arena=replace(p.arena, shared_bytes=1024))),
    ("groups_are_ordered", adding(lambda _: Concurrent(Threads(0, 32), ()))),
]
OWNERS = {invariant.__name__: step for step, own in INVARIANTS.items() for invariant in own}


def insert_after(step, change, monkeypatch):
    def faulty_pass(program):
        return change(program)

    at = PASSES.index(step) + 1
    monkeypatch.setattr(driver, "PASSES", [*PASSES[:at], faulty_pass, *PASSES[at:]])


@pytest.mark.parametrize(("name", "change"), SABOTAGE, ids=[name for name, _ in SABOTAGE])
def test_a_broken_invariant_names_the_pass(name, change, monkeypatch):
    insert_after(OWNERS[name], change, monkeypatch)
    with pytest.raises(BrokenInvariant, match=f"faulty_pass broke the invariant {name}: "):
        run_passes(traced(gemm(4096, 4096)), Log())


def test_every_invariant_is_broken_above():
    assert {name for name, _ in SABOTAGE} == OWNERS.keys()


def test_the_first_stages_invariants_are_still_checked_after_the_last_pass(monkeypatch):
    insert_after(PASSES[-1], SABOTAGE[0][1], monkeypatch)
    monkeypatch.setenv("TILEGEN_DISABLE_CACHE", "1")
    with pytest.raises(BrokenInvariant, match="unbound is not in scope"):
        tilegen.compile(attention())
