"""Triton kernels, and a plain torch twin of each."""
