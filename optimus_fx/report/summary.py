"""One screen: who holds what, and how far each kind of bubble is filled."""

import math
from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate

from optimus_fx.compiler import CompiledStep
from optimus_fx.graphs import kernel_name
from optimus_fx.schedule.bubbles import KINDS, fillings, find_bubbles
from optimus_fx.schedule.work import LLM

_MAX_STAGES = 8


def summary(step: CompiledStep, rank: int | None) -> str:
    layout = step.layout
    ranks = range(layout.llm.size) if rank is None else [rank % layout.llm.size]
    heading = (
        f"{layout.world_size} ranks, {len(step.segments)} microbatches a replica, 1F1B, "
        f"fill={step.plan.fill!r}. Predicted step: {step.program.seconds * 1e3:,.1f} ms.\n"
        f"Times are simulated, from {step.costs.basis}."
    )
    sections = [heading, _parts(step), _stages(step, rank), _bubbles(step, ranks, rank)]
    return "\n\n".join(filter(None, [*sections, _notes(step)]))


def _parts(step: CompiledStep) -> str:
    layout = step.layout
    lowered = Counter(
        segment.site.part
        for segment in step.segments[0]
        for node in segment.nodes
        if kernel_name(node).startswith("triton.")
    )
    rows = []
    for name in (*layout.encoders, LLM):
        grid = layout.parts[name].grid
        groups = grid.groups(layout.llm, 0)
        taken = {
            (t.ranks[0], t.microbatch)
            for t in step.program.tasks
            if t.is_compute and t.part == name
        }
        counts = Counter(first for first, _ in taken)
        shares = _shortened([str(counts[group[0]]) for group in groups], "+")
        kernels = f"{lowered[name]} Triton" if lowered[name] else "ATen"
        degrees = layout.world_size // grid.size, grid.pp, grid.tp
        rows.append((name, *degrees, layout.parts[name].sharded_blocks, shares, kernels))
    return tabulate(rows, ("part", "dp", "pp", "tp", "TP blocks", "microbatches", "kernels"))


def _stages(step: CompiledStep, rank: int | None) -> str:
    layout = step.layout
    rows: list[tuple[object, ...]] = []
    for name in (*layout.encoders, LLM):
        part, own = layout.parts[name], []
        for stage in range(part.grid.pp):
            ranks = [r for group in part.grid.groups(layout.llm, stage) for r in group]
            if rank is not None and rank % layout.llm.size not in ranks:
                continue
            layers = [index for index, at in enumerate(part.layers.values()) if at == stage]
            held = (p for p in layout.parameters.values() if (name, stage) in p.homes)
            weights = sum(math.prod(placement.local_shape) for placement in held)
            own.append((name, stage, _spans(ranks), _spans(layers) or "none", f"{weights:,}"))
        rows += own if len(own) <= _MAX_STAGES else [*own[:3], (name, *["..."] * 4), *own[-3:]]
    where = "ranks" if layout.replicas == 1 else "ranks (replica 0)"
    headers = ("part", "stage", where, "layers", "weights a rank")
    return tabulate(
        rows, headers, disable_numparse=True, colalign=("left", "right", "left", "left", "right")
    )


def _bubbles(step: CompiledStep, ranks: Sequence[int], rank: int | None) -> str:
    count: Counter[str] = Counter()
    length, by_encoder, by_llm = (dict.fromkeys(KINDS, 0.0) for _ in range(3))
    for index in ranks:
        bubbles = find_bubbles(step.program, index)
        for bubble in bubbles:
            count[bubble.kind] += 1
            length[bubble.kind] += bubble.end - bubble.start
        for task, bubble, seconds in fillings(step.program, index, bubbles):
            (by_llm if task.is_llm else by_encoder)[bubble.kind] += seconds
    rows = [
        (
            kind,
            round(count[kind] / len(ranks), 1),
            *(1e3 * column[kind] / len(ranks) for column in (length, by_encoder, by_llm)),
            f"{(by_encoder[kind] + by_llm[kind]) / length[kind]:.0%}",
        )
        for kind in KINDS
        if count[kind]
    ]
    if not rows:
        return "The LLM has no bubbles in this plan."
    title = "bubbles, mean a rank" if rank is None else f"bubbles of rank {rank}"
    headers = (title, "count", "ms", "encoder ms", "weight-grad ms", "filled")
    text = tabulate(
        rows, headers, floatfmt=("", "g", ".2f", ".2f", ".2f"), colalign=("left", *["right"] * 5)
    )
    tasks = [t for t in step.program.tasks if t.is_compute and not t.is_llm and t.ranks[0] in ranks]
    if encoder := sum(task.seconds for task in tasks):
        text += f"\n\n{sum(by_encoder.values()) / encoder:.0%} of encoder compute runs in bubbles."
    return text


def _notes(step: CompiledStep) -> str:
    notes = []
    for name, part in step.layout.parts.items():
        if part.whole_blocks:
            module, reason = next(reversed(part.whole_blocks.items()))
            notes.append(
                f"{name}: TP leaves {len(part.whole_blocks)} attention blocks replicated, such as "
                f"{module}: {reason}."
            )
    return "\n".join(notes)


def _spans(numbers: Sequence[int]) -> str:
    """`0-3,8-11`."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return _shortened(
        [f"{a}-{b}" if b > a else f"{a}" for a, b in zip(starts, ends, strict=True)], ","
    )


def _shortened(words: list[str], separator: str) -> str:
    return separator.join(words if len(words) <= 8 else [*words[:3], "...", *words[-2:]])
