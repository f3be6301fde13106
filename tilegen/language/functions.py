"""`T.prim_func` and `T.macro`: running a rewritten function to get its IR."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from tilegen._moved import tilelang_members
from tilegen.errors import CompileError, Error, Span
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.printer import show
from tilegen.language.constructs.allocation import Ref, TensorType
from tilegen.language.constructs.buffers import Buffer, Element, Variable
from tilegen.language.rewriting import source
from tilegen.language.rewriting.names import Reference
from tilegen.language.tiles.copies import assign_slice
from tilegen.language.tracing import host_sizes
from tilegen.language.tracing.dtypes import name_of
from tilegen.language.tracing.indices import as_list, evaluated
from tilegen.language.tracing.tracer import ACTIVE, Tracer, is_authors, refuse
from tilegen.language.tracing.values import Value


@dataclass(frozen=True, eq=False, repr=False)
class PrimFunc(ir.Function):
    """A traced function."""

    #: The parameters that it made with `T.empty` and returns.
    outputs: tuple[int, ...] = ()
    #: The `pass_configs` and `compile_flags` that its body asks for.
    options: dict[str, Any] | None = None
    #: What `with_attr` has attached. The compiler reads none of it.
    attrs: dict[str, Any] | None = None

    __getattr__ = tilelang_members("PrimFunc")

    @property
    def buffer_map(self) -> dict[ir.Buffer, ir.Buffer]:
        """The parameters that are tensors, each under itself, as TVM's functions list them."""
        return {param: param for param in self.params if isinstance(param, ir.Buffer)}

    def with_attr(self, key: str | Mapping[str, Any], value: Any = None) -> PrimFunc:
        attrs = (self.attrs or {}) | ({key: value} if isinstance(key, str) else dict(key))
        return replace(self, name=str(attrs.get("global_symbol", self.name)), attrs=attrs)

    def script(self) -> str:
        return show(self)

    __repr__ = script

    def show(self) -> None:
        print(self)


@contextmanager
def traced(name: str) -> Iterator[Tracer]:
    """A new trace, in which a `TypeError` or the like is reported at the author's line."""
    tracer = Tracer(name, assign_slice)
    token = ACTIVE.set(tracer)
    try:
        try:
            yield tracer
        except Exception as error:
            if tracer.forbidden in (None, error):
                raise
        if tracer.forbidden:
            raise tracer.forbidden
    except Error:
        raise
    except (TypeError, AttributeError, NameError, IndexError, RecursionError) as error:
        lines = [f for f in traceback.extract_tb(error.__traceback__) if is_authors(f.filename)]
        if not lines:
            raise
        span = Span(lines[-1].filename, lines[-1].lineno or 0)
        raise CompileError(f"{type(error).__name__}: {error}", span) from error
    finally:
        ACTIVE.reset(token)


def parameter(name: str, annotation: Any, span: Span | None) -> Buffer | Value:
    if isinstance(annotation, TensorType):
        return annotation.buffer(name, span=span)
    if not isinstance(annotation, str) and annotation not in (int, float, bool):
        refuse(
            f"the parameter `{name}` is neither a tensor nor a scalar",
            "Annotate it with T.Tensor(shape, dtype), or with a dtype such as T.int32.",
            span=span,
        )
    return Value(ex.variable(name, name_of(annotation)))


def finish(tracer: Tracer, inputs: Sequence[Buffer | Value], result: Any, span: Span) -> PrimFunc:
    """Check a finished trace, whose function returned `result`, and make it a `PrimFunc`."""
    if not tracer.kernels:
        refuse(f"{tracer.name} launches nothing", "Add a `with T.Kernel(...)` block.", span=span)
    items = [] if result is None else as_list(result)
    returned = [item.node if isinstance(item, Buffer) else None for item in items]
    if len(returned) != len(tracer.outputs) or set(returned) != set(tracer.outputs):
        made = ", ".join(buffer.name for buffer in tracer.outputs) or "none"
        refuse(
            f"{tracer.name} returns {result!r}",
            f"A kernel function returns each tensor that it made with T.empty ({made}), once.",
            "Parameters are written in place, and T.alloc_global makes a workspace.",
            span=span,
        )
    params = [item.node if isinstance(item, Buffer) else item.expr for item in inputs]
    known: set[ex.Var] = set()
    for param in params:
        sizes = (*param.shape, *(param.strides or ())) if isinstance(param, ir.Buffer) else [param]
        known.update(*(ex.variables_in(size) for size in sizes if not isinstance(size, int)))
    for size, used in tracer.sizes.items():
        if size not in known:
            refuse(
                f"the size `{size.name}` is not part of any parameter's shape or strides",
                "A launch reads its sizes from its tensors. Pass this one as a scalar parameter.",
                span=used,
            )
    outputs = tuple(range(len(params), len(params) + len(returned)))
    kernels = tuple(
        replace(kernel, grid=tuple(host_sizes.spelt_out(size, kernel.span) for size in kernel.grid))
        for kernel in tracer.kernels
    )
    workspaces, buffers = tuple(tracer.workspaces), tuple(tracer.buffers)
    parts = tracer.name, (*params, *returned), kernels, workspaces, buffers, span
    return PrimFunc(*parts, outputs, tracer.options or None)


def _annotation(function: FunctionType, name: str, scope: dict[str, Any]) -> Any:
    try:
        return source.annotation(function, name, scope)
    except NameError as error:
        refuse(
            f"the annotation of `{name}` cannot be evaluated: {error}",
            "Under `from __future__ import annotations` it sees only globals and the variables "
            "of functions that are still running.",
            span=source.span_of(function),
        )


def prim_func(func: Callable[..., Any] | None = None, *, eager_jit: bool = False) -> Any:
    """Trace a function whose parameters are annotated with tensor types and dtypes."""
    if func is None:
        return prim_func
    function = source.check_function(func, "@T.prim_func")
    span, body = source.span_of(function), source.rewritten(function)
    postponed = any(type(value) is str for value in function.__annotations__.values())
    scope = source.enclosing_names(function) if postponed else {}
    with traced(function.__name__) as tracer:
        inputs: dict[str, Buffer | Value] = {}
        for name in inspect.signature(function).parameters:
            inputs[name] = parameter(name, _annotation(function, name, scope | inputs), span)
        positional = list(inputs.values())[: body.__code__.co_argcount]
        keywords = dict(list(inputs.items())[len(positional) :])
        return finish(tracer, list(inputs.values()), body(*positional, **keywords), span)


def _by_reference(name: str, value: Any) -> Reference:
    if not isinstance(value, Element):
        refuse(
            f"the parameter `{name}` is a T.Ref, so it needs a variable or element, not {value!r}"
        )
    return Reference(Variable(value.buffer, evaluated(value.indices)))


def macro(func: Callable[..., Any] | None = None) -> Any:
    """A function that is inlined at each call, with a kernel's rules for control flow."""
    if func is None:
        return macro
    function = source.check_function(func, "@T.macro")
    references = [
        name
        for name, value in function.__annotations__.items()
        if value is Ref or (isinstance(value, str) and value.rpartition(".")[2] == "Ref")
    ]
    # Its text is read now, while its file still holds it.
    source.rewritten(function)

    @functools.wraps(function)
    def inlined(*arguments: Any, **keywords: Any) -> Any:
        body = source.rewritten(function)
        if not references:
            return body(*arguments, **keywords)
        bound = inspect.signature(function).bind(*arguments, **keywords)
        for name in bound.arguments.keys() & references:
            bound.arguments[name] = _by_reference(name, bound.arguments[name])
        return body(*bound.args, **bound.kwargs)

    return inlined
