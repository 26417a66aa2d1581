"""Runs one pipeline's passes for a whole batch of candidates, wave by wave.

Besides its clock, each pipeline rank has a *backlog*: the seconds of filler work that it owes.
Waits work it off, and what exceeds the rank's allowance delays its pass.
"""

import functools
from typing import NamedTuple

import torch

from optimus_fx.schedule.pipeline import Pipeline, Slot

Tensor = torch.Tensor


class PassTimes(NamedTuple):
    """Tables with a row for each stage's forward, then each backward. Columns are candidates."""

    busy: Tensor  # until the rank can begin another pass
    length: Tensor  # until the next stage has the result
    not_before: Tensor
    backlog: Tensor  # the filler work that the pass adds, less what its own bubbles absorb


class Outcome(NamedTuple):
    clocks: Tensor  # by pipeline rank
    backlogs: Tensor  # by pipeline rank
    first_stage_ends: Tensor  # of its backwards, by microbatch
    last_ends: Tensor  # of each stage's last backward


def run(
    pipeline: Pipeline, times: PassTimes, features: Tensor, backlog: Tensor, allowance: Tensor
) -> Outcome:
    """Times all passes. `features` is when each microbatch can begin; the rest are by rank."""
    waves, first_stage, last = _waves(pipeline, features.device)
    table = torch.stack(times, 1)
    count = pipeline.microbatches
    results = features.new_empty(count * (1 + len(table)), features.shape[1])
    results[:count] = features
    state = torch.stack([torch.zeros_like(backlog), backlog, allowance], 1)
    done = count
    for pp_ranks, kinds, sources in waves:
        clock, owed, allowed = state[pp_ranks].unbind(1)
        busy, length, not_before, added = table[kinds].unbind(1)
        start = torch.maximum(torch.maximum(results[sources], not_before), clock)
        owed = ((owed - (start - clock)).clamp_(min=0) + added).clamp_(min=0)
        start += (owed - allowed).clamp_(min=0)
        state[pp_ranks] = torch.stack([start + busy, torch.minimum(owed, allowed), allowed], 1)
        torch.add(start, length, out=results[done : done + len(pp_ranks)])
        done += len(pp_ranks)
    return Outcome(state[:, 0], state[:, 1], results[first_stage], results[last])


@functools.lru_cache(maxsize=8)
def _waves(
    pipeline: Pipeline, device: torch.device
) -> tuple[list[tuple[Tensor, ...]], list[int], list[int]]:
    """Returns each wave's pipeline ranks, rows of `PassTimes` and sources' places in the results,
    and then the places of the two kinds of end that an `Outcome` has."""
    pp, stages, count = pipeline.pp, pipeline.pp * pipeline.chunks, pipeline.microbatches
    places: dict[Slot, int] = {}
    lines = []
    for wave in pipeline.waves:
        for slot, source in wave:
            places[slot] = count + len(places)
            place = slot.microbatch if source is None else places[source]
            lines.append((slot.stage % pp, slot.stage + stages * slot.backward, place))
    sizes = [len(wave) for wave in pipeline.waves]
    columns = torch.tensor(lines, device=device).T.contiguous()
    return (
        list(zip(*(column.split(sizes) for column in columns), strict=True)),
        [places[Slot(True, 0, index)] for index in range(count)],
        [places[Slot(True, stage, count - 1)] for stage in range(stages)],
    )
