"""Runs TileLang's own example files, unchanged but for their sizes.

| Module | Holds |
|---|---|
| `recipes` | How each file is run, from `recipes.toml` |
| `session` | One run, with its kernels' calls and its comparisons noted |
| `stand_ins`, `references` | What the files need and do not bring |
| `peer` | The same run with TileLang as the compiler, and its PTX in our simulator |
| `count` | Runs and judges them all |
"""
