"""The kernel for a case. Each block runs one probe, so a launch tries hundreds of inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tilegen.language as T
from tilegen import mx, sim, sparse
from tilegen.compiler import api
from tilegen.emitters import Target, emitters, register, unregister
from tilegen.emitters.mma.registry import copy_plug_ins, is_built_in
from tilegen.errors import CompileError
from tilegen.hardware.atoms import K_BITS
from tilegen.hardware.dtypes import DTYPES, packed_bits
from tilegen.ir.nodes import Function, Gemm, Stmt
from tilegen.ir.walk import rewrite
from tilegen.language.constructs.allocation import allocate
from tilegen.language.functions import finish, parameter, traced
from tilegen.language.rewriting.source import span_of
from tilegen.passes.mma.selection import NoEmitterError
from tilegen.runtime import Kernel
from tilegen.runtime.backend import forced_backend
from tilegen.testing.emitters.cases import OPTIONS, Case
from tilegen.testing.emitters.probes import Probes
from tilegen.testing.emitters.values import Array

_SCOPES = {"shared": "shared", "registers": "local.fragment", "tensor": "shared.tmem"}
#: Nothing stands between the emitter and the result: no promotion of sums, and plain copies.
_CONFIGS = {
    "tilegen.promote": False,
    "tilegen.persistent": False,
    "tilegen.staged_stores": False,
    "tilegen.split_k": 1,
    "tl.disable_warp_specialized": True,
    "tl.disable_tma_lower": True,
}


@contextmanager
def registered(emitter: Any) -> Iterator[str]:
    """The name of an emitter, which is registered until the block ends."""
    if isinstance(emitter, str):
        yield emitter
        return
    instance = emitter() if isinstance(emitter, type) else emitter
    every = emitters() | {each.name: each for each in copy_plug_ins()}
    earlier: Any = every.get(getattr(instance, "name", ""))
    if earlier and is_built_in(earlier) and type(earlier) is type(instance):
        yield earlier.name
        return
    register(instance)
    try:
        yield instance.name
    finally:
        unregister(instance.name)
        if earlier:
            register(earlier)


def launch(kernel: Kernel, arguments: Sequence[Any], *, is_checked: bool = True) -> None:
    if forced_backend() == "cuda":
        kernel(*arguments)
        return
    for each in kernel.bind(*arguments):
        if findings := sim.run(each, is_checked).warnings:
            raise AssertionError("\n".join(map(str, findings)))


def on_host(values: Array, dtype: str) -> Array:
    """The array that a kernel takes for these values. Those of four bits lie two to a byte."""
    array = values.astype(DTYPES[dtype].numpy, order="C")
    if packed_bits(dtype) != 4:
        return array
    codes = array.view(np.uint8)
    return codes[..., ::2] & 15 | codes[..., 1::2] << 4


@dataclass(frozen=True)
class Harness:
    case: Case
    target: Target
    kernel: Kernel

    @classmethod
    def build(cls, case: Case, emitter: str, target: Target) -> Harness | str:
        """The compiled case, or why the emitter cannot be given it."""
        try:
            return cls(
                case, target, api.compile(function(case, emitter), None, target, configs(case))
            )
        except CompileError as error:
            unplaced = "cannot use this operand as it is" in error.message
            if unplaced or isinstance(error, NoEmitterError):
                return error.message
            raise

    def run(self, probes: Probes, *, is_checked: bool = False) -> Array:
        """C, as the kernel leaves it. Only a checked run looks for races."""
        arrays = {name: on_host(*pair) for name, pair in _stored(probes).items()}
        launch(self.kernel, [*arrays.values(), probes.trips], is_checked=is_checked)
        return arrays["C"].astype(np.float64).reshape(probes.operands["C"].shape)


def configs(case: Case) -> dict[str, Any]:
    return _CONFIGS | {"tilegen.enable_tf32": case.tf32}


def _k_start(case: Case) -> int:
    """Scales in tensor memory begin one instruction's K before the tile does."""
    return K_BITS // max(map(packed_bits, case.dtypes[:2]))


def _stored(probes: Probes) -> dict[str, tuple[Array, str]]:
    """Each tensor as [block, row, column], laid out as the kernel takes it, and its dtype."""
    case, operands, found = probes.case, dict(probes.operands), {}
    if case.is_sparse:
        operands["A"], operands["metadata"] = sparse.compress(
            on_host(operands["A"], case.dtypes[0])
        )
    for name, (_, dtype) in case.operands.items():
        values = operands[name]
        if case.pair:
            halves = values.reshape(2 * len(values), -1, values.shape[2])
            values = values.repeat(2, 0) if name == "scale_B" else halves
        if name in ("A", "B"):
            values = values.swapaxes(1, 2) if case.is_flipped(name) else values
            if case.sliced and getattr(case, name.lower()) == "shared":
                values = np.concatenate([np.full_like(values, 3), values], 2)
        elif name != "C" and case.others == "tensor":
            values, dtype = _scale_words(case, values, dtype), "uint32"
        found[name] = values, dtype
    return found


