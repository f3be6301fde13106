"""Families of programs that grow in one direction each, for `benchmarks.scaling` and its tests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from textwrap import dedent, indent

HEAD = """\
import tilegen.language as T

{macros}

@T.prim_func
def program(
    A: T.Tensor((4096, 4096), "float16"),
    X: T.Tensor((2**20,), "float32"),
    Y: T.Tensor((2**20,), "float32"),
    C: T.Tensor((4096, 64), "float32"),
    n: T.int32,
):
    for _ in range({launches}):
        with T.Kernel({blocks}) as bx:
            tx = T.get_thread_binding()
            s, f = T.alloc_shared((128,), "float32"), T.alloc_fragment((128,), "float32")
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            c = T.alloc_fragment((64, 64), "float32")
{body}
"""
EXCHANGE = "for i in T.Parallel(128):\n    Y[i] = s[127 - i]\nT.copy(Y[0], s)\n"
PRODUCT = """\
for k in T.Pipelined(n, num_stages=2):
    T.copy(A[0, k * 32], a)
    T.copy(A[64, k * 32], b)
    T.gemm(a, b, c, transpose_B=True)
"""


@dataclass(frozen=True)
class Family:
    source: Callable[[int], str]
    #: The larger of the two sizes that the benchmark compares; the other is a quarter of it.
    size: int
    target: str = "sm_90a"


def kernel(body: str, macros: str = "", launches: int = 1, blocks: int = 1) -> str:
    return HEAD.format(body=indent(body, " " * 12), macros=macros, launches=launches, blocks=blocks)


def repeated(step: str, before: str = "", after: str = "") -> Callable[[int], str]:
    """`step` for each `q` below the size, unrolled while tracing."""
    loop = "for q in list(range({})):\n"
    return lambda size: kernel(f"{before}\n{loop.format(size)}{indent(step, '    ')}\n{after}")


def nested(level: str, core: str, before: str = "", after: str = "") -> Callable[[int], str]:
    """`level`, which holds the next at the word DEEPER, as deep as the size."""
    names = "A, X, Y, C, n, tx, s, f, a, b, c"
    inner = level.replace("DEEPER", f"level(depth - 1, {names})")
    macro = f"@T.macro\ndef level(depth, {names}):\n    if depth:\n{indent(inner, ' ' * 8)}\n"
    macro += f"    else:\n{indent(core, ' ' * 8)}"
    return lambda size: kernel(f"{before}\nlevel({size}, {names})\n{after}", macro)


def inside(header: str, body: str) -> str:
    return f"{header}\n{indent(dedent(body), '    ')}"


def elif_chain(size: int) -> str:
    cases = (inside(f"{'el' * bool(q)}if n == {q}:", EXCHANGE) for q in range(size))
    return kernel("T.copy(X[0], s)\n" + "".join(cases))


def one_loop(step: str, before: str = "", after: str = "") -> Callable[[int], str]:
    """One parallel loop with a long body."""

    def source(size: int) -> str:
        steps = inside(f"for q in list(range({size})):", step)
        return kernel(inside("for i in T.Parallel(128):", f"{before}\n{steps}\n{after}"))

    return source


def backward_chain(size: int) -> str:
    """Each variable takes the next one's value, so a property of the last spreads one a trip."""
    return kernel(
        f'v = [T.alloc_local((1,), "int32") for _ in list(range({size + 1}))]\n'
        f"for q in list(range({size + 1})):\n    v[q][0] = q\nT.clear(c)\n"
        "for k in T.Pipelined(n, num_stages=2):\n"
        "    T.copy(A[v[0][0], k * 32], a)\n    T.gemm(a, a, c, transpose_B=True)\n"
        f"    for q in list(range({size})):\n        v[q][0] = v[q + 1][0]\n"
        f"    v[{size}][0] = k\nT.copy(c, C[0, 0])\nY[tx] = v[0][0]"
    )


def masks(size: int) -> str:
    mask = "for i, j in T.Parallel(64, 64):\n"
    mask += "    c[i, j] = T.if_then_else(k * 64 + j < n - q, c[i, j], 0)"
    steps = indent(inside(f"for q in list(range({size})):", mask), "    ")
    return kernel(f"T.clear(c)\n{PRODUCT}{steps}\nT.copy(c, C[0, 0])")


CLEAR, STORE, LOAD = "T.clear(c)", "T.copy(c, C[0, 0])", "T.copy(X[0], s)"
LAYER = f"{CLEAR}\n{PRODUCT}T.copy(c, C[q * 64, 0])"
NEW_TILE = 't = T.alloc_{}((128,), "float32")\nT.copy(X[q * 128], t)\n'
REVERSED = "for i in T.Parallel(128):\n    Y[q * 128 + i] = t[127 - i]"
ROLES = """\
if tx < 64:
    T.sync_threads()
    Y[q * 64 + tx] = s[tx]
else:
    s[tx - 64] = X[q]
    T.sync_threads()
"""
DOUBLING = "z = (z + z // 2) % 128"

