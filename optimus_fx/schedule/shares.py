"""Ways to share an encoder's gangs among its pipelines."""

from collections.abc import Iterator

from optimus_fx.ir.grid import LLM
from optimus_fx.schedule.filling import LlmOnly, Shares
from optimus_fx.schedule.stage_passes import StagePasses


def even(passes: StagePasses) -> Shares:
    return {
        name: tuple(index % _pipelines(passes, name) for index in range(len(passes.groups[name])))
        for name in passes.work.encoders
    }


def by_load(passes: StagePasses) -> Shares:
    """Rows with less of the LLM's compute take more."""
    loads = [0.0] * passes.work.llm.pp
    for group in passes.groups[LLM]:
        for key, one in group.passes.items():
            loads[key.stage % len(loads)] += one.compute_seconds
    return _deal(passes, loads)


def by_opening(passes: StagePasses, llm_only: LlmOnly) -> Shares:
    """Rows whose LLM work starts later and ends earlier take more."""
    spans = [llm_only.times[o[-1]][1] - llm_only.times[o[0]][0] for o in llm_only.pipeline.orders]
    return _deal(passes, spans)


def nearby(passes: StagePasses, shares: Shares) -> Iterator[Shares]:
    """Move one gang to another pipeline, then swap two neighbours.

    Later pipelines are tried first: they sit on later stages, whose bubbles are longer.
    """
    for name, owners in shares.items():
        for pipeline in reversed(range(_pipelines(passes, name))):
            for index in reversed(range(len(owners))):
                if owners[index] != pipeline:
                    yield {**shares, name: (*owners[:index], pipeline, *owners[index + 1 :])}
    for name, owners in shares.items():
        for index in range(len(owners) - 1):
            first, second = owners[index : index + 2]
            if first != second:
                yield {**shares, name: (*owners[:index], second, first, *owners[index + 2 :])}


def _pipelines(passes: StagePasses, name: str) -> int:
    return passes.work.llm.pp // passes.work.grids[name].pp


def _deal(passes: StagePasses, handicaps: list[float]) -> Shares:
    """Each gang in turn goes where it leaves the least load. A row's handicap counts in step with
    the microbatches, so that a light row takes its extra gangs evenly and not all at first."""
    work = passes.work
    taken = [0.0] * work.llm.pp
    owners: dict[str, list[int]] = {name: [] for name in work.encoders}
    groups = [(name, group) for name in owners for group in passes.groups[name]]
    for name, group in sorted(groups, key=lambda item: item[1].microbatches[0]):
        grid, progress = work.grids[name], (group.microbatches[-1] + 1) / len(work.microbatches)
        costs = [0.0] * grid.pp
        for key, one in group.passes.items():
            costs[key.stage] += one.compute_seconds
        loads = [own + progress * handicap for own, handicap in zip(taken, handicaps, strict=True)]
        peaks = [
            round(max(loads[first + stage] + cost for stage, cost in enumerate(costs)), 12)
            for first in range(0, work.llm.pp, grid.pp)
        ]
        owners[name].append(peaks.index(min(peaks)))
        for stage, cost in enumerate(costs):
            taken[owners[name][-1] * grid.pp + stage] += cost
    return {name: tuple(own) for name, own in owners.items()}
