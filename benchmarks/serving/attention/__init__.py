"""`ops.attention` as servers and trainers call it, with no GPU.

| Part | What it shows |
|---|---|
| `speed` | Each call's estimated time at production sizes, beside that of a plain kernel |
| `check` | Layouts, masks and mods against NumPy in the checking simulator, at small ragged sizes |
"""
