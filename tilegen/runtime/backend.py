"""Chooses between a GPU and the simulator, and the target to compile for."""

from __future__ import annotations

import contextlib
import logging
import os
from functools import cache
from typing import Any

from tilegen.errors import ArgumentError, CompileError
from tilegen.hardware.targets import TARGETS, Target, find_target
from tilegen.launch import TensorMap
from tilegen.runtime.call.arrays import Array, view_of
from tilegen.runtime.cuda.bindings import call
from tilegen.runtime.cuda.driver import Gpu, gpus_by_preference, survey

#: An H100's.
_SIMULATED_SMS = 132


class NoGpuFits(ArgumentError):
    """A kernel must run on a GPU, and those that are here are of other generations."""


def default_target(*args: Any) -> Target:
    """`TILEGEN_TARGET`, else the GPU's target, else sm_90a.

    The GPU is that of the first device array among `args`, or else the current one.
    """
    if spelling := os.environ.get("TILEGEN_TARGET"):
        try:
            return find_target(spelling)
        except CompileError as error:
            raise CompileError(f"TILEGEN_TARGET: {error.message}") from None
    gpus = gpus_by_preference()
    for value in args if len(gpus) > 1 else ():
        with contextlib.suppress(ArgumentError):
            if (device := view_of(value).device) is not None:
                gpus = [gpu_at(device)]
                break
    return next(filter(None, map(target_of, gpus)), TARGETS["sm_90a"])


def target_of(gpu: Gpu) -> Target | None:
    """The newest target whose cubins the GPU loads."""
    fitting = [target for target in TARGETS.values() if target.runs_on(gpu.capability)]
    return max(fitting, key=lambda target: target.capability, default=None)


def runs(target: Target, gpu: Gpu) -> bool:
    """Whether the GPU loads the target's cubins, or can assemble its PTX and has room for it."""
    if target.runs_on(gpu.capability):
        return True
    own = target_of(gpu)
    if own is None or target.name.endswith("a"):
        return False
    return own.capability > target.capability and own.shared_bytes >= target.shared_bytes


def forced_backend() -> str:
    """`cuda`, `sim`, or nothing."""
    choice = os.environ.get("TILEGEN_BACKEND", "")
    if choice not in ("", "cuda", "sim"):
        raise ArgumentError(f"TILEGEN_BACKEND is {choice!r}\nSet it to cuda or sim, or unset it.")
    return choice


def gpu_at(ordinal: int) -> Gpu:
    gpus, reason = survey()
    if not 0 <= ordinal < len(gpus):
        reason = reason or f"the driver reports {len(gpus)} GPUs"
        raise ArgumentError(f"the arrays are on GPU {ordinal}, but {reason}")
    return gpus[ordinal]


def on_host(array: Array) -> Array:
    """A host array itself, or a copy of a device array once its GPU has finished all its work."""
    if array.device is None:
        return array
    with (gpu := gpu_at(array.device)).current():
        call("cuCtxSynchronize")
    return gpu.download(array)


def gpu_for(target: Target) -> Gpu | None:
    """The GPU that would run this target's kernels on host arrays, if one would."""
    if forced_backend() == "sim":
        return None
    able = [gpu for gpu in gpus_by_preference() if runs(target, gpu)]
    return max(able, key=lambda gpu: target.runs_on(gpu.capability), default=None)


def why_no_gpu(target: Target) -> str:
    gpus, reason = survey()
    if forced_backend() == "sim":
        return "TILEGEN_BACKEND is sim"
    return reason or f"{target} does not run on {' or '.join(map(str, gpus))}"


def choose(name: str, target: Target, device: int | None) -> Gpu | None:
    """The GPU for a call whose arrays are on `device` (None: the host); None for the simulator."""
    forced = forced_backend()
    if forced == "sim":
        return None
    if device is not None:
        gpu = gpu_at(device)
        if not runs(target, gpu):
            own = target_of(gpu)
            raise NoGpuFits(
                f"{name} was compiled for {target}, but its arrays are on {gpu}\n"
                + (f'Compile it with target="{own}".' if own else "tilegen has no target for it.")
            )
        return gpu
    found = gpu_for(target)
    if found is None and forced == "cuda":
        raise (NoGpuFits if survey().gpus else ArgumentError)(
            f"TILEGEN_BACKEND is cuda, but {why_no_gpu(target)}\n"
            f"Unset it to run {name} in the simulator."
        )
    return found


def announce_simulator(target: Target) -> None:
    """Say why a kernel is simulated, once for each reason, unless the user asked for it."""
    if not forced_backend():
        _say_once(
            f"running in the simulator, because {why_no_gpu(target)}. "
            "Set TILEGEN_BACKEND=sim to hide this note."
        )


def announce_older_target(target: Target, gpu: Gpu) -> None:
    if not target.runs_on(gpu.capability):
        _say_once(
            f"the driver assembles {target} kernels for {gpu}, where they use none of its newer "
            f"instructions. For speed, compile for {target_of(gpu)}."
        )


@cache
def _say_once(note: str) -> None:
    logging.getLogger("tilegen").warning("tilegen: %s", note)


def simulated_sms() -> int:
    text = os.environ.get("TILEGEN_SIM_SMS") or str(_SIMULATED_SMS)
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentError(f"TILEGEN_SIM_SMS is {text!r}\nSet it to a positive integer.")
    return int(text)


def sm_count(ordinal: int) -> int:
    """The multiprocessors of that GPU, or of the simulator if it runs the default target."""
    if forced_backend() == "sim" or not gpu_for(default_target()):
        return simulated_sms()
    return gpu_at(ordinal).sms


def encode_tensor_map(tensor_map: TensorMap) -> bytes:
    """The 128 bytes of a `CUtensorMap` over a device array, from that GPU's driver."""
    device = view_of(tensor_map.array).device
    if device is None:
        raise ArgumentError("only a tensor map over a device array can be encoded")
    return gpu_at(device).encode(tensor_map)
