"""The timing model's estimates for a GEMM of 8192 cubed in float16, dense and 2:4 sparse.

    python -m benchmarks.sparse [TARGET ...]

The dense one gets the best of a few tiles. It fails if the sparse one is under 1.6 times as fast.
"""

import sys

import tilegen
from examples.gemm import matmul
from examples.gemm_sparse import matmul_sparse
from tilegen.cli.inputs import zero_inputs

SIZE, LEAST_GAIN = 8192, 1.6
#: Each is block_M, block_N, block_K, stages and threads.
DENSE = {
    "sm_80": [(256, 128, 64, 3, 256), (128, 256, 64, 3, 256), (128, 256, 32, 4, 256)],
    "sm_90a": [(128, 256, 64, 4, 256), (256, 128, 64, 4, 256)],
    "sm_100a": [(128, 256, 64, 4, 128), (128, 256, 64, 6, 128)],
}
SPARSE = {
    "sm_80": [(256, 128, 64, 4, 256)],
    "sm_90a": [(128, 256, 64, 5, 256)],
    "sm_100a": [(128, 256, 128, 4, 128)],
}


def estimate(example, tiles, target):
    function = example.get_tir(SIZE, SIZE, SIZE, *tiles)
    kernel = tilegen.compile(function, out_idx=[-1], target=target)
    return kernel.estimate(*zero_inputs(kernel, {}))


def fastest(example, candidates, target):
    return min((estimate(example, tiles, target).seconds, tiles) for tiles in candidates)


def main(targets):
    gains = []
    for target in targets or DENSE:
        dense, dense_tiles = fastest(matmul, DENSE[target], target)
        sparse, sparse_tiles = fastest(matmul_sparse, SPARSE[target], target)
        gains.append(dense / sparse)
        print(
            f"{target:8} estimated: dense {dense * 1e3:.3f} ms {dense_tiles}, "
            f"sparse {sparse * 1e3:.3f} ms {sparse_tiles}, {gains[-1]:.3f} times as fast"
        )
    return int(min(gains) < LEAST_GAIN)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
