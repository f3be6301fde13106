"""`atom` and `red` in exactly the forms that PTX has (PTX ISA 9.7.13.5 and 9.7.13.6)."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from tilegen.language.constructs.buffers import Box, as_box
from tilegen.language.threads.cluster import IN_PEER, cluster_rank
from tilegen.language.threads.inline_ptx import instruction, one_of, place, scope_targets, since
from tilegen.language.tiles.atomics import INTEGER_TYPES
from tilegen.language.tracing.indices import as_list
from tilegen.language.tracing.tracer import refuse
from tilegen.language.tracing.values import convert


class _Form(NamedTuple):
    """`count` elements of a dtype, as `words` registers of the PTX type in `suffix`."""

    suffix: str
    words: int = 1
    lowest: int = 80
    in_shared: bool = True


def _forms() -> dict[str, dict[tuple[str, int], _Form]]:
    """By operation, then by dtype and number of elements."""
    words = [*INTEGER_TYPES, "float32", "float64"]
    typed = {(name, 1): _Form(kind) for name, kind in INTEGER_TYPES.items()}
    bitwise = {(name, 1): _Form(f"b{name[-2:]}") for name in INTEGER_TYPES}
    swaps = {(name, 1): _Form(f"b{name[-2:]}") for name in words}
    swaps |= {(name, 2): _Form("b128", lowest=90) for name in words if name.endswith("64")}
    halves = {(name, 1): _Form("b16") for name in ("int16", "uint16", "float16", "bfloat16")}
    sums = typed | {("int64", 1): _Form("u64"), ("float64", 1): _Form("f64")}
    sums |= {("float32", n): _Form(f"v{n}.f32", n, 90, False) for n in (2, 4)}
    sums["float32", 1] = _Form("f32")
    vectors: dict[tuple[str, int], _Form] = {}
    for name, kind, lowest in (("float16", "f16", 80), ("bfloat16", "bf16", 90)):
        vectors |= {(name, n): _Form(f"noftz.v{n}.{kind}", n, 90, False) for n in (2, 4, 8)}
        sums |= {key: form for key, form in vectors.items() if key[0] == name}
        sums[name, 1] = _Form(f"noftz.{kind}", 1, lowest)
        sums[name, 2] = _Form(f"noftz.{kind}x2", 1, lowest)
    return {
        "add": sums,
        **dict.fromkeys(("min", "max"), typed | vectors),
        **{name: {("uint32", 1): _Form("u32")} for name in ("inc", "dec")},
        **dict.fromkeys(("and", "or", "xor"), bitwise),
        "exch": swaps,
        "cas": swaps | halves,
    }


_FORMS = _forms()


def _form(what: str, operation: str, box: Box) -> _Form:
    forms, count = _FORMS[operation], prod(box.as_region(what).extents)
    in_global = box.buffer.scope() == "global"
    legal = {key: form for key, form in forms.items() if in_global or form.in_shared}
    if (box.dtype, count) not in legal or box.dims not in ([], [len(box.starts) - 1]):
        listed = ", ".join(name + f" x {n}" * (n > 1) for name, n in legal)
        refuse(
            f"PTX has no {operation} of {box} in {box.buffer.scope()} memory",
            f"It has {listed}. Several elements are neighbours in a row.",
        )
    return legal[box.dtype, count]


def _update(
    opcode: str, operation: str, dst: Any, values: Any, order: str, scope: str, rank: Any
) -> Any:
    what, box = f"T.{opcode}", as_box(dst, f"the place of T.{opcode}")
    target = place(dst, "a", f"the place of {what}", *("global",) * (rank is None), "shared")
    form, count = _form(what, operation, box), prod(target.region.extents)
    rows = list(map(as_list, values))
    if [len(row) for row in rows] != [count] * (1 + (operation == "cas")):
        refuse(
            f"{what} with {operation} of {box} is given {len(rows)} values",
            "It takes one, or for cas the expected and the new one; for a slice each is a list.",
        )
    operands: list[Any] = [[convert(each, box.dtype) for each in row] for row in rows]
    results = count * (opcode == "atom")
    texts = [f"${results + 1 + n}" for n in range(len(rows))]
    result = "{" + ", ".join(f"${n}" for n in range(results)) + "}"
    before = after = ""
    if count == 1:
        operands, result = [row[0] for row in operands], "$0"
    elif form.words == 1:
        word = f"b{count * box.dtype.bits}"
        before = f".reg .{word} old, v0, v1; "
        before += "".join(f"mov.{word} v{n}, {text}; " for n, text in enumerate(texts))
        after = f"; mov.{word} {result}, old" * bool(results)
        texts, result = [f"v{n}" for n in range(len(rows))], "old"
    space, address = box.buffer.scope(), f"[${results}]"
    if rank is not None:
        before += IN_PEER.format(results, results + 1 + len(rows))
        space, address = "shared::cluster", "[peer]"
        operands.append(cluster_rank(rank))
    arguments = ", ".join([*[result] * bool(results), address, *texts])
    code = f"{before}{opcode}.{order}.{scope}.{space}.{operation}.{form.suffix} {arguments}{after}"
    lowest = since(form.lowest if rank is None else 90)
    # Even a relaxed atom may hand over earlier stores, after a fence.
    orders = order != "relaxed" or (opcode == "atom" and space == "global")
    old = instruction(
        f"{what} with {operation} of {box} and scope {scope}",
        code,
        target,
        *operands,
        returns=[box.dtype] * results,
        kind="handshake" if rank is not None else "atomic_ordering" if orders else "instruction",
        targets=min(lowest, scope_targets(scope, what), key=len),
    )
    return old[0] if results == 1 else old or None


def atom(
    operation: str,
    dst: Any,
    *values: Any,
    order: str = "relaxed",
    scope: str = "gpu",
    rank: Any = None,
) -> Any:
    """Update an element, or a short slice, and give what was there. `rank` picks a peer's tile."""
    one_of(operation, _FORMS, "the operation of T.atom")
    one_of(order, ("relaxed", "acquire", "release", "acq_rel"), "the order of T.atom")
    return _update("atom", operation, dst, values, order, scope, rank)


def red(
    operation: str,
    dst: Any,
    value: Any,
    *,
    order: str = "relaxed",
    scope: str = "gpu",
    rank: Any = None,
) -> None:
    """`atom` with no result."""
    one_of(operation, [op for op in _FORMS if op not in ("exch", "cas")], "the operation of T.red")
    one_of(order, ("relaxed", "release"), "the order of T.red")
    _update("red", operation, dst, [value], order, scope, rank)
