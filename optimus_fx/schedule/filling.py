"""Turns a policy into *cursors* for the dispatcher: passes with a place, a deadline and followers.

Deadlines are times in the LLM's pipeline as it would run with no encoder (`LlmOnly`).
"""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from optimus_fx.ir.grid import LLM
from optimus_fx.schedule.pipeline import Pipeline, Slot
from optimus_fx.schedule.stage_passes import (
    Instruction,
    MicrobatchGroup,
    Shares,
    StagePass,
    StagePasses,
    peak_bytes,
)
from optimus_fx.schedule.turns import finished_before
from optimus_fx.schedule.work import PassKey

_NO_PASS = StagePass(())


@dataclass(frozen=True)
class Policy:
    """The settings from which the dispatcher makes one schedule. The search varies them.

    extra_warm_up: how many more warm-up forwards than 1F1B the first pipeline rank runs.
    window: encoders run at most this many microbatches ahead of those that the LLM has in flight.
    encoder_lead: an encoder's forward takes priority over the LLM from this many times its own
        length before the LLM needs it.
    activation_budget: weight gradients are deferred while a rank's LLM activations are within
        this many times what the fullest rank needs anyway. With None they are never deferred.
    llm_runs_ahead: whether later passes of the LLM may fill a bubble too, within the same budget.
    max_overrun: a kernel goes into a bubble of known length if at most this many times as long.
    slices: whether a longer kernel of an encoder or a weight gradient is cut to fit.
    slices_passes: whether those of an LLM pass that runs ahead are cut too.
    is_zero_bubble: whether the warm-up and the budget are those of the zero-bubble schedule.
    """

    fill: str
    shares: Shares
    extra_warm_up: int = 0
    window: int = 0
    encoder_lead: float = 1.0
    activation_budget: float | None = None
    llm_runs_ahead: bool = False
    max_overrun: float = 2.0
    slices: bool = False
    slices_passes: bool = False
    is_zero_bubble: bool = False

    @property
    def is_bounded(self) -> bool:
        """Whether encoder activations are bounded. Lower fills run all encoder forwards first."""
        return self.fill in ("fine", "full")


@dataclass(eq=False, repr=False, slots=True)
class Cursor:
    """One microbatch group's stage pass, and the dispatcher's progress through it."""

    key: PassKey
    is_llm: bool
    microbatches: tuple[int, ...]
    pp_rank: int
    instructions: tuple[Instruction, ...]
    stop: int  # the position at which it is finished
    ends: dict[int, float]  # when its collectives end, by position
    position: int = 0
    ready: float = math.inf  # when the instruction at `position` can start
    is_deferred: bool = False
    units_done: int = 0  # of a kernel that runs in slices
    deadline: float = math.inf
    kept: int = 0  # the bytes that it leaves, until the dispatcher has allowed for them
    missing: int = 0  # how many messages and passes it still waits for
    arrival: float = 0.0  # of the last of those
    llm_arrival: float = 0.0  # of the last message from the LLM
    followers: list["Cursor"] = field(default_factory=list)  # the passes that wait for its end
    # The seconds and the receivers of each send, by position.
    sends: dict[int, tuple[float, list["Cursor"]]] = field(default_factory=dict)

    def then(self, follower: "Cursor") -> None:
        """Makes `follower` wait for the end of this pass."""
        self.followers.append(follower)
        follower.missing += 1


_Cursors = Mapping[tuple[int, PassKey], Cursor]  # by microbatch and pass


