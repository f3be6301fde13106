"""The members that TileLang's classes have and ours lack. Each class here extends one of ours.

`tilegen._moved.tilelang_members` binds a member to our object when a program asks for it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilegen.compat.refusals import Refused
from tilegen.errors import ArgumentError, Error
from tilegen.runtime.profiler import as_list
from tilegen.toolkit.nvrtc import disassemble


def _refuse(kind: type, names: str, advice: str) -> None:
    for name in names.split():
        setattr(kind, name, Refused.make(f"{kind.__name__}.{name}", advice))


def _language() -> Any:
    return importlib.import_module("tilegen.language")


class Parameter:
    """TileLang's `KernelParam`."""

    shape = ()

    def is_scalar(self: Any) -> bool:
        return not self.shape

    def is_unsigned(self: Any) -> bool:
        return bool(self.dtype.startswith("uint"))

    def is_float8(self: Any) -> bool:
        return bool(self.dtype.startswith("float8"))

    def is_float4(self: Any) -> bool:
        return bool(self.dtype.startswith("float4"))

    def is_boolean(self: Any) -> bool:
        return bool(self.dtype == "bool")

    def tilelang_dtype(self: Any) -> Any:
        return _language().dtype(self.dtype)

    def torch_dtype(self: Any) -> Any:
        return self.tilelang_dtype().as_torch()


class PrimFunc:
    ret_type = None

    @property
    def body(self: Any) -> Any:
        return importlib.import_module("tilegen.compat.statement_walks").Body(self)


