"""Sorts operations into *stage passes*: a stage's forward or backward, as a list of instructions.

A *pipeline rank* is the TP group at one position of the LLM's pipeline. Its ranks meet at every
collective, so they are scheduled as one. Where an encoder has several data-parallel *copies* in
that TP group, they run a *microbatch group* in lockstep, one microbatch each.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from optimus_fx.cost.hardware import Slicing
from optimus_fx.ir.grid import AXES, EXCHANGE_AXES, LLM, Axis
from optimus_fx.schedule.sweeps import Weaver, moves_for, unit_of_weights, weavers
from optimus_fx.schedule.work import Input, Move, Operation, PassKey, Sync, Work

RUN, WEIGHT_GRADIENT, COLLECTIVE, SEND = range(4)

# For each encoder, which of its pipelines takes each microbatch group.
Shares = Mapping[str, tuple[int, ...]]


class Message(NamedTuple):
    copy: int
    to: PassKey
    value: Input


@dataclass(frozen=True, slots=True)
class Instruction:
    kind: int
    seconds: float = 0.0
    operations: tuple[tuple[int, int], ...] = ()  # a copy, and an operation of its microbatch
    messages: tuple[Message, ...] = ()
    after: int = -1  # the position of the collective whose result it reads, if any
    not_before: float = 0.0  # when its weights have been gathered
    reductions: tuple[int, ...] = ()  # the reductions whose gradients it adds to
    kept: int = 0
    scratch: int = 0
    slicing: Slicing = field(default_factory=Slicing)
    axis: Axis | None = None  # of a collective
    move: Move | None = None  # of a sweep, in which all copies take part
    unsharded: int = 0  # the change in the bytes of gathered weights and of their gradients

    @property
    def is_exchange(self) -> bool:
        return self.axis in EXCHANGE_AXES

    def slice_seconds(self, first: int, last: int) -> float:
        share = self.seconds * (last - first) / self.slicing.units
        return share + self.slicing.overhead if first else share


@dataclass(frozen=True, eq=False)
class StagePass:
    instructions: tuple[Instruction, ...]

    @functools.cached_property
    def compute_seconds(self) -> float:
        return sum(i.seconds for i in self.instructions if i.kind < COLLECTIVE)

    @functools.cached_property
    def seconds(self) -> float:
        """How long the pass takes on a pipeline rank that does nothing else."""
        clock, links, ends = 0.0, [0.0, 0.0], {-1: 0.0}
        for position, instruction in enumerate(self.instructions):
            clock = max(clock, ends[instruction.after])
            if instruction.kind == COLLECTIVE:
                link = instruction.move is not None
                links[link] = ends[position] = max(clock, links[link]) + instruction.seconds
            else:
                clock += instruction.seconds
        return clock

    @functools.cached_property
    def kept(self) -> int:
        return sum(instruction.kept for instruction in self.instructions)

    @functools.cached_property
    def peak(self) -> int:
        """The most bytes that the pass adds at any time, if no instruction is deferred."""
        return peak_bytes((i.kept, i.scratch) for i in self.instructions)

    @functools.cached_property
    def exchanges(self) -> int:
        return sum(instruction.is_exchange for instruction in self.instructions)

    @functools.cached_property
    def sends(self) -> list[int]:
        return [position for position, i in enumerate(self.instructions) if i.kind == SEND]

    @functools.cached_property
    def reductions(self) -> list[int]:
        return [index for instruction in self.instructions for index in instruction.reductions]


class Transfer(NamedTuple):
    """The syncs of one bucket's tensor-parallel shards, which travel at the same time."""

    syncs: tuple[Sync, ...]
    pp_ranks: tuple[int, ...]
    seconds: float


class MicrobatchGroup(NamedTuple):
    microbatches: tuple[int, ...]  # by copy
    passes: dict[PassKey, StagePass]


