"""Chooses among a kernel's few configurations, at its first launch on a kind of problem."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from triton.runtime.errors import OutOfResources

from optimus_fx.clock import is_reproducible, time_call

Config = Mapping[str, int]


def fastest(
    launch: Callable[[Config], None],
    configs: Sequence[Config],
    device: torch.device,
    updates: torch.Tensor | None,
) -> Config:
    """Of those that fit the device. Tiles change the rounding, so when PyTorch is asked to be
    deterministic, it is the first that fits."""
    before = None if updates is None else updates.clone()
    seconds: dict[int, float] = {}
    for index, config in enumerate(configs):
        try:
            seconds[index] = time_call(functools.partial(launch, config), device)
        except OutOfResources:
            if not seconds and config is configs[-1]:
                raise
        if seconds and is_reproducible():
            break
    if updates is not None and before is not None:
        updates.copy_(before)
    return configs[min(seconds, key=seconds.__getitem__)]


def tiles(names: str, *rows: tuple[int, ...]) -> tuple[Config, ...]:
    """Each row has the sizes that `names` names, then the warps and the pipeline's stages."""
    keys = (*names.split(), "num_warps", "num_stages")
    return tuple(dict(zip(keys, row, strict=True)) for row in rows)
