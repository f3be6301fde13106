"""Runs the tests of libraries that were written for TileLang. docs/libraries.md has the method.

| Module | Holds |
|---|---|
| `outcomes` | What can become of a case, the journal that keeps it, and the table |
| `worker` | Runs one case in a forked process, under a time limit, and judges it |
| `fusion` | A stand-in for `torch.compile`, which fuses a multiplication and an addition |
| `sample` | Which of a library's tests are run, and at what sizes |
| `suite` | Collects and runs one library's tests with pytest |
| `examples` | Runs TileLang's own example files |
"""