class StagePasses:
    """All passes of a step. `groups` lists each part's; an LLM group is a single microbatch."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.gathers = _transfers(work.gathers, work.llm.tp)
        self.reductions = _transfers(work.reductions, work.llm.tp)
        self.gather_times = _queue_up(self.gathers)
        self.gathered = max((end for _, end in self.gather_times), default=0.0)
        self._gather_of, self._reduction_of = map(_by_weight, (self.gathers, self.reductions))
        self._unit_of = unit_of_weights(work.units)
        self._move_seconds = {
            move: sum(x.seconds for x in _transfers(work.units[move.unit].syncs(move), work.llm.tp))
            for move in itertools.chain(*work.sweeps.values())
        }
        by_id = {key: self._passes(operations) for key, operations in work.distinct().items()}
        self.groups = {part: self._groups(part, by_id) for part in work.grids}

    @functools.cached_property
    def size(self) -> int:
        """How many instructions one simulation of the step runs."""
        groups = itertools.chain(*self.groups.values())
        return sum(len(p.instructions) for group in groups for p in group.passes.values())

    def placed(self, shares: Shares) -> Iterator[tuple[MicrobatchGroup, PassKey, int]]:
        """Yields the group and key of every pass, and the pipeline rank that `shares` gives it."""
        for part, groups in self.groups.items():
            grid, llm = self.work.grids[part], self.work.llm
            for index, group in enumerate(groups):
                pipeline = 0 if part == LLM else shares[part][index]
                for key in group.passes:
                    yield group, key, grid.pp_ranks(llm, key.stage)[pipeline]

    def _groups(
        self, part: str, by_id: Mapping[int, dict[PassKey, StagePass]]
    ) -> list[MicrobatchGroup]:
        """Groups the microbatches that use a part. `by_id` has the passes of each distinct one."""
        of_part = {
            identity: {key: stage_pass for key, stage_pass in passes.items() if key.part == part}
            for identity, passes in by_id.items()
        }
        ids = list(map(id, self.work.microbatches))
        users = [index for index, key in enumerate(ids) if of_part[key] or part == LLM]
        merged = functools.cache(lambda *keys: _side_by_side([of_part[key] for key in keys]))
        copies = self.work.grids[part].copies_per_tp_group(self.work.llm)
        groups = (tuple(users[first : first + copies]) for first in range(0, len(users), copies))
        return [MicrobatchGroup(group, merged(*(ids[i] for i in group))) for group in groups]

    def _passes(self, operations: Sequence[Operation]) -> dict[PassKey, StagePass]:
        """Splits one microbatch into passes, with a send wherever another stage reads a value."""
        keys = [operation.key for operation in operations]
        messages: dict[int, dict[object, Message]] = defaultdict(dict)
        for key, operation in zip(keys, operations, strict=True):
            for read in operation.inputs:
                if keys[read.producer][:2] != key[:2]:
                    messages[read.producer].setdefault((read.value, key[:2]), Message(0, key, read))

        by_pass: dict[PassKey, list[Instruction]] = defaultdict(list)
        collectives: dict[tuple[PassKey, int], int] = {}
        sweeps = {
            key: _Sweep(weaver, by_pass[key], self._move_seconds)
            for key, weaver in weavers(operations, self.work.sweeps, self.work.units).items()
        }
        pressing = self._pressing(operations)
        for index, (key, operation) in enumerate(zip(keys, operations, strict=True)):
            instructions = by_pass[key]
            if key in sweeps:
                sweeps[key].add_moves(index, moves_for(operation, self._unit_of))
            if operation.is_collective:
                if not instructions:  # a pass begins with compute
                    instructions.append(Instruction(RUN))
                collectives[key, index] = len(instructions)
            waits = (collectives.get((key, read.producer), -1) for read in operation.inputs)
            after = max(waits, default=-1)
            instructions.append(self._instruction(index, operation, after, index in pressing))
            if index in messages:
                sent, after = tuple(messages[index].values()), collectives.get((key, index), -1)
                instructions.append(Instruction(SEND, messages=sent, after=after))
        for sweep in sweeps.values():
            sweep.close(len(operations))
        return {key: StagePass(tuple(instructions)) for key, instructions in by_pass.items()}

    def _pressing(self, operations: Sequence[Operation]) -> set[int]:
        """Returns the weight gradients that cannot be put off, since that would keep a sharded
        layer's whole tensors alive, and what they read."""
        pressing: set[int] = set()
        for index in reversed(range(len(operations))) if self._unit_of else ():
            operation = operations[index]
            if operation.phase == "W" and (
                index in pressing or moves_for(operation, self._unit_of)
            ):
                pressing.update((index, *(read.producer for read in operation.inputs)))
        return pressing

    def _instruction(
        self, index: int, operation: Operation, after: int, is_pressing: bool
    ) -> Instruction:
        compute = WEIGHT_GRADIENT if operation.phase == "W" and not is_pressing else RUN
        written = {self._reduction_of.get(name, -1) for name in operation.gradients} - {-1}
        gathers = {self._gather_of.get(name, -1) for name in operation.weights} - {-1}
        return Instruction(
            kind=COLLECTIVE if operation.is_collective else compute,
            seconds=operation.seconds,
            operations=((0, index),),
            after=after,
            not_before=max((self.gather_times[gather][1] for gather in gathers), default=0.0),
            reductions=tuple(sorted(written)),
            kept=operation.kept,
            scratch=operation.scratch,
            slicing=operation.slicing,
            axis=AXES[operation.collective] if operation.is_collective else None,
        )


