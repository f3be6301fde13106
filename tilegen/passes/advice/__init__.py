"""The last stage: says where the scheduled kernel loses time. It changes no statement.

`survey` walks the program once, and makes a `profile` of what one block does. It draws on
`sampling` (the integers at a few points of the launch), `arithmetic` (the cycles of element-wise
work) and `requests` (what a warp asks of memory). The passes in `stalls`, `roles`, `idle_card` and
`memory_traffic` read the profile, and add `slow path` notes through `wording`. `trip` plays one
trip of a loop of MMAs for them.
"""
