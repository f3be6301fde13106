"""Schedules on their way from the compiler to the author, and back."""

from dataclasses import replace

import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import agrees, blank, integers, on
from tilegen.compiler import backend


def twice(rows=64, **arguments):
    """Two launches, with two pipelined loops and then one. A run-time width makes two variants."""
    n = T.dynamic("n")

    @T.macro
    def square(A, a, c, stages, **given):
        for k in T.Pipelined(T.ceildiv(n, 32), num_stages=stages, **given):
            T.copy(A[0, 32 * k], a)
            T.gemm(a, a, c, transpose_B=True)

    @T.prim_func
    def main(A: T.Tensor((rows, n), "float16"), C: T.Tensor((2, rows, rows), "float32")):
        for launch, depths in enumerate([(2, 3), (4,)]):
            with T.Kernel(1):
                c = T.alloc_fragment((rows, rows), "float32")
                T.clear(c)
                for stages in depths:
                    a = T.alloc_shared((rows, 32), "float16")
                    square(A, a, c, stages, **(arguments if launch else {}))
                T.copy(c, C[launch, :, :])

    return main


def test_each_loop_of_each_fast_variant_has_one_even_from_the_cache(monkeypatch, tmp_path):
    kernel = tilegen.compile(twice(), target="sm_90a")
    assert len(kernel.program.steps) == 4
    assert [each.depths for each in kernel.schedules] == [(("a", n),) for n in (2, 3, 4)]
    first, _, second, _ = kernel.explain().strip().split("\n\n")
    assert first.endswith("\n".join(map(repr, kernel.schedules[:2])))
    assert second.endswith(repr(kernel.schedules[2]))
    monkeypatch.setattr(backend, "compile_program", None)
    kernel.save(tmp_path / "k")
    for again in (tilegen.compile(twice(), target="sm_90a"), tilegen.load(tmp_path / "k")):
        assert repr(again.schedules) == repr(kernel.schedules)


@on("sm_80", "sm_90a")
def test_a_kernel_that_is_given_a_schedule_still_takes_every_size():
    given = replace(tilegen.compile(twice()).schedules[2], depths={"a": 3})
    for n in (96, 75):
        kernel = agrees(twice(schedule=given), integers((64, n)), blank((2, 64, 64)))
    assert kernel.schedules[2] == given


@on("sm_90a")
@pytest.mark.parametrize(
    ("order", "stage", "expected"),
    [
        ([-1, 0, 2, -1, 1], [-1, 0, 0, -1, 1], {"mma s": 0, "mma o": 1}),
        ([-1, 0, 1, -1, 2], [-1, 0, 0, -1, 0], {"mma s": 0, "mma o": 0}),
        ([-1, 2, 1, -1, 0], [-1, 0, 0, -1, 0], None),
    ],
)
def test_tilelangs_groups_become_a_schedule_unless_they_break_a_dependence(order, stage, expected):
    tiles, group = T.Tensor((320, 32), "float16"), [[0], [1], [2, 3], [4], [5]]

    @T.prim_func
    def main(K: tiles, V: tiles, Out: T.Tensor((64, 32), "float32")):
        with T.Kernel(1):
            k, v = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            s, p = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float16")
            o = T.alloc_fragment((64, 32), "float32")
            T.clear(o)
            for t in T.Pipelined(5, num_stages=3, order=order, stage=stage, group=group):
                T.copy(K[64 * t, 0], k)
                T.gemm(k, k, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    s[i, j] = T.max(s[i, j], 0)
                T.copy(s, p)
                T.copy(V[64 * t, 0], v)
                T.gemm(p, v, o)
            T.copy(o, Out)

    (schedule,) = (kernel := agrees(main)).schedules
    stages = {op.name: op.stage for op in schedule.operations if op.name.startswith("mma")}
    assert dict(schedule.depths) == {"k": 3, "v": 3}
    assert stages == expected if expected else "break a dependence" in kernel.explain()