class _Sweep:
    """Adds a weaver's moves to the `instructions` of its pass."""

    def __init__(
        self, weaver: Weaver, instructions: list[Instruction], seconds: Mapping[Move, float]
    ) -> None:
        self._weaver, self._instructions, self._seconds = weaver, instructions, seconds
        self._positions: dict[Move, int] = {}
        self._awaited = -1
        instructions.append(Instruction(RUN))  # a pass begins with compute

    def add_moves(self, index: int, needed: Sequence[Move]) -> None:
        """Adds what comes before the operation at `index`, and a wait for the weights it reads."""
        for move, nbytes in self._weaver.steps_before(index, needed):
            after = [-1, -1, *self._positions.values()][-2]
            self._positions[move] = len(self._instructions)
            own = Instruction(COLLECTIVE, self._seconds[move], after=after, axis="FSDP")
            self._instructions.append(replace(own, move=move, unsharded=nbytes))
        latest = max((self._positions[move] for move in needed if not move.reduces), default=-1)
        if latest > self._awaited:
            self._awaited = latest
            self._instructions.append(Instruction(RUN, after=latest))

    def close(self, count: int) -> None:
        self.add_moves(count, ())
        self._instructions.append(Instruction(RUN, unsharded=-self._weaver.held_bytes))


def peak_bytes(sizes: Iterable[tuple[int, int]]) -> int:
    """Returns the most bytes in use, given what each action in turn keeps and needs to run."""
    held = peak = 0
    for kept, needed in sizes:
        held, peak = held + kept, max(peak, held + needed)
    return peak


def _transfers(syncs: Sequence[Sync], tp: int) -> list[Transfer]:
    by_names = defaultdict(list)
    for sync in syncs:
        by_names[sync.names].append(sync)
    transfers = []
    for shards in by_names.values():
        pp_ranks = sorted({rank // tp for sync in shards for rank in sync.ranks})
        transfers.append(Transfer(tuple(shards), tuple(pp_ranks), max(s.seconds for s in shards)))
    return transfers


def _by_weight(transfers: Sequence[Transfer]) -> dict[str, int]:
    """Maps each weight's name to the index of its transfer."""
    return {name: i for i, transfer in enumerate(transfers) for name in transfer.syncs[0].names}


def _queue_up(gathers: Sequence[Transfer]) -> list[tuple[float, float]]:
    """Returns each gather's start and end. All are issued at time 0, and queue on their links."""
    free: dict[int, float] = defaultdict(float)
    times = []
    for gather in gathers:
        start = max(free[pp_rank] for pp_rank in gather.pp_ranks)
        free.update(dict.fromkeys(gather.pp_ranks, start + gather.seconds))
        times.append((start, start + gather.seconds))
    return times


def _side_by_side(copies: list[dict[PassKey, StagePass]]) -> dict[PassKey, StagePass]:
    """Merges the passes of a group's microbatches into passes that run them in lockstep."""
    if len(copies) == 1:
        return copies[0]
    held = [sum(max(i.kept, 0) for p in copy.values() for i in p.instructions) for copy in copies]
    fullest, empty = held.index(max(held)), StagePass(())
    keys = dict.fromkeys(itertools.chain(*copies))
    return {key: _zipped([c.get(key, empty).instructions for c in copies], fullest) for key in keys}


def _precedence(instruction: Instruction) -> tuple[bool, int]:
    return instruction.move is not None, instruction.kind


def _zipped(copies: list[tuple[Instruction, ...]], fullest: int) -> StagePass:
    """Pairs up instructions of one kind. Time is the slowest copy's, and memory the fullest's.
    All copies make the same moves, and meet at each."""
    instructions: list[Instruction] = []
    places: list[list[int]] = [[] for _ in copies]  # where each copy's instructions have gone
    while upcoming := {
        copy: copies[copy][len(done)]
        for copy, done in enumerate(places)
        if len(done) < len(copies[copy])
    }:
        first = min(upcoming.values(), key=_precedence)
        taken = {copy: i for copy, i in upcoming.items() if _precedence(i) == _precedence(first)}
        merged = replace(
            taken.get(fullest, Instruction(first.kind, axis=first.axis)),
            seconds=max(i.seconds for i in taken.values()),
            operations=tuple((copy, op) for copy, i in taken.items() for _, op in i.operations),
            messages=tuple(m._replace(copy=copy) for copy, i in taken.items() for m in i.messages),
            after=max(places[copy][i.after] if i.after >= 0 else -1 for copy, i in taken.items()),
            not_before=max(i.not_before for i in taken.values()),
            reductions=tuple(sorted({index for i in taken.values() for index in i.reductions})),
            slicing=min((i.slicing for i in taken.values()), key=lambda slicing: slicing.units),
        )
        for copy in taken:
            places[copy].append(len(instructions))
        instructions.append(merged)
    return StagePass(tuple(instructions))
