"""Tensors on disk, read and written a chunk at a time: checkpoints and safetensors folders."""
