"""Traces a `score_mod` or a `mask_mod` for PyTorch, even while Dynamo traces the caller."""

from __future__ import annotations

from typing import Any

import torch

from tilegen.ops.flash import capture, tracing


def traced_mod(name: str, function: Any, q: Any) -> tuple[str | None, list[Any]]:
    """The text of its formula, and the arrays that it reads as tensors on the device of q."""
    reader = _CompilingReader if torch.compiler.is_dynamo_compiling() else _Reader
    text, arrays = tracing.trace(name, function, reader, _formula_of)
    return text, [array.to(q.device) for array in arrays]


def _formula_of(name: str, description: capture.Description) -> tuple[str, tuple[int, ...], str]:
    return tracing.formula_of(name, description)


# This is `torch.compiler.assume_constant_result`, which would import all of Dynamo.
_formula_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Reader(capture.Reader):
    def array(self, value: Any) -> tuple[Any, str, int]:
        tensor = value if isinstance(value, torch.Tensor) else torch.as_tensor(value)
        return tensor, str(tensor.dtype).removeprefix("torch."), tensor.dim()


class _CompilingReader(_Reader):
    def number(self, value: Any) -> Any:
        """Dynamo makes a symbol of a number that has changed, but a formula needs its value."""
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)

    def inside(self, function: Any) -> capture.Inside:
        found: list[Any] = []
        torch._dynamo.comptime.comptime(_look_inside)
        return capture.Inside(*found)


def _look_inside(context: Any) -> None:
    """Fills the caller's `found` from its `function`, with Dynamo's own view of that.

    Traced code cannot read the closure of a function that traced code has made. Dynamo has it,
    though, to inline calls: it binds the closure and the defaults as it would for one.
    """
    from torch._dynamo import source, variables

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function, found = (tracer.symbolic_locals[name].realize() for name in ("function", "found"))
    code, scope = function.get_code(), function.get_globals()
    home = source.GlobalSource(tracer.output.install_global_by_id("___mod_globals", scope))

    def build(value: Any, origin: Any = None) -> Any:
        return variables.VariableTracker.build(tracer, value, origin)

    def by_name(values: dict[str, Any]) -> Any:
        return variables.ConstDictVariable({build(name): each for name, each in values.items()})

    if isinstance(function, variables.NestedUserFunctionVariable):
        cells = function.closure.items if function.closure else ()
        defaults, keywords = function.defaults, function.kwdefaults
    else:
        defaults, keywords = (function.var_getattr(tracer, f"__{n}defaults__") for n in ("", "kw"))
        required = code.co_argcount - len(function.fn.__defaults__ or ())
        names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        bound = function.bind_args(tracer, [build(0)] * required, dict.fromkeys(names, build(0)))
        cells = [bound[name] for name in code.co_freevars]
    closure = map(tracer.output.side_effects.load_cell, cells)
    used = [name for name in capture.names_in(code) if name in scope]
    found.items[:] = (
        build(code),
        by_name({n: build(scope[n], source.DictGetItemSource(home, n)) for n in used}),
        by_name(dict(zip(code.co_freevars, closure, strict=True))),
        build(None) if defaults is None else defaults,
        build(None) if keywords is None else keywords,
    )
