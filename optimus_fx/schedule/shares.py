"""Ways to share an encoder's microbatch groups among its pipelines."""

from collections.abc import Iterator

from optimus_fx.ir.grid import LLM
from optimus_fx.schedule.filling import LlmOnly
from optimus_fx.schedule.stage_passes import Shares, StagePasses


def even(passes: StagePasses) -> Shares:
    return {
        name: tuple(index % _pipelines(passes, name) for index in range(len(passes.groups[name])))
        for name in passes.work.encoders
    }


def by_load(passes: StagePasses) -> Shares:
    """Gives more groups to the pipeline ranks that have less of the LLM's compute."""
    loads = [0.0] * passes.work.llm.pp
    for group in passes.groups[LLM]:
        for key, stage_pass in group.passes.items():
            loads[key.stage % len(loads)] += stage_pass.compute_seconds
    return _deal(passes, loads)


def by_llm_span(passes: StagePasses, llm_only: LlmOnly) -> Shares:
    """Gives more groups to the pipeline ranks whose LLM work starts later and ends earlier."""
    times, orders = llm_only.times, llm_only.pipeline.orders
    return _deal(passes, [times[order[-1]][1] - times[order[0]][0] for order in orders])


def nearby(passes: StagePasses, shares: Shares) -> Iterator[Shares]:
    """Yields `shares` with one group moved to another pipeline, then with two adjacent swapped."""
    free = {name: x for name, x in shares.items() if name not in passes.work.swept_encoders}
    for name, owners in free.items():
        # Later pipelines come first: they sit on later stages, whose bubbles are longer.
        for pipeline in reversed(range(_pipelines(passes, name))):
            for index in reversed(range(len(owners))):
                if owners[index] != pipeline:
                    yield {**shares, name: (*owners[:index], pipeline, *owners[index + 1 :])}
    for name, owners in free.items():
        for index in range(len(owners) - 1):
            first, second = owners[index : index + 2]
            if first != second:
                yield {**shares, name: (*owners[:index], second, first, *owners[index + 2 :])}


def _pipelines(passes: StagePasses, name: str) -> int:
    return passes.work.llm.pp // passes.work.grids[name].pp


def _deal(passes: StagePasses, llm_loads: list[float]) -> Shares:
    """Gives each group in turn to the pipeline in which it leaves the lowest peak load."""
    work, swept = passes.work, passes.work.swept_encoders
    taken = [0.0] * work.llm.pp
    owners: dict[str, list[int]] = {name: [] for name in work.encoders}
    groups = [(name, group) for name in owners for group in passes.groups[name]]
    for name, group in sorted(groups, key=lambda pair: pair[1].microbatches[0]):
        grid, progress = work.grids[name], (group.microbatches[-1] + 1) / len(work.microbatches)
        costs = [0.0] * grid.pp
        for key, stage_pass in group.passes.items():
            costs[key.stage] += stage_pass.compute_seconds
        # The LLM's load counts pro rata, so a light rank takes its extra groups evenly, not first.
        loads = [encoders + progress * llm for encoders, llm in zip(taken, llm_loads, strict=True)]
        peaks = [
            round(max(loads[first + stage] + cost for stage, cost in enumerate(costs)), 12)
            for first in range(0, work.llm.pp, grid.pp)
        ]
        in_turn = len(owners[name]) % len(peaks)
        owners[name].append(in_turn if name in swept else peaks.index(min(peaks)))
        for stage, cost in enumerate(costs):
            taken[owners[name][-1] * grid.pp + stage] += cost
    return {name: tuple(pipelines) for name, pipelines in owners.items()}
