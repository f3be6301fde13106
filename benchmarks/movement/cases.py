"""Every case of the benchmark, by its name.

case = CASES["rms-norm"]
kernel = case.compile("sm_90a", block_M=4)
print(case.estimate(kernel))
case.check("sm_90a", block_M=4)
"""

from importlib import import_module

from benchmarks.movement.goals import Case

#: The modules of `kernels`.
FAMILIES = [
    "gathers",
    "scaled",
    "quantised",
    "convolution",
    "scattered",
    "streaming",
    "waves",
]
CASES: dict[str, Case] = {
    case.name: case
    for family in FAMILIES
    for case in import_module(f"benchmarks.movement.kernels.{family}").CASES
}
