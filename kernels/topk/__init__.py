"""The kernels of `topk` and `topk_mask`, with a folder for each family."""
