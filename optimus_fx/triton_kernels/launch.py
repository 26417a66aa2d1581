"""Runs a kernel compiled on a GPU and interpreted on a CPU, with no environment variable."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

# `tl.sum` and `tl.zeros` are fixed as compiled or interpreted when Triton is first imported, so
# kernels use the built-ins `tl.reduce(x, axis, ADD)` and `tl.full`, which work both ways.
ADD = tl.standard._sum_combine


class Kernel:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @functools.cached_property
    def compiled(self) -> Any:
        return triton.JITFunction(self._function)

    @functools.cached_property
    def interpreted(self) -> Any:
        from triton.runtime.interpreter import InterpretedFunction  # needs numpy; a GPU does not

        return InterpretedFunction(self._function)

    def launch(self, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        first = args[0]
        if 0 in grid:
            return
        if first.is_cuda:
            self.compiled[grid](*args, **options)
        elif first.dtype == torch.bfloat16:
            raise TypeError("Triton's interpreter is wrong in bfloat16. Use float32 or float16.")
        else:
            self.interpreted[grid](*args, **options)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous matrix whose rows are the last dimension."""
    return tensor.reshape(-1, tensor.shape[-1]).contiguous()
