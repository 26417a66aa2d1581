"""Cuts a chain of layers into stages so that the slowest stage is as fast as it can be."""

import bisect
import itertools
import statistics
from collections.abc import Sequence

from optimus_fx.errors import PlanError
from optimus_fx.ir.grid import Grid


def check_layers(plan_field: str, name: str, grid: Grid, layers: int, listed: str = "") -> None:
    if grid.stages <= max(layers, 1):
        return
    asked, remedy = f"pp={grid.pp}", f"pp={max(layers, 1)} or less"
    if grid.chunks > 1 and grid.pp <= layers:
        asked, remedy = f"{asked} and chunks={grid.chunks}", f"chunks={layers // grid.pp} or less"
    raise PlanError(
        f"{plan_field} has {asked}, but {name!r} runs {layers} layers{listed}, and stages are cut "
        f"between layers. Use {remedy}."
    )


def sparing_last_pp_rank(
    costs: Sequence[float], encoder: Grid, llm_costs: Sequence[float], llm: Grid
) -> list[float]:
    """Returns an encoder's costs, weighted to put fewer layers on the rank of the LLM's head.

    Only an encoder with a single pipeline needs this. Others spare that rank by their shares.
    """
    if encoder.pp == 1 or encoder.pp < llm.pp or len(llm_costs) < llm.stages:
        return list(costs)
    edges = cuts(llm_costs, llm.pp, llm.chunks)
    stages = [sum(llm_costs[start:end]) for start, end in itertools.pairwise(edges)]
    loads = [sum(stages[pp_rank :: llm.pp]) for pp_rank in range(llm.pp)]
    excess = max(loads[-1] - statistics.median(loads[:-1]), 0.0) * encoder.copies_per_tp_group(llm)
    return [*costs[:-1], costs[-1] + min(excess, sum(costs) / encoder.pp)]


def balance(costs: Sequence[float], pp: int, chunks: int = 1) -> list[int]:
    """Returns the stage of each layer."""
    sizes = (end - start for start, end in itertools.pairwise(cuts(costs, pp, chunks)))
    return [stage for stage, size in enumerate(sizes) for _ in range(size)]


def cuts(costs: Sequence[float], pp: int, chunks: int = 1) -> list[int]:
    """Returns the stages' edges. Of the best cuts, it takes those that load ranks most evenly."""
    totals, stages = [0.0, *itertools.accumulate(costs)], pp * chunks
    slowest = _least_slowest(totals, stages) * (1 + 1e-12)
    earliest = [len(costs)]  # for each cut, the least index from which the rest still fits
    for _ in range(stages - 1):
        earliest.append(bisect.bisect_left(totals, totals[earliest[-1]] - slowest))
    edges, loads = [0], [0.0] * pp
    for stage, left in enumerate(range(stages - 1, 0, -1)):
        start, (chunk, pp_rank) = totals[edges[-1]], divmod(stage, pp)
        low = max(earliest[left], edges[-1] + 1)
        high = min(bisect.bisect_right(totals, start + slowest) - 1, len(costs) - left)
        behind = totals[edges[chunk * pp]] / pp - loads[pp_rank]  # after the earlier chunks
        even = start + (totals[-1] - start) / (left + 1) + behind
        above = bisect.bisect_left(totals, even, low, max(high, low))
        edges.append(min({max(above - 1, low), above}, key=lambda at: (abs(totals[at] - even), at)))
        loads[pp_rank] += totals[edges[-1]] - start
    return [*edges, len(costs)]


def _least_slowest(totals: list[float], stages: int) -> float:
    """Returns the least cost of the slowest stage, by bisection over the costs of real stages."""
    low = max(totals[-1] / stages, *(b - a for a, b in itertools.pairwise(totals)))
    high = totals[-1]
    while high > low * (1 + 1e-9):
        limit, at = (low + high) / 2, 0
        largest, least_excess = 0.0, high
        for _ in range(stages):
            end = bisect.bisect_right(totals, totals[at] + limit) - 1
            largest = max(largest, totals[end] - totals[at])
            if end == len(totals) - 1:
                high = largest
                break
            least_excess, at = min(least_excess, totals[end + 1] - totals[at]), end
        else:
            low = max(least_excess, limit)
    return high
