import pytest

from tilegen import CompileError, Error
from tilegen.toolkit import library, nvrtc

SPILLING = """
extern "C" __global__ void plain(float* x) { x[0] = 1; }
extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
  float held[99];
#pragma unroll
  for (int i = 0; i < 99; ++i) held[i] = x[i];
#pragma unroll
  for (int i = 0; i < 99; ++i) x[i] = held[98 - i];
}
"""


def test_the_report_is_per_entry_and_agrees_with_the_sass():
    built = nvrtc.assemble(SPILLING, "sm_80")
    plain, crowded = built.entries["plain"], built.entries["crowded"]
    assert (plain.spill_bytes, plain.stack_bytes, built.notes) == (0, 0, ())
    # 2 blocks of 1024 threads share 65536 registers.
    assert plain.registers < crowded.registers == 32
    assert crowded.stack_bytes >= crowded.spill_bytes >= 4 * (99 - 32)
    assert "STL" in nvrtc.disassemble(built.cubin)


def test_what_ptxas_drops_is_noted():
    source = 'extern "C" __global__ void f() { asm("setmaxnreg.dec.sync.aligned.u32 40;"); }'
    (note,) = nvrtc.assemble(source, "sm_90a").notes
    assert "C7508" in note


def test_flags_and_the_wheels_headers_reach_the_compiler():
    source = '#include <cuda_fp16.h>\nextern "C" __global__ void NAME(__half* x) { x[0] *= x[1]; }'
    assert list(nvrtc.assemble(source, "sm_89", ["-DNAME=given"]).entries) == ["given"]


@pytest.mark.parametrize(
    ("body", "flags", "message"),
    [
        ("missing = 1;", [], '"missing" is undefined'),
        ('asm("wgmma.fence.sync.aligned;");', [], "'wgmma.fence' not supported"),
        ("", ["--no-such-flag"], "no-such-flag"),
        ("".join(f"a{i} = 1;\n" for i in range(50)), [], "and 42 more"),
    ],
    ids=["front end", "ptxas", "flag", "many"],
)
def test_a_failure_gives_the_essentials(body, flags, message):
    with pytest.raises(CompileError, match=message) as caught:
        nvrtc.assemble(f'extern "C" __global__ void f() {{ {body} }}', "sm_80", flags)
    assert len(str(caught.value).splitlines()) <= 10


def test_disassembling_something_else_fails_clearly():
    with pytest.raises(Error, match="cuobjdump failed"):
        nvrtc.disassemble(b"not a cubin")


def test_an_nvrtc_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(library, "version_of", lambda _: (12, 6))
    with pytest.raises(CompileError, match=r"(?s)12\.6, from .*libnvrtc.*pip install"):
        library.load.__wrapped__()
