"""A pretrained Llama model on tilegen's kernels. Read kernels.py first, and then model.py."""
