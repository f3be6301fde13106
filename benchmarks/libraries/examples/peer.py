"""Runs an example with TileLang itself as the compiler, and its PTX in our simulator.

    python -m benchmarks.libraries.examples.peer FILE RECIPE CACHE RESULTS

TileLang brings its own TVM, so this is a process of its own, and takes only the simulator from
tilegen. RECIPE is JSON. PTX is kept in CACHE, and the calls' results are saved as RESULTS.
"""

from __future__ import annotations

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tilelang
import tilelang.profiler
import torch
from tilelang import tvm
from tilelang.contrib import nvcc
from tvm import tirx

from benchmarks.libraries.examples.recipes import Recipe
from benchmarks.libraries.examples.session import Session, fill_empty_tensors
from benchmarks.libraries.examples.stand_ins import ABSENT
from tilegen import Launch, TensorMap, sim
from tilegen.compat import cpu_torch
from tilegen.runtime.call.arrays import POISON, view_of


def _evaluate(expression: Any, values: dict[str, Any]) -> Any:
    """Lowering makes new variables for the sizes, so they are known by name."""
    if isinstance(expression, tirx.Var):
        return values[expression.name]
    known = {
        var: tirx.const(values[var.name], var.dtype)
        for var in tirx.analysis.undefined_vars(tirx.Evaluate(expression))
    }
    return tvm.arith.Analyzer().simplify(tirx.stmt_functor.substitute(expression, known)).value


def _tensor_map(data_type: int, rank: int, array: Any, *numbers: int) -> TensorMap:
    dims, strides, box, steps = (numbers[n * rank : (n + 1) * rank] for n in range(4))
    modes = zip(
        ("interleave", "swizzle", "l2_promotion", "oob_fill"), numbers[4 * rank :], strict=True
    )
    fields = {"global_dim": dims, "global_strides": strides[1:], "box_dim": box}
    return TensorMap(array, data_type=data_type, element_strides=steps, **fields, **dict(modes))


class PeerKernel:
    """What `tilelang.compile` gives here."""

    def __init__(
        self, session: Session, cache: Path, *, func: Any, out_idx: Any, pass_configs: Any, **_: Any
    ) -> None:
        self.session, self.function = session, func
        listed = [out_idx] if isinstance(out_idx, int) else out_idx or []
        self.outputs = [int(index) % len(func.params) for index in listed]
        target = tvm.target.Target({"kind": "cuda", "arch": session.recipe.target})
        options = dict(pass_configs or {})
        with tvm.transform.PassContext(opt_level=3, config=options), target:
            self.lowered = tilelang.lower(func, target=target)
            source = self.lowered.kernel_source
            flags = ["--use_fast_math"] if options.get("tl.enable_fast_math") else []
            digest = hashlib.sha256(f"{target}{flags}{source}".encode()).hexdigest()
            if not (path := cache / f"{digest}.ptx").exists():
                flags = nvcc.default_compile_options(flags)
                path.write_bytes(nvcc.compile_cuda(source, "ptx", options=flags))
        self.ptx = path.read_text()

    def get_kernel_source(self) -> str:
        return str(self.lowered.kernel_source)

    def get_profiler(self, *args: Any, **kwargs: Any) -> Any:
        return ABSENT

    def __call__(self, *args: Any) -> Any:
        return self.session.call(self, lambda: self._run(args), args)

    def _run(self, args: tuple[Any, ...]) -> Any:
        values: dict[str, Any] = {}
        params, buffers = self.function.params, self.function.buffer_map
        passed = [param for index, param in enumerate(params) if index not in self.outputs]
        for param, value in zip(passed, args, strict=True):
            if param not in buffers:
                values[param.name] = value
                continue
            values[buffers[param].data.name] = view_of(value.detach()).numpy()
            for size, actual in zip(buffers[param].shape, value.shape, strict=True):
                if isinstance(size, tirx.Var):
                    values[size.name] = actual
        results = []
        for buffer in (buffers[params[index]] for index in self.outputs):
            shape = [_evaluate(size, values) for size in buffer.shape]
            results.append(torch.empty(shape, dtype=buffer.dtype.as_torch(), device="cuda"))
            results[-1].view(torch.uint8).fill_(POISON)
            values[buffer.data.name] = view_of(results[-1]).numpy()
        (host,) = self.lowered.host_mod.functions.values()
        tirx.stmt_functor.post_order_visit(host.body, lambda node: self._host_call(node, values))
        return results[0] if len(results) == 1 else results or None

    def _host_call(self, node: Any, values: dict[str, Any]) -> None:
        """Carry out the host code's calls that encode a tensor map or launch a kernel."""
        if not isinstance(node, tirx.Call) or "call_packed" not in node.op.name:
            return
        name, *given = node.args
        functions = {var.name_hint: f for var, f in self.lowered.device_mod.functions.items()}
        if name.value == "__tvm_tensormap_create_tiled":
            values[given[0].name] = _tensor_map(*(_evaluate(each, values) for each in given[1:]))
        elif function := functions.get(name.value):
            numbers, count = [_evaluate(each, values) for each in given], len(function.params)
            tags = map(str, function.attrs["tirx.kernel_launch_params"])
            sizes = dict(zip(tags, numbers[count:], strict=True))
            arguments = [
                np.dtype(str(param.dtype)).type(value) if isinstance(value, int | float) else value
                for param, value in zip(function.params, numbers, strict=False)
            ]
            grid, block = (
                tuple(sizes.get(f"{index}.{axis}", 1) for axis in "xyz")
                for index in ("blockIdx", "threadIdx")
            )
            shared = sizes.get("tirx.use_dyn_shared_memory", 0)
            launch = Launch(self.ptx, name.value, grid, block, (1, 1, 1), shared, tuple(arguments))
            sim.run(launch, check=False)


class _FirstConfiguration:
    """In place of the autotuner, with the same choice as our side's."""

    def __init__(self, function: Any, configs: Any) -> None:
        self.function, self.configs = function, configs

    def _keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        first = (self.configs(*args, **kwargs) if callable(self.configs) else self.configs)[0]
        given = {*list(self.function.signature.parameters)[: len(args)], *kwargs}
        return kwargs if given & first.keys() else kwargs | first

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **self._keywords(args, kwargs))

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        return self.function.compile(*args, **self._keywords(args, kwargs))


def main(path: str, recipe: str, cache: str, results: str) -> None:
    session = Session(Path(path), Recipe(**json.loads(recipe)))
    cpu_torch.install()
    fill_empty_tensors()
    sys.modules["tilelang.jit"].cached = lambda **given: PeerKernel(session, Path(cache), **given)
    tilelang.profiler.do_bench = session.do_bench
    tilelang.autotune = sys.modules["tilelang.autotuner"].autotune = lambda configs, **_: (
        lambda function: _FirstConfiguration(function, configs)
    )
    if not session.recipe.peer_pipelines:
        tilelang.language.Pipelined = lambda *bounds, **_: tilelang.language.serial(*bounds)
    try:
        session.run()
    finally:
        torch.save(list(session.calls.values()), results)


if __name__ == "__main__":
    main(*sys.argv[1:])