class LlmOnly:
    """The times and the memory of the LLM's pipeline when it runs with no encoder."""

    def __init__(self, passes: StagePasses, extra_warm_up: int) -> None:
        work, groups = passes.work, passes.groups[LLM]
        self.pipeline = Pipeline(work.llm.pp, work.llm.chunks, len(groups), extra_warm_up)
        instructions = (i for p in groups[0].passes.values() for i in p.instructions)
        sent = [m.value.nbytes for i in instructions for m in i.messages if m.to.part == LLM]
        send = work.send_seconds(max(sent), LLM, LLM, same_pp_rank=False) if sent else 0.0

        def pass_of(slot: Slot) -> StagePass:
            key = PassKey(LLM, slot.stage, slot.backward)
            return groups[slot.microbatch].passes.get(key, _NO_PASS)

        # Each pipeline rank's activations at their peak, with nothing deferred or run ahead.
        orders = (map(pass_of, order) for order in self.pipeline.orders)
        self.needed_bytes = [peak_bytes((p.kept, p.peak) for p in order) for order in orders]
        self.times = self.pipeline.times(lambda slot: pass_of(slot).seconds, send)
        self.seconds = max(end for _, end in self.times.values())


class CursorBuilder:
    def __init__(self, passes: StagePasses) -> None:
        self.passes = passes
        self.llm_only = functools.cache(functools.partial(LlmOnly, passes))
        self._may_wait_for = functools.cache(finished_before(passes.work.turns))

    def build(self, policy: Policy) -> tuple[list[list[Cursor]], list[Cursor]]:
        """Returns each pipeline rank's LLM cursors in pipeline order, and the encoders' cursors."""
        llm_only = self.llm_only(policy.extra_warm_up)
        cursors: dict[tuple[int, PassKey], Cursor] = {}
        passes: dict[Cursor, StagePass] = {}
        for group, key, pp_rank in self.passes.placed(policy.shares):
            stage_pass, is_llm = group.passes[key], key.part == LLM
            todo = stage_pass.instructions
            cursor = Cursor(key, is_llm, group.microbatches, pp_rank, todo, len(todo), {-1: 0.0})
            cursor.kept, passes[cursor] = stage_pass.kept, stage_pass
            for microbatch in group.microbatches:
                cursors[microbatch, key] = cursor
        for cursor, stage_pass in passes.items():
            self._connect(cursor, stage_pass, cursors)
        if self.passes.work.sweeps and self.passes.work.turns is None:
            _chain(cursors)

        orders = [_llm_order(order, llm_only, cursors) for order in llm_only.pipeline.orders]
        fillers = [cursor for cursor in passes if not cursor.is_llm]
        for groups in map(self.passes.groups.__getitem__, self.passes.work.encoders):
            _set_deadlines(groups, llm_only, policy.encoder_lead, cursors)
            if policy.is_bounded:
                window = llm_only.pipeline.depth + policy.window
                _bound_memory(groups, window, self._may_wait_for, orders, cursors)
        if not policy.is_bounded:
            self._keep_apart(fillers, orders, policy.fill)
        return orders, fillers

    def _connect(self, cursor: Cursor, stage_pass: StagePass, cursors: _Cursors) -> None:
        """Makes the receivers of a pass's sends, and a forward's backward, wait for it."""
        part, stage, backward = cursor.key
        follower = cursors.get((cursor.microbatches[0], PassKey(part, stage, True)))
        if follower and not backward:
            cursor.then(follower)
        for position in stage_pass.sends:
            receivers: dict[Cursor, None] = {}
            # Within a part, each copy has its own link. The LLM's ranks serve the copies in turn.
            seconds: dict[int, float] = defaultdict(float)
            for copy, to, value in stage_pass.instructions[position].messages:
                receiver = cursors[cursor.microbatches[copy], to]
                receivers[receiver] = None
                seconds[copy if to.part == part else 0] += self.passes.work.send_seconds(
                    value.nbytes, part, to.part, same_pp_rank=receiver.pp_rank == cursor.pp_rank
                )
            for receiver in receivers:
                receiver.missing += 1
            cursor.sends[position] = max(seconds.values()), list(receivers)

    def _keep_apart(self, fillers: list[Cursor], orders: list[list[Cursor]], fill: str) -> None:
        """Puts encoders before and after their rank's LLM passes, or every rank's with "none"."""
        for filler in fillers:
            filler.arrival = self.passes.gathered if fill == "none" else 0.0
            for order in filter(None, orders if fill == "none" else [orders[filler.pp_rank]]):
                if filler.key.backward:
                    order[-1].then(filler)
                else:
                    filler.then(order[0])


