"""The saved-kernel file: programs for one or more targets, as data only.

    magic (8 bytes) | version (u32) | body size (u64) | SHA-256 of the body | body
    body: index size (u32) | index (JSON) | the programs' cubins, PTX and CUDA text

Integers are little-endian. The index gives each long field as an offset and a size.

A reader refuses a program with a field that it does not know, but skips an unknown key of the
index. So what no call needs, the schedules and each step's writes, have keys of their own: a file
may lack them, and a release that knows nothing of them opens a file that has them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import struct
import types
import typing
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import TARGETS
from tilegen.launch import DataType, Swizzle
from tilegen.runtime.formula import compiled
from tilegen.runtime.program import (
    Im2colMapArgument,
    PointerArgument,
    Program,
    Resources,
    ScalarArgument,
    ScalarParameter,
    Step,
    TensorMapArgument,
    TensorParameter,
)
from tilegen.schedule import Schedule

VERSION = 1
#: The name of a file that is still being written.
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{16}\.partial")
#: A kernel takes under 1 MiB for each target, so more than this is refused before it is read.
_LARGEST_BODY_BYTES = 256 << 20
_MAGIC = b"tilegen\0"
_HEADER = struct.Struct("<8sIQ32s")
_INDEX_SIZE = struct.Struct("<I")
_BLOBS = ("cubin", "ptx", "cuda_source")
#: The only classes that a file can name. These names and their fields' are part of the format.
_RECORDS: dict[str, type] = {
    "program": Program,
    "resources": Resources,
    "step": Step,
    "tensor": TensorParameter,
    "scalar": ScalarParameter,
    "pointer_argument": PointerArgument,
    "scalar_argument": ScalarArgument,
    "tensor_map_argument": TensorMapArgument,
    "im2col_map_argument": Im2colMapArgument,
}
_KINDS = {record: kind for kind, record in _RECORDS.items()}


def write(path: Path, programs: Sequence[Program], sources: Mapping[str, str]) -> None:
    """Replace `path` at once, so that readers see the old file or the new one. Raises OSError."""
    blobs = bytearray()
    records = []
    for program in programs:
        records.append(record := _encode(dataclasses.replace(program, cubin=b"")))
        del record["schedules"], record["writes"]
        for name in _BLOBS:
            value = getattr(program, name)
            data = value.encode() if isinstance(value, str) else value
            record[name] = (len(blobs), len(data))
            blobs += data
    schedules = [list(map(dataclasses.asdict, program.schedules)) for program in programs]
    parts = {"programs": records, "sources": dict(sources), "schedules": schedules}
    parts["writes"] = [program.writes for program in programs]
    index = json.dumps(parts).encode()
    body = _INDEX_SIZE.pack(len(index)) + index + blobs
    header = _HEADER.pack(_MAGIC, VERSION, len(body), hashlib.sha256(body).digest())
    partial = path.parent / f".{os.urandom(8).hex()}.partial"
    try:
        partial.write_bytes(header + body)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def read(path: Path) -> tuple[list[Program], dict[str, str]]:
    """A file's programs and source paths. Raises OSError, or ArgumentError for its content."""
    body = _checked_body(path)
    try:
        start = _INDEX_SIZE.size + _INDEX_SIZE.unpack_from(body)[0]
        index = json.loads(body[_INDEX_SIZE.size : start])
        records = index["programs"]
        schedules = index.get("schedules", [[]] * len(records))
        writes = index.get("writes", [[]] * len(records))
        programs = [
            dataclasses.replace(
                _program(record | {"writes": written}, body[start:]), schedules=_schedules(listed)
            )
            for record, listed, written in zip(records, schedules, writes, strict=True)
        ]
        if not programs:
            raise ValueError("it holds no program")
        if not all(isinstance(file, str) for file in index["sources"].values()):
            raise ValueError("a source's path is not text")
        return programs, index["sources"]
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, struct.error) as e:
        raise _refusal(path, f"is malformed: {e}") from e


def _refusal(path: Path, fault: str, remedy: str = "Save the kernel again.") -> ArgumentError:
    return ArgumentError(f"{path} {fault}\n{remedy}")


