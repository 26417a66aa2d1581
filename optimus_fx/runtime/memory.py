"""How much of a device's memory a compiled model can really use."""

import os

import psutil
import torch
from torch import nn

_USABLE = 0.95  # the rest is for fragmentation, and for the channels that are connected later


def foreign_bytes(model: nn.Module, device: torch.device) -> int:
    """The bytes of this process's tensors on a GPU that are not the model's, as a teacher's are."""
    if device.type != "cuda":
        return 0
    tensors = (*model.parameters(), *model.buffers())
    own = sum(x.nbytes for x in tensors if x.is_cuda and type(x) in (torch.Tensor, nn.Parameter))
    return max(torch.cuda.memory_allocated(device) - own, 0)


def usable_memory(device: torch.device, foreign: int) -> int:
    """Contexts, NCCL's buffers and other processes lie outside PyTorch's allocator."""
    free, _ = torch.cuda.mem_get_info(device)
    return max(int(_USABLE * (free + torch.cuda.memory_reserved(device) - foreign)), 1)


def free_memory(device: torch.device) -> int:
    """What this rank can still allocate. CPU ranks share their host's memory."""
    if device.type == "cuda":
        return usable_memory(device, torch.cuda.memory_allocated(device))
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
