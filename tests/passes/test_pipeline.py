"""What is true of every pass."""

import re
from copy import copy
from pathlib import Path

import pytest

import tilegen.language as T
from tests.passes.harness import attention, gemm, kernel, meeting, traced
from tilegen.ir.expr import variable
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Stmt
from tilegen.ir.walk import walk
from tilegen.passes import nodes
from tilegen.passes.driver import run_pass
from tilegen.passes.pipeline import PASSES
from tilegen.passes.printer import ProgramPrinter
from tilegen.passes.program import TileProgram, name_of


@pytest.mark.parametrize("step", PASSES, ids=name_of)
def test_a_pass_has_its_contract_an_example_and_a_test_in_its_stages_folder(step):
    assert re.search(r"\bNeeds .*\bGuarantees .* => ", step.__doc__, re.DOTALL)
    tests = Path(__file__).with_name(step.__module__.split(".")[-2]).glob("test_*.py")
    assert any(step.__name__ in file.read_text() for file in tests)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize(
    "function",
    [lambda: gemm(4096, 4096), lambda: gemm(128, 128, 4096), lambda: attention(causal=True)],
    ids=["persistent", "split", "attention"],
)
def test_a_pass_gives_the_same_again_after_all_the_later_ones_have_run(function, target):
    programs = [traced(function(), target, fast_math=True)]
    texts = [ProgramPrinter().text(programs[0])]
    for step in PASSES:
        programs.append(run_pass(step, programs[-1]))
        texts.append(ProgramPrinter().text(programs[-1]))
        assert type(programs[-1]) is TileProgram, f"{name_of(step)} returned its draft"
    assert [ProgramPrinter().text(program) for program in programs] == texts
    for step, program, text in zip(PASSES, programs, texts[1:], strict=False):
        assert ProgramPrinter().text(run_pass(step, program)) == text, name_of(step)


def test_a_copy_of_the_facts_learns_by_itself():
    old, new, facts = variable("old"), variable("new"), Facts()
    facts.count(old, 8)
    other = copy(facts)
    facts.count(new, 4)
    other.define(new, old * 2)
    assert (facts.bounds(new), other.bounds(new)) == ((0, 3), (0, 14))


@kernel(threads=32, shape=(32, 1))
def shuffled(X, Y):
    x, y = T.alloc_fragment((32,), "float32"), T.alloc_fragment((32,), "float32")
    other = T.Fragment((32,), forward_thread_fn=lambda i: i % 4 * 8 + i // 4)
    T.annotate_layout({x: T.Fragment((32,), forward_thread_fn=lambda i: i), y: other})
    T.copy(X, x)
    T.copy(x, y)
    T.copy(y, Y)


def test_every_statement_that_the_passes_add_is_printed_on_one_line_with_its_maker():
    unseen = {
        kind
        for kind in vars(nodes).values()
        if isinstance(kind, type) and issubclass(kind, Stmt) and kind.__module__ == nodes.__name__
    }
    cases = [(attention(), "sm_80"), (gemm(4096, 4096), "sm_100a"), (meeting, "sm_80")]
    turns = attention(128, block_N=128), "sm_90a"
    for function, target in [*cases, (shuffled, "sm_80"), (gemm(), "sm_90a"), turns]:
        program = traced(function, target)
        for step in PASSES:
            program = run_pass(step, program)
            text = ProgramPrinter().text(program)
            assert " at 0x" not in text
            added = [stmt for stmt in walk(program.body) if stmt.made_by]
            assert text.count("added by ") == len(added)
            unseen -= set(map(type, added))
    assert not unseen
