"""Triton kernels, one operation a file. They take any strides, and accumulate in float32."""
