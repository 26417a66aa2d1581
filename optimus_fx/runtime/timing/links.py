"""Measures the real links, with all ranks using them at the same time."""

import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import replace

import torch

from optimus_fx.clock import time_call, time_runs
from optimus_fx.cost.hardware import Link, Links
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.communication import Pending
from optimus_fx.runtime.ranks.world import World

_SMALL_BYTES = 1024
_LARGE_BYTES = {"cpu": 2 << 20, "cuda": 64 << 20}
_MATRIX_SIZE = {"cpu": 192, "cuda": 2048}
_MOST_PRODUCTS = 200
_RUNS = 5


def measure_links(world: World, layout: Layout, assumed: Links) -> Links:
    """Collective. Returns the same links on every rank: the median of what the ranks measured."""
    tp, links = layout.llm.tp, replace(assumed, expert=None)
    if world.size > 1:
        share = (world.size - 1) / world.size
        reduce = functools.partial(world.reduce_scatter, ranks=world.everyone)
        links = replace(links, data=_fit_collective(world, reduce, share))
    if tp > 1:
        groups = [tuple(range(first, first + tp)) for first in range(0, world.size, tp)]
        world.connect_groups("tensor", groups)
        group, volume = groups[world.rank // tp], 2 * (tp - 1) / tp
        tensor = _fit_collective(world, lambda flat: world.all_reduce(flat, group), volume)
        links = replace(links, tensor=tensor, pipeline=tensor)
    if layout.llm.pp > 1:
        pp_rank, tp_rank = divmod(layout.position(world.rank), tp)
        pair = layout.rank_at(tp_rank, world.rank), layout.rank_at(tp + tp_rank, world.rank)
        both_ways = _fit(world, lambda flat: there_and_back(world, pair, flat), 2, pp_rank < 2)
        links = replace(links, pipeline=replace(both_ways, latency=both_ways.latency / 2))
    return links


def there_and_back(world: World, pair: tuple[int, int], flat: torch.Tensor) -> None:
    for sender, receiver in (pair, pair[::-1]):
        with world.watchdog.waiting(pair):
            if world.rank == sender:
                world.send(flat, receiver, "llm")()
            elif world.rank == receiver:
                world.receive(flat.shape, flat.dtype, sender, "llm")()


def large_message(world: World) -> torch.Tensor:
    return _buffer(world, _LARGE_BYTES[world.device.type])


def _fit_collective(world: World, start: Callable[[torch.Tensor], Pending], volume: float) -> Link:
    """Fits a collective's link. The slowdown is the time it adds to longer matrix products."""
    link = _fit(world, lambda flat: start(flat)(), volume)
    flat, size = large_message(world), _MATRIX_SIZE[world.device.type]
    matrix = torch.ones(size, size, device=world.device)
    seconds = volume * flat.nbytes / link.bandwidth
    products = math.ceil(1.5 * seconds / time_call(lambda: matrix @ matrix, world.device))
    products = min(max(world.exchange(products, world.everyone)), _MOST_PRODUCTS)

    def compute(pending: Callable[[], object] = tuple) -> None:
        for _ in range(products):
            torch.mm(matrix, matrix)
        pending()

    def added() -> float:
        world.exchange(None, world.everyone)
        beside = time_runs(lambda: compute(start(flat)), world.device, 1)
        return beside - max(time_runs(compute, world.device, 1), seconds)

    extra = statistics.median(added() for _ in range(_RUNS))
    slowdown = statistics.median(world.exchange(extra, world.everyone)) / seconds
    return replace(link, slowdown=min(max(slowdown, 0.0), 1.0))


def _buffer(world: World, nbytes: int) -> torch.Tensor:
    return torch.zeros(nbytes // 4 // world.size * world.size + world.size, device=world.device)


def _fit(
    world: World, use: Callable[[torch.Tensor], object], volume: float, takes_part: bool = True
) -> Link:
    """Fits latency and bandwidth to `use`, which sends `volume` times its tensor's bytes."""

    def seconds(nbytes: int) -> float:
        flat, device = _buffer(world, nbytes), world.device
        median = statistics.median(time_runs(lambda: use(flat), device, 1) for _ in range(_RUNS))
        medians = world.exchange(median if takes_part else None, world.everyone)
        return statistics.median(time for time in medians if time is not None)

    large = _LARGE_BYTES[world.device.type]
    latency, total = seconds(_SMALL_BYTES), seconds(large)
    return Link(latency, volume * large / max(total - latency, total / 10))
