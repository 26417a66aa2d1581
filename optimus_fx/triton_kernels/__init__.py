"""Triton kernels, one operation a file. They take any strides, and accumulate in float32.

On meta or fake tensors, a launcher only allocates its results.
"""
