"""Simulates a step event by event, deciding what each pipeline rank does next.

A rank runs an overdue encoder pass, else the LLM's next pass in pipeline order. While that waits,
it fills the bubble with the first that fits: an encoder kernel, a later pass, a weight gradient.
"""

import bisect
import functools
import heapq
import itertools
import operator
from collections import Counter
from math import inf

from optimus_fx.clock import collector_paused
from optimus_fx.errors import ScheduleError
from optimus_fx.schedule.filling import Cursor, CursorBuilder, Policy
from optimus_fx.schedule.rank_state import RankState
from optimus_fx.schedule.stage_passes import COLLECTIVE, WEIGHT_GRADIENT
from optimus_fx.schedule.timeline import Event, SyncEvent, Timeline
from optimus_fx.schedule.turns import Turns

# Passes that take turns hide each other's collectives. More than this only delay the first.
_OPEN_PASSES = 3
_OPEN_ENCODER_PASSES = 2

_REDUCTIONS = -1  # stands for a pipeline rank in the queue of wake-ups
_by_deadline = operator.attrgetter("deadline")
_event = functools.partial(tuple.__new__, Event)  # it skips a Python call for each event


def dispatch(builder: CursorBuilder, policy: Policy) -> Timeline:
    with collector_paused():
        return Dispatcher(builder, policy).run()


