"""Neither the disk cache nor `jit` gives a kernel whose headers have changed."""

import pytest

import tilegen
import tilegen.language as T
from tilegen.toolkit import nvrtc


def reader(prelude):
    @T.prim_func
    def main(B: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1, prelude=f"{prelude}\n__device__ int get() {{ return N; }}"):
            B[0] = T.call_extern("int32", "get")

    return main


CASES = {
    "nested": ('#include "sub/outer.h"', [], "sub/inner.h"),
    "by a flag": (
        "/* a */ # include \\\n<inner.h>",
        ["-Ifirst", "--include-path=sub"],
        "sub/inner.h",
    ),
    "hidden": ("#include <inner.h>", ["-I first", "-I sub"], "first/inner.h"),
    "forced": ("", ["--pre-include=sub/outer.h"], "sub/inner.h"),
    "optional": (
        '#if __has_include("new.h")\n#define N 3\n#else\n#define N 2\n#endif',
        [],
        "new.h",
    ),
    "by a macro": ('#define NAME "sub/inner.h"\n#include NAME', [], "sub/inner.h"),
}


@pytest.mark.parametrize("case", CASES)
def test_an_edit_is_seen(case, tmp_path, monkeypatch):
    prelude, flags, edited = CASES[case]
    monkeypatch.chdir(tmp_path)
    for folder in ("first", "sub"):
        (tmp_path / folder).mkdir()
    once = '#ifndef OUTER\n#define OUTER\n#include "../sub/outer.h"\n#include "inner.h"\n#endif\n'
    (tmp_path / "sub/outer.h").write_text(once)
    (tmp_path / "sub/inner.h").write_text("#define N 2\n")
    make = tilegen.jit(reader, out_idx=0, compile_flags=flags)
    assert make(prelude)()[0] == 2
    (tmp_path / edited).write_text("#define N 3\n")
    assert make(prelude)()[0] == 3
    if case != "by a macro":
        monkeypatch.setattr(nvrtc, "assemble", None)
    assert tilegen.compile(reader(prelude), out_idx=0, compile_flags=flags)()[0] == 3
