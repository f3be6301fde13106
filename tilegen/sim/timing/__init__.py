"""Estimates a launch's time from its PTX and SASS, with no GPU. docs/timing.md is the manual.

`model` runs the steps in order:

1. `tracer` finds each warp's way through the PTX, with `flow`, `events`, `values`, `spaces` and
   `turns`. `traffic` measures the accesses that it meets.
2. `route` finds the same way through the `sass`. `costs` and `programs` turn that into operations.
3. `player` plays those against `units` and `barriers`, and `periods` skips the steady trips.
4. `card` and `dealing` scale the result to all multiprocessors; `findings` reads the player's log.

The result is an `estimate.Estimate`, which `table` prints and `timeline` draws.
"""
