"""Gathers what the ranks measured in one step."""

import functools
from collections.abc import Sequence

import torch

from optimus_fx.compiler import Analysis, CompiledStep
from optimus_fx.cost.hardware import peak_flops
from optimus_fx.cost.kernels import flops
from optimus_fx.cost.measure import time_call
from optimus_fx.cost.model import Correction
from optimus_fx.graphs import arguments, operations, value
from optimus_fx.lengths import on_parabola
from optimus_fx.report.measured import Measured
from optimus_fx.report.stragglers import RankTimes
from optimus_fx.runtime.execution import Prepared
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.timing.probes import LinkProbe
from optimus_fx.runtime.timing.stopwatch import summed, totals_of

_MATRIX_SIZE = {"cpu": 768, "cuda": 8192}


def gather_measurements(
    world: World, prepared: Prepared, times: Sequence[float], probe: LinkProbe
) -> Measured:
    """Collective. Each rank gets the actions of its own replica, and totals of all ranks."""
    step, size = prepared.step, prepared.step.layout.llm.size
    replica = tuple(range(world.rank // size * size, (world.rank // size + 1) * size))
    totals = totals_of(step, world.rank, times)
    work = [_work(*pair) for pair in zip(step.analyses, prepared.lengths, strict=True)]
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


def _work(analysis: Analysis, length: int | None) -> tuple[float, float]:
    """The LLM's tokens, and the unsharded model's FLOPs."""

    def at_own_length(one: Analysis) -> tuple[int, float]:
        embedding = one.flow.embedding
        tokens = 0 if embedding is None else value(arguments(embedding)[1]).numel()
        return tokens, sum(map(flops, operations(one.trace.graph)))

    if length is None or analysis.trace.any_length is None:
        return at_own_length(analysis)
    fitted = on_parabola(length, analysis.trace.any_length.lengths)
    tokens, counts = zip(*map(at_own_length, (analysis, *analysis.others)), strict=True)
    return fitted(tokens), fitted(counts)


def _compute_type(step: CompiledStep) -> torch.dtype:
    heaviest = max(operations(step.analyses[0].trace.graph), key=flops)
    return value(heaviest.all_input_nodes[0]).dtype if flops(heaviest) else torch.float32


@functools.cache
def _peak(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """FLOPs a second, and where that figure is from."""
    if listed := peak_flops(device, dtype):
        return listed, "the data sheet's peak"
    size = _MATRIX_SIZE[device.type]
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    seconds = min(time_call(lambda: matrix @ matrix, device) for _ in range(3))
    return 2 * size**3 / seconds, "a large matrix product's measured rate"
