"""The code that each thread runs on its own elements.

`statements` emits scalar statements and control flow. `parallel` gives each thread its iterations
of a `T.Parallel` loop, and `vectorize` runs a few of them side by side with vector accesses.
`shuffles` reduces and rearranges fragments within a warp. `intrinsics`, `atomics` and `inline_ptx`
emit the low-level operations that an author calls by name.
"""
