"""From a kernel function to a `Kernel`: `api` and `jit` are the doors, `pipeline` the stages."""