def _scale_words(case: Case, scales: Array, dtype: str) -> Array:
    """The words that `T.tcgen05_cp_warpx4` copies: every row's first, then every row's second."""
    assert case.scaling
    blocks, rows, count = scales.shape
    whole = np.pad(scales, [(0, 0), (0, 0), (0, -count % 4)], constant_values=16)
    turned = np.roll(whole, _k_start(case) // case.scaling.block, 2)
    words = mx.chunk_scales(on_host(turned, dtype)).view(np.uint32)
    return words.reshape(blocks, -(-rows // 128), -1, 128).swapaxes(1, 2).reshape(blocks, -1, 128)


def function(case: Case, emitter: str) -> Function:
    sample, blocks = _stored(Probes.of(case, "", C=np.zeros((1, 1, 1)))), T.dynamic("blocks")
    with traced("check") as tracer:
        tensors = {
            name: parameter(name, T.Tensor((blocks, *values.shape[1:]), dtype), None)
            for name, (values, dtype) in sample.items()
        }
        trips = parameter("trips", "int32", None)
        _body(case, tensors, blocks, trips)
        whole = finish(tracer, [*tensors.values(), trips], None, span_of(_body.__wrapped__))

    def forced(stmt: Stmt) -> list[Stmt]:
        # The explicit MMAs have no argument that names an emitter.
        return [replace(stmt, emitter=emitter) if isinstance(stmt, Gemm) else stmt]

    (kernel,) = whole.kernels
    return replace(whole, kernels=(replace(kernel, body=rewrite(kernel.body, forced)),))


@T.macro
def _body(case: Case, tensors: dict[str, Any], blocks: Any, trips: Any) -> None:
    first, count = case.warps
    with T.Kernel(blocks, threads=32 * (first + count), cluster_dims=1 + case.pair) as block:
        tiles = _tiles(case, tensors)
        with T.ws(first // 4) if first else nullcontext():
            for name, tile in tiles.items():
                T.copy(tensors[name][block, :, :], tile)
            if case.is_explicit:
                _by_hand(case, tiles, trips)
            else:
                for trip in T.serial(trips):
                    _multiply(case, tiles, trip + 2 == trips)
            T.copy(tiles["C"], tensors["C"][block, :, :])


def _tiles(case: Case, tensors: dict[str, Any]) -> dict[str, Any]:
    spaces = {"A": case.a, "B": case.b, "C": case.request.c.space}
    others = "registers" if case.others == "registers" else "shared"
    return {
        name: allocate(x.shape[1:], x.dtype, _SCOPES[spaces.get(name, others)], name.lower())
        for name, x in tensors.items()
    }


@T.macro
def _by_hand(case: Case, tiles: dict[str, Any], trips: Any) -> None:
    done, held = T.alloc_barrier(1), tiles | _scales_in_tensor_memory(tiles)
    (T.cluster_sync if case.pair else T.sync_threads)()
    if T.get_thread_binding() < 32 and T.block_rank_in_cluster() == 0:
        for name in ("scale_A", "scale_B") if case.scaling else ():
            T.tcgen05_cp_warpx4(tiles[name], held[name], use_2cta=case.pair)
        for trip in T.serial(trips):
            _multiply(case, held, trip + 2 == trips)
        T.tcgen05_mma_arrive(done, arrive_2cta=case.pair)
    T.mbarrier_wait_parity(done, 0)


def _scales_in_tensor_memory(tiles: dict[str, Any]) -> dict[str, Any]:
    return {
        name: allocate((128, 4 * words.shape[0]), "uint32", _SCOPES["tensor"], f"{name}_copy")
        for name, words in tiles.items()
        if name in ("scale_A", "scale_B")
    }


def _multiply(case: Case, tiles: dict[str, Any], is_first_of_two: Any) -> None:
    a, b = (
        tile[:, tile.shape[1] // 2 :] if case.sliced and space == "shared" else tile
        for tile, space in ((tiles["A"], case.a), (tiles["B"], case.b))
    )
    others = {name: tile for name, tile in tiles.items() if name not in ("A", "B", "C")}
    operands = [a, b, tiles["C"], *(others.values() if case.scaling else ())]
    options: dict[str, Any] = {
        "transpose_A": case.transposes[0] == "t",
        "transpose_B": case.transposes[1] == "t",
        "clear_accum": is_first_of_two if case.clear == "run time" else case.clear == "always",
    }
    if case.scaling and case.is_explicit:
        options |= {f"sf_{name}_granularity_k": case.scaling.block for name in "ab"}
        options |= {"k_start": _k_start(case), "use_2cta": case.pair}
        T.tcgen05_gemm_blockscaled(*operands, **options)
        return
    options["policy"] = T.GemmWarpPolicy(list(OPTIONS["policy"]).index(case.policy))
    if case.pair:
        options |= {"mbar": None, "use_2cta": True}
        T.tcgen05_gemm(*operands, **options)
    elif case.scaling:
        T.gemm_scaled(*operands, **options)
    else:
        options |= {"negate_A": "a" in case.negate, "negate_B": "b" in case.negate}
        options |= {"extras": others}
        T.gemm(*operands, **options)