def _checked_body(path: Path) -> bytes:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise _refusal(path, "is not a saved kernel", "Pass a file that kernel.save wrote.")
        if len(header) < _HEADER.size:
            raise _refusal(path, f"is truncated: it has only {len(header)} bytes")
        _, version, size, digest = _HEADER.unpack(header)
        if version > VERSION:
            fault = f"has format version {version}, newer than this tilegen's {VERSION}"
            raise _refusal(path, fault, "Upgrade tilegen, or save the kernel with this release.")
        found = os.fstat(file.fileno()).st_size - _HEADER.size
        if found != size:
            fault = "is truncated" if found < size else "is damaged"
            raise _refusal(path, f"{fault}: its body has {found} bytes, not {size}")
        if size > _LARGEST_BODY_BYTES:
            raise _refusal(path, f"is too large: {size} bytes, of at most {_LARGEST_BODY_BYTES}")
        body = file.read(size)
    if version < 1 or hashlib.sha256(body).digest() != digest:
        raise _refusal(path, "is damaged: its checksum does not match")
    return body


def _encode(value: Any) -> Any:
    if type(value) in _KINDS:
        fields = {f.name: _encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"kind": _KINDS[type(value)], **fields}
    return [_encode(item) for item in value] if isinstance(value, tuple | list) else value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        fields = {name: _decode(item) for name, item in value.items() if name != "kind"}
        record = _RECORDS[value["kind"]]
        for name, hint in _hints(record).items():
            if name in fields and not _conforms(fields[name], hint):
                raise ValueError(f"a {value['kind']}'s {name} is {fields[name]!r:.60}")
        return record(**fields)
    return tuple(map(_decode, value)) if isinstance(value, list) else value


@cache
def _hints(record: type) -> dict[str, Any]:
    return typing.get_type_hints(record)


def _conforms(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, part) for part in parts)
    if origin is not tuple:
        return hint is Any or isinstance(value, hint)
    if not isinstance(value, tuple):
        return False
    parts = parts[:1] * len(value) if parts[-1] is ... else parts
    return len(parts) == len(value) and all(map(_conforms, value, parts))


def _program(record: dict[str, Any], blobs: bytes) -> Program:
    for name in _BLOBS:
        offset, size = record[name]
        data = blobs[offset : offset + size]
        if len(data) != size:
            raise ValueError(f"its {name} lies outside the file")
        record[name] = data if name == "cubin" else data.decode()
    if not isinstance(program := _decode(record), Program):
        raise ValueError("it holds something other than programs")
    _check_names(program)
    _check_numbers(program)
    return program


def _schedules(listed: list[dict[str, Any]]) -> tuple[Schedule, ...]:
    try:
        return tuple(Schedule(**fields) for fields in listed)
    except ArgumentError as error:
        raise ValueError(error.message.partition("\n")[0]) from error


def _check_numbers(program: Program) -> None:
    """The rules that calls rely on without checking them."""
    tensors = [
        p for p in (*program.parameters, *program.workspaces) if isinstance(p, TensorParameter)
    ]
    holds = all(index >= 0 for index in program.outputs)
    for tensor in tensors:
        holds &= 1 <= tensor.alignment_bytes <= 256
        holds &= tensor.strides is None or len(tensor.strides) == len(tensor.shape)
    for step in program.steps:
        holds &= all(1 <= size <= 1024 for size in (*step.block, *step.cluster))
        holds &= 0 <= step.shared_bytes < 2**31
        for item in step.arguments:
            if isinstance(item, TensorMapArgument):
                holds &= len(item.dims) == len(item.strides_bytes) + 1
                DataType(item.data_type), Swizzle(item.swizzle)
            if isinstance(item, Im2colMapArgument):
                holds &= len(item.box) == 2
    if not holds:
        raise ValueError("a size, an alignment or a count is out of range")


def _check_names(program: Program) -> None:
    """Meet at load what a release with more targets, dtypes or operators may have written."""
    named = [*program.parameters, *program.workspaces]
    unknown = {program.target} - TARGETS.keys() | {p.dtype for p in named} - DTYPES.keys()
    formulas = [formula for formula, _ in program.requirements]
    for tensor in named:
        if isinstance(tensor, TensorParameter):
            formulas += [*tensor.shape, *(tensor.strides or ())]
    for step in program.steps:
        formulas += [step.condition, *step.grid]
        for argument in step.arguments:
            if isinstance(argument, ScalarArgument):
                formulas.append(argument.value)
                unknown |= {argument.dtype} - DTYPES.keys()
            else:
                unknown |= {argument.tensor} - {p.name for p in named}
            if isinstance(argument, TensorMapArgument):
                formulas += [*argument.dims, *argument.strides_bytes]
    if unknown:
        raise ValueError(f"it names {', '.join(sorted(unknown))}, unknown to this release")
    if len(program.output_parameters) != len(program.outputs):
        raise ValueError("an output is not a tensor")
    for formula in formulas:
        compiled(formula)
