"""A step time that no schedule of the same work can beat. docs/simulator.md derives it."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from optimus_fx.ir.grid import LLM, Home
from optimus_fx.schedule.shares import even
from optimus_fx.schedule.stage_passes import StagePasses
from optimus_fx.schedule.work import Operation, Work


def lower_bound(passes: StagePasses) -> float:
    work = passes.work
    # A weight is there soonest if its bucket is the first to be gathered.
    gathered = {name: gather.seconds for gather in work.gathers for name in gather.names}
    first_starts: dict[int, float] = {}  # by pipeline rank
    longest_chain = 0.0
    for operations in work.distinct().values():
        for start, op in zip(_earliest_starts(work, operations, gathered), operations, strict=True):
            longest_chain = max(longest_chain, start + op.seconds)
            for pp_rank in work.grids[op.part].pp_ranks(work.llm, op.stage):
                first_starts[pp_rank] = min(start, first_starts.get(pp_rank, start))

    data_link: Counter[int] = Counter()
    for transfer in (*passes.gathers, *passes.reductions):
        data_link.update(dict.fromkeys(transfer.pp_ranks, transfer.seconds))
    for group, key, pp_rank in passes.placed(even(passes)) if work.sweeps else ():
        data_link[pp_rank] += sum(x.seconds for x in group.passes[key].instructions if x.move)  # type: ignore[assignment]
    busiest = _busiest_rank(work, first_starts) + _last_reduction(work)
    links = *data_link.values(), *_collective_seconds(work).values()
    return max(longest_chain, busiest, *links) + work.update_seconds


def _collective_seconds(work: Work) -> dict[int, float]:
    """Sums the LLM's collectives of TP, CP and EP, which each pipeline rank runs one at a time."""
    counts, seconds = Counter(map(id, work.microbatches)), defaultdict[int, float](float)
    for key, operations in work.distinct().items():
        for op in (op for op in operations if op.is_collective and op.part == LLM):
            seconds[op.stage % work.llm.pp] += counts[key] * op.seconds
    return seconds


def _last_reduction(work: Work) -> float:
    """Returns the least time that a reduction adds after a rank's last kernel.

    It is sure to add any only if every kernel leads to a reduction.
    """
    reduced = frozenset().union(*(reduction.names for reduction in work.reductions))
    for operations in work.distinct().values():
        producers = {read.producer for op in operations for read in op.inputs}
        ends = (op for index, op in enumerate(operations) if index not in producers)
        if any(reduced.isdisjoint(op.gradients) for op in ends):
            return 0.0
    return min((reduction.seconds for reduction in work.reductions), default=0.0)


def _earliest_starts(
    work: Work, operations: Sequence[Operation], gathered: dict[str, float]
) -> list[float]:
    """Returns when each operation could start if it had a rank and a link to itself."""
    starts: list[float] = []
    for op in operations:
        start = max((gathered.get(name, 0.0) for name in op.weights), default=0.0)
        pp = work.grids[op.part].pp
        for read in op.inputs:
            producer = operations[read.producer]
            # Only a send within a part is sure to change rank.
            is_sent = producer.part == op.part and (producer.stage - op.stage) % pp != 0
            send = work.send_seconds(read.nbytes, op.part, op.part, False) if is_sent else 0.0
            start = max(start, starts[read.producer] + producer.seconds + send)
        starts.append(start)
    return starts


def _busiest_rank(work: Work, first_starts: Mapping[int, float]) -> float:
    """Returns the earliest that the busiest rank can finish, however the encoders are shared."""
    llm, links = work.llm, work.links
    # A second of a collective either leaves the rank idle or slows its kernels by this at least.
    price = links.tensor.slowdown / (1 + links.tensor.slowdown + links.data.slowdown)
    counts = Counter(map(id, work.microbatches))
    costs: dict[Home, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for key, operations in work.distinct().items():
        for op in operations:
            costs[op.part, op.stage][key] += op.seconds * (price if op.is_collective else 1)

    loads, movable = [first_starts.get(pp_rank, 0.0) for pp_rank in range(llm.pp)], 0.0
    for (part, stage), by_id in costs.items():
        grid, total = work.grids[part], sum(counts[key] * cost for key, cost in by_id.items())
        if grid.size == llm.size:
            loads[stage % llm.pp] += total
        else:
            movable += total * grid.tp
    bounds = [max(loads), (sum(loads) * llm.tp + movable) / llm.size]

    for (part, stage), by_id in costs.items():
        grid = work.grids[part]
        if part != LLM and grid.size != llm.size:
            copies = [loads[i] for i in grid.pp_ranks(llm, stage)] * grid.copies_per_tp_group(llm)
            bounds.append(_fill_up(copies, sum(counts[key] for key in by_id), min(by_id.values())))
    return max(bounds)


def _fill_up(loads: list[float], count: int, cost: float) -> float:
    """Returns the lowest peak of `loads` after adding `count` equal items, which cannot be cut."""
    heapq.heapify(loads)
    for _ in range(count):
        heapq.heapreplace(loads, loads[0] + cost)
    return max(loads)
