"""Names the gaps in each pipeline rank's LLM work, and finds what fills them."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from optimus_fx.schedule.filling import Cursor
from optimus_fx.schedule.stage_passes import RUN
from optimus_fx.schedule.timeline import Event, Timeline

KINDS = (
    *("DP all-gather", "PP warm-up", "PP wait", "TP", "CP", "EP", "FSDP"),
    *("PP cool-down", "DP reduce-scatter"),
)


@dataclass(frozen=True)
class Bubble:
    """A time in which a pipeline rank's LLM work waits for other LLM work or for communication.

    Waiting for an encoder is no bubble: that is encoder time which the schedule failed to hide.
    """

    kind: str
    start: float
    end: float


def is_llm_pass(event: Event) -> bool:
    return event.cursor.is_llm and event.instruction.kind == RUN


def find_bubbles(timeline: Timeline, pp_rank: int) -> list[Bubble]:
    """Returns a pipeline rank's bubbles in order of time. They do not overlap."""
    bubbles: list[Bubble] = []
    for kind, start, end in _waits(timeline, pp_rank):
        start = max(start, bubbles[-1].end if bubbles else 0.0)
        if end > start:
            bubbles.append(Bubble(kind, start, end))
    return bubbles


def overlaps(bubbles: list[Bubble], start: float, end: float) -> Iterator[tuple[Bubble, float]]:
    """Yields each bubble that a span of time overlaps, and for how many seconds."""
    index = bisect.bisect_right(bubbles, start, key=lambda bubble: bubble.end)
    while index < len(bubbles) and bubbles[index].start < end:
        yield bubbles[index], min(end, bubbles[index].end) - max(start, bubbles[index].start)
        index += 1


def fillings(
    timeline: Timeline, pp_rank: int, bubbles: list[Bubble]
) -> Iterator[tuple[Event, Bubble, float]]:
    """Yields each encoder kernel or weight gradient in a bubble, the bubble, and their overlap."""
    for event in timeline.by_pp_rank[pp_rank]:
        if event.is_compute and not is_llm_pass(event):
            for bubble, seconds in overlaps(bubbles, event.start, event.end):
                yield event, bubble, seconds


def encoder_seconds(events: Iterable[Event]) -> float:
    return sum(e.end - e.start for e in events if e.is_compute and not e.cursor.is_llm)


def encoder_in_bubbles(timeline: Timeline) -> float:
    """Returns the share of the encoders' kernel time that lies inside bubbles."""
    total = encoder_seconds(timeline.events)
    inside = sum(
        seconds
        for pp_rank in range(len(timeline.by_pp_rank))
        for event, _, seconds in fillings(timeline, pp_rank, find_bubbles(timeline, pp_rank))
        if not event.cursor.is_llm
    )
    return inside / total if total else 0.0


def _collective(cursor: Cursor, position: int, is_awaited: bool = True) -> tuple[float, str]:
    """Returns the end and the kind of the collective at `position`, or 0 if there is none. A move
    holds its pass up only if it `is_awaited`, or until it can start."""
    if not is_awaited and position in cursor.ends and cursor.instructions[position].move:
        position = cursor.instructions[position].after
    end = cursor.ends.get(position, 0.0)
    return end, str(end and cursor.instructions[position].axis)


def _waits(timeline: Timeline, pp_rank: int) -> Iterator[tuple[str, float, float]]:
    """Yields the kind, start and end of each wait. Where waits overlap, the first one counts."""
    kernels = list(filter(is_llm_pass, timeline.by_pp_rank[pp_rank]))
    if not kernels:
        return
    first, last = kernels[0].start, kernels[-1].end
    yield "DP all-gather", 0.0, min(kernels[0].instruction.not_before, first)
    opening = next(filter(is_llm_pass, timeline.events))
    yield "PP warm-up", opening.start, first
    for previous, event in itertools.pairwise(kernels):
        cursor, instruction = event.cursor, event.instruction
        waits = [
            _collective(previous.cursor, previous.position + 1, is_awaited=False),
            _collective(cursor, instruction.after),
            (cursor.llm_arrival, "PP wait"),
            (instruction.not_before, "DP all-gather"),
        ]
        for end, kind in sorted(waits):
            yield kind, previous.end, min(end, event.start)
    finish = next(filter(is_llm_pass, reversed(timeline.events))).end
    reductions = [
        (sync.start, sync.end)
        for sync in timeline.syncs
        if sync.kind == "reduce-scatter" and pp_rank in sync.transfer.pp_ranks
        if sync.transfer.syncs[0].part == kernels[0].cursor.key.part
    ]
    yield "PP cool-down", last, min([finish, *(start for start, end in reductions if end > last)])
    for start, end in reductions:
        yield "DP reduce-scatter", max(start, last), end
    yield "PP cool-down", last, finish
