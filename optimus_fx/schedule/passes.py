"""Sorts operations into *passes*: one stage's forward or backward, as steps that run in order.

The ranks of a row meet at every collective of the LLM, so the scheduler treats a row as one. Where
an encoder has several lanes in a row, they run a *gang* of microbatches side by side, in step.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from optimus_fx.cost.hardware import Slicing
from optimus_fx.ir.grid import LLM
from optimus_fx.schedule.work import Input, Operation, Sync, Work

RUN, WEIGHT_GRADIENT, COLLECTIVE, SEND = range(4)


class PassKey(NamedTuple):
    part: str
    stage: int
    backward: bool


class Message(NamedTuple):
    lane: int
    to: PassKey
    value: Input


@dataclass(frozen=True, slots=True)
class Step:
    """`after` is the position of the collective whose result it reads, or -1. Its weights have been
    gathered at `not_before`, and it adds to the gradients of the `reductions`."""

    kind: int
    seconds: float = 0.0
    operations: tuple[tuple[int, int], ...] = ()  # a lane, and an operation of its microbatch
    messages: tuple[Message, ...] = ()
    after: int = -1
    not_before: float = 0.0
    reductions: tuple[int, ...] = ()
    kept: int = 0
    scratch: int = 0
    slicing: Slicing = field(default_factory=Slicing)

    def slice_seconds(self, first: int, last: int) -> float:
        share = self.seconds * (last - first) / self.slicing.units
        return share + self.slicing.overhead if first else share


@dataclass(frozen=True, eq=False)
class Pass:
    steps: tuple[Step, ...]

    @functools.cached_property
    def compute_seconds(self) -> float:
        return sum(step.seconds for step in self.steps if step.kind < COLLECTIVE)

    @functools.cached_property
    def seconds(self) -> float:
        """On a row that does nothing else."""
        clock, link, ends = 0.0, 0.0, {-1: 0.0}
        for position, step in enumerate(self.steps):
            clock = max(clock, ends[step.after])
            if step.kind == COLLECTIVE:
                link = ends[position] = max(clock, link) + step.seconds
            else:
                clock += step.seconds
        return clock

    @functools.cached_property
    def kept(self) -> int:
        return sum(step.kept for step in self.steps)

    @functools.cached_property
    def peak(self) -> int:
        """The most bytes that it adds at any time, with its steps in order."""
        before = itertools.accumulate((step.kept for step in self.steps), initial=0)
        return max(
            [0, *(held + step.scratch for held, step in zip(before, self.steps, strict=False))]
        )

    @functools.cached_property
    def sends(self) -> list[int]:
        return [position for position, step in enumerate(self.steps) if step.kind == SEND]

    @functools.cached_property
    def reductions(self) -> list[int]:
        return [index for step in self.steps for index in step.reductions]


class Transfer(NamedTuple):
    """The syncs of one bucket's tensor-parallel shards, which travel at once."""

    syncs: tuple[Sync, ...]
    rows: tuple[int, ...]
    seconds: float


class Gang(NamedTuple):
    microbatches: tuple[int, ...]  # by lane
    passes: dict[PassKey, Pass]


