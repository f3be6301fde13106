"""TileLang's module paths and spellings, as thin layers over the rest of tilegen.

Programs import these without the word `compat`, as `tilegen.autotuner` or
`tilegen.cuda.intrinsics`; `tilegen._moved` leads them here. Nothing else in tilegen imports this
package.
"""
