"""`tilegen tune`: search for a kernel's best configuration, and manage the records."""

from __future__ import annotations

import argparse
import ast
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from tilegen.errors import ArgumentError

_OPTIONS = ("budget", "trials", "timeout", "workers", "ray", "gpu", "records")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    search = actions.add_parser("run", help="tune a @tilegen.autotune or @tilegen.jit function")
    add = search.add_argument
    add("function", metavar="FILE.py:NAME", help="or MODULE:NAME")
    add("arguments", nargs="*", metavar="NAME=VALUE", help="the function's arguments and sizes")
    add("--over", action="append", metavar="NAME=A,B,...", help="an axis of the space to search")
    add("--size", action="append", metavar="NAME=VALUE", help="a dynamic size or a scalar")
    add("--target", help="such as sm_80; by default the GPU's, else sm_90a")
    add("--budget", type=float, metavar="SECONDS", help="start nothing new after this long")
    add("--trials", type=int, metavar="N", help="compile the N with the best bounds")
    add("--timeout", type=float, metavar="SECONDS", help="the deadline of one candidate's run")
    add("--workers", type=int, metavar="N", help="compile in N processes")
    add("--ray", metavar="ADDRESS", help="search on this Ray cluster")
    add("--gpu", metavar="NAME", help="the GPUs to use on a cluster, or the one to estimate for")
    add("--plot", metavar="FILE.svg", help="draw the results")
    show = actions.add_parser("show", help="print the recorded searches")
    export = actions.add_parser("export", help="write all measured records to one file")
    merge = actions.add_parser("import", help="add an exported file to the records")
    for action in (export, merge):
        action.add_argument("file", type=Path, metavar="FILE")
    for action in (search, show):
        action.add_argument("--rows", type=int, default=10, help="candidates in a table")
    for action in (search, show, export, merge):
        action.add_argument("--records", metavar="DIR", help="by default, in the kernel cache")


# Each action imports what it needs, so that `--help` does not wait for TVM.
def run(args: argparse.Namespace) -> int:
    from tilegen.tune.records import Records

    if args.action == "run":
        _search(args)
    elif args.action == "export":
        print(f"Records written to {args.file}: {Records(args.records).export(args.file)}")
    elif args.action == "import":
        print(f"Records read from {args.file}: {Records(args.records).merge(args.file)}")
    else:
        _show(args)
    return 0


def _show(args: argparse.Namespace) -> None:
    from tilegen.tune.records import Records
    from tilegen.tune.report import table
    from tilegen.tune.trials import vote

    records, tables = Records(args.records), []
    for record in records:
        key, basis = record.key, f"measured on {record.gpu}" if record.gpu else "an estimate"
        given = ", ".join(f"{n}={v!r}" for n, v in (key["arguments"] | key["sizes"]).items())
        title = f"{key['kernel']}({given}) for {key['target']}: {basis}"
        title += "" if record.searches else ", unfinished"
        # Earlier searches may be of a kernel that has been edited since.
        names = [record.trials, *record.searches.values()][-1]
        latest = {name: trial for name, trial in record.trials.items() if name in names}
        trials = sorted(vote(latest, *key["tolerances"]).values(), key=lambda trial: trial.rank)
        tables.append(table(f"{title}\n{'; '.join(key['parameters'])}", trials, args.rows))
    print("\n\n".join(tables) or f"There are no records in {records.directory or 'the cache'}.")


def _search(args: argparse.Namespace) -> None:
    from tilegen.compiler.jit import JITFunction
    from tilegen.tune.api import TunedFunction, retargeted
    from tilegen.tune.settings import Settings

    found = load_function(args.function)
    axes = {
        name: [value_of(text) for text in values.split(",")]
        for name, values in pairs(args.over).items()
    }
    if isinstance(found, TunedFunction):
        function, configs, settings = found.function, axes or found.configs, found.settings
    elif isinstance(found, JITFunction) and axes:
        function, configs, settings = found, axes, Settings()
    else:
        raise ArgumentError(
            f"{args.function} has no search space\nName a @tilegen.autotune function, or a "
            "@tilegen.jit function with axes such as --over block_M=64,128."
        )
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    sizes = {name: value_of(text) for name, text in pairs(args.size).items()}
    settings = settings.updated({**options, "sizes": {**settings.sizes, **sizes}})
    tuned = TunedFunction(retargeted(function, target=args.target), configs, settings)
    kernel = tuned.compile(**{name: value_of(text) for name, text in pairs(args.arguments).items()})
    if kernel.tuning is None:
        given = ", ".join(kernel.config)
        raise ArgumentError(f"{given} is given, so nothing is tuned\nLeave it out.")
    print(kernel.tuning.table(args.rows))
    if kernel.awaits:
        print(f"Nothing was run, since only a caller can give {', '.join(kernel.awaits)}.")
    if args.plot:
        kernel.tuning.plot(args.plot)


def pairs(texts: list[str] | None) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise ArgumentError(f"{text!r} has no value\nWrite NAME=VALUE.")
    return dict(text.split("=", 1) for text in texts or ())


def value_of(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


def load_function(spelling: str) -> Any:
    place, _, name = spelling.rpartition(":")
    path = Path(place)
    if not place or (path.suffix == ".py" and not path.is_file()):
        raise ArgumentError(f"cannot find {spelling}\nWrite FILE.py:NAME or MODULE:NAME.")
    # As when it is run as a script, the file's neighbours can be imported.
    sys.path.insert(0, str(path.resolve().parent if path.suffix == ".py" else Path.cwd()))
    try:
        if spec := path.suffix == ".py" and importlib.util.spec_from_file_location(path.stem, path):
            module = importlib.util.module_from_spec(spec)
            sys.modules.setdefault(spec.name, module)
            assert spec.loader
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(place)
    except ImportError as error:
        raise ArgumentError(f"cannot import {place}: {error}") from error
    if not hasattr(module, name):
        raise ArgumentError(f"{place} has no {name!r}\nName one of its functions.")
    return getattr(module, name)
