"""ptxas takes every atom as we spell it, and selection gives the largest or says why not."""

from itertools import product

import pytest
from cuda.bindings import nvrtc

from tilegen.hardware import NoAtom, Scaling, select_mma_sync, select_tcgen05, select_wgmma
from tilegen.hardware.atoms import KINDS, mma_sync_atoms
from tilegen.hardware.dtypes import DTYPES

F16, BF16, F32, F64 = "float16", "bfloat16", "float32", "float64"
E4M3, E2M1, E8M0 = "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu"
HALF, BYTES = (F16, F16, F32), ("int8", "int8", "int32")
FP4 = E2M1, E2M1, F32
MX, NV = Scaling(E8M0, 32), Scaling(E4M3, 16)


def ptxas_errors(instructions, target):
    declarations = ".reg .b32 r<128>; .reg .f64 d<8>; .reg .b64 desc; .reg .pred p;"
    body = "\\n".join(["{", declarations, *(f"{line};" for line in instructions), "}"])
    source = f'__global__ void k() {{ asm volatile("{body}"); }}'
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"atoms.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={target}".encode()])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode() if status != nvrtc.nvrtcResult.NVRTC_SUCCESS else ""


def registers(elements, bits, threads=32):
    name, size = ("d", 64) if bits == 64 else ("r", 32)
    return "{" + ", ".join(f"{name}{i}" for i in range(elements * bits // threads // size)) + "}"


def mma_sync(atom):
    d = registers(atom.m * atom.n, DTYPES[atom.d].bits)
    a, b = (registers(rows * atom.k, atom.element_bits) for rows in (atom.m, atom.n))
    return f"{atom.ptx} {d}, {a}, {b}, {d}" + (", r0, {0, 0}, r1, {0, 0}" if atom.scaling else "")


@pytest.mark.parametrize(
    "target, earlier",
    [("sm_80", None), ("sm_89", "sm_86"), ("sm_90a", "sm_89"), ("sm_120a", "sm_103a")],
)
def test_mma_sync_assembles_from_its_least_target_on(target, earlier):
    atoms = [atom for atom in mma_sync_atoms() if atom.least_target == target]
    assert not ptxas_errors(map(mma_sync, atoms), target)
    if earlier:
        for atom in {(atom.shape, atom.kind): atom for atom in atoms}.values():
            assert ptxas_errors([mma_sync(atom)], earlier), atom.ptx


def test_wgmma_assembles():
    lines = []
    for types, n in product(product(DTYPES, repeat=3), (8, 24, 240)):
        atom = select_wgmma(*types, (64, n, 32), "sm_90a")
        if not isinstance(atom, NoAtom):
            d = registers(64 * atom.n, DTYPES[atom.d].bits, threads=128)
            extras = ", 1, -1" * atom.has_signs + ", 1, 1" * atom.has_transposes
            lines.append(f"{atom.ptx} {d}, desc, desc, p{extras}")
    assert len(lines) == 3 * (4 + 8 + 4)
    assert not ptxas_errors(lines, "sm_90a")


@pytest.mark.parametrize("target", ["sm_100a", "sm_103a"])
@pytest.mark.parametrize("cta_group", [1, 2])
def test_tcgen05_assembles(target, cta_group):
    lines = []
    for kind, stationary in product(KINDS.values(), (False, True)):
        for scaling in kind.scalings or [None]:
            a = next(iter(kind.type_codes))
            form = {"cta_group": cta_group, "weight_stationary": stationary, "scaling": scaling}
            types = a, a, kind.accumulators[0]
            atom = select_tcgen05(*types, (128, 64, 64), target, kind=kind.name, **form)
            if not isinstance(atom, NoAtom):
                lines.append(f"{atom.ptx} [r0], desc, desc, r1{', [r2], [r3]' * bool(scaling)}, p")
    dense = 4 if target == "sm_100a" else 3
    assert len(lines) == 5 + dense * (2 if cta_group == 1 else 1)
    assert not ptxas_errors(lines, target)


@pytest.mark.parametrize(
    "select, types, tile, target, options, shape",
    [
        (select_mma_sync, HALF, (64, 64, 32), "sm_80", {}, (16, 8, 16)),
        (select_mma_sync, HALF, (64, 64, 88), "sm_80", {}, (16, 8, 8)),
        (select_mma_sync, BYTES, (8, 8, 32), "sm_80", {}, (8, 8, 16)),
        (select_mma_sync, (F64,) * 3, (32, 32, 32), "sm_80", {}, (8, 8, 4)),
        (select_mma_sync, (F64,) * 3, (32, 32, 32), "sm_90a", {}, (16, 8, 16)),
        (select_mma_sync, FP4, (16, 8, 64), "sm_120a", {"scaling": MX}, (16, 8, 64)),
        (select_mma_sync, (E4M3, E2M1, F32), (16, 8, 64), "sm_120a", {"scaling": MX}, (16, 8, 32)),
        (select_wgmma, HALF, (128, 176, 64), "sm_90a", {}, (64, 176, 16)),
        (select_wgmma, HALF, (64, 384, 64), "sm_90a", {}, (64, 192, 16)),
        (select_wgmma, BYTES, (64, 72, 64), "sm_90a", {}, (64, 24, 32)),
        (select_tcgen05, HALF, (256, 512, 64), "sm_100a", {}, (128, 256, 16)),
        (select_tcgen05, HALF, (192, 64, 64), "sm_100a", {}, (64, 64, 16)),
        (select_tcgen05, HALF, (128, 24, 64), "sm_100a", {}, (64, 24, 16)),
        (select_tcgen05, BYTES, (64, 24, 64), "sm_100a", {}, (64, 8, 32)),
        (select_tcgen05, HALF, (256, 160, 64), "sm_103a", {"cta_group": 2}, (256, 160, 16)),
        (select_tcgen05, HALF, (32, 192, 16), "sm_100a", {"weight_stationary": True}, (32, 64, 16)),
        (select_tcgen05, FP4, (128, 64, 64), "sm_100a", {"scaling": NV}, (128, 64, 64)),
    ],
)
def test_the_largest_atom_is_chosen(select, types, tile, target, options, shape):
    assert select(*types, tile, target, **options).shape == shape


@pytest.mark.parametrize(
    "select, target",
    [(select_mma_sync, "sm_80"), (select_wgmma, "sm_90"), (select_tcgen05, "sm_100")],
)
def test_an_atom_divides_the_tile_or_the_nearest_tile_has_one(select, target):
    for tile in product((0, 8, 64, 100, 192), (4, 8, 72, 100, 264), (1, 32, 88)):
        for types in HALF, BYTES:
            atom = select(*types, tile, target)
            if isinstance(atom, NoAtom):
                assert not isinstance(select(*types, atom.nearest, target), NoAtom)
            else:
                assert all(t > 0 and t % s == 0 for t, s in zip(tile, atom.shape, strict=True))


TILE = 128, 128, 64


@pytest.mark.parametrize(
    "refusal, words",
    [
        (select_wgmma(*HALF, (64, 64, 88), "sm_90a"), "multiple of 16. Try K = 80 or 96"),
        (select_wgmma(*HALF, TILE, "sm_100a"), "needs sm_90a"),
        (select_wgmma(BF16, BF16, F16, TILE, "sm_90a"), "Accumulate in float32"),
        (select_wgmma(F16, BF16, F32, TILE, "sm_90a"), "no form multiplies float16 x bfloat16"),
        (select_wgmma(E4M3, E4M3, F32, TILE, "sm_90a", b_mn_major=True), "Store B with K"),
        (select_mma_sync(E4M3, E4M3, F32, TILE, "sm_86"), "needs sm_89"),
        (select_mma_sync(E4M3, E4M3, F32, TILE, "sm_100a", scaling=MX), "needs sm_120a"),
        (select_tcgen05(*HALF, TILE, "sm_120a"), "needs sm_100a"),
        (select_tcgen05(*BYTES, TILE, "sm_103a"), "no kind::i8"),
        (select_tcgen05(*HALF, (128, 48, 16), "sm_100a", cta_group=2), "N = 32 or 64"),
        (select_tcgen05(*HALF, TILE, "sm_100a", cta_group=2, weight_stationary=True), "one block"),
        (select_tcgen05(E2M1, E2M1, F32, TILE, "sm_100a", a_mn_major=True), "Store A with K"),
        (select_tcgen05(E4M3, E4M3, F32, (64, 64, 64), "sm_100a", scaling=MX), "M = 128"),
        (select_tcgen05(E4M3, E4M3, F32, TILE, "sm_100a", scaling=NV), "for each 16 elements"),
    ],
)
def test_refusals_give_a_reason_and_a_remedy(refusal, words):
    assert isinstance(refusal, NoAtom)
    assert words in str(refusal)
