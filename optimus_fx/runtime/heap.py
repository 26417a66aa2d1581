"""Keeps a step's memory from one step to the next on a CPU, as CUDA's allocator does on a GPU.

malloc returns the free end of its heap to the system, so each step would fault its activations in
again, page by page. One small block that stays allocated beyond them prevents that. No setting of
the allocator changes, and other tensors may use the memory between steps. malloc puts even a large
tensor there if it finds room.
"""

import numpy as np

_BLOCK = 96 << 10  # bytes; glibc maps a block of 128 KiB on its own, outside the heap
_MARGIN = 1.25  # for gaps between tensors, and for the next step's being larger
_LEAST, _MOST = 16 << 20, 4 << 30  # bytes
_SETTLING_STEPS = 3  # in which lasting tensors, such as the optimizer's state, take up the room


class Heap:
    def __init__(self) -> None:
        self._nbytes, self._last_block = _LEAST, np.empty(0, np.uint8)
        self._steps = 0

    def keep(self, nbytes: int) -> None:
        """Makes sure that `nbytes` are free below the block that stays. Call it before a step."""
        nbytes, self._steps = min(nbytes, _MOST), self._steps + 1
        if nbytes > self._nbytes or (nbytes > _LEAST and self._steps <= _SETTLING_STEPS):
            self._nbytes = max(self._nbytes, int(_MARGIN * nbytes))
            # They are never written to, so they should not show as tensors in a memory profile.
            blocks = [np.empty(_BLOCK, np.uint8) for _ in range(self._nbytes // _BLOCK)]
            self._last_block = max(blocks, key=lambda block: block.ctypes.data)
