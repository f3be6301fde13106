"""Released names and signatures stay. `python -m tests.test_public_api` records new ones."""

import enum
import importlib
import inspect
import re
from pathlib import Path
from types import ModuleType

import tilegen

RECORD = Path(__file__).with_name("public_api.txt")
MANUAL = " ".join(page.read_text() for page in (RECORD.parent.parent / "docs").glob("*.md"))
#: A class's members are public if the manual's code names them.
DOCUMENTED = set(re.findall(r"[`.]([a-z]\w*)", MANUAL))
MODULES = [
    "tilegen",
    "tilegen.autotuner",
    "tilegen.launch",
    "tilegen.runtime",
    *(f"tilegen.layout.{name}" for name in ("fragments", "shared", "tmem", "picture")),
]


def parameters(function):
    """Without annotations, which a program cannot depend on."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(signature.replace(parameters=plain, return_annotation=signature.empty))
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def describe(name, value):
    if isinstance(value, enum.EnumMeta):
        yield from (f"{name}.{member}" for member in value.__members__)
    elif inspect.isclass(value):
        yield f"{name}{parameters(value)}"
        for attribute in sorted(
            DOCUMENTED.intersection(dir(value)) - set(dir(tuple)) - set(dir(str))
        ):
            member = inspect.getattr_static(value, attribute)
            called = inspect.isroutine(member) and not inspect.isdatadescriptor(member)
            yield f"{name}.{attribute}{parameters(getattr(value, attribute)) if called else ''}"
    else:
        yield f"{name}{parameters(value) if inspect.isfunction(value) else ''}"


def public_api():
    modules, lines = list(MODULES), set()
    for module_name in modules:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            value = getattr(module, name)
            if not isinstance(value, ModuleType):
                lines.update(describe(f"{module_name}.{name}", value))
                continue
            # Programs import TileLang's modules without the word `compat`.
            path = value.__name__.replace("tilegen.compat.", "tilegen.")
            if path not in modules and hasattr(value, "__all__"):
                modules.append(path)
    return sorted(lines)


def is_extended(old, new):
    """Whether `new` is the signature `old` with further optional parameters at its end."""
    added = new.removeprefix(old.removesuffix(")"))
    added = f", {added}" if old.endswith("()") and added not in (new, ")") else added
    is_optional = not re.search(r", \w+(,|\)$)", added)
    return old.endswith(")") and added != new and added.startswith(", ") and is_optional


def test_the_public_names_and_signatures_are_those_recorded():
    recorded, present = set(RECORD.read_text().splitlines()), set(public_api())
    lost = [old for old in recorded - present if not any(is_extended(old, x) for x in present)]
    assert sorted(lost) == [], "programs may rely on these"
    assert sorted(present - recorded) == [], "record these, if they are meant to stay for good"


def test_the_package_says_that_it_is_typed():
    assert Path(tilegen.__file__).with_name("py.typed").exists()


if __name__ == "__main__":
    RECORD.write_text("\n".join(sorted({*RECORD.read_text().splitlines(), *public_api()})) + "\n")
