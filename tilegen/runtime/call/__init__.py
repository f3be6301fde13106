"""Binds a call's arguments to a program's parameters. Nothing here touches a GPU.

`arrays` borrows the memory of any library's array. `signature` checks the arguments and finds the
dynamic sizes; `descriptors` does so for tensor maps and `textures`. `plan` then works out the
grids and launch parameters for those sizes.
"""
