"""`torch.distributed.pipelining`'s schedules on two ranks, each at its best stage split."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import pipelining

from benchmarks.harness import ranks
from benchmarks.harness.contender import Contender
from benchmarks.harness.timing import Tuning, fastest
from benchmarks.peers.chain import Stage, Unit, causal_loss, describe, units_of
from benchmarks.peers.splits import Action, Cost, Split, ranked_splits, time_units
from benchmarks.workloads.llava import DEVICE, Workload, make_optimizer


class Schedule(NamedTuple):
    title: str
    kind: type
    owners: tuple[int, ...]  # each stage's rank


SCHEDULES = {
    "1f1b": Schedule("1F1B", pipelining.Schedule1F1B, (0, 1)),
    "interleaved": Schedule("Interleaved", pipelining.ScheduleInterleaved1F1B, (0, 1, 0, 1)),
    "zbv": Schedule("ZBV", pipelining.ScheduleZBVZeroBubble, (0, 1, 1, 0)),
    "dualpipev": Schedule("DualPipeV", pipelining.ScheduleDualPipeV, (0, 1, 1, 0)),
}

_KINDS = {"FORWARD": "F", "FULL_BACKWARD": "B", "BACKWARD_INPUT": "I", "BACKWARD_WEIGHT": "W"}
_costs: dict[object, list[Cost]] = {}  # by model, for all schedules


class _Stage(pipelining.PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """In torch 2.11 the middle of a V greets its own rank, which gloo cannot do."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.peer != ranks.rank()]


def _units(workload: Workload) -> list[Unit]:
    return units_of(workload.model(), workload.microbatches[0]["input_ids"].shape[1])


def _build(schedule: Schedule, modules: list[nn.Module], count: int) -> tuple[Any, list[Any]]:
    """PyTorch's schedule, and this rank's stages."""
    stages = [
        _Stage(module, index, len(modules), DEVICE)
        for index, module in enumerate(modules)
        if schedule.owners[index] == ranks.rank()
    ]

    def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return causal_loss(logits, labels) / count  # cheaper than scaling the gradients

    given = stages if len(stages) > 1 else stages[0]
    return schedule.kind(given, count, loss_fn=loss, scale_grads=False), stages


def _order(schedule: Schedule, count: int) -> list[list[Action]]:
    built, _ = _build(schedule, [nn.Identity() for _ in schedule.owners], count)
    if schedule.kind is pipelining.Schedule1F1B:  # it runs a loop, and follows no table
        first = [Action(k, 0, i + (k == "F")) for i in range(count - 1) for k in "FB"]
        last = [Action(k, 1, i) for i in range(count) for k in "FB"]
        return [[Action("F", 0, 0), *first, Action("B", 0, count - 1)], last]
    return [
        [
            Action(_KINDS[part.computation_type.name], part.stage_index, part.microbatch_index)
            for action in filter(None, actions)
            for part in action.sub_actions or [action]
        ]
        for actions in built.pipeline_order.values()
    ]


def _receive_buffers(stage: Any) -> Iterator[torch.Tensor]:
    for slots in (*stage.args_recv_info.values(), *stage.grad_recv_info.values()):
        yield from (s.buffer for s in slots if getattr(s, "buffer", None) is not None)


def pipeline(schedule: Schedule, workload: Workload, split: Split) -> Contender:
    units, microbatches = _units(workload), workload.microbatches
    pieces = [units[start:end] for start, end in itertools.pairwise(split)]
    built, stages = _build(schedule, [Stage(piece) for piece in pieces], len(microbatches))
    parameters = [own for stage in stages for own in stage.submod.parameters()]
    batch = {name: torch.cat([one[name] for one in microbatches]) for name in microbatches[0]}
    pixels = [batch["pixel_values"]] if stages[0].is_first else []
    labels = batch["labels"] if stages[-1].is_last else None

    def run() -> torch.Tensor | None:
        losses: list[torch.Tensor] = []
        built.step(
            *pixels,
            input_ids=batch["input_ids"],
            target=labels,
            losses=losses,
            return_outputs=False,
        )
        return torch.stack(losses).detach().sum() if losses else None

    return Contender(
        f"{schedule.title}, {' | '.join(map(describe, pieces))}",
        run,
        make_optimizer(parameters, workload.learning_rate),
        lambda: itertools.chain(parameters, *map(_receive_buffers, stages)),
    )


def best_pipeline(schedule: Schedule, workload: Workload, tuning: Tuning) -> Contender | None:
    """An estimate picks a few splits, and real steps pick among those."""
    try:
        order = _order(schedule, len(workload.microbatches))
    except ValueError as refusal:  # of this number of microbatches
        ranks.say(f"{schedule.title} is left out. {refusal}")
        return None
    if workload.model not in _costs:
        own = time_units(_units(workload), workload.microbatches[0]) if ranks.rank() == 0 else []
        _costs[workload.model] = ranks.gather(own)[0]
    splits = ranked_splits(_costs[workload.model], order)[: tuning.splits]
    build = functools.partial(pipeline, schedule, workload)
    return build(fastest(build, splits, tuning.rounds))
