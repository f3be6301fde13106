"""The printed IR is a cache key: equal for equal programs, and different otherwise."""

from dataclasses import dataclass, fields, replace

import numpy as np

import tilegen.language as T
from tests.language.harness import table, trace
from tests.language.test_kernels import attention
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.printer import show


def test_tracing_again_gives_the_same_text():
    text = show(attention(2, 8), spans=True)
    assert show(attention(4, 8), spans=True) != text
    assert show(attention(2, 8), spans=True) == text
    assert "test_kernels.py:" in text and "/test_kernels" not in text


def test_expressions_that_differ_print_differently():
    variants = [
        lambda a, b, c: a - b - c,
        lambda a, b, c: a - (b - c),
        lambda a, b, c: (a + b) * c,
        lambda a, b, c: a + b * c,
        lambda a, b, c: a + 0.0,
        lambda a, b, c: a + -0.0,
        lambda a, b, c: a + 1.0,
        lambda a, b, c: a + np.nextafter(np.float32(1), 2),
        lambda a, b, c: a + T.float64(1),
        lambda a, b, c: (a < b) == (b < c),
        lambda a, b, c: ((a < b) == b) < c,
        lambda a, b, c: T.exp(a),
        lambda a, b, c: T.exp2(a),
        lambda a, b, c: T.exp2(b),
    ]

    def text(variant):
        def body(A):
            # All three variables are called `x`.
            def named(i):
                x = A[i]
                return x

            A[0] = variant(named(0), named(1), named(2))

        return show(trace(body, table(3))[0])

    assert len({text(variant) for variant in variants}) == len(variants)


def test_every_field_of_a_gemm_shows():
    tile, other = (ir.Buffer("tile", (8, 8), "float16", "shared").whole() for _ in range(2))
    gemm = ir.Gemm(tile, tile, tile, ((0, 1),) * 3, ex.FALSE)
    changes = {"dims": ((1, 0),) * 3, "clear": ex.TRUE, "policy": "full_row", "emitter": "x"}
    changes |= dict.fromkeys(["a", "b", "c", "barrier"], other)
    changes["scales"] = ir.Scales(tile, tile, 32, 32)
    names = [field.name for field in fields(gemm) if field.name not in ("span", "made_by")]
    texts = {show(replace(gemm, **{name: changes.get(name, True)})) for name in names}
    assert len(texts | {show(gemm)}) == len(names) + 1


def test_the_kind_of_a_barrier_shows():
    def text(allocate):
        def body():
            T.mbarrier_arrive(allocate(1))

        return show(trace(body)[0])

    assert text(T.alloc_barrier) != text(T.alloc_cluster_barrier)


def test_statements_of_other_modules():
    @dataclass(frozen=True, eq=False)
    class Roles(ir.Stmt):
        first: ir.Block
        others: tuple[ir.Block, ...]

    loop = ir.While(ex.TRUE, (ir.Continue(),))
    text = show(Roles((ir.Break(),), ((loop,),)))
    assert all(word in text.lower() for word in ("roles", "break", "while", "continue"))
