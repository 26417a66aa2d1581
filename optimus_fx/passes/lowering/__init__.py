"""Replaces graph patterns with Triton kernels. `choices` and `trials` import without Triton."""
