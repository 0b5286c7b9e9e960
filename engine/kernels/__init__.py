"""Triton kernels, and a plain torch twin of each. The twins run on a CPU and are the kernels' test oracles."""
