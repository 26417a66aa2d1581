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
    """Returns the fastest config that fits the device. Tiles change the rounding, so if PyTorch is
    asked to be deterministic, returns the first that fits."""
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
    """Builds a config from each row: the sizes in `names`, the warps and the pipeline stages."""
    keys = (*names.split(), "num_warps", "num_stages")
    return tuple(dict(zip(keys, row, strict=True)) for row in rows)
