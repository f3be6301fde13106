"""The rewrite finds a kernel's text wherever Python keeps it."""

import linecache
import runpy

import pytest

import tilegen
import tilegen.language as T
from tests.language.tracing import ints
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
