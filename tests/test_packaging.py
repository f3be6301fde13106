"""The package installs from a wheel and from git, and works away from the checkout."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime import standin
from tilegen import __version__, cli

ROOT = Path(__file__).parents[1]
# The dependencies come from this environment, so nothing is downloaded.
PIP_OPTIONS = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what the build reads, so that it leaves nothing in the checkout."""
    folder = tmp_path / "source"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "tilegen", folder / "tilegen", ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", *PIP_OPTIONS, "-w", source.parent, source)
    return source.parent / f"tilegen-{__version__}-py3-none-any.whl"


def git_url(source):
    settings = ["user.name=Test", "user.email=test@example.com", "commit.gpgsign=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


def files(package):
    paths = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in paths if path.is_file()}


@pytest.mark.parametrize("build", [wheel, git_url])
def test_an_installed_copy_runs_the_demo(build, source, tmp_path):
    site, expected = tmp_path / "site", files(source / "tilegen")
    pip = [sys.executable, "-m", "pip", "install", *PIP_OPTIONS, "--no-compile"]
    run(*pip, "--target", site, build(source))
    assert files(site / "tilegen") == expected

    environment = {**os.environ, "PYTHONPATH": str(site), "TILEGEN_CACHE_DIR": str(tmp_path / "c")}
    away = {"env": environment, "cwd": tmp_path}
    home = run(sys.executable, "-c", "import tilegen; print(tilegen.__path__[0])", **away)
    assert Path(home.strip()) == site / "tilegen"
    assert "sm_90a" in run(site / "bin" / "tilegen", "demo", "--target", "sm_90a", **away)


def test_a_saved_kernel_runs_on_a_gpu_with_only_the_runtimes_packages(tmp_path):
    """The install of docs/deployment.md, made of links, and with no site-packages in reach."""
    environment, site = standin.build(tmp_path), tmp_path / "site"
    links = {name: name for name in ("numpy", "ml_dtypes", "tilegen")}
    links |= {f"cuda/{name}": f"cuda.{name}" for name in ("bindings", "pathfinder")}
    (site / "cuda").mkdir(parents=True)
    for link, module in links.items():
        (site / link).symlink_to(importlib.util.find_spec(module).submodule_search_locations[0])
    # The stand-in's own package imports pytest and NVRTC, to build it.
    ignore = shutil.ignore_patterns("__init__.py")
    shutil.copytree(standin.__path__[0], site / "tests/runtime/standin", ignore=ignore)
    script = f"""
import importlib.util, numpy, tilegen
from tests.runtime.standin import driver
assert not any(map(importlib.util.find_spec, ["tvm", "tvm_ffi", "nvidia"]))
kernel = tilegen.load({str(ROOT / "tests/runtime/sample_v1.tgk")!r})
x = tilegen.Pool().array(numpy.arange(3, dtype="f4"))
print(kernel.target, numpy.asarray(kernel(x, 0.5)).tolist(), bool(driver.launches))
"""
    environment |= {"PYTHONPATH": str(site), "STANDIN_GPUS": "80"}
    printed = run(sys.executable, "-S", "-c", script, env=environment, cwd=tmp_path)
    assert printed == "sm_80 [0.5, 108.5, 216.5] True\n"


def test_the_module_runs_as_the_command():
    assert run(sys.executable, "-m", "tilegen", "--version") == f"tilegen {__version__}\n"


def test_the_command_reports_an_error_without_a_traceback(capsys):
    assert cli.main(["demo", "--target", "sm_75"]) == 1
    assert "tilegen: error: unknown target 'sm_75'" in capsys.readouterr().err
