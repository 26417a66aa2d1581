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
    copy: int
    to: PassKey
    value: Input


@dataclass(frozen=True, slots=True)
class Instruction:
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
class StagePass:
    instructions: tuple[Instruction, ...]

    @functools.cached_property
    def compute_seconds(self) -> float:
        return sum(
            instruction.seconds
            for instruction in self.instructions
            if instruction.kind < COLLECTIVE
        )

    @functools.cached_property
    def seconds(self) -> float:
        """On a row that does nothing else."""
        clock, link, ends = 0.0, 0.0, {-1: 0.0}
        for position, instruction in enumerate(self.instructions):
            clock = max(clock, ends[instruction.after])
            if instruction.kind == COLLECTIVE:
                link = ends[position] = max(clock, link) + instruction.seconds
            else:
                clock += instruction.seconds
        return clock

    @functools.cached_property
    def kept(self) -> int:
        return sum(instruction.kept for instruction in self.instructions)

    @functools.cached_property
    def peak(self) -> int:
        """The most bytes that it adds at any time, with its steps in order."""
        before = itertools.accumulate(
            (instruction.kept for instruction in self.instructions), initial=0
        )
        return max(
            [
                0,
                *(
                    held + instruction.scratch
                    for held, instruction in zip(before, self.instructions, strict=False)
                ),
            ]
        )

    @functools.cached_property
    def sends(self) -> list[int]:
        return [
            position
            for position, instruction in enumerate(self.instructions)
            if instruction.kind == SEND
        ]

    @functools.cached_property
    def reductions(self) -> list[int]:
        return [index for instruction in self.instructions for index in instruction.reductions]


class Transfer(NamedTuple):
    """The syncs of one bucket's tensor-parallel shards, which travel at once."""

    syncs: tuple[Sync, ...]
    pp_ranks: tuple[int, ...]
    seconds: float


class MicrobatchGroup(NamedTuple):
    microbatches: tuple[int, ...]  # by lane
    passes: dict[PassKey, StagePass]


class StagePasses:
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
        self.groups = {part: self._groups(part) for part in work.grids}

    @functools.cached_property
    def _passes_by_identity(self) -> dict[int, dict[PassKey, StagePass]]:
        distinct = {id(operations): operations for operations in self.work.microbatches}
        return {key: self._passes(operations) for key, operations in distinct.items()}

    @functools.cached_property
    def size(self) -> int:
        """The steps that one simulation takes."""
        groups = (group for own in self.groups.values() for group in own)
        return sum(len(one.instructions) for group in groups for one in group.passes.values())

    def _groups(self, part: str) -> list[MicrobatchGroup]:
        own = {
            identity: {key: one for key, one in passes.items() if key.part == part}
            for identity, passes in self._passes_by_identity.items()
        }
        identities = list(map(id, self.work.microbatches))
        users = [index for index, identity in enumerate(identities) if own[identity] or part == LLM]
        merged = functools.cache(lambda members: _side_by_side([own[one] for one in members]))
        copies = self.work.grids[part].copies_per_tp_group(self.work.llm)
        groups = (tuple(users[first : first + copies]) for first in range(0, len(users), copies))
        return [
            MicrobatchGroup(group, merged(tuple(identities[index] for index in group)))
            for group in groups
        ]

    def _passes(self, operations: Sequence[Operation]) -> dict[PassKey, StagePass]:
        keys = [PassKey(one.part, one.stage, one.phase != "F") for one in operations]
        messages: dict[int, dict[object, Message]] = defaultdict(dict)
        for key, operation in zip(keys, operations, strict=True):
            for item in operation.inputs:
                if keys[item.producer][:2] != key[:2]:
                    messages[item.producer].setdefault((item.value, key[:2]), Message(0, key, item))

        instructions: dict[PassKey, list[Instruction]] = defaultdict(list)
        collectives: dict[tuple[PassKey, int], int] = {}
        for index, (key, operation) in enumerate(zip(keys, operations, strict=True)):
            own = instructions[key]
            if operation.is_collective:
                own += [] if own else [Instruction(RUN)]  # a pass begins with compute
                collectives[key, index] = len(own)
            waits = (collectives.get((key, item.producer), -1) for item in operation.inputs)
            own.append(self._instruction(index, operation, max(waits, default=-1)))
            if index in messages:
                after = collectives.get((key, index), -1)
                own.append(Instruction(SEND, messages=tuple(messages[index].values()), after=after))
        return {key: StagePass(tuple(own)) for key, own in instructions.items()}

    def _instruction(self, index: int, operation: Operation, after: int) -> Instruction:
        compute = WEIGHT_GRADIENT if operation.phase == "W" else RUN
        written = {self._reduction_of.get(name, -1) for name in operation.gradients} - {-1}
        gathered = (self._gathered_at.get(name, 0.0) for name in operation.weights)
        return Instruction(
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
        start = max(free[pp_rank] for pp_rank in gather.pp_ranks)
        free.update(dict.fromkeys(gather.pp_ranks, start + gather.seconds))
        times.append((start, start + gather.seconds))
    return times


def _side_by_side(copies: list[dict[PassKey, StagePass]]) -> dict[PassKey, StagePass]:
    if len(copies) == 1:
        return copies[0]

    def held(copy: int) -> int:
        return sum(
            max(instruction.kept, 0)
            for one in copies[copy].values()
            for instruction in one.instructions
        )

    fullest = max(range(len(copies)), key=held)
    keys = dict.fromkeys(key for passes in copies for key in passes)
    return {
        key: _zipped(
            [passes[key].instructions if key in passes else () for passes in copies], fullest
        )
        for key in keys
    }


def _zipped(copies: list[tuple[Instruction, ...]], fullest: int) -> StagePass:
    """Steps of one kind pair up, and take as long as the slowest. Memory is the fullest lane's."""
    instructions: list[Instruction] = []
    places: list[list[int]] = [[] for _ in copies]  # where each lane's steps have gone
    while upcoming := {
        copy: own[len(places[copy])]
        for copy, own in enumerate(copies)
        if len(places[copy]) < len(own)
    }:
        kind = min(instruction.kind for instruction in upcoming.values())
        taken = {
            copy: instruction for copy, instruction in upcoming.items() if instruction.kind == kind
        }
        waits = [
            places[copy][instruction.after]
            for copy, instruction in taken.items()
            if instruction.after >= 0
        ]
        merged = replace(
            taken.get(fullest, Instruction(kind)),
            seconds=max(instruction.seconds for instruction in taken.values()),
            operations=tuple((copy, i) for copy, s in taken.items() for _, i in s.operations),
            messages=tuple(m._replace(copy=copy) for copy, s in taken.items() for m in s.messages),
            after=max(waits, default=-1),
            not_before=max(instruction.not_before for instruction in taken.values()),
            reductions=tuple(
                sorted({i for instruction in taken.values() for i in instruction.reductions})
            ),
            slicing=min(
                (instruction.slicing for instruction in taken.values()), key=lambda one: one.units
            ),
        )
        for copy in taken:
            places[copy].append(len(instructions))
        instructions.append(merged)
    return StagePass(tuple(instructions))
