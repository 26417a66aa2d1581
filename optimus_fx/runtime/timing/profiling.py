"""Gathers what the ranks measured in one step."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from optimus_fx.clock import time_call
from optimus_fx.compiler.analysis import Sample
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.cost.hardware import peak_flops
from optimus_fx.cost.kernels import flops
from optimus_fx.cost.model import Correction, Timings
from optimus_fx.ir.graphs import arguments, is_matmul, value
from optimus_fx.ir.sizes import evaluate
from optimus_fx.runtime.execution import Prepared
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.timing.probes import LinkProbe
from optimus_fx.runtime.timing.stopwatch import summed, totals_of
from optimus_fx.runtime.timing.stragglers import LinkRate, RankTimes, Straggler, find_stragglers

_MATRIX_SIZE = {"cpu": 768, "cuda": 8192}


@dataclass(frozen=True, eq=False)
class Measured:
    """`times` has, for each rank of a replica, its first action's start and each one's end."""

    step: CompiledStep
    times: Mapping[int, Sequence[float]]
    seconds: float
    tokens: int
    flops: float
    peak: tuple[float, str]  # FLOPs a second and rank, and its source
    ranks: Sequence[RankTimes]
    links: Sequence[LinkRate]
    timings: Timings

    @property
    def mfu(self) -> float:
        return self.flops / (self.seconds * self.peak[0] * len(self.ranks))

    @functools.cached_property
    def stragglers(self) -> list[Straggler]:
        return find_stragglers(self.ranks, self.links, self.seconds)


def gather_measurements(
    world: World, prepared: Prepared, times: Sequence[float], probe: LinkProbe
) -> Measured:
    """Collective. Each rank gets the actions of its own replica, and totals of all ranks."""
    step, size = prepared.step, prepared.step.layout.llm.size
    replica = tuple(range(world.rank // size * size, (world.rank // size + 1) * size))
    totals = totals_of(step, world.rank, times)
    work = list(map(functools.cache(_work), step.samples))
    peak, basis = world.agree(lambda: _peak(world.device, _compute_type(step)))[world.rank]
    own = (
        RankTimes(totals, prepared.waited),
        times[-1],
        [sum(x) for x in zip(*work, strict=True)],
        peak,
    )
    ranks, ends, amounts, peaks = zip(*world.exchange(own, world.everyone), strict=True)
    tokens, operations_done = map(sum, zip(*amounts[::size], strict=True))
    correction = Correction.of(summed(ranks[rank].totals for rank in replica))
    timings = world.exchange(step.costs.timings.corrected(correction), replica)[0]
    return Measured(
        step,
        dict(zip(replica, world.exchange(times, replica), strict=True)),
        max(ends),
        round(tokens),
        operations_done,
        (max(peaks), basis),
        ranks,
        probe.rates(step),
        timings,
    )


def _work(sample: Sample) -> tuple[float, float]:
    """The LLM's tokens, and the unsharded model's FLOPs."""
    embedding = sample.analysis.flow.embedding
    tokens = 0 if embedding is None else value(arguments(embedding)[1]).numel()
    return evaluate(tokens, sample.sizes), sum(map(flops, _kernels(sample)))


def _kernels(sample: Sample) -> list[Node]:
    return [node for own in sample.kernels().values() for node in own]


def _compute_type(step: CompiledStep) -> torch.dtype:
    heaviest = max(filter(is_matmul, _kernels(step.samples[0])), key=flops, default=None)
    return torch.float32 if heaviest is None else value(heaviest).dtype


@functools.cache
def _peak(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """FLOPs a second, and where that figure is from."""
    if listed := peak_flops(device, dtype):
        return listed, "the data sheet's peak"
    size = _MATRIX_SIZE[device.type]
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    seconds = min(time_call(lambda: matrix @ matrix, device) for _ in range(3))
    return 2 * size**3 / seconds, "a large matrix product's measured rate"
