"""Ranks a pipeline's stage splits, by playing its schedule with the units' measured times."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.peers.chain import Head, Unit, causal_loss
from benchmarks.workloads.llava import DEVICE, Batch
from optimus_fx.clock import time_runs

Split = tuple[int, ...]  # where each stage starts, and where the last ends


class Cost(NamedTuple):
    forward: float
    backward: float
    input_gradient: float  # the part of the backward that the previous stage waits for


class Action(NamedTuple):
    kind: str  # F: forward. B: backward. I and W: its halves, for the input and for the weights
    stage: int
    microbatch: int


def time_units(units: list[Unit], microbatch: Batch) -> list[Cost]:
    costs, hidden = [], microbatch["pixel_values"]
    for unit in units:
        cost, output = _time_unit(unit, hidden, microbatch)
        costs.append(cost)
        hidden = output.detach().requires_grad_(output.requires_grad)
    # Layers of one kind do the same work, so what sets them apart is noise. The first has a stem.
    for letter in {unit.letter for unit in units}:
        alike = [i for i, unit in enumerate(units) if i and unit.letter == letter]
        least = Cost(*map(min, zip(*(costs[i] for i in alike), strict=True)))
        for index in alike:
            costs[index] = least
    return costs


def _time_unit(unit: Unit, hidden: torch.Tensor, microbatch: Batch) -> tuple[Cost, torch.Tensor]:
    def forward() -> torch.Tensor:
        output = unit(hidden, microbatch["input_ids"])
        return causal_loss(output, microbatch["labels"]) if isinstance(unit, Head) else output

    def seconds(call: Callable[[], object], is_needed: bool = True) -> float:
        return min(time_runs(call, DEVICE, 1) for _ in range(3)) if is_needed else 0.0

    output = forward()
    gradient = torch.randn_like(output)
    cost = Cost(
        seconds(forward),
        seconds(lambda: output.backward(gradient, retain_graph=True), output.requires_grad),
        seconds(
            lambda: torch.autograd.grad(output, hidden, gradient, retain_graph=True),
            hidden.requires_grad,
        ),
    )
    return cost, output


def ranked_splits(costs: list[Cost], order: list[list[Action]]) -> list[Split]:
    """The fastest first. `order` has each rank's actions."""
    stages = 1 + max(action.stage for actions in order for action in actions)
    # A stage needs something to train, so a frozen encoder stays whole.
    first_trained = next(index for index, cost in enumerate(costs) if cost.backward)
    cuts = itertools.combinations(range(first_trained + 1, len(costs)), stages - 1)
    splits = [(0, *own, len(costs)) for own in cuts]
    return sorted(splits, key=lambda split: _step_seconds(_durations(costs, split), order))


def _durations(costs: list[Cost], split: Split) -> list[dict[str, float]]:
    durations = []
    for start, end in itertools.pairwise(split):
        forward, backward, early = map(sum, zip(*costs[start:end], strict=True))
        early = early if start else 0.0  # nothing waits for the first stage
        durations.append({"F": forward, "B": backward, "I": early, "W": backward - early})
    return durations


def _step_seconds(durations: list[dict[str, float]], order: list[list[Action]]) -> float:
    """Transfers are taken to be free."""
    clocks, waiting = [0.0] * len(order), [actions[::-1] for actions in order]
    sent: dict[tuple[bool, int, int], float] = {}  # by direction, stage and microbatch
    while left := sum(map(len, waiting)):
        for rank, actions in enumerate(waiting):
            while actions:
                kind, stage, microbatch = actions[-1]
                source = stage - 1 if kind == "F" else stage + 1
                is_local = kind == "W" or not 0 <= source < len(durations)
                ready = 0.0 if is_local else sent.get((kind == "F", source, microbatch))
                if ready is None:
                    break
                clocks[rank] = max(clocks[rank], ready) + durations[stage][kind]
                sent.setdefault((kind == "F", stage, microbatch), clocks[rank])
                actions.pop()
        if left == sum(map(len, waiting)):
            raise RuntimeError("The schedule deadlocks.")
    return max(clocks)
