"""Which of a library's tests are run, and at what sizes. No rule here looks at an outcome."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

#: Tests that time, tune, expect an error, or test PyTorch's compiler or graphs.
_OTHER_PURPOSE = re.compile(
    r"pytest\.raises|torch\.compile|dynamo|graph_nodes|CUDAGraph|tune=True|autotune\(|subprocess|distributed"
)
_BATCH = re.compile(r"^(b|bs|batch|batch_size|n0)$")
#: Sizes that say how much work there is, and seldom which kernel does it.
_ROWS = re.compile(r"tokens|rows|^(m|n1)$")
_LENGTH = re.compile(r"seq|len|total|numel|^(s|t|s_q|s_kv|batch_sum)$")
_WIDTH = re.compile(r"shape|hidden|channels|ffn|spatial|_in$|^(h|k|l|n|w)$")
#: Parameters are cut in this order, until the product of all is at most `_SMALL`.
_CUTS = (
    (_BATCH, 2),
    *((_ROWS, cap) for cap in (256, 128)),
    *((_LENGTH, cap) for cap in (1 << 16, 1 << 13, 1024, 256)),
    *((_WIDTH, cap) for cap in (2048, 1024, 512)),
)
_SMALL = 1 << 17
#: For a case that was too slow: the cuts, and the least number in its code that is a size.
_LAST_CUTS = ((_BATCH, 1), (_ROWS, 64), (_LENGTH, 64))
_LARGE_CONSTANT = 4000


def size(value: Any, name: str = "") -> int:
    """The product of the integers in a test's parameters. A list of lengths counts as its sum."""
    if isinstance(value, Mapping):
        return math.prod(size(item, str(key)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return (sum if "len" in name else math.prod)(map(size, value)) or 1
    return max(value, 1) if type(value) is int and "seed" not in name else 1


def _cut(value: Any, names: re.Pattern[str], cap: int, name: str = "") -> Any:
    """A size keeps its remainder by 64, so that a ragged edge stays ragged."""
    if isinstance(value, dict):
        return {key: _cut(item, names, cap, str(key).lower()) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_cut(item, names, cap, name) for item in value)
    if type(value) is int and names.search(name):
        return min(value, cap + value % 64 * (cap >= 64))
    return value


def shrunk(parameters: dict[str, Any], keeps_widths: bool = False) -> dict[str, Any]:
    if any(hasattr(value, "shape") for value in parameters.values()):
        return parameters  # The array was made for the sizes as they are.
    for names, cap in _CUTS:
        if size(parameters) > _SMALL and not (keeps_widths and names is _WIDTH):
            parameters = _cut(parameters, names, cap)
    return parameters


def smallest(parameters: dict[str, Any]) -> dict[str, Any]:
    parameters = shrunk(parameters)
    for names, cap in _LAST_CUTS:
        parameters = _cut(parameters, names, cap)
    return parameters


def cut_constants(test: FunctionType) -> None:
    """Cut the sizes that are written into a test, or into the test helpers that it calls."""
    named = (test.__globals__.get(name) for name in test.__code__.co_names)
    helpers = [f for f in named if isinstance(f, FunctionType) and "test" in f.__module__]
    for function in (test, *helpers):
        constants = tuple(
            value % 64 or 64 if type(value) is int and value >= _LARGE_CONSTANT else value
            for value in function.__code__.co_consts
        )
        function.__code__ = function.__code__.replace(co_consts=constants)


def parameters_of(item: Any) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def _lot(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _checks_results(function: Sequence[Any]) -> bool:
    first = function[0]
    if first.get_closest_marker("benchmark") or not hasattr(first, "function"):
        return False
    uses_tensors = "torch" in vars(first.module)
    return uses_tensors and not _OTHER_PURPOSE.search(inspect.getsource(first.function))


def _in_turn(items: Sequence[Any]) -> list[Any]:
    """One function's cases: the smallest, and then the others of the smaller half by lot."""
    items = [item for item in items if not parameters_of(item).get("tune")]
    items.sort(key=lambda item: size(shrunk(parameters_of(item))))
    return items[:1] + sorted(items[1 : (len(items) + 3) // 2], key=lambda item: _lot(item.nodeid))


def _interleaved(queues: Sequence[Sequence[Any]]) -> list[Any]:
    return [item for turn in itertools.zip_longest(*queues) for item in turn if item]


def _by_file(items: Sequence[Any]) -> list[list[list[Any]]]:
    """For each file, the cases of each function that checks results. The most cases come first."""
    files: dict[Any, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for item in items:
        files[item.path][item.nodeid.partition("[")[0]].append(item)
    return [
        [
            functions[name]
            for name in sorted(functions, key=lambda name: (-len(functions[name]), _lot(name)))
            if _checks_results(functions[name])
        ]
        for functions in files.values()
    ]


def candidates(items: Sequence[Any], tries: int) -> list[Any]:
    """So many cases of every function, evenly spaced, to search for kernels not yet reached."""
    queues = []
    for cases in itertools.chain.from_iterable(_by_file(items)):
        untuned = [item for item in cases if not parameters_of(item).get("tune")]
        count = min(tries, len(untuned))
        queues.append([untuned[n * len(untuned) // count] for n in range(count)])
    return _interleaved(queues)


def choose(items: Sequence[Any], least: int, share: float) -> list[Any]:
    """From each file, `least` cases, or one for that share of its functions if that is more.

    Its functions take turns. A larger sample holds every smaller one.
    """
    samples = []
    for functions in _by_file(items):
        queues = list(map(_in_turn, functions))
        samples.append(_interleaved(queues)[: max(least, math.ceil(share * len(queues)))])
    return _interleaved(samples)
