"""The checker, which finds races and missing fences with vector clocks, and counts traffic.

Instructions call `checker`. `happens_before` keeps each lane's clock (see `clocks`), and
`release_acquire` passes clocks through memory. `races` compares each access with the earlier ones
that `shadow` remembers, and `tmem` does so for tensor memory. `record` outlives single clusters.
"""
