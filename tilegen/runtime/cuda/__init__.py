"""Drives the card through the CUDA driver API.

`bindings` makes the driver's calls, and `driver` holds each GPU's context, modules and memory.
`launcher` turns a call's plan into ready-made driver calls, with CUDA arrays from `textures`.
`finalizers` frees the driver's objects at moments when that cannot break a stream capture.
"""
