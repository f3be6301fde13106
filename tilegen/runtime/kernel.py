"""A compiled kernel, as its user sees it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilegen._moved import tilelang_members
from tilegen.errors import ArgumentError
from tilegen.hardware.targets import Target, find_target
from tilegen.launch import Launch
from tilegen.runtime import backend, storage
from tilegen.runtime.fast_path import MISS
from tilegen.runtime.host_source import host_source
from tilegen.runtime.program import Program, Resources
from tilegen.runtime.runner import Runner
from tilegen.schedule import Schedule

if TYPE_CHECKING:
    from tilegen.hardware.machine import Machine
    from tilegen.runtime.profiler import Profiler, TensorSupplyType
    from tilegen.sim import Estimate, Report

#: While a graph captures, what takes this thread's calls instead of running them.
recorder: ContextVar[Callable[[Kernel, tuple[Any, ...]], Any] | None] = ContextVar(
    "recorder", default=None
)


class Kernel:
    """Call it with the parameters that are not outputs. It returns one output, a list, or None.

    `sources` maps the base names in the PTX's line information to the author's files. `rebuild`
    gives the same function's kernel for another target.
    """

    def __init__(
        self,
        program: Program,
        sources: Mapping[str, str] | None = None,
        rebuild: Callable[[Target], Kernel] | None = None,
    ) -> None:
        self.program = program
        self.sources = dict(sources or {})
        self._runner = Runner(program, self.sources)
        self._shortcut = self._runner.shortcuts.call
        self._rebuild = rebuild
        #: The traced function, for a kernel that was compiled in this process.
        self.prim_func: Any = None

    __getattr__ = tilelang_members("Kernel")

    def __repr__(self) -> str:
        return f"<Kernel {self.program.name} for {self.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # The runner's caches hold driver handles, which mean nothing in another process.
        return type(self), (self.program, self.sources)

    def __call__(self, *args: Any) -> Any:
        if record := recorder.get():
            return record(self, args)
        result = self._shortcut(args)
        return self._runner.call(args) if result is MISS else result

    def bind(self, *args: Any) -> list[Launch]:
        """The launches that a call would make, without making them.

        Host arrays appear in them as NumPy views. Outputs and workspaces are newly allocated.
        """
        return self._runner.bind(args)

    def check(self, *args: Any, **options: Any) -> list[Report]:
        """Run a call in the checking simulator, whatever the back end, and report on each launch.

        It works on copies, so the arguments do not change. A fault raises `KernelError`. The
        `options` are those of `tilegen.sim.run`: `completion`, `seed` and `step_limit`.
        """
        return self._runner.check(args, **options)

    def estimate(
        self, *args: Any, gpu: str | Machine | None = None, clock_mhz: float | None = None
    ) -> Estimate:
        """Estimate a call's time, and what limits it, with no GPU. It changes no argument.

        `gpu` is "A100", "H100", "H200" or "B200"; left out, it is the target's usual card.
        `clock_mhz` defaults to that card's clock under load. Only values that steer the kernel are
        read, so the other arrays may be `np.zeros`, which take no memory.
        """
        return self._runner.estimate(args, gpu, clock_mhz)

    @property
    def target(self) -> str:
        return self._runner.target.name

    @property
    def ptx(self) -> str:
        return self.program.ptx

    @property
    def cubin(self) -> bytes:
        return self.program.cubin

    @property
    def resources(self) -> Resources:
        return self.program.resources

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        """One for each pipelined loop, in program order. `T.Pipelined(schedule=)` takes one."""
        return self.program.schedules

    def explain(self) -> str:
        """Instructions, layouts and schedule, and every slow path with its cause."""
        return self.program.explanation

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The CUDA text, and unless `kernel_only`, the host side in a comment after it."""
        if kernel_only:
            return self.program.cuda_source
        host = "".join(f"// {line}\n" for line in self.get_host_source().splitlines())
        return f"{self.program.cuda_source}\n{host}"

    def get_host_source(self) -> str:
        """What a call checks, allocates and launches, as pseudocode."""
        return host_source(self.program)

    def export_ptx(self, path: str | os.PathLike[str]) -> None:
        _export(Path(path), self.ptx)

    def export_sass(self, path: str | os.PathLike[str]) -> None:
        """Write the disassembly, which needs cuobjdump and nvdisasm."""
        from tilegen.toolkit.nvrtc import disassemble

        _export(Path(path), disassemble(self.cubin))

    def get_profiler(self, tensor_supply_type: TensorSupplyType | None = None) -> Profiler:
        """An object that makes inputs for this kernel, checks its results and times it."""
        from tilegen.runtime.profiler import Profiler, TensorSupplyType

        return Profiler(self, tensor_supply_type or TensorSupplyType.Auto)

    def save(self, path: str | os.PathLike[str], targets: Iterable[object] = ()) -> None:
        """Write one file that `tilegen.load` runs with neither TVM nor NVRTC.

        Besides this kernel the file holds `targets`. Each is a target's name, to compile the same
        function for, or a kernel with the same parameters, such as one tuned for another GPU.
        """
        programs, sources = {self.target: self.program}, dict(self.sources)
        for item in [targets] if isinstance(targets, str | Kernel) else targets:
            other = item if isinstance(item, Kernel) else self._for_target(find_target(item))
            if _interface(other.program) != _interface(self.program):
                raise ArgumentError(
                    f"{other!r} takes other parameters than {self!r}\n"
                    "The kernels in one file have the same dtypes, shapes and outputs."
                )
            if programs.setdefault(other.target, other.program) != other.program:
                raise ArgumentError(
                    f"there are two kernels for {other.target}\nA file holds one for each target."
                )
            sources |= other.sources
        try:
            storage.write(Path(path), list(programs.values()), sources)
        except OSError as error:
            raise ArgumentError(f"cannot write {path}: {error.strerror}") from error

    def _for_target(self, target: Target) -> Kernel:
        if target.name == self.target:
            return self
        if self._rebuild is None:
            raise ArgumentError(
                f"{self!r} no longer has its function, so it cannot be compiled for {target}\n"
                "Compile the function for that target, and pass the kernel in `targets`."
            )
        return self._rebuild(target)


def _interface(program: Program) -> object:
    """What a caller must know of a program. Names, and needs such as alignment, may differ."""
    return program.outputs, [(p.dtype, getattr(p, "shape", None)) for p in program.parameters]


def load(path: str | os.PathLike[str], target: object = None) -> Kernel:
    """The kernel that `Kernel.save` wrote.

    From a file with several targets it takes `target`, else the default one, else one that a GPU
    here runs, else the first.
    """
    try:
        programs, sources = storage.read(Path(path))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
    held = {find_target(program.target): program for program in programs}

    def kernel_for(chosen: Target) -> Kernel:
        if chosen not in held:
            names = ", ".join(map(str, held))
            raise ArgumentError(f"{path} holds {names}, not {chosen}\nCompile for {chosen}.")
        return Kernel(held[chosen], sources, kernel_for)

    if target is not None:
        return kernel_for(find_target(target))
    if len(held) > 1 and (default := backend.default_target()) in held:
        return kernel_for(default)
    runnable = [candidate for candidate in held if len(held) > 1 and backend.gpu_for(candidate)]
    return kernel_for(max(runnable, key=lambda t: t.capability, default=next(iter(held))))


def _export(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from error
