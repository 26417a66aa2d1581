"""Gathers what the ranks measured in one step."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from optimus_fx.clock import time_call
from optimus_fx.compiler.analysis import TracedMicrobatch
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
    """A profiled step. `times` has each rank's first start, then the end of each of its actions."""

    step: CompiledStep
    times: Mapping[int, Sequence[float]]  # only for the ranks of one replica
    seconds: float
    tokens: int
    flops: float
    peak: tuple[float, str]  # a rank's peak FLOP/s, and where that figure is from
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
    """Collective. Returns the action times of this rank's replica, and the totals of all ranks."""
    step, size = prepared.step, prepared.step.layout.llm.replica_size
    replica = tuple(range(world.rank // size * size, (world.rank // size + 1) * size))
    totals = totals_of(step, world.rank, times)
    real = itertools.compress(step.microbatches, (not x for x in prepared.is_padding))
    by_microbatch = map(functools.cache(_tokens_and_flops), real)
    amount = [sum(column) for column in zip((0, 0), *by_microbatch, strict=True)]
    peak, basis = world.agree(lambda: _peak(world.device, _compute_type(step)))[world.rank]
    report = RankTimes(totals, prepared.waited), times[-1], amount, peak
    ranks, ends, amounts, peaks = zip(*world.exchange(report, world.everyone), strict=True)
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


def _tokens_and_flops(traced: TracedMicrobatch) -> tuple[float, float]:
    """Returns a microbatch's LLM tokens, and its FLOPs in the unsharded model."""
    embedding = traced.analysis.flow.embedding
    tokens = 0 if embedding is None else value(arguments(embedding)[1]).numel()
    return evaluate(tokens, traced.sizes), sum(map(flops, _kernels(traced)))


def _kernels(traced: TracedMicrobatch) -> list[Node]:
    return [node for nodes in traced.kernels().values() for node in nodes]


def _compute_type(step: CompiledStep) -> torch.dtype:
    heaviest = max(filter(is_matmul, _kernels(step.microbatches[0])), key=flops, default=None)
    return torch.float32 if heaviest is None else value(heaviest).dtype


@functools.cache
def _peak(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """Returns the device's peak FLOP/s, and where that figure is from."""
    if listed := peak_flops(device, dtype):
        return listed, "the data sheet's peak"
    size = _MATRIX_SIZE[device.type]
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    seconds = min(time_call(lambda: matrix @ matrix, device) for _ in range(3))
    return 2 * size**3 / seconds, "a large matrix product's measured rate"
