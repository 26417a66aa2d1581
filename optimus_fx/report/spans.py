"""A timeline as named spans of time, which the trace and the picture both show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optimus_fx.schedule.stage_passes import COLLECTIVE, SEND, WEIGHT_GRADIENT
from optimus_fx.schedule.timeline import Event, Timeline

LLM_FORWARD, LLM_BACKWARD, LLM_WEIGHTS = "LLM forward", "LLM backward", "LLM weight gradients"
ENCODER_FORWARD, ENCODER_BACKWARD = "encoder forward", "encoder backward"
COMPUTE, DATA_LINK = "compute", "DP link"
LINKS = {"TP": "TP link", "CP": "CP link", "EP": "EP link", "FSDP": DATA_LINK}
WAITS = "waits"


class Span(NamedTuple):
    """A bar of a chart. Spans of one row and track never overlap."""

    row: int
    track: str
    category: str
    name: str
    start: float
    end: float
    detail: str = ""


class Chart(NamedTuple):
    rows: Sequence[str]
    spans: Sequence[Span]
    seconds: float


def chart_of(timeline: Timeline) -> Chart:
    """Returns a chart with a row for each pipeline rank."""
    pp, tp = timeline.work.llm.pp, timeline.work.llm.tp * timeline.work.llm.cp
    rows = [f"rank {i}" if tp == 1 else f"ranks {i * tp}-{(i + 1) * tp - 1}" for i in range(pp)]
    return Chart(rows, list(_spans(timeline)), timeline.seconds)


def compute_category(is_llm: bool, phase: str | None) -> str:
    if is_llm:
        return {"F": LLM_FORWARD, "B": LLM_BACKWARD, "W": LLM_WEIGHTS}[str(phase)]
    return ENCODER_FORWARD if phase == "F" else ENCODER_BACKWARD


def _spans(timeline: Timeline) -> Iterator[Span]:
    for event in timeline.events:
        if event.end > event.start:
            yield _span(timeline, event)
    for start, end, kind, transfer, _ in timeline.syncs:
        name = f"{kind} {transfer.syncs[0].part}:{transfer.syncs[0].stage}"
        yield from (Span(rank, DATA_LINK, "DP", name, start, end) for rank in transfer.pp_ranks)


def _span(timeline: Timeline, event: Event) -> Span:
    cursor, kind = event.cursor, event.instruction.kind
    part, stage, backward = cursor.key
    phase = "W" if kind == WEIGHT_GRADIENT else "B" if backward else "F"
    name = f"{part}:{stage} {phase}{'+'.join(map(str, cursor.microbatches))}"
    detail = next((operation.label for *_, operation in timeline.operations(event)), "")
    if move := event.instruction.move:
        detail = f"{'reduce-scatter' if move.reduces else 'all-gather'} {move.unit}"
    if (event.first, event.last) != (0, event.instruction.slicing.units):
        detail += f" (slices {event.first}-{event.last - 1} of {event.instruction.slicing.units})"
    if kind == COLLECTIVE:
        track = LINKS[category := str(event.instruction.axis)]
    elif kind == SEND:
        track, category = "LLM sends" if cursor.is_llm else "encoder sends", "PP"
    else:
        track, category = COMPUTE, compute_category(cursor.is_llm, phase)
    return Span(cursor.pp_rank, track, category, name, event.start, event.end, detail)
