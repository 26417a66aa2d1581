"""Keeps a step's memory from one step to the next on a CPU, as CUDA's allocator does on a GPU.

malloc returns the free end of its heap to the system, so each step would fault its activations in
again, page by page. One small block that stays allocated beyond them prevents that. No setting of
the allocator changes, and other tensors may use the memory between steps.
"""

import torch

_BLOCK = 96 << 10  # bytes; glibc maps a block of 128 KiB on its own, outside the heap
_MARGIN = 1.25  # for gaps between tensors, and for the next step's being larger
_LEAST, _MOST = 16 << 20, 4 << 30  # a larger step's tensors are mapped one by one anyway


class Heap:
    def __init__(self) -> None:
        self._nbytes, self._last_block = _LEAST, torch.empty(0)

    def keep(self, nbytes: int) -> None:
        """Makes sure that `nbytes` lie below the block that stays."""
        if (nbytes := min(nbytes, _MOST)) > self._nbytes:
            self._nbytes = int(_MARGIN * nbytes)
            count = self._nbytes // _BLOCK
            blocks = [torch.empty(_BLOCK, dtype=torch.uint8, device="cpu") for _ in range(count)]
            self._last_block = max(blocks, key=torch.Tensor.data_ptr)
