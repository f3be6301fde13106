"""Names of files and kernels, and messages, stay text on their way through the compiler."""

import os
import runpy

import numpy as np
import pytest

import tilegen
import tilegen.language as T

AWKWARD = 'a"b\\ ??/ */ %s %n {0}\n\r\u2028\t#include <x> é\U0001f600 \\'
SOURCE = """import tilegen.language as T
@T.macro
def poke(tile, i):
    tile[i] = 1
    T.device_assert(i != 5)
"""


def macros(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text(SOURCE)
    return runpy.run_path(str(path))


@pytest.mark.parametrize("name", [AWKWARD.replace("/", ""), os.fsdecode(b"caf\xe9.py"), "k.py"])
def test_the_simulator_names_the_right_one_of_two_files(name, tmp_path, monkeypatch):
    paths = [tmp_path / folder / name for folder in (AWKWARD.replace("/", ""), "second")]
    first, second = (macros(path)["poke"] for path in paths)
    monkeypatch.chdir(paths[0].parent)

    @T.prim_func
    def main(B: T.Tensor((8,), "int32"), i: T.int32, j: T.int32):
        with T.Kernel(1, threads=1):
            first(B, i)
            second(B, j)

    tilegen.compile(main).save(saved := tmp_path / "kernel.tgk")
    for kernel in (tilegen.load(saved), tilegen.compile(main)):
        kernel(B := np.zeros(8, np.int32), 0, 1)
        assert B.sum() == 2
        for path, indices in zip(paths, ((5, 0), (0, 5)), strict=True):
            with pytest.raises(tilegen.KernelError) as caught:
                kernel.check(B, *indices)
            assert (caught.value.span.file, caught.value.span.line) == (str(path), 5)
            assert "T.device_assert(i != 5)" in str(caught.value).encode().decode()
    assert kernel.explain().encode()


def test_messages_and_names(capfd):
    message = AWKWARD + "\0 after \udce9"
    shown = AWKWARD + "\\x00 after \\udce9"

    @T.prim_func
    def main(größe: T.Tensor((1,), "int32")):
        prelude = "\ufeff// caf\udce9 \0\n__device__ int one() { return 1; } // \\"
        with T.Kernel(1, threads=1, name=message, prelude=prelude):
            T.print(T.call_extern("int32", "one"), message)
            T.device_assert(größe[0] == 0, message)

    kernel = tilegen.compile(main)
    kernel(np.zeros(1, np.int32))
    assert capfd.readouterr().out.replace("\r", "\n").startswith(shown.replace("\r", "\n"))
    with pytest.raises(tilegen.KernelError) as caught:
        kernel.check(np.ones(1, np.int32))
    assert shown in caught.value.message
    assert kernel.get_kernel_source(kernel_only=False).encode() and kernel.explain().encode()
