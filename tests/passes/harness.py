"""Runs one pass by itself, on what the passes before it make of a small kernel."""

import copy
from dataclasses import replace

import tilegen.language as T
from examples.attention import attention as _attention
from examples.gemm import matmul
from tests.kernels.harness import assert_equal, integers
from tests.reference.interpreter import interpret
from tilegen.compiler.variants import symbols_of
from tilegen.hardware.targets import TARGETS
from tilegen.ir.facts import Facts
from tilegen.passes.driver import run_pass
from tilegen.passes.nodes import RingStep
from tilegen.passes.options import Options
from tilegen.passes.pipeline import PASSES
from tilegen.passes.printer import ProgramPrinter
from tilegen.passes.program import TileProgram
from tilegen.passes.verifier import verify


def traced(function, target="sm_90a", **options):
    symbols = symbols_of(function)
    known = [*symbols.scalars, *symbols.sizes]
    (kernel,) = function.kernels
    return TileProgram.traced(kernel, TARGETS[target], Options(**options), Facts(), symbols=known)


def input_of(step, function, target="sm_90a", **options):
    program = traced(function, target, **options)
    for earlier in PASSES[: PASSES.index(step)]:
        program = run_pass(earlier, program)
    return program


def around(step, function, target="sm_90a", **options):
    """The program before the pass and after it. The pass must leave the first as it was."""
    before = input_of(step, function, target, **options)
    text = ProgramPrinter().text(before)
    after = run_pass(step, before)
    verify(after, PASSES[: PASSES.index(step) + 1])
    assert ProgramPrinter().text(before) == text
    return before, after


def outline(block):
    """The class of each statement, or the step if it is a ring's."""
    return [stmt.step if isinstance(stmt, RingStep) else type(stmt).__name__ for stmt in block]


def assert_same_meaning(function, program):
    """For a program that is still plain tile IR, which the reference interpreter can run."""
    expected = [integers(p.whole().extents, p.dtype, low=0) for p in function.params]
    actual = copy.deepcopy(expected)
    interpret(function, *expected)
    interpret(replace(function, kernels=(program.kernel,)), *actual)
    for result, reference in zip(actual, expected, strict=True):
        assert_equal(result, reference)


def kernel(threads=128, dtype="float32", shape=(64, 64)):
    """Makes a one-block kernel of a macro that reads the tensor X and writes the tensor Y."""

    def decorate(body):
        body = T.macro(body)

        @T.prim_func
        def small(X: T.Tensor(shape, dtype), Y: T.Tensor(shape, dtype)):
            with T.Kernel(1, threads=threads):
                body(X, Y)

        return small

    return decorate


def gemm(M=256, N=256, K=512, **tile):
    return matmul.get_tir(M, N, K, **tile)


def attention(dim=64, **rest):
    return _attention.get_tir(1, 1, 1, 1024, 1024, dim, **{"block_N": 64, **rest})


@kernel(threads=64)
def meeting(X, Y):
    """One role reads what the other, later in the text, writes before their syncs."""
    tx, tile = T.get_thread_binding(), T.alloc_shared((32,), "float32")
    if tx < 32:
        T.sync_threads()
        Y[0, tx] = tile[tx]
    else:
        tile[tx - 32] = X[0, tx]
        T.sync_threads()
