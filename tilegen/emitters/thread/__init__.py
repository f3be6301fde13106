"""The code that each thread runs on its own elements.

`statements` emits scalar statements and control flow. `parallel` gives each thread its iterations
of a `T.Parallel` loop, and `vectorize` runs a few of them side by side: `iterations` knows how
their values differ, and `vectors` joins their accesses.
`packed` emits a loop that expands quantised values: `codes` finds their bits, `two_wide` decides
what can be computed in pairs, and `pairs` has the instructions.
`shuffles` reduces and rearranges fragments within a warp. `intrinsics`, `atomics` and `inline_ptx`
emit the low-level operations that an author calls by name.
"""