class Kernel:
    """TileLang's `JITKernel`."""

    latency = config = ref_latency = None
    execution_backend = "nvrtc"
    out_idx = property(lambda self: list(self.program.outputs))
    params = property(lambda self: list(self.program.parameters))
    kernel_source = property(lambda self: self.get_kernel_source())
    host_source = property(lambda self: self.get_host_source())
    torch_function = adapter = func = property(lambda self: self)
    resource_usage = property(lambda self: self.resources)
    n_regs = property(lambda self: self.resources.registers)
    n_spills = property(lambda self: self.resources.spill_bytes // 4)
    n_max_threads = property(lambda self: self.resources.threads)

    def run_once(self: Any, func: Callable[..., Any] | None = None) -> Any:
        return self.get_profiler().run_once(func)

    def show_source(self: Any, which: str = "kernel") -> None:
        if which not in ("kernel", "host", "both"):
            raise ArgumentError(f'`which` is {which!r}\nUse "kernel", "host" or "both".')
        print(self.host_source if which == "host" else self.get_kernel_source(which == "kernel"))

    def export_sources(self: Any, kernel_path: Any = None, host_path: Any = None) -> None:
        for path, text in ((kernel_path, self.kernel_source), (host_path, self.host_source)):
            if path is not None:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_text(text, encoding="utf-8")

    def print_source_code(self: Any, which: str = "kernel", file: Any = None) -> None:
        if file is None:
            return self.show_source(which)  # type: ignore[no-any-return]
        self.export_sources(*((None, file) if which == "host" else (file, None)))

    def show_ptx(self: Any) -> None:
        print(self.ptx)

    def show_sass(self: Any) -> None:
        print(disassemble(self.cubin))

    def update_tuner_result(self: Any, latency: float, config: Any, ref_latency: float) -> Any:
        self.latency, self.config, self.ref_latency = latency, config, ref_latency
        return self

    def get_tuner_result(self: Any) -> dict[str, Any]:
        if self.config is None:
            raise ArgumentError(f"{self!r} was not tuned\nGet it from @tilegen.autotune.")
        return {name: getattr(self, name) for name in ("latency", "config", "ref_latency")}


_refuse(Kernel, "export_library from_database", "Use kernel.save(path) and tilegen.load(path).")
_refuse(Kernel, "from_tilelang_function", "Use tilegen.compile.")
_refuse(Kernel, "artifact execution_backend_spec", "Read kernel.ptx, cubin or get_kernel_source().")


class Profiler:
    params = property(lambda self: self.kernel.params)
    result_idx = property(lambda self: self.kernel.out_idx)
    adapter = property(lambda self: self.kernel)

    def _get_inputs(self: Any, with_output: bool = False, **options: Any) -> list[Any]:
        inputs: list[Any] = self.make_inputs(options.get("dynamic_symbolic_constraints"))
        if with_output:
            made = zip(self.result_idx, as_list(self.kernel(*inputs)), strict=True)
            for position, output in sorted(made, key=lambda pair: pair[0]):
                inputs.insert(position, output)
        return inputs

    def manual_assert_close(
        self: Any,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Callable[..., Any] | None = None,
    ) -> None:
        """Give `manual_check_prog` the list of the kernel's results, and the reference's."""
        if manual_check_prog is None:
            raise ArgumentError(
                "there is no `manual_check_prog`\nPass one, or use assert_allclose."
            )
        inputs = self.make_inputs() if input_tensors is None else input_tensors
        expected = as_list(reference_program(*inputs))
        manual_check_prog(as_list(self.kernel(*inputs)), expected)

    def assert_consistent(self: Any, repeat: int = 10) -> None:
        """Raise AssertionError unless so many further calls give the first one's results."""
        first = self.kernel(*self.make_inputs())
        for _ in range(repeat):
            self.assert_allclose(lambda *_: first, None, 1e-8, 1e-5, 0)


_refuse(Profiler, "with_default_adapter", "Use kernel.get_profiler().")


class JITFunction:
    """TileLang's `JITImpl`."""

    execution_backend = target_host = verbose = debug_root_path = None
    mode = property(lambda self: "eager" if self.is_eager else "lazy")
    func_source = property(lambda self: inspect.getsource(self.func))

    def is_lazy_mode(self: Any) -> bool:
        return not self.is_eager

    def initialize_jit_mode(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return self.mode

    def par_compile(
        self: Any,
        configs: Iterable[Any],
        num_workers: int | None = None,
        ignore_error: bool = False,
        executor: str = "thread",
    ) -> list[Any]:
        """A kernel for each dict or tuple of arguments, compiled in turn."""

        def compiled(config: Any) -> Any:
            with contextlib.suppress(*[Error] * ignore_error):
                is_named = isinstance(config, Mapping)
                return self.compile(**config) if is_named else self.compile(*config)

        return list(map(compiled, configs))


_refuse(JITFunction, "parse_cache_key", "Call the function; it finds its kernel by itself.")


class TunedFunction:
    jit_impl = property(lambda self: self.function)
    signature = property(lambda self: self.function.signature)
    out_idx = property(lambda self: self.function.out_idx)


class AutoTuner:
    profile_args = property(lambda self: self.settings)


_refuse(
    AutoTuner,
    "compile_args write_cache_dir set_kernel_parameters generate_cache_key",
    "Use set_compile_args and run; the option `records` says where results are kept.",
)


class Tuning:
    """TileLang's `AutotuneResult`."""

    libcode = property(lambda self: self.kernel.get_kernel_source())
    func = property(lambda self: self.kernel.prim_func)


_refuse(
    Tuning, "save_to_disk load_from_disk", "Use result.kernel.save(path) and tilegen.load(path)."
)


class GemmWarpPolicy:
    """The split among warps follows from the instruction that the compiler chooses."""


_refuse(
    GemmWarpPolicy, "compute_warp_partition to_prime_factors", "kernel.explain() shows the split."
)


def _tables(function: Callable[..., Any], shape: Sequence[Any]) -> list[Any]:
    layouts = importlib.import_module("tilegen.language.constructs.layouts")
    return layouts.tables(function, list(map(int, shape)))  # type: ignore[no-any-return]


def _position(indices: Sequence[Any], extents: Sequence[Any]) -> Any:
    return functools.reduce(
        lambda at, pair: at * pair[1] + pair[0], zip(indices, extents, strict=True), 0
    )


class Layout:
    def get_input_shape(self: Any) -> list[Any]:
        return list(self.shape)

    def get_output_shape(self: Any) -> list[int]:
        results = _tables(lambda *indices: self.map_forward_index(indices), self.shape)
        return [int(table.max()) + 1 for table in results]

    def map_linearized_forward_index(self: Any, indices: Sequence[Any]) -> Any:
        return _position(self.map_forward_index(indices), self.get_output_shape())

    def is_equal(self: Any, other: Any) -> bool:
        ours, theirs = (_tables(each.forward_fn, each.shape) for each in (self, other))
        return bool(np.array_equal(ours, theirs))

    def expand(self: Any, leading_shape: Any) -> Any:
        """With further dimensions in front, which the layout leaves as they are."""
        count = len(leading := as_list(leading_shape))
        return type(self)([*leading, *self.shape], lambda *at: [*at[:count], *self(*at[count:])])

    def repeat(self: Any, dim: int, factor: int) -> Any:
        """So many copies along `dim`, one after another in memory."""
        shape, size = list(self.shape), self.shape[dim]
        shape[dim] *= factor

        def forward(*indices: Any) -> list[Any]:
            inner = list(indices)
            inner[dim] = indices[dim] % size
            return [indices[dim] // size, *self(*inner)]

        return self if factor == 1 else type(self)(shape, forward)

    def reshape(self: Any, shape: Sequence[int], rescale_num: int = 1, rescale_den: int = 1) -> Any:
        if rescale_num != rescale_den or prod(shape) != prod(self.shape):
            raise ArgumentError(
                f"a layout of {self.shape} cannot be {shape}\nWrite a new T.Layout."
            )
        inner = functools.partial(_language().index_to_coordinates, shape=self.shape)
        return type(self)(shape, lambda *at: self(*inner(_position(at, shape))))


_SYMBOLIC = """index inverse get_forward_vars get_forward_index get_linearized_forward_index
    map_region_bounds"""
_refuse(Layout, _SYMBOLIC, "A layout is a Python function here. Call map_forward_index.")


class Fragment:
    get_input_shape, get_output_shape = Layout.get_input_shape, Layout.get_output_shape

    def map_forward_index(self: Any, indices: Sequence[Any]) -> list[Any]:
        return self.place(*indices, 0)[1:]  # type: ignore[no-any-return]

    def map_forward_thread(self: Any, indices: Sequence[Any]) -> list[Any]:
        return self.place(*indices, 0)[:1]  # type: ignore[no-any-return]

    def get_thread_size(self: Any) -> int:
        return int(_tables(self.place, [*self.shape, self.replicate])[0].max()) + 1

    def is_equal(self: Any, other: Any) -> bool:
        ours, theirs = (_tables(f.place, [*f.shape, f.replicate]) for f in (self, other))
        return bool(np.array_equal(ours, theirs))

    def repeat(
        self: Any,
        repeats: Sequence[int],
        repeat_on_thread: bool = False,
        lower_dim_first: bool = True,
    ) -> Any:
        """Copies along each dimension, in further threads or in further registers."""
        threads, order = self.get_thread_size(), 1 if lower_dim_first else -1
        registers = self.get_output_shape()

        def place(*indices: Any) -> tuple[Any, Any]:
            pairs = list(zip(indices, self.shape, strict=False))
            replica = indices[-1] if self.replicate > 1 else 0
            thread, *register = self.place(*(i % size for i, size in pairs), replica)
            copy = _position([i // size for i, size in pairs][::order], repeats[::order])
            if repeat_on_thread:
                return thread + copy * threads, register
            return thread, _position([copy, *register], [1, *registers])

        shape = [size * count for size, count in zip(self.shape, repeats, strict=True)]
        return type(self)(shape, place, replicate=int(self.replicate))


_refuse(
    Fragment,
    f"thread condense_rep_var {_SYMBOLIC}",
    "A fragment is a Python function here. Call map_forward_thread or map_forward_index.",
)