class Passes:
    """`gangs` has each part's, in order. A gang of the LLM is one microbatch."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.gathers = _transfers(work.gathers, work.llm.tp)
        self.reductions = _transfers(work.reductions, work.llm.tp)
        self.gather_times = _queue_up(self.gathers)
        self.gathered = max((end for _, end in self.gather_times), default=0.0)
        self._gathered_at = {
            name: end
            for gather, (_, end) in zip(self.gathers, self.gather_times, strict=True)
            for name in gather.syncs[0].names
        }
        self._reduction_of = {
            name: index for index, one in enumerate(self.reductions) for name in one.syncs[0].names
        }
        self.gangs = {part: self._gangs(part) for part in work.grids}

    @functools.cached_property
    def _passes_by_identity(self) -> dict[int, dict[PassKey, Pass]]:
        distinct = {id(operations): operations for operations in self.work.microbatches}
        return {key: self._passes(operations) for key, operations in distinct.items()}

    @functools.cached_property
    def size(self) -> int:
        """The steps that one simulation takes."""
        gangs = (gang for own in self.gangs.values() for gang in own)
        return sum(len(one.steps) for gang in gangs for one in gang.passes.values())

    def _gangs(self, part: str) -> list[Gang]:
        own = {
            identity: {key: one for key, one in passes.items() if key.part == part}
            for identity, passes in self._passes_by_identity.items()
        }
        identities = list(map(id, self.work.microbatches))
        users = [index for index, identity in enumerate(identities) if own[identity] or part == LLM]
        merged = functools.cache(lambda members: _side_by_side([own[one] for one in members]))
        lanes = self.work.grids[part].lanes(self.work.llm)
        gangs = (tuple(users[first : first + lanes]) for first in range(0, len(users), lanes))
        return [Gang(gang, merged(tuple(identities[index] for index in gang))) for gang in gangs]

    def _passes(self, operations: Sequence[Operation]) -> dict[PassKey, Pass]:
        keys = [PassKey(one.part, one.stage, one.phase != "F") for one in operations]
        messages: dict[int, dict[object, Message]] = defaultdict(dict)
        for key, operation in zip(keys, operations, strict=True):
            for item in operation.inputs:
                if keys[item.producer][:2] != key[:2]:
                    messages[item.producer].setdefault((item.value, key[:2]), Message(0, key, item))

        steps: dict[PassKey, list[Step]] = defaultdict(list)
        collectives: dict[tuple[PassKey, int], int] = {}
        for index, (key, operation) in enumerate(zip(keys, operations, strict=True)):
            own = steps[key]
            if operation.is_collective:
                own += [] if own else [Step(RUN)]  # a pass begins with compute
                collectives[key, index] = len(own)
            waits = (collectives.get((key, item.producer), -1) for item in operation.inputs)
            own.append(self._step(index, operation, max(waits, default=-1)))
            if index in messages:
                after = collectives.get((key, index), -1)
                own.append(Step(SEND, messages=tuple(messages[index].values()), after=after))
        return {key: Pass(tuple(own)) for key, own in steps.items()}

    def _step(self, index: int, operation: Operation, after: int) -> Step:
        compute = WEIGHT_GRADIENT if operation.phase == "W" else RUN
        written = {self._reduction_of.get(name, -1) for name in operation.gradients} - {-1}
        gathered = (self._gathered_at.get(name, 0.0) for name in operation.weights)
        return Step(
            kind=COLLECTIVE if operation.is_collective else compute,
            seconds=operation.seconds,
            operations=((0, index),),
            after=after,
            not_before=max(gathered, default=0.0),
            reductions=tuple(sorted(written)),
            kept=operation.kept,
            scratch=operation.scratch,
            slicing=operation.slicing,
        )


def _transfers(syncs: Sequence[Sync], tp: int) -> list[Transfer]:
    alike = defaultdict(list)
    for sync in syncs:
        alike[sync.names].append(sync)
    return [
        Transfer(
            tuple(own),
            tuple(sorted({rank // tp for sync in own for rank in sync.ranks})),
            max(sync.seconds for sync in own),
        )
        for own in alike.values()
    ]


def _queue_up(gathers: Sequence[Transfer]) -> list[tuple[float, float]]:
    """All start with the step, and each row's link takes them in order."""
    free: dict[int, float] = defaultdict(float)
    times = []
    for gather in gathers:
        start = max(free[row] for row in gather.rows)
        free.update(dict.fromkeys(gather.rows, start + gather.seconds))
        times.append((start, start + gather.seconds))
    return times


def _side_by_side(lanes: list[dict[PassKey, Pass]]) -> dict[PassKey, Pass]:
    if len(lanes) == 1:
        return lanes[0]

    def held(lane: int) -> int:
        return sum(max(step.kept, 0) for one in lanes[lane].values() for step in one.steps)

    fullest = max(range(len(lanes)), key=held)
    keys = dict.fromkeys(key for passes in lanes for key in passes)
    return {
        key: _zipped([passes[key].steps if key in passes else () for passes in lanes], fullest)
        for key in keys
    }


def _zipped(lanes: list[tuple[Step, ...]], fullest: int) -> Pass:
    """Steps of one kind pair up, and take as long as the slowest. Memory is the fullest lane's."""
    steps: list[Step] = []
    places: list[list[int]] = [[] for _ in lanes]  # where each lane's steps have gone
    while upcoming := {
        lane: own[len(places[lane])]
        for lane, own in enumerate(lanes)
        if len(places[lane]) < len(own)
    }:
        kind = min(step.kind for step in upcoming.values())
        taken = {lane: step for lane, step in upcoming.items() if step.kind == kind}
        waits = [places[lane][step.after] for lane, step in taken.items() if step.after >= 0]
        merged = replace(
            taken.get(fullest, Step(kind)),
            seconds=max(step.seconds for step in taken.values()),
            operations=tuple((lane, i) for lane, s in taken.items() for _, i in s.operations),
            messages=tuple(m._replace(lane=lane) for lane, s in taken.items() for m in s.messages),
            after=max(waits, default=-1),
            not_before=max(step.not_before for step in taken.values()),
            reductions=tuple(sorted({i for step in taken.values() for i in step.reductions})),
            slicing=min((step.slicing for step in taken.values()), key=lambda one: one.units),
        )
        for lane in taken:
            places[lane].append(len(steps))
        steps.append(merged)
    return Pass(tuple(steps))
