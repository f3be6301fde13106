"""The reader of SASS, on a listing whose loops are known."""

import pytest

from benchmarks import sass

#: A loop over tiles around a loop of MMAs, whose wait retries after the function's end.
PROGRAM = """
    S2R R0, SR_TID.X
    LDC R1, c[0x0][0x28]
    SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R2
    @!P0 BRA 11
    HGMMA.64x256x16.F32 R24, gdesc[UR4], R24, gsb0
    WARPGROUP.DEPBAR.LE gsb0, 0x1
    BRA.U !UP0, 2
    STSM.16.M88.4 [R3], R4
    @P2 EXIT
    BRA 1
    NOP
    SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R2
    @!P0 BRA 11
    BRA 4
"""


def listing(labels):
    lines = ["\n.text.f:" if labels else "Function : f"]
    for n, line in enumerate(PROGRAM.strip().splitlines()):
        if "BRA" in line:
            head, _, target = line.rpartition(" ")
            line = f"{head} `(.L_x_{target})" if labels else f"{head} {16 * int(target):#x}"
        lines += [f".L_x_{n}:"] * labels + [f"  /*{16 * n:04x}*/ {line} ;  /* 0x000fe200 */"]
    return "\n".join(lines)


@pytest.mark.parametrize("labels", [False, True], ids=["cuobjdump", "nvdisasm"])
def test_loops_and_their_work(labels):
    code = sass.read(listing(labels))
    assert [len(loop) for loop in code.loops] == [2, 5, 9]
    loop = code.main_loop()
    assert len(loop) == 5 and code.role("HGMMA").count("STSM") == 1
    assert loop.per_megaflop() == pytest.approx(5e6 / (2 * 16 * 256 * 16))
    (wait,), (mma,) = loop.find("WARPGROUP"), loop.find("HGMMA")
    assert [each.opcode[:3] for each in loop.between(wait, mma).instructions] == [
        "BRA",
        "SYN",
        "BRA",
    ]
