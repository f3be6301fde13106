"""For each family of `gpu_cases`, the plain kernel of this benchmark that `make bench` times."""

from functools import partial

from benchmarks.movement.gpu_cases import GROUP, MODS, PAGE, TAPS, WINDOW, lengths
from benchmarks.movement.kernels import (
    convolution,
    gathers,
    quantised,
    scaled,
    scattered,
    streaming,
    waves,
)
from benchmarks.schedules.kernels import attention
from examples.decoding import decode


def _convolution(batch, N, **rest):
    window = {"taps": TAPS, "stride": 1, "dilation": 1, "pad": TAPS // 2}
    return convolution.convolution(images=batch, filters=N, **window, **rest)


FACTORIES = {
    "paged": partial(gathers.paged_attention, page=PAGE, spelling="pages"),
    "gathered": partial(gathers.gathered_gemm, spelling="tensor"),
    "scattered": scattered.scattered,
    "unaligned": waves.gemm,
    "conv": _convolution,
    "int4": partial(quantised.int4, group=GROUP),
    "mxfp8": partial(scaled.scaled_gemm, formats=("mxfp8_e4m3",) * 2, order="chunks"),
    "nvfp4": partial(scaled.scaled_gemm, formats=("nvfp4",) * 2, order="chunks"),
    "waves": waves.gemm,
    "grouped": lambda M, groups, **rest: waves.grouped(lengths(M, groups), **rest),
    "varlen": lambda tokens, groups, **rest: waves.varlen(lengths(tokens, groups), **rest),
    "decoding": lambda heads, tokens, **rest: decode.func(kv_heads=heads, capacity=tokens, **rest),
    **{
        name: partial(attention.forward, variant=name, causal=causal, window=WINDOW)
        for name, causal in MODS.items()
    },
    "quantise": lambda M, N, **tile: streaming.quantise(M, N, N, **tile),
    "transpose": lambda M, N, **tile: streaming.transpose(M, N, "float16", shared=True, **tile),
}
