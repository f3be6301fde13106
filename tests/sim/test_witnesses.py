"""Kernels that TileLang and Triton compiled, whole and with their synchronisation removed."""

import dataclasses
import re

import numpy as np
import pytest

from tests.sim.harness import COMPLETIONS, load_witness, witness_names
from tilegen import KernelError, sim

KNOWN_LAPSES = {"proxy fence", "mbarrier fence", "tcgen05 fence", "tensor lanes"}


def keep_fp8_sums_exact(witness):
    """A witness's tolerance is for float32 sums, which Ada's and Hopper's FP8 MMAs do not take.

    Sums of small whole numbers are the same in both.
    """
    for name, array in witness.tensors.items():
        if witness.target in ("sm_89", "sm_90a") and array.dtype.name.startswith("float8"):
            array[...] = witness.initial[name][...] = np.rint(array.astype("f4"))


@pytest.mark.parametrize("name", witness_names())
def test_other_compilers_kernels(name):
    for completion in COMPLETIONS:
        witness, launch = load_witness(name)
        keep_fp8_sums_exact(witness)
        report = sim.run(launch, check=completion != "eager", completion=completion)
        witness.check()
        assert {warning.kind for warning in report.warnings} <= KNOWN_LAPSES


@pytest.mark.parametrize(
    ("name", "opcode"),
    [
        ("tl_gemm_int8_sm_80", "cp.async.wait_group"),
        ("tri_gemm_relu_sm_80", "bar.sync"),
        ("tri_layer_norm_sm_80", "bar.sync"),
        ("tl_gemm_relu_sm_90a", "wgmma.wait_group"),
        ("tl_gemm_relu_sm_90a", "mbarrier.arrive.shared"),
        ("tri_gemm_tma_sm_90a", "fence.proxy.async"),
        ("tri_gemm_tma_sm_90a", "cp.async.bulk.wait_group"),
        ("tri_gemm_multicast_sm_90a", "barrier.cluster"),
        ("tri_attention_sm_90a", "fence.proxy.async"),
        ("tri_attention_sm_100a", "tcgen05.wait::st"),
        ("tl_gemm_tc5_sm_100a", "tcgen05.commit"),
        ("tl_gemm_tc5_2cta_sm_100a", "tcgen05.dealloc"),
        ("tl_gemm_ts_sm_100a", "tcgen05.wait::ld"),
    ],
)
def test_mutants_are_reported_even_when_the_schedule_is_kind(name, opcode):
    _, launch = load_witness(name)
    ptx, removed = re.subn(rf"(@!?%?\w+\s+)?{re.escape(opcode)}[^;]*;", "", launch.ptx)
    assert removed
    with pytest.raises(KernelError):
        sim.run(dataclasses.replace(launch, ptx=ptx), completion="eager")
