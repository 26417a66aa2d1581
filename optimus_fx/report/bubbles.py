"""How far each kind of bubble is filled."""

from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate

from optimus_fx.schedule.bubbles import KINDS, encoder_seconds, fillings, find_bubbles
from optimus_fx.schedule.timeline import Timeline


def schedule_name(timeline: Timeline) -> str:
    name, chunks = timeline.schedule.replace("1f1b", "1F1B"), timeline.work.llm.chunks
    return f"{name} in {chunks} chunks" if chunks > 1 else name


def bubble_table(timeline: Timeline, pp_ranks: Sequence[int], rank: int | None = None) -> str:
    count: Counter[str] = Counter()
    length, by_encoder, by_llm = (dict.fromkeys(KINDS, 0.0) for _ in range(3))
    for pp_rank in pp_ranks:
        bubbles = find_bubbles(timeline, pp_rank)
        for bubble in bubbles:
            count[bubble.kind] += 1
            length[bubble.kind] += bubble.end - bubble.start
        for event, bubble, seconds in fillings(timeline, pp_rank, bubbles):
            (by_llm if event.cursor.is_llm else by_encoder)[bubble.kind] += seconds
    lines = [
        (
            kind,
            round(count[kind] / len(pp_ranks), 1),
            *(1e3 * column[kind] / len(pp_ranks) for column in (length, by_encoder, by_llm)),
            f"{(by_encoder[kind] + by_llm[kind]) / length[kind]:.0%}",
        )
        for kind in KINDS
        if count[kind]
    ]
    if not lines:
        return "The LLM has no bubbles in this plan."
    title = "bubbles, mean a rank" if rank is None else f"bubbles of rank {rank}"
    headers = (title, "count", "ms", "encoder ms", "weight-grad ms", "filled")
    text = tabulate(
        lines, headers, floatfmt=("", "g", ".2f", ".2f", ".2f"), colalign=("left", *["right"] * 5)
    )
    if encoder := encoder_seconds(e for pp_rank in pp_ranks for e in timeline.by_pp_rank[pp_rank]):
        text += f"\n\n{sum(by_encoder.values()) / encoder:.0%} of encoder compute runs in bubbles."
    return text
