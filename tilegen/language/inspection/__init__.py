"""Looking at the author's Python without running it. Nothing here knows of tiles or of the IR.

| Module | Holds |
|---|---|
| `syntax` | Helpers that query and build Python syntax trees |
| `source_text` | The source of a running function, even if its file has been edited since |
| `name_uses` | The variables and attributes that a function's bytecode uses |
| `objects` | Which Python objects are immutable, and how to read the state of the others |
| `watch` | A snapshot of all that a function could read, so `jit` knows when to trace again |
"""