FAMILIES = {
    "parallel loops": Family(repeated("for i in T.Parallel(128):\n    Y[i] += X[i] * q"), 800),
    "stores to new places": Family(repeated("Y[q * 128 + tx] = X[tx]"), 2000),
    "stores by one thread": Family(repeated("if tx == 0:\n    Y[q] = X[q]"), 1600),
    "stores in a divergent branch": Family(
        lambda size: kernel(
            inside(
                "if tx % 2 == 0:", inside(f"for q in list(range({size})):", "Y[q * 128 + tx] = 1")
            )
        ),
        2000,
    ),
    "serial loops": Family(repeated("for k in range(n):\n    Y[tx] += X[k + q]"), 1200),
    "shared tiles": Family(repeated(NEW_TILE.format("shared") + REVERSED), 320),
    "refills of one tile": Family(repeated(EXCHANGE, LOAD), 400),
    "fragments": Family(repeated(NEW_TILE.format("fragment") + "T.copy(t, Y[q * 128])"), 400),
    "fragments in loops": Family(
        repeated(NEW_TILE.format("fragment") + inside("for k in range(n):", REVERSED)), 240
    ),
    "reductions": Family(
        repeated(
            't = T.alloc_fragment((64,), "float32")\nT.reduce_max(c, t)\nT.copy(t, Y[q * 64])',
            CLEAR,
        ),
        120,
    ),
    "products": Family(
        repeated("T.gemm(a, a, c, transpose_B=True)", f"T.copy(A[0, 0], a)\n{CLEAR}", STORE), 400
    ),
    "cleared products": Family(
        repeated(
            f"{CLEAR}\nT.gemm(a, a, c, transpose_B=True)\nT.copy(c, C[q * 64, 0])",
            "T.copy(A[0, 0], a)",
        ),
        160,
        "sm_100a",
    ),
    "pipelined loops": Family(repeated(LAYER), 80, "sm_80"),
    "pipelined loops, with a producer": Family(repeated(PRODUCT, CLEAR, STORE), 12),
    "loads ahead of their uses": Family(
        lambda size: kernel(
            f'ts = [T.alloc_shared((32,), "float32") for _ in list(range({size}))]\n'
            "for k in T.Pipelined(n, num_stages=2):\n"
            "    for q, t in enumerate(ts):\n        T.copy(X[k * 4096 + q * 32], t)\n"
            "    for q, t in enumerate(ts):\n        T.copy(t, Y[k * 4096 + q * 32])"
        ),
        320,
    ),
    "explicit products": Family(
        repeated(
            "T.wgmma_gemm(a, a, c, transpose_B=True)\nT.wait_wgmma(0)\nT.copy(A[q, 0], a)",
            f"T.copy(A[0, 0], a)\n{CLEAR}",
            STORE,
        ),
        160,
    ),
    "roles that meet": Family(repeated(ROLES), 400),
    "masks": Family(masks, 80),
    "launches": Family(lambda size: kernel(f"{LOAD}\n{EXCHANGE}", launches=size), 160),
    "a long parallel body": Family(one_loop("z = z * 3 + X[i + q]", "z = X[i]", "Y[i] = z"), 1600),
    "stores in a parallel body": Family(one_loop("Y[q * 128 + i] += X[i]"), 400),
    "a doubling index": Family(repeated(DOUBLING, "z = tx", "Y[tx] = X[z]"), 2000),
    "a doubling index in a loop": Family(one_loop(DOUBLING, "z = i", "Y[i] = X[z]"), 1000),
    "a long index": Family(repeated("z = (z * 5 + q) // 3 % 1000", "z = n", "Y[tx] = X[z]"), 2000),
    "a long expression": Family(
        lambda size: kernel(f"Y[tx] = sum(X[tx + q] for q in list(range({size})))"), 2000
    ),
    "a chain of variables": Family(backward_chain, 400),
    "elif": Family(elif_chain, 148),
    "deep loops": Family(
        nested(inside("for _ in range(n):", EXCHANGE + "DEEPER"), "pass", LOAD), 148
    ),
    "deep whiles": Family(
        nested(inside("while X[depth] > 0:", EXCHANGE + "DEEPER"), "pass", LOAD), 148
    ),
    "deep branches": Family(
        nested(inside("if n > depth:", EXCHANGE + "DEEPER"), "pass", LOAD), 148
    ),
    "deep divergent branches": Family(
        nested(inside("if X[tx + depth] > 0:", "s[tx] = s[127 - tx]\nDEEPER"), "pass", LOAD), 148
    ),
    "deep loops round a fragment": Family(
        nested(
            inside("for _ in range(n):", "T.copy(f, Y[depth * 128])\nDEEPER\nT.copy(X[0], f)"),
            "pass",
            "T.clear(f)",
        ),
        148,
    ),
    "deep loops round a product": Family(
        nested("for _ in range(n):\n    DEEPER", PRODUCT, CLEAR, STORE), 148
    ),
    "deep loops round tensor memory": Family(
        nested("for _ in range(n):\n    DEEPER", f"{CLEAR}\n{PRODUCT}{STORE}"), 148, "sm_100a"
    ),
    "nested parallel loops": Family(nested("for i in T.Parallel(2):\n    DEEPER", "Y[0] = 1"), 28),
    "a branch for each thread": Family(repeated("if tx == q % 128:\n    s[q % 128] = X[q]"), 512),
    "an unrolled loop": Family(
        lambda size: kernel(inside(f"for k in T.unroll({size}):", "Y[tx] += X[k]")), 40_000
    ),
    "a huge parallel loop": Family(
        lambda size: kernel(f"for i, j in T.Parallel({size}, {size}):\n    C[i, j] = A[j, i]"),
        10**9,
    ),
    "a huge serial loop": Family(
        lambda size: kernel(inside(f"for k in range({size}):", "s[k % 128] = X[k]")), 10**15
    ),
    "a huge grid": Family(
        lambda size: kernel(f"{CLEAR}\n{PRODUCT}T.copy(c, C[bx * 64, 0])", blocks=size), 2**31 - 1
    ),
}

#: Sizes past one limit or another.
EXCESSES = [
    ("parallel loops", 30_000),
    ("shared tiles", 6_600),
    ("products", 15_000),
    ("reductions", 2_000),
    ("pipelined loops", 400),
    ("launches", 4_000),
    ("loads ahead of their uses", 2_000),
    ("deep loops", 161),
    ("elif", 161),
    ("an unrolled loop", 10**9),
]
