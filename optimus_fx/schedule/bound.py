"""A step time that no schedule of the same work can beat. docs/simulator.md derives it."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from optimus_fx.ir.grid import LLM, Home
from optimus_fx.schedule.stage_passes import StagePasses
from optimus_fx.schedule.work import Operation, Work


def lower_bound(passes: StagePasses) -> float:
    work = passes.work
    gathered = _gathered_alone(work)
    distinct = {id(operations): operations for operations in work.microbatches}
    first_starts: dict[Home, float] = {}
    longest_chain = 0.0
    for operations in distinct.values():
        starts = _earliest_starts(work, operations, gathered)
        for start, one in zip(starts, operations, strict=True):
            home = one.part, one.stage
            first_starts[home] = min(start, first_starts.get(home, start))
            longest_chain = max(longest_chain, start + one.seconds)

    heads = [float("inf")] * work.llm.pp
    for (part, stage), start in first_starts.items():
        for pp_rank in work.grids[part].pp_ranks(work.llm, stage):
            heads[pp_rank] = min(heads[pp_rank], start)
    heads = [0.0 if head == float("inf") else head for head in heads]
    tail = _tail(work, distinct.values())
    data_link: Counter[int] = Counter()
    for transfer in (*passes.gathers, *passes.reductions):
        data_link.update(dict.fromkeys(transfer.pp_ranks, transfer.seconds))
    bounds = [longest_chain, _busiest_rank(work, heads) + tail, *data_link.values()]
    return max(bounds) + work.update_seconds


def _tail(work: Work, microbatches: Iterable[Sequence[Operation]]) -> float:
    """A reduction follows a rank's last kernel only if every kernel leads to one."""
    reduced = frozenset().union(*(reduction.names for reduction in work.reductions))
    for operations in microbatches:
        read = {item.producer for one in operations for item in one.inputs}
        ends = (one for index, one in enumerate(operations) if index not in read)
        if any(reduced.isdisjoint(one.gradients) for one in ends):
            return 0.0
    return min((reduction.seconds for reduction in work.reductions), default=0.0)


def _gathered_alone(work: Work) -> dict[str, float]:
    """When each weight is there if its bucket is the first to be gathered."""
    return {name: gather.seconds for gather in work.gathers for name in gather.names}


def _earliest_starts(
    work: Work, operations: Sequence[Operation], gathered: dict[str, float]
) -> list[float]:
    """With a rank and a link for every operation. Only sends within a part surely change rank."""
    starts: list[float] = []
    for one in operations:
        start = max((gathered.get(name, 0.0) for name in one.weights), default=0.0)
        pp = work.grids[one.part].pp
        for item in one.inputs:
            producer = operations[item.producer]
            is_sent = producer.part == one.part and (producer.stage - one.stage) % pp != 0
            send = work.send_seconds(item.nbytes, one.part, one.part, False) if is_sent else 0.0
            start = max(start, starts[item.producer] + producer.seconds + send)
        starts.append(start)
    return starts


def _busiest_rank(work: Work, heads: list[float]) -> float:
    """The least that the busiest rank can have to do, however the encoders are shared."""
    llm, links = work.llm, work.links
    # A second of a collective either leaves the rank idle or slows its kernels by this at least.
    price = links.tensor.slowdown / (1 + links.tensor.slowdown + links.data.slowdown)
    counts = Counter(map(id, work.microbatches))
    costs: dict[Home, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for identity, operations in {id(own): own for own in work.microbatches}.items():
        for one in operations:
            costs[one.part, one.stage][identity] += one.seconds * (
                price if one.is_collective else 1
            )

    pp_ranks, movable = list(heads), 0.0
    for (part, stage), own in costs.items():
        grid, total = work.grids[part], sum(counts[key] * cost for key, cost in own.items())
        if grid.size == llm.size:
            pp_ranks[stage % llm.pp] += total
        else:
            movable += total * grid.tp
    bounds = [max(pp_ranks), (sum(pp_ranks) * llm.tp + movable) / llm.size]

    for part, grid in work.grids.items():
        if part == LLM or grid.size == llm.size:
            continue
        for stage in range(grid.pp):
            if own := costs.get((part, stage), {}):
                copies = [
                    pp_ranks[pp_rank] for pp_rank in grid.pp_ranks(llm, stage)
                ] * grid.copies_per_tp_group(llm)
                bounds.append(_fill_up(copies, sum(map(counts.get, own)), min(own.values())))  # type: ignore[arg-type]
    return max(bounds)


def _fill_up(loads: list[float], count: int, cost: float) -> float:
    """The least peak after adding `count` equal items, which cannot be cut."""
    heapq.heapify(loads)
    for _ in range(count):
        heapq.heapreplace(loads, loads[0] + cost)
    return max(loads)
