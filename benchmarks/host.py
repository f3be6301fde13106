"""What `make gpu-check` and `make bench` need of a GPU host, which may have no network."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_pack import ARCHIVE, ROOT
from tilegen.runtime.backend import target_of
from tilegen.runtime.cuda.driver import survey

#: How long an interrupted pytest gets to print its summary.
GRACE_SECONDS = 8


class Unfit(Exception):
    """Nothing can be run on this host, for the reason given."""


def unpack_tvm(archive: Path, folder: Path) -> None:
    with tarfile.open(archive, "r|xz") as tar:
        tar.extractall(folder, filter="data")


def run(arguments: list[str], environment: dict[str, str], seconds: float) -> str:
    """Run Python with a deadline, since a kernel that hangs cannot be interrupted from within."""
    return run_program([sys.executable, *arguments], environment, seconds)


def run_program(command: list[str], environment: dict[str, str], seconds: float) -> str:
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        status = process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        return f"NOT FINISHED in {seconds:.0f} s"
    finally:
        for stop in (signal.SIGINT, signal.SIGKILL):
            try:
                os.killpg(process.pid, stop)
                process.wait(GRACE_SECONDS)
            except (ProcessLookupError, subprocess.TimeoutExpired):
                continue
    return f"FAILED with status {status}" if status else "passed"


def environment_for(site: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(ROOT), site, os.environ.get("PYTHONPATH")]))
    return {
        **{name: value for name, value in os.environ.items() if name != "TILEGEN_TARGET"},
        "PYTHONPATH": path,
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TILEGEN_BACKEND": "cuda",
        # Beside PyTorch, TVM's FFI would otherwise build a C++ extension when first imported.
        "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
    }


def describe_gpus(command: str) -> str:
    gpus, reason = survey()
    if not any(map(target_of, gpus)):
        reason = reason or f"tilegen has no target for {' or '.join(map(str, gpus))}"
        raise Unfit(f"{command} needs a GPU, but {reason}.\nNothing ran; `make test` needs none.")
    return ", ".join(map(str, gpus))


@contextlib.contextmanager
def workplace() -> Iterator[tuple[Path, dict[str, str]]]:
    """A scratch folder, and the environment of a process that compiles and runs on the GPU."""
    with tempfile.TemporaryDirectory() as folder:
        if importlib.util.find_spec("tvm") is None:
            if not ARCHIVE.exists():
                raise Unfit(
                    f"TVM is not installed, and there is no {ARCHIVE}.\n"
                    "Run `make gpu-pack` on a machine with a network, and bring that file along."
                )
            unpack_tvm(ARCHIVE, Path(folder))
        yield Path(folder), environment_for(folder)
