"""Compiles TileLang's and Triton's kernels, and writes down how they would launch them.

    python -m benchmarks.timing.peer_launches FOLDER

It runs in the peers' interpreter, so it imports nothing of tilegen. Each kernel becomes a PTX file,
the cubin that its own compiler made, and a JSON record of its grid and its arguments.
"""

from __future__ import annotations

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import instructions
from benchmarks.instructions import DIM, FAST_MATH, HEADS, SIZE, SUBJECTS, Subject

BATCH = 2
_TENSOR_MAP = re.compile(
    r'call_packed\("__tvm_tensormap_create_tiled", (\w+), (\d+), (\d+), (.*)\)'
)


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    #: The fields of a `Launch`. An argument is a dict with a `kind`; a tensor goes by its name. The
    #: grid of a `persistent` kernel is cut to the card's multiprocessors.
    record: dict[str, Any]


def _tilelang_tensor_maps(host_code: str) -> dict[str, dict[str, Any]]:
    """From the calls that encode them: dimensions, strides, box, element strides, then modes."""
    found = {}
    for name, data_type, rank, rest in _TENSOR_MAP.findall(host_code):
        tensor, *numbers = rest.split(", ")
        numbers, rank = [int(number) for number in numbers], int(rank)
        dims, strides, box, steps = (numbers[n * rank : (n + 1) * rank] for n in range(4))
        modes = ("interleave", "swizzle", "l2_promotion", "oob_fill")
        fields = {"data_type": int(data_type), "global_dim": dims, "global_strides": strides[1:]}
        fields |= {"box_dim": box, "element_strides": steps}
        fields |= dict(zip(modes, numbers[4 * rank :], strict=True))
        found[name] = {"kind": "tensor map", "tensor": tensor, "fields": fields}
    return found


def by_tilelang(subject: Subject) -> Compiled:
    import tilelang
    from tilelang import tvm
    from tilelang.contrib import nvcc

    target = tvm.target.Target({"kind": "cuda", "arch": subject.target})
    passes = tvm.transform.PassContext(opt_level=3, config=FAST_MATH)
    with tempfile.TemporaryDirectory() as folder, passes, target:
        lowered = tilelang.lower(instructions.tilelang_function(subject, folder), target=target)
        flags = nvcc.default_compile_options(["--use_fast_math"])
        ptx = bytes(nvcc.compile_cuda(lowered.kernel_source, "ptx", options=flags))
        # The model needs to know which line of the PTX each instruction comes from.
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_bytes(ptx)
        subprocess.check_call(["ptxas", "-lineinfo", "-arch", subject.target, source, "-o", binary])
        cubin = binary.read_bytes()
    (function,) = lowered.device_mod.functions.values()
    extents, maps = (
        function.attrs["thread_extent"],
        _tilelang_tensor_maps(lowered.host_mod.script()),
    )
    record = {
        "entry": str(function.attrs["global_symbol"]),
        "grid": [int(extents.get(f"blockIdx.{axis}", 1)) for axis in "xyz"],
        "block": [int(extents.get(f"threadIdx.{axis}", 1)) for axis in "xyz"],
        "shared_bytes": int(function.attrs["dyn_shared_memory_buf"]),
        "args": [maps.get(p.name, {"kind": "pointer", "tensor": p.name}) for p in function.params],
    }
    return Compiled(ptx.decode(), cubin, record)


def _scalar(dtype: str, value: float) -> dict[str, Any]:
    return {"kind": "scalar", "dtype": dtype, "value": value}


def _triton_descriptor(tensor: str, shape: tuple[int, int], meta: dict) -> list[dict[str, Any]]:
    """Triton passes a tensor's shape and strides after its map."""
    fields = {"data_type": meta["elem_type"], "swizzle": meta["swizzle"]}
    fields |= {"global_dim": shape[::-1], "box_dim": meta["block_size"][::-1]}
    sizes = [_scalar("int32", size) for size in shape]
    strides = [_scalar("int64", stride) for stride in (shape[1], 1)]
    return [{"kind": "tensor map", "tensor": tensor, "fields": fields}, *sizes, *strides]


def by_triton(subject: Subject, tma: bool) -> Compiled:
    kernel = instructions.triton_kernel(subject, tma)
    if subject.example == "gemm":
        tensors, shape = "ABC", (SIZE, SIZE)
        grid = [SIZE // subject.block_M * (SIZE // subject.block_N), 1, 1]
        rest = [_scalar("int32", SIZE)] * 3
    else:
        tensors, shape = "QKV", (BATCH * SIZE, HEADS * DIM)
        grid = [SIZE // subject.block_M, HEADS, BATCH]
        rest = [{"kind": "pointer", "tensor": "Out"}, _scalar("int32", SIZE)]
        rest += [_scalar("int32", shape[1]), _scalar("float32", math.log2(math.e) / DIM**0.5)]
    args = [{"kind": "pointer", "tensor": tensor} for tensor in tensors]
    if tma:
        pairs = zip(tensors, kernel.metadata.tensordesc_meta, strict=True)
        args = [arg for tensor, meta in pairs for arg in _triton_descriptor(tensor, shape, meta)]
    record = {
        "entry": kernel.metadata.name,
        "grid": grid,
        "persistent": tma and subject.example == "gemm",
        "block": [32 * kernel.metadata.num_warps, 1, 1],
        "shared_bytes": kernel.metadata.shared,
        # The last two are Triton's scratch buffers.
        "args": [*args, *rest, {"kind": "null"}, {"kind": "null"}],
    }
    return Compiled(kernel.asm["ptx"], kernel.asm["cubin"], record)


def compile_all(subject: Subject) -> dict[str, Compiled]:
    """Triton starts a trip's loads at its end, so it also gets one more stage, where that fits."""
    kernels, ampere = {"TileLang": by_tilelang(subject)}, subject.target == "sm_80"
    for loads in ["pointers"] if ampere else ["pointers", "TMA"]:
        kernels[f"Triton {loads}"] = by_triton(subject, loads == "TMA")
        deeper = by_triton(subject._replace(stages=subject.stages + 1), loads == "TMA")
        if deeper.record["shared_bytes"] <= (163 if ampere else 227) << 10:
            kernels[f"Triton {loads}, deeper"] = deeper
    return kernels


def main(folder: Path) -> None:
    for subject in SUBJECTS:
        (place := folder / str(subject)).mkdir(parents=True, exist_ok=True)
        for name, (ptx, cubin, record) in compile_all(subject).items():
            (place / f"{name}.ptx").write_text(ptx)
            (place / f"{name}.cubin").write_bytes(cubin)
            (place / f"{name}.json").write_text(json.dumps(record))
    (folder / "versions.json").write_text(json.dumps(instructions.peer_versions()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
