"""Giving Python's own syntax a meaning on the device.

Operator overloading cannot see an `if`, a `for` or an assignment. So a kernel's syntax tree is
rewritten to call this package at each of them, and the rewritten function is what gets traced.

| Module | Holds |
|---|---|
| `source` | From a function to the rewritten function |
| `transformer` | The rewrite of the syntax tree |
| `names` | What rewritten code calls; it tracks the run-time block in which each name was bound |
| `control_flow` | `if`, `for`, `while`, `and`, `or` and conditional expressions |
| `builtin_calls` | `min`, `max`, `any`, `all`, `in`, `is` and the like |
| `exceptions` | `try` and `with` |
| `mutation` | Python objects that change under run-time control flow |
"""
