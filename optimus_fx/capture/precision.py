"""What `Plan.dtype` means: the model with its weights cast to that type, under autocast.

Buffers and the batch keep their types, as rotary tables and timestamps must, and autocast joins
the two. The optimizer works on *master* weights of at least float32.
"""

import contextlib
from typing import Any

import torch

from optimus_fx.ir.graphs import Weight


def weight_of(parameter: torch.Tensor, dtype: torch.dtype | None) -> Weight:
    shape, stored, trains = parameter.shape, parameter.dtype, parameter.requires_grad
    if dtype is None or not parameter.is_floating_point():
        return Weight(shape, stored, stored, trains)
    master = torch.promote_types(torch.promote_types(stored, dtype), torch.float32)
    return Weight(shape, dtype, master if trains else stored, trains)


def computing_in(dtype: torch.dtype | None, device: torch.device) -> Any:
    if dtype != torch.bfloat16:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype)
