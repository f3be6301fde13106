"""The instructions that exist to move tiles: `cp_async`, `tma`, and `tmem` for tensor memory.

Any other copy is a parallel loop of loads and stores, which `tilegen.emitters.thread` emits.
"""
