"""Plain kernels, as a TileLang author writes them: no barriers, no roles and no order of issue.

Each module is a family, and lists its `CASES`. A kernel is two functions, as in
`benchmarks.schedules.kernels`. One takes sizes and tiles, and gives a tile program whose last
parameters are its results. The other takes a random generator and the sizes, and gives a `Problem`.
"""
