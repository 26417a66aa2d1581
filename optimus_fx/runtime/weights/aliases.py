"""Has the tensors that share a parameter's memory follow it, when that moves or is sharded.

A moving average may hold `p.data` or a `state_dict()` from before the first step. In eager those
show each update.
"""

import contextlib
import functools
import gc
from collections import defaultdict

import torch

from optimus_fx.torch_private import become, has_aliases

Tensor = torch.Tensor


class Aliases:
    @functools.cached_property
    def _by_storage(self) -> dict[int, list[Tensor]]:
        """Maps storages to their tensors. PyTorch counts a storage's users, but lists none."""
        tensors = defaultdict(list)
        for tensor in gc.get_objects():
            if type(tensor) is Tensor and not tensor.requires_grad:
                with contextlib.suppress(RuntimeError):  # a sparse one has no storage
                    tensors[id(tensor.untyped_storage())].append(tensor)
        return tensors

    def move(self, parameter: Tensor, new: Tensor) -> None:
        """Points the parameter's aliases at `new`, which is about to replace its memory."""
        is_moved = parameter.device != new.device  # a move breaks aliases in eager too
        if is_moved or not parameter.is_contiguous() or not has_aliases(parameter):
            return
        for alias in self._by_storage.get(id(parameter.untyped_storage()), ()):
            if type(alias) is not Tensor or alias.dtype != parameter.dtype or not alias.numel():
                continue
            first = alias.storage_offset() - parameter.storage_offset()
            sizes, strides = alias.shape, alias.stride()
            last = first + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
            if (first, sizes, strides) == (0, parameter.shape, parameter.stride()):
                become(alias, new.detach())
            elif first >= 0 and last < parameter.numel():
                view = new.detach().as_strided(sizes, strides, new.storage_offset() + first)
                become(alias, view.detach())
