"""What a launch needs to know of its device. This file does not need Triton."""

import functools
from typing import NamedTuple

import torch
from torch.fx.node import has_side_effect

# What NCCL's collectives occupy, one block each. An assumption; `NCCL_MAX_CTAS` can enforce it.
NCCL_MULTIPROCESSORS = 16

_left_free = 0


class Device(NamedTuple):
    capability: int  # such as 90; 0 for the interpreter
    multiprocessors: int


# So few multiprocessors that, with some left free, a program takes several tiles, as on a GPU.
INTERPRETER = Device(0, NCCL_MULTIPROCESSORS + 2)


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return Device(10 * properties.major + properties.minor, properties.multi_processor_count)


@has_side_effect
def leave_free(multiprocessors: int) -> None:
    """Until the next call, matrix products stay off this many multiprocessors."""
    global _left_free
    _left_free = multiprocessors


def programs(tiles: int, device: Device) -> int:
    """Returns how many programs to launch: one a tile, or one a usable multiprocessor, if fewer."""
    return min(tiles, max(device.multiprocessors - _left_free, 1)) if _left_free else tiles
