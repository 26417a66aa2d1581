"""Simulates a step event by event, deciding what each row does next.

A row runs whatever is overdue, else its backbone. While that cannot go on, the row is in a bubble,
and takes the first that fits of: an encoder's kernel, a later pass of the LLM, a weight gradient.
"""

import bisect
import heapq
import itertools
import operator
from collections import Counter
from math import inf

from optimus_fx.clock import collector_paused
from optimus_fx.errors import ScheduleError
from optimus_fx.schedule.filling import Choice, Stream, StreamBuilder
from optimus_fx.schedule.passes import COLLECTIVE, WEIGHT_GRADIENT
from optimus_fx.schedule.row import Row, RowLinks
from optimus_fx.schedule.timeline import Event, SyncEvent, Timeline

# Passes that take turns hide each other's collectives. More than this only delay the first.
_OPEN_PASSES = 3
_OPEN_ENCODER_PASSES = 2

_REDUCTIONS = -1  # stands for a row in the queue of wake-ups
_by_deadline = operator.attrgetter("due")


def dispatch(builder: StreamBuilder, choice: Choice) -> Timeline:
    with collector_paused():
        return _Dispatcher(builder, choice).run()


class _Dispatcher:
    def __init__(self, builder: StreamBuilder, choice: Choice) -> None:
        self._passes, self._choice = builder.passes, choice
        streams, links = builder.build(choice), builder.passes.work.links
        self._streams = [*itertools.chain(*streams.backbones), *streams.fillers]
        room = (choice.room or 0.0) * max(streams.needed_bytes)
        self._rows = [
            Row(backbone, RowLinks(links.tensor.slowdown, links.data.slowdown), room, needed)
            for backbone, needed in zip(streams.backbones, streams.needed_bytes, strict=True)
        ]
        self._wakes = [(0.0, index) for index in range(len(self._rows))]
        self._events: list[Event] = []
        self._syncs: list[SyncEvent] = []
        self._unreduced = dict(enumerate(self._passes.reductions))
        gangs = (gang for own in self._passes.gangs.values() for gang in own)
        self._writers = Counter(
            itertools.chain.from_iterable(p.reductions for g in gangs for p in g.passes.values())
        )
        self._written = [0.0] * len(self._unreduced)
        # With fill="none" nothing overlaps an encoder, reductions included.
        self._blockers = len(streams.fillers) if choice.fill == "none" else 0
        self._unblocked = 0.0

    def run(self) -> Timeline:
        for gather, times in zip(self._passes.gathers, self._passes.gather_times, strict=True):
            self._syncs.append(SyncEvent(*times, "all-gather", gather, 0))
            for index in gather.rows:
                self._rows[index].links.data = times[1]
        for stream in self._streams:
            if not stream.missing:
                self._admit(stream)
        wakes, rows = self._wakes, self._rows
        heapq.heappush(wakes, (0.0, _REDUCTIONS))
        while wakes:
            now, index = heapq.heappop(wakes)
            if index == _REDUCTIONS:
                self._start_reductions(now)
            elif now == (row := rows[index]).wake:
                row.wake = self._act(row, now)
                if row.wake < inf:
                    heapq.heappush(wakes, (row.wake, index))
        for stream in self._streams:
            if stream.position < stream.stop:
                raise ScheduleError(f"No order reaches {stream.key} of {stream.microbatches}.")
        return Timeline(self._passes, self._choice, self._events, self._syncs)

    def _act(self, row: Row, now: float) -> float:
        """Returns when the row next has something to do, as far as is known."""
        if row.issuing:
            self._issue(row, now)
        for stream in row.feeding:
            if stream.ready <= now:
                row.feeding.remove(stream)
                return self._run(row, stream, now)
        head = row.backbone[0] if row.backbone else None
        due, ready = (head.due, head.ready) if head else (inf, inf)
        encoder = None
        if row.encoders and (ready > now or row.encoders[0].due <= due):
            for stream in row.encoders[:_OPEN_ENCODER_PASSES]:
                if stream.ready <= now:
                    encoder = stream
                    break
        if encoder and encoder.due <= due:
            return self._run(row, encoder, now)
        weight = row.weights[0] if row.weights and row.weights[0].ready <= now else None
        if head and ready <= now:
            is_full = head.steps[head.position].kept > row.room
            return self._run(row, weight if weight and is_full else head, now)
        return self._fill(row, now, ready, encoder, weight)

    def _fill(
        self, row: Row, now: float, wake: float, encoder: Stream | None, weight: Stream | None
    ) -> float:
        """Weight gradients come last: they keep best, for a wait that nothing else can fill."""
        gap = wake - now
        if encoder and (units := self._fitting(encoder, gap)):
            return self._run(row, encoder, now, units)
        for stream in row.passes[:_OPEN_PASSES] if self._choice.ahead else ():
            if stream.ready > now:
                wake = min(wake, stream.ready)
            elif row.may_run_ahead(stream) and self._fitting(stream, gap):
                row.run_ahead(stream)
                return self._run(row, stream, now)
        if weight and (units := self._fitting(weight, gap)):
            return self._run(row, weight, now, units)
        for stream in (
            *row.encoders,
            *row.feeding,
            *row.issuing,
            *itertools.islice(row.weights, 1),
        ):
            if now < stream.ready < wake:
                wake = stream.ready
        return wake

    def _fitting(self, stream: Stream, gap: float) -> int:
        """How many units of the stream's next kernel go into a bubble."""
        step = stream.steps[stream.position]
        left, unit = step.slicing.units - stream.units_done, step.seconds / step.slicing.units
        if self._choice.slices and unit:
            units = max(round(min((gap - step.slicing.overhead) / unit, left)), 1)
        else:
            units = left
        return units if units * unit <= gap * self._choice.stretch else 0

    def _run(self, row: Row, stream: Stream, now: float, units: int = 0) -> float:
        step, first = stream.steps[stream.position], stream.units_done
        total = step.slicing.units
        last = first + units if units else total
        seconds = step.slice_seconds(first, last) if first or last < total else step.seconds
        end = row.free = row.links.kernel_end(now, seconds)
        self._events.append(Event(now, end, stream, stream.position, first, last))
        if last < total:
            stream.units_done = last
            return end
        stream.units_done = 0
        if stream.is_llm:
            row.room -= step.kept
        for index in step.reductions:
            self._written[index] = max(self._written[index], end)
            self._writers[index] -= 1
            if not self._writers[index]:
                heapq.heappush(self._wakes, (self._written[index], _REDUCTIONS))
        self._advance(row, stream, end)
        return end

    def _issue(self, row: Row, now: float) -> None:
        """Start every communication that can start, the LLM's first."""
        while True:
            stream = None
            for other in row.issuing:
                if other.ready <= now and (
                    stream is None
                    or (not other.is_llm, other.due) < (not stream.is_llm, stream.due)
                ):
                    stream = other
            if stream is None:
                return
            step, links = stream.steps[stream.position], row.links
            if step.kind != COLLECTIVE:
                seconds, receivers = stream.sends[stream.position]
                end = links.send_end(stream.is_llm, now, seconds)
                start = max(end - seconds, now)
                for receiver in receivers:
                    if stream.is_llm:
                        receiver.llm_arrival = max(receiver.llm_arrival, end)
                    self._deliver(receiver, end)
            elif stream.is_llm or links.tensor <= now:
                start = max(now, links.tensor)
                end = links.tensor = stream.ends[stream.position] = start + step.seconds
            else:  # an encoder's collective stays out of the LLM's bubble, where the link is busy
                stream.ready = links.tensor
                continue
            self._events.append(Event(start, end, stream, stream.position, 0, 1))
            row.room -= step.kept if stream.is_llm else 0
            row.issuing.remove(stream)
            self._advance(row, stream, now)

    def _advance(self, row: Row, stream: Stream, now: float) -> None:
        for position in range(stream.position + 1, stream.stop):
            step = stream.steps[position]
            ready = max(now, stream.ends[step.after], step.not_before)
            if step.kind == WEIGHT_GRADIENT and stream.is_llm and self._choice.room is not None:
                row.weights.append(_deferred(stream, position, ready))
                continue
            stream.position, stream.ready = position, ready
            if step.kind >= COLLECTIVE:
                row.issuing.append(stream)
            elif self._choice.ahead and _feeds_link(stream, position):
                row.feeding.append(stream)
            return
        self._finish(row, stream, now)

    def _finish(self, row: Row, stream: Stream, now: float) -> None:
        stream.position = stream.stop
        if stream.is_deferred:
            row.weights.popleft()
            return
        (row.passes if stream.is_llm else row.encoders).remove(stream)
        if stream.is_llm:
            row.backbone.remove(stream)
        end = max(now, *stream.ends.values())
        for follower in stream.followers:
            self._deliver(follower, end)
        if self._blockers and not stream.is_llm:
            self._blockers -= 1
            self._unblocked = max(self._unblocked, end)
            heapq.heappush(self._wakes, (self._unblocked, _REDUCTIONS))

    def _deliver(self, stream: Stream, time: float) -> None:
        stream.arrival = max(stream.arrival, time)
        stream.missing -= 1
        if not stream.missing:
            self._admit(stream)

    def _admit(self, stream: Stream) -> None:
        row, first = self._rows[stream.row], stream.steps[0]
        stream.ready = max(stream.arrival, first.not_before)
        bisect.insort(row.passes if stream.is_llm else row.encoders, stream, key=_by_deadline)
        if (wake := max(stream.ready, row.free)) < row.wake:
            row.wake = wake
            heapq.heappush(self._wakes, (wake, stream.row))

    def _start_reductions(self, now: float) -> None:
        if self._blockers or self._unblocked > now:
            return
        for index, reduction in list(self._unreduced.items()):
            if self._writers[index] or self._written[index] > now:
                if self._passes.work.reorders_reductions:
                    continue
                return
            del self._unreduced[index]
            links = [self._rows[row].links for row in reduction.rows]
            start = max(now, *(link.data for link in links))
            end = start + reduction.seconds
            for link in links:
                link.data = end
            self._syncs.append(
                SyncEvent(start, end, "reduce-scatter", reduction, len(self._events))
            )


def _feeds_link(stream: Stream, position: int) -> bool:
    """Whether a step only stands between two collectives, as a sequence-parallel norm does."""
    if position + 1 == stream.stop:
        return False
    own, following = stream.steps[position : position + 2]
    return own.after >= 0 and following.kind == COLLECTIVE and own.seconds < following.seconds / 2


def _deferred(origin: Stream, position: int, ready: float) -> Stream:
    """One weight gradient, as a stream of its own."""
    stream = Stream(origin.key, origin.microbatches, origin.row, origin.steps)
    stream.position, stream.stop, stream.ready = position, position + 1, ready
    stream.ends, stream.is_deferred = origin.ends, True
    return stream
