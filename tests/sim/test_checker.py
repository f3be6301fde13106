"""Races, barriers, uninitialised reads and the report's counts, on small kernels."""

import numpy as np
import pytest

from tests.sim.harness import COMPLETIONS, cuda
from tilegen import KernelError


def run(body, **options):
    """`body` starts at line 2, with `s`, 256 shared integers, `b`, two mbarriers, and `g`."""
    g = np.zeros(1024, "i4")
    source = (
        f"KERNEL(int* g) {{ __shared__ int s_[256]; __shared__ u64 b[2]; int* s = s_;\n{body} }}"
    )
    return g, cuda(source.replace("|>", 'RUN("");'), g, **{"threads": 64, **options})


BARRIERS = "if (T == 0) { init(b, 1); init(b + 1, 32); } __syncthreads();"
ACQUIRE = """for (int v = 0; !v;)
  asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(v) : "l"(g) : "memory");"""
# Each is a race as it stands, and clean once `{}` is replaced by the second string.
RACES = {
    "read after write": ("s[T] = T; {} |> g[T] = s[T ^ 32];", "__syncthreads();", {}),
    "within a warp": ("s[T] = T; {} |> g[T] = s[T ^ 1];", "__syncwarp();", {}),
    "write after read": (
        "s[T] = T; __syncthreads(); g[T] = s[T ^ 32]; {} |> s[T] = -1;",
        "__syncthreads();",
        {},
    ),
    "write after write": ("g[T] = 1; {} |> g[T ^ 32] = 2;", "__syncthreads();", {}),
    "one byte of a word": ("s[T] = 0; {} |> g[T] = ((u8*)s)[T % 4 + 200];", "__syncthreads();", {}),
    "lanes of one store": ("g[T / 2] = T {};", "/ 2", {}),
    "a barrier without the writer": (
        'if (T < 32) s[T] = 1; if (T >= 32) RUN("bar.sync 1, 64;"); {} |> g[T] = s[T % 32];',
        "__syncthreads();",
        {"threads": 96},
    ),
    "one lane arrives for its warp": (
        BARRIERS + "if (T < 32) { s[T] = T; {} if (T == 0) arrive(b); }"
        "else { wait(b, 0); g[T] = s[T - 32]; }",
        "__syncwarp();",
        {},
    ),
    "one lane waits for its warp": (
        BARRIERS + "if (T < 32) { s[T] = T; arrive(b + 1); }"
        "else { if (T == 32) wait(b + 1, 0); {} g[T] = s[T - 32]; }",
        "__syncwarp();",
        {},
    ),
    "an atomic and a plain read": (
        "atomicAdd(g, 1); {} |> g[1 + T] = g[0];",
        "__syncthreads();",
        {},
    ),
    "a write after several warps have read": (
        'int v = g[T % 32]; PTX("", "r"(v)); {} if (T >= 32) g[T - 32] = v + 1;',
        "__syncthreads();",
        {},
    ),
    "two blocks write": ("g[T {}] = blockIdx.x + 1;", "+ 64 * blockIdx.x", {"blocks": 2}),
    "a block overwrites what another read": (
        "if (blockIdx.x == 0) g[T] = g[64 + T] + 1; else g[64 + T {}] = 5;",
        "+ 64",
        {"blocks": 2},
    ),
    "a flag with no release": (
        "if (blockIdx.x == 0) { g[1] = 7; {} atomicExch(g, 1); } else { "
        + ACQUIRE
        + "g[2] = g[1]; }",
        "__threadfence();",
        {"blocks": 2, "threads": 1},
    ),
}


@pytest.mark.parametrize("completion", COMPLETIONS)
@pytest.mark.parametrize("name", RACES)
def test_races_are_found_whatever_the_schedule(name, completion):
    body, remedy, options = RACES[name]
    with pytest.raises(KernelError, match=r"race on|uninitialised"):
        run(body.replace("{}", ""), completion=completion, **options)
    assert not run(body.replace("{}", remedy), completion=completion, **options)[1].warnings


