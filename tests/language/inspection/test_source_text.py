"""The rewrite finds a kernel's text wherever Python keeps it."""

import ast
import linecache
import runpy

import pytest

import tilegen
import tilegen.language as T
from tests.language.harness import ints
from tests.reference.interpreter import interpret

PLAIN = '''import tilegen.language as T

def make(n):
    dtype = T.int32
    @T.prim_func
    def main(A: T.Tensor((n,), dtype), step: "int32"):
        """A string whose
lines are not indented."""
        with T.Kernel(1, threads=1):
            for größe in range(2):
                A[größe] += step
    return main

kernel = make(2)
'''
METHOD = """import tilegen.language as T

class Base:
    def extent(self):
        return 2

class Maker(Base):
    __scale = 1

    @T.macro
    def add(self, A, step):
        for i in range(super().extent()):
            A[i] += step * self.__scale

    def make(self):
        @T.prim_func
        def main(A: T.Tensor((2,), T.int32), *, step: T.int32):
            with T.Kernel(1, threads=1):
                self.add(A, step * self.__scale)
        return main

kernel = Maker().make()
"""
TEXTS = {
    "plain": PLAIN.encode(),
    "CRLF and a BOM": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "form feeds": PLAIN.replace("def make", "\f\n# \f \u2028\n\fdef make").encode(),
    "CR, and no last line end": PLAIN.rstrip().replace("\n", "\r").encode(),
    "tabs": PLAIN.replace("    ", "\t").encode(),
    "latin-1": f"# coding: latin-1\n{PLAIN}".encode("latin-1"),
    "postponed annotations": f"from __future__ import annotations\n{PLAIN}".encode(),
    "methods": METHOD.encode(),
}


def adds_step(kernel):
    A = ints(1, 2)
    interpret(kernel, A, 10)
    return A.tolist() == [11, 12]


def load(folder, text):
    (path := folder / "kernel.py").write_bytes(text)
    return runpy.run_path(str(path))["kernel"]


@pytest.mark.parametrize("kind", TEXTS)
def test_files(kind, tmp_path):
    assert adds_step(load(tmp_path, TEXTS[kind]))


def test_a_notebook_cell(monkeypatch):
    name, scope = "<ipython-input-3-0a1b2c>", {}
    monkeypatch.setitem(linecache.cache, name, (len(PLAIN), None, PLAIN.splitlines(True), name))
    exec(compile(PLAIN, name, "exec"), scope)
    assert adds_step(scope["kernel"])


def test_no_source():
    with pytest.raises(tilegen.CompileError, match=r"(?s)source of main.*exec\(\)"):
        exec(PLAIN, {})
    with pytest.raises(tilegen.CompileError, match="lambda"):
        T.macro(lambda: None)


def test_a_long_elif_chain(tmp_path):
    cases = "".join(f"        elif A[0] == {i}: A[1] = {i * i}\n" for i in range(1, 150))
    head = "import tilegen.language as T\n@T.prim_func\ndef kernel(A: T.Tensor(2, T.int32)):\n"
    text = f"{head}    with T.Kernel(1):\n        if A[0] == 0: pass\n{cases}"
    A = ints(140, 0)
    interpret(function := load(tmp_path, text.encode()), A)
    assert A[1] == 140 * 140
    tilegen.compile(function)(A := ints(149, 0))
    assert A[1] == 149 * 149


FACTORY = """import tilegen
import tilegen.language as T

def make():
    @T.prim_func
    def main(A: T.Tensor((2,), T.int32), step: T.int32):
        with T.Kernel(1, threads=1):
            for i in range(2):
                A[i] += step + 0
    return main

def eager(A):
    A: T.Tensor((2,), T.int16)
    with T.Kernel(1):
        T.clear(A)
"""
DECORATED = FACTORY.replace("def eager", "@tilegen.jit\ndef eager")


def test_a_file_that_is_saved_after_import_gives_the_imported_text(tmp_path):
    (path := tmp_path / "kernel.py").write_text(DECORATED)
    old = runpy.run_path(str(path))
    path.write_text("\n" + DECORATED.replace("+ 0", "+ 1"))
    assert adds_step(old["make"]())
    assert not adds_step(runpy.run_path(str(path))["make"]())
    path.unlink()
    assert adds_step(old["make"]()) and old["eager"].get_tir().params[0].dtype == "int16"


@pytest.mark.parametrize("edit", [("+ 0", "+ 1"), (" + 0", ""), ("+=", "-="), ("def make", "(")])
def test_a_text_that_was_never_read_is_refused_once_it_has_changed(edit, tmp_path):
    (path := tmp_path / "kernel.py").write_text(FACTORY)
    make = runpy.run_path(str(path))["make"]
    path.write_text(FACTORY.replace(*edit))
    with pytest.raises(tilegen.CompileError, match="has changed since it was imported"):
        make()
    path.write_text(FACTORY + "# Elsewhere, an edit does no harm.\n")
    assert adds_step(make())


def test_a_reload_that_changes_only_a_declaration(tmp_path):
    functions = []
    for dtype in ("int16", "int64"):
        (path := tmp_path / "kernel.py").write_text(DECORATED.replace("int16", dtype))
        functions.append(runpy.run_path(str(path))["eager"])
    assert [f.get_tir().params[0].dtype for f in functions] == ["int16", "int64"]


def test_a_cell_that_runs_statement_by_statement_and_again(monkeypatch):
    for text, adds in ((FACTORY, True), (FACTORY.replace("+ 0", "+ 1"), False)):
        name, scope = "<cell>", {}
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        for statement in ast.parse(text).body:
            exec(compile(ast.Module([statement], []), name, "exec"), scope)
        assert adds_step(scope["make"]()) == adds


def test_asserts_that_pytest_has_rewritten():
    @T.prim_func
    def main(A: T.Tensor((2,), T.int32), step: T.int32):
        with T.Kernel(1, threads=1):
            for i in range(2):
                if step > 0:
                    A[i] += step
                    assert step > 0 and A[i] > step, "overflow"
                assert len(A.shape) == 1
        assert A.shape

    assert adds_step(main)
