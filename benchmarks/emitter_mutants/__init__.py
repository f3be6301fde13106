"""Plants one fault at a time in the built-in emitters, and counts those that `check_emitter` finds.

    python -m benchmarks.emitter_mutants [--sample 12] [--seed 0] [--subjects wgmma fma]

`faults` lists what can go wrong in an emitter, from the operands of the instructions that it
issues. `oracle` decides, without the check, whether a mutant changes a result.
`copies` does both for a copy plug-in, since no built-in copy is written as one.
"""
