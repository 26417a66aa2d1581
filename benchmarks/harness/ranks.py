"""Collectives that also work in a plain process, which has no process group."""

from typing import TypeVar

import torch.distributed as dist

Item = TypeVar("Item")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def gather(item: Item) -> list[Item]:
    items = [item] * size()
    if dist.is_initialized():
        dist.all_gather_object(items, item)
    return items


def say(text: str) -> None:
    if rank() == 0:
        print(text, flush=True)