def test_a_race_names_both_lines_and_the_element():
    with pytest.raises(KernelError) as caught:
        run("if (T == 3) g[40] = 1; |>\nif (T == 35) g[0] = g[40];")
    assert caught.value.span.line == 3
    for part in ("element 40 of argument 0", "write by thread 3 ", "thread 35 ", "author.py:2"):
        assert part in str(caught.value)


def test_messages_use_the_callers_names():
    source = """KERNEL(int* out) { extern __shared__ int s[];
      if (T % 32 == 0) (out ? out : s)[20] = T + 1; }"""
    names = {"argument_names": ["C"], "shared_buffers": {"a": range(64), "b": range(64, 128)}}
    for out, where in ((np.zeros((4, 8), "i4"), r"element \[2, 4\] of C"), (None, "byte 16 of b")):
        with pytest.raises(KernelError, match=f"race on {where}"):
            cuda(source, out, threads=64, shared_bytes=128, **names)


def test_overlapping_arguments_are_one_memory():
    source, a = "KERNEL(int* a, int* b) { b[T] = a[T] + 1; }", np.zeros(256, "i4")
    cuda(source, a[100:], a[100:], threads=64)
    with pytest.raises(KernelError, match="race on"):
        cuda(source, a[100:], a[68:], threads=64)


@pytest.mark.parametrize("completion", COMPLETIONS)
def test_threads_may_store_the_same_value(completion):
    g, report = run("s[T % 8] = 5; |> g[T] = s[T % 8]; g[99] = 1;", blocks=2, completion=completion)
    assert (g[:64] == 5).all()
    assert not report.warnings


def test_barriers_that_not_all_threads_reach():
    with pytest.raises(KernelError, match="not all threads reach this barrier"):
        run("if (T < 48) __syncthreads(); g[T] = 1;")
    with pytest.raises(KernelError, match=r"deadlock(.|\n)*barrier 0, which 32 of 64"):
        run('if (T < 32) __syncthreads(); else RUN("bar.sync 1, 64;");')
    with pytest.raises(KernelError, match="32 more arrive"):
        run(BARRIERS + "arrive(b);")
    _, report = run("if (T >= 48) return; __syncthreads(); g[T] = 1;")
    assert [warning.kind for warning in report.warnings] == ["barrier"]


def test_an_uninitialised_read_is_a_fault_only_if_it_matters(capsys):
    body = """if (T < 40) s[T] = T; __syncthreads(); if (T == 0) printf("once");
    int v = ((volatile int*)s)[T]; g[T] += {};"""
    g, report = run(body.format("T < 40 ? v : 1"))
    assert g[:64].tolist() == [*range(40), *[1] * 24]
    assert [(w.kind, w.span.line) for w in report.warnings] == [("uninitialised", 3)]
    assert capsys.readouterr().out == "once"
    with pytest.raises(KernelError, match=r"author.py:3: uninitialised data is read from byte 160"):
        run(body.format("fmaxf(__int_as_float(v), 0)"))


@pytest.mark.parametrize(
    ("kind", "index", "conflicts"),
    [
        ("int", "T", 0),
        ("int", "T / 4", 0),
        ("int", "2 * T", 1),
        ("int", "32 * (T % 8)", 7),
        ("u8", "T", 0),
        ("u64", "T", 0),
        ("u64", "2 * T", 2),
        ("int4", "T", 0),
        ("int4", "T % 8 * 8 + T / 8", 28),
    ],
)
def test_bank_conflicts(kind, index, conflicts):
    body = f"(({kind}*)s)[{index}] = {kind}(); __syncthreads(); g[T] = s[0];"
    assert run(body, threads=32)[1].bank_conflicts == conflicts


def test_traffic_is_counted_by_line():
    _, report = run("int v = g[8 * T];\ns[T] = v; __syncthreads();\ng[512 + T] = s[63 - T];")
    counts = {span.line: count for span, count in report.lines.items()}
    assert (counts[2].global_bytes, counts[2].global_sectors) == (256, 64)
    assert (counts[3].shared_bytes, counts[3].global_bytes) == (256, 0)
    assert (counts[4].global_sectors, counts[4].shared_bytes) == (8, 256)
    assert "author.py:4" in str(report)
