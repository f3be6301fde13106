"""Whether a mutant changes a result, decided with no part of `check_emitter`.

Ordinary pipelined GEMMs run on random inputs, once with the built-in emitter and once with the
mutant, and their results are compared bit for bit. Their tiles are not the check's.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import tilegen
import tilegen.language as T
from benchmarks.emitter_mutants.faults import Fault, Mutant, Subject
from tilegen import sim, sparse
from tilegen.emitters import register, unregister
from tilegen.hardware.dtypes import DTYPES, packed_bits


class Gemm(NamedTuple):
    m: int
    n: int
    #: The tile's K, in bytes of a row.
    depth_bytes: int
    transposes: str
    threads: int = 128
    is_a_in_registers: bool = False
    negated: str = ""
    #: Blocks that may share the loads of B, or the MMA.
    cluster: int = 1


_GEMMS = (
    Gemm(128, 128, 128, "nt", 256, negated="b", cluster=2),
    Gemm(128, 64, 64, "nn", is_a_in_registers=True, negated="a"),
    Gemm(256, 64, 96, "tn", 256),
)
_TRIPS = 2


def _kernel(subject: Subject, gemm: Gemm) -> tilegen.Kernel:
    a_type, b_type, c_type = subject.dtypes
    m, n, k = gemm.m, gemm.n, gemm.depth_bytes * 8 // packed_bits(a_type)
    flip_a, flip_b = (letter == "t" for letter in gemm.transposes)
    scale_type, block = subject.scaling or ("uint8", k)
    rows, depth, count = gemm.cluster * m, _TRIPS * k, k // block
    is_sparse = subject.emitter.endswith(".sp")
    stored, words = k // (1 + is_sparse), -(-k // (8 if a_type == "float32" else 16))

    @T.prim_func
    def main(
        A: T.Tensor((_TRIPS * stored, rows) if flip_a else (rows, _TRIPS * stored), a_type),
        B: T.Tensor((n, depth) if flip_b else (depth, n), b_type),
        ScaleA: T.Tensor((rows, _TRIPS * count), scale_type),
        ScaleB: T.Tensor((n, _TRIPS * count), scale_type),
        E: T.Tensor((rows, _TRIPS * words), "int16"),
        C: T.Tensor((rows, n), c_type),
    ):
        with T.Kernel(gemm.cluster, threads=gemm.threads) as x:
            allocate = T.alloc_fragment if gemm.is_a_in_registers else T.alloc_shared
            a = allocate((stored, m) if flip_a else (m, stored), a_type)
            b = T.alloc_shared((n, k) if flip_b else (k, n), b_type)
            c = T.alloc_fragment((m, n), c_type)
            T.copy(C[x * m, 0], c)
            for i in T.Pipelined(_TRIPS, num_stages=2):
                T.copy(A[i * stored, x * m] if flip_a else A[x * m, i * stored], a)
                T.copy(B[0, i * k] if flip_b else B[i * k, 0], b)
                options = {"transpose_A": flip_a, "transpose_B": flip_b, "emitter": Mutant.name}
                options["clear_accum"] = i == 0 if gemm.is_a_in_registers else False
                if subject.scaling:
                    of_a, of_b = (T.alloc_shared((size, count), scale_type) for size in (m, n))
                    T.copy(ScaleA[x * m, i * count], of_a)
                    T.copy(ScaleB[0, i * count], of_b)
                    T.gemm_scaled(a, b, c, of_a, of_b, **options)
                else:
                    signs = {"negate_A": gemm.negated == "a", "negate_B": gemm.negated == "b"}
                    if is_sparse:
                        T.copy(E[x * m, i * words], e := T.alloc_shared((m, words), "int16"))
                        options["extras"] = {"metadata": e}
                    T.gemm(a, b, c, **signs, **options)
            T.copy(c, C[x * m, 0])

    configs = {"tilegen.enable_tf32": subject.emitter != "fma", "tilegen.cluster": gemm.cluster}
    configs["tilegen.promote"] = False
    return tilegen.compile(main, target=subject.target, pass_configs=configs)


def _random(random: np.random.Generator, shape: tuple[int, ...], dtype: str, is_scale: bool) -> Any:
    held = DTYPES[dtype]
    if held.bits == 4:
        return random.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
    if held.kind != "float":
        info = ml_dtypes.iinfo(held.numpy)
        return random.integers(max(info.min, -(2**20)), min(info.max, 2**20), shape).astype(dtype)
    values = random.normal(0, 2, shape)
    return (abs(values) + 0.2 if is_scale else values).astype(held.numpy)


class Oracle:
    def __init__(self, subject: Subject) -> None:
        self._subject, sound = subject, Mutant(subject)
        self._expected = {gemm: self._result(sound, gemm) for gemm in _GEMMS}
        #: The faults that the emitter can have in these kernels.
        self.faults = sorted(sound.possible, key=str)

    def _result(self, mutant: Mutant, gemm: Gemm) -> bytes:
        register(mutant)
        try:
            kernel = _kernel(self._subject, gemm)
        finally:
            unregister(mutant.name)
        random = np.random.default_rng(0)
        arrays = [
            _random(random, tuple(each.shape), each.dtype, "Scale" in each.name)
            for each in kernel.program.parameters
        ]
        if self._subject.emitter.endswith(".sp"):
            dtype, (rows, depth) = (
                self._subject.dtypes[0],
                (len(arrays[-1]), arrays[1].size // gemm.n),
            )
            arrays[-2] = sparse.compress(_random(random, (rows, depth), dtype, False), prune=True)[
                1
            ]
        for launch in kernel.bind(*arrays):
            sim.run(launch, check=False)
        return bytes(arrays[-1].tobytes())

    def verdict(self, fault: Fault) -> str:
        """A kernel that now faults counts as a changed result."""
        mutant = Mutant(self._subject, fault)
        try:
            changed = any(self._result(mutant, gemm) != self._expected[gemm] for gemm in _GEMMS)
        except tilegen.KernelError:
            return "changes a result"
        except tilegen.CompileError:
            return "does not compile"
        return "changes a result" if changed else "is harmless"