def _chain(cursors: _Cursors) -> None:
    """Makes a microbatch's passes wait for each other even where they send nothing. Their turns
    then suit a replica whose microbatch does send something."""
    passes: dict[int, dict[str, list[Cursor]]] = defaultdict(lambda: defaultdict(list))
    for (microbatch, key), cursor in cursors.items():
        passes[microbatch][key.part].append(cursor)
    for parts in passes.values():
        llm = parts.pop(LLM, [])
        for encoder in parts.values() or [[]]:
            for earlier, later in itertools.pairwise(sorted([*encoder, *llm], key=_lateness)):
                earlier.then(later)


def _lateness(cursor: Cursor) -> tuple[bool, bool, int]:
    _, stage, backward = cursor.key
    return backward, cursor.is_llm != backward, -stage if backward else stage


def _llm_order(slots: list[Slot], llm_only: LlmOnly, cursors: _Cursors) -> list[Cursor]:
    """Sets the deadlines of one pipeline rank's LLM cursors, and returns them in order."""
    order = []
    for slot in slots:
        if cursor := cursors.get((slot.microbatch, PassKey(LLM, slot.stage, slot.backward))):
            cursor.deadline = llm_only.times[slot][0]
            order.append(cursor)
    return order


def _set_deadlines(
    groups: list[MicrobatchGroup], llm_only: LlmOnly, lead: float, cursors: _Cursors
) -> None:
    """Makes an encoder's forwards due in time for the LLM, and its backwards last, in order."""
    for microbatches, passes in groups:
        first = microbatches[0]
        deadline = llm_only.times[Slot(False, 0, first)][0]
        for key in sorted(passes, reverse=True):
            cursor = cursors[first, key]
            if key.backward:
                cursor.deadline = llm_only.seconds + llm_only.times[Slot(True, 0, first)][1]
            else:
                cursor.deadline = deadline = deadline - lead * passes[key].seconds


def _bound_memory(
    groups: list[MicrobatchGroup],
    window: int,
    may_wait_for: Callable[[int], float],
    orders: list[list[Cursor]],
    cursors: _Cursors,
) -> None:
    """Makes each encoder forward wait for the microbatches that are `window` or more older.

    It waits for their passes on its own pipeline rank, which free the memory that it needs.
    """
    last_passes = [{cursor.microbatches[0]: cursor for cursor in order} for order in orders]
    unfinished: dict[tuple[int, int], list[Cursor]] = defaultdict(list)  # by pp_rank and stage
    for microbatches, passes in groups:
        old = int(min(microbatches[0] - window, *map(may_wait_for, microbatches)))
        for key in passes:
            cursor = cursors[microbatches[0], key]
            waiting = unfinished[cursor.pp_rank, key.stage]
            if key.backward:
                waiting.append(cursor)
                continue
            if old in last_passes[cursor.pp_rank]:
                last_passes[cursor.pp_rank][old].then(cursor)
            for _ in range(bisect.bisect_right(waiting, old, key=lambda c: c.microbatches[-1])):
                backward = waiting.pop(0)
                backward.then(cursor)
                _make_due_before(backward, cursor.deadline, cursors)


def _make_due_before(backward: Cursor | None, deadline: float, cursors: _Cursors) -> None:
    """Moves a backward's deadline to before `deadline`, and those of later stages before that."""
    while backward and backward.deadline > deadline:
        backward.deadline = deadline = math.nextafter(deadline, -math.inf)
        later = backward.key._replace(stage=backward.key.stage + 1)
        backward = cursors.get((backward.microbatches[0], later))
