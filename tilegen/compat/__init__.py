"""TileLang's module paths and spellings, as thin layers over the rest of tilegen.

Programs import these without the word `compat`, as `tilegen.autotuner`, `tilegen.carver`,
`tilegen.contrib`, `tilegen.math` and `tilegen.profiler`; `tilegen._moved` leads them here. Nothing
else in tilegen imports this package.
"""