class Dispatcher:
    """`_take_actions` picks what happens next. `_compute`, `_communicate` and `_reduce` time it."""

    def __init__(self, builder: CursorBuilder, policy: Policy) -> None:
        self._passes, self._policy = builder.passes, policy
        orders, fillers = builder.build(policy)
        self._cursors = [*itertools.chain(*orders), *fillers]
        needed, links = builder.llm_only(policy.extra_warm_up).needed_bytes, self._passes.work.links
        budget = (policy.activation_budget or 0.0) * max(needed)
        self._ranks = [RankState(order, links, budget, needed[i]) for i, order in enumerate(orders)]
        self._defers = policy.activation_budget is not None
        self._wakes = [(0.0, index) for index in range(_REDUCTIONS, len(orders))]
        self._events: list[Event] = []
        self._syncs: list[SyncEvent] = []
        self._unreduced = dict(enumerate(self._passes.reductions))
        # By reduction: how many kernels have yet to add to it, and when the latest one ended.
        passes = [group.passes[key] for group, key, _ in self._passes.placed(policy.shares)]
        self._writers = Counter(itertools.chain.from_iterable(one.reductions for one in passes))
        self._written = [0.0] * len(self._unreduced)
        # With fill="none" nothing overlaps an encoder, so reductions wait for all its passes.
        self._blockers = len(fillers) if policy.fill == "none" else 0
        # They also wait for all exchanges, so that replicas agree on which comes first.
        self._blockers += sum(one.exchanges for one in passes)
        self._unblocked = 0.0
        order = self._passes.work.turns
        self._turns = Turns(order, self._cursors, len(orders)) if order else None

    def run(self) -> Timeline:
        for gather, times in zip(self._passes.gathers, self._passes.gather_times, strict=True):
            self._syncs.append(SyncEvent(*times, "all-gather", gather, 0))
            for pp_rank in gather.pp_ranks:
                self._ranks[pp_rank].links.data = times[1]
        for cursor in self._cursors:
            if not cursor.missing:
                self._admit(cursor)
        self._take_actions()
        for cursor in self._cursors:
            if cursor.position < cursor.stop:
                raise ScheduleError(f"No order reaches {cursor.key} of {cursor.microbatches}.")
        return Timeline(self._passes, self._policy, self._events, self._syncs)

    def _take_actions(self) -> None:
        wakes, ranks = self._wakes, self._ranks
        while wakes:
            now, index = heapq.heappop(wakes)
            if index == _REDUCTIONS:
                self._start_reductions(now)
            elif now == (rank := ranks[index]).wake_at:
                now = rank.wake_at = self._act(rank, now)
                while now < (wakes[0][0] if wakes else inf):  # nothing else comes first
                    now = rank.wake_at = self._act(rank, now)
                if now < inf:
                    heapq.heappush(wakes, (now, index))

    def _act(self, rank: RankState, now: float) -> float:
        """Starts every ready communication, the LLM's first, and then a kernel if one is ready.

        Returns when the rank next has something to do, as far as is known.
        """
        while rank.issuing:
            first = None
            for cursor in rank.issuing:
                if cursor.ready <= now and (first is None or _urgency(cursor) < _urgency(first)):
                    first = cursor
            if first is None:
                break
            self._communicate(rank, first, now)
        for cursor in rank.feeding:
            if cursor.ready <= now:
                rank.feeding.remove(cursor)
                return self._compute(rank, cursor, now)
        head = rank.llm_order[0] if rank.llm_order else None
        deadline, ready = (head.deadline, head.ready) if head else (inf, inf)
        if self._turns and head:
            head = self._turns.most_pressing(rank.llm_passes, head, now)
            ready = head.ready if head else inf
        encoder = None
        if rank.encoder_passes and (ready > now or rank.encoder_passes[0].deadline <= deadline):
            passes = rank.encoder_passes
            if self._turns:
                passes = [cursor for cursor in passes if cursor not in self._turns.waiting]
            for cursor in passes[:_OPEN_ENCODER_PASSES]:
                if cursor.ready <= now:
                    encoder = cursor
                    break
        if encoder and encoder.deadline <= deadline:
            return self._compute(rank, encoder, now)
        wgrad = rank.deferred[0] if rank.deferred and rank.deferred[0].ready <= now else None
        if head and ready <= now:
            is_full = head.instructions[head.position].kept > rank.free_bytes
            return self._compute(rank, wgrad if wgrad and is_full else head, now)
        return self._fill(rank, now, ready, encoder, wgrad)

    def _fill(
        self, rank: RankState, now: float, wake: float, encoder: Cursor | None, wgrad: Cursor | None
    ) -> float:
        """Runs a kernel in the bubble until `wake`, if any fits. Returns when to act again."""
        gap = wake - now
        if encoder and (units := self._fitting_units(encoder, gap)):
            return self._compute(rank, encoder, now, units)
        for cursor in rank.llm_passes[:_OPEN_PASSES] if self._policy.llm_runs_ahead else ():
            if cursor.ready > now:
                wake = min(wake, cursor.ready)
            elif rank.may_run_ahead(cursor) and (units := self._fitting_units(cursor, gap)):
                rank.run_ahead(cursor)
                return self._compute(rank, cursor, now, units)
        # Weight gradients come last, since they can be saved for a wait that nothing else fills.
        if wgrad and (units := self._fitting_units(wgrad, gap)):
            return self._compute(rank, wgrad, now, units)
        next_deferred = itertools.islice(rank.deferred, 1)
        for cursor in (*rank.encoder_passes, *rank.feeding, *rank.issuing, *next_deferred):
            if now < cursor.ready < wake:
                wake = cursor.ready
        return wake

    def _fitting_units(self, cursor: Cursor, gap: float) -> int:
        """Returns how many units of a cursor's next kernel go into a bubble of `gap` seconds."""
        kernel = cursor.instructions[cursor.position]
        units = kernel.slicing.units - cursor.units_done
        unit = kernel.seconds / kernel.slicing.units
        is_pass = cursor.is_llm and not cursor.is_deferred
        if unit and (self._policy.slices_passes if is_pass else self._policy.slices):
            units = max(round(min((gap - kernel.slicing.overhead) / unit, units)), 1)
            for start, end in kernel.slicing.uncut:
                if start < cursor.units_done + units < end:
                    units = end - cursor.units_done
        return units if units * unit <= gap * self._policy.max_overrun else 0

    def _start_reductions(self, now: float) -> None:
        """Starts the reductions whose gradients are complete, as far as their order allows."""
        if self._blockers or self._unblocked > now:
            return
        for index in list(self._unreduced):
            if not self._writers.get(index) and self._written[index] <= now:
                self._reduce(index, now)
            elif not self._passes.work.reorders_reductions:
                return

    def _compute(
        self, rank: RankState, cursor: Cursor, now: float, units: int = 0, factor: float = 1.0
    ) -> float:
        """Runs a cursor's next kernel, or `units` of it, and returns when that ends.

        A replay passes a `factor` to make the kernel take so many times as long.
        """
        kernel, first = cursor.instructions[cursor.position], cursor.units_done
        total = kernel.slicing.units
        last = first + units if units else total
        seconds = kernel.slice_seconds(first, last) if first or last < total else kernel.seconds
        end = rank.free_at = rank.links.kernel_end(now, seconds * factor)
        self._events.append(_event((now, end, cursor, cursor.position, first, last)))
        if last < total:
            cursor.units_done = last
            return end
        cursor.units_done = 0
        if cursor.is_llm:
            rank.free_bytes -= kernel.kept
        for index in kernel.reductions:
            if end > self._written[index]:
                self._written[index] = end
            self._writers[index] -= 1
            if not self._writers[index]:
                heapq.heappush(self._wakes, (self._written[index], _REDUCTIONS))
        self._advance(rank, cursor, end)
        return end

    def _communicate(self, rank: RankState, cursor: Cursor, now: float) -> None:
        """Starts a cursor's next send or collective, or moves `cursor.ready` if it must wait."""
        instruction, links = cursor.instructions[cursor.position], rank.links
        if instruction.is_exchange and not self._take_turn(cursor, now):
            return
        if instruction.kind != COLLECTIVE:
            seconds, receivers = cursor.sends[cursor.position]
            end = links.send(cursor.is_llm, now, seconds)
            start = max(end - seconds, now)
            for receiver in receivers:
                if cursor.is_llm:
                    receiver.llm_arrival = max(receiver.llm_arrival, end)
                self._deliver(receiver, end)
        elif instruction.move:
            start = max(now, links.data)
            end = links.data = cursor.ends[cursor.position] = start + instruction.seconds
        elif cursor.is_llm or links.tensor <= now:
            start = max(now, links.tensor)
            end = links.tensor = cursor.ends[cursor.position] = start + instruction.seconds
        else:  # an encoder's collective stays out of the LLM's bubble, where the link is busy
            cursor.ready = links.tensor
            return
        self._events.append(_event((start, end, cursor, cursor.position, 0, 1)))
        rank.free_bytes -= instruction.kept if cursor.is_llm else 0
        rank.issuing.remove(cursor)
        self._advance(rank, cursor, now)

    def _take_turn(self, cursor: Cursor, now: float) -> bool:
        if self._turns:
            if not self._turns.take(cursor, now):
                return False
            for pp_rank in range(len(self._ranks)):
                self._wake(pp_rank, now)
        self._unblock(now)
        return True

    def _unblock(self, time: float) -> None:
        self._blockers -= 1
        self._unblocked = max(self._unblocked, time)
        if not self._blockers:
            heapq.heappush(self._wakes, (self._unblocked, _REDUCTIONS))

    def _reduce(self, index: int, now: float) -> None:
        reduction = self._unreduced.pop(index)
        links = [self._ranks[pp_rank].links for pp_rank in reduction.pp_ranks]
        start = max(now, *(link.data for link in links))
        end = start + reduction.seconds
        for link in links:
            link.data = end
        self._syncs.append(SyncEvent(start, end, "reduce-scatter", reduction, len(self._events)))

    def _advance(self, rank: RankState, cursor: Cursor, now: float) -> None:
        """Moves a cursor to its next instruction, past the weight gradients that it defers."""
        for position in range(cursor.position + 1, cursor.stop):
            instruction = cursor.instructions[position]
            ready = cursor.ends[instruction.after]
            if ready < now or ready < instruction.not_before:  # `max` is slow in so hot a loop
                ready = now if now > instruction.not_before else instruction.not_before
            if instruction.kind == WEIGHT_GRADIENT and cursor.is_llm and self._defers:
                rank.deferred.append(_deferred(cursor, position, ready))
                continue
            cursor.position, cursor.ready = position, ready
            if instruction.kind >= COLLECTIVE:
                rank.issuing.append(cursor)
            elif instruction.after >= 0 and self._policy.llm_runs_ahead and _feeds_link(cursor):
                rank.feeding.append(cursor)
            return
        self._finish(rank, cursor, now)

    def _finish(self, rank: RankState, cursor: Cursor, now: float) -> None:
        cursor.position = cursor.stop
        if cursor.is_deferred:
            rank.deferred.popleft()
            return
        (rank.llm_passes if cursor.is_llm else rank.encoder_passes).remove(cursor)
        if cursor.is_llm:
            rank.llm_order.remove(cursor)
        ends = (end for at, end in cursor.ends.items() if not cursor.instructions[at].move)
        end = max(now, *ends, 0.0)  # nothing waits for a sweep's last reduction
        for follower in cursor.followers:
            self._deliver(follower, end)
        if self._policy.fill == "none" and not cursor.is_llm:
            self._unblock(end)

    def _deliver(self, cursor: Cursor, time: float) -> None:
        cursor.arrival = max(cursor.arrival, time)
        cursor.missing -= 1
        if not cursor.missing:
            self._admit(cursor)

    def _admit(self, cursor: Cursor) -> None:
        """Hands a cursor that has all its inputs to its pipeline rank, and wakes the rank."""
        rank = self._ranks[cursor.pp_rank]
        cursor.ready = max(cursor.arrival, cursor.instructions[0].not_before)
        passes = rank.llm_passes if cursor.is_llm else rank.encoder_passes
        bisect.insort(passes, cursor, key=_by_deadline)
        self._wake(cursor.pp_rank, cursor.ready)

    def _wake(self, pp_rank: int, time: float) -> None:
        rank = self._ranks[pp_rank]
        if (wake := max(time, rank.free_at)) < rank.wake_at:
            rank.wake_at = wake
            heapq.heappush(self._wakes, (wake, pp_rank))


def _urgency(cursor: Cursor) -> tuple[bool, float]:
    return not cursor.is_llm, cursor.deadline


def _feeds_link(cursor: Cursor) -> bool:
    """Whether a short kernel, such as a sequence-parallel norm, leads on to another collective."""
    if cursor.position + 1 == cursor.stop:
        return False
    kernel, following = cursor.instructions[cursor.position : cursor.position + 2]
    return following.kind == COLLECTIVE and kernel.seconds < following.seconds / 2


def _deferred(origin: Cursor, position: int, ready: float) -> Cursor:
    """Returns a cursor over the one weight gradient at `position`."""
    where = origin.key, origin.is_llm, origin.microbatches, origin.pp_rank
    return Cursor(*where, origin.instructions, position + 1, origin.ends, position, ready, True)
