"""Turns a choice into *streams* for the dispatcher: passes with a row, a deadline and followers.

Deadlines are times on the *nominal* clock: that of the LLM's pipeline with no encoder.
"""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from optimus_fx.ir.grid import LLM
from optimus_fx.schedule.passes import Gang, Pass, Passes, PassKey, Step
from optimus_fx.schedule.pipeline import Pipeline, Slot

# For each encoder, the pipeline that takes each gang.
Shares = Mapping[str, tuple[int, ...]]
_NO_PASS = Pass(())


@dataclass(frozen=True)
class Choice:
    """One point of the search.

    spare: see `Pipeline`.
    window: encoders run at most this many microbatches ahead of those that the LLM has in flight.
    lead: an encoder's forward outranks the LLM from this many times its length before it is needed.
    room: weight gradients are put off while a row's LLM activations are within this many times
        what the fullest row needs anyway. With None they run in their turn.
    ahead: whether later passes of the LLM may fill a bubble too, within the same room.
    stretch: a kernel goes into a bubble of known length if it is at most this many times as long.
    slices: whether a longer one is cut to fit.
    is_zero_bubble: whether `spare` and `room` are those of that schedule.
    """

    fill: str
    shares: Shares
    spare: int = 0
    window: int = 0
    lead: float = 1.0
    room: float | None = None
    ahead: bool = False
    stretch: float = 2.0
    slices: bool = False
    is_zero_bubble: bool = False

    @property
    def is_bounded(self) -> bool:
        """The lower levels run all the encoders' forwards first."""
        return self.fill in ("fine", "full")


class Stream:
    """A pass of a gang, and the dispatcher's progress through it."""

    __slots__ = (
        *("key", "is_llm", "microbatches", "row", "steps", "due", "kept"),
        *("sends", "followers", "missing", "arrival", "llm_arrival"),
        *("position", "stop", "units_done", "ready", "ends", "is_deferred"),
    )

    def __init__(
        self, key: PassKey, microbatches: tuple[int, ...], row: int, steps: tuple[Step, ...]
    ) -> None:
        self.key, self.microbatches, self.row, self.steps = key, microbatches, row, steps
        self.is_llm = key.part == LLM
        self.due = math.inf
        self.kept = 0  # the bytes that it leaves, until the dispatcher has allowed for them
        self.sends: dict[int, tuple[float, list[Stream]]] = {}  # by position: seconds, receivers
        self.followers: list[Stream] = []  # they wait for its end
        self.missing = 0
        self.arrival = self.llm_arrival = 0.0  # of all that it waits for, and of the LLM's messages
        self.position, self.stop, self.units_done = 0, len(steps), 0
        self.ready = math.inf
        self.ends = {-1: 0.0}  # of its collectives, by position
        self.is_deferred = False

    def then(self, follower: "Stream") -> None:
        self.followers.append(follower)
        follower.missing += 1


@dataclass(frozen=True)
class Streams:
    """Each row runs its backbone in order. The fillers are the encoders' passes."""

    backbones: list[list[Stream]]
    fillers: list[Stream]
    needed_bytes: list[int]  # each row's LLM activations at their peak, with all in order


class Nominal:
    """The LLM's pipeline by itself."""

    def __init__(self, passes: Passes, spare: int) -> None:
        work, gangs = passes.work, passes.gangs[LLM]
        self.pipeline = Pipeline(work.llm.pp, work.llm.chunks, len(gangs), spare)
        sent = [
            message.value.nbytes
            for one in gangs[0].passes.values()
            for position in one.sends
            for message in one.steps[position].messages
            if message.to.part == LLM
        ]
        send = work.send_seconds(max(sent), LLM, LLM, in_one_row=False) if sent else 0.0

        def pass_of(slot: Slot) -> Pass:
            key = PassKey(LLM, slot.stage, slot.backward)
            return gangs[slot.microbatch].passes.get(key, _NO_PASS)

        def needed(own: list[Pass]) -> int:
            before = itertools.accumulate((one.kept for one in own), initial=0)
            return max(held + one.peak for held, one in zip(before, own, strict=False))

        self.needed_bytes = [needed(list(map(pass_of, order))) for order in self.pipeline.orders]
        self.times = self.pipeline.times(lambda slot: pass_of(slot).seconds, send)
        self.seconds = max(end for _, end in self.times.values())


class StreamBuilder:
    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.nominal: Callable[[int], Nominal] = functools.cache(functools.partial(Nominal, passes))

    def build(self, choice: Choice) -> Streams:
        work, nominal = self.passes.work, self.nominal(choice.spare)
        of_microbatch: dict[tuple[int, PassKey], Stream] = {}
        made: list[tuple[Stream, Pass]] = []
        for part, gangs in self.passes.gangs.items():
            for index, gang in enumerate(gangs):
                pipeline = 0 if part == LLM else choice.shares[part][index]
                for key, one in gang.passes.items():
                    row = work.grids[part].rows(work.llm, key.stage)[pipeline]
                    stream = Stream(key, gang.microbatches, row, one.steps)
                    of_microbatch.update({(member, key): stream for member in gang.microbatches})
                    stream.kept = one.kept
                    made.append((stream, one))
        for stream, one in made:
            self._connect(stream, one, of_microbatch)

        backbones = [list(_backbone(nominal, row, of_microbatch)) for row in range(work.llm.pp)]
        fillers = [stream for stream, _ in made if not stream.is_llm]
        streams = Streams(backbones, fillers, nominal.needed_bytes)
        for part in work.encoders:
            own = self.passes.gangs[part]
            _set_deadlines(own, nominal, choice, of_microbatch)
            if choice.is_bounded:
                _bound(own, nominal.pipeline.depth + choice.window, backbones, of_microbatch)
        if not choice.is_bounded:
            self._keep_apart(streams, choice.fill)
        return streams

    def _connect(
        self, stream: Stream, one: Pass, of_microbatch: Mapping[tuple[int, PassKey], Stream]
    ) -> None:
        part, stage, backward = stream.key
        follower = of_microbatch.get((stream.microbatches[0], PassKey(part, stage, True)))
        if follower and not backward:
            stream.then(follower)
        for position in one.sends:
            receivers: dict[Stream, None] = {}
            # Within a part, each lane has its own link. The LLM's ranks take all lanes' in turn.
            seconds: dict[int, float] = defaultdict(float)
            for lane, to, value in one.steps[position].messages:
                receiver = of_microbatch[stream.microbatches[lane], to]
                receivers[receiver] = None
                seconds[lane if to.part == part else 0] += self.passes.work.send_seconds(
                    value.nbytes, part, to.part, in_one_row=receiver.row == stream.row
                )
            for receiver in receivers:
                receiver.missing += 1
            stream.sends[position] = max(seconds.values()), list(receivers)

    def _keep_apart(self, streams: Streams, fill: str) -> None:
        """Encoders run before and after a row's LLM work; with "none", before and after all."""
        for filler in streams.fillers:
            backbones = streams.backbones if fill == "none" else [streams.backbones[filler.row]]
            filler.arrival = self.passes.gathered if fill == "none" else 0.0
            for backbone in filter(None, backbones):
                if filler.key.backward:
                    backbone[-1].then(filler)
                else:
                    filler.then(backbone[0])


def _backbone(
    nominal: Nominal, row: int, of_microbatch: Mapping[tuple[int, PassKey], Stream]
) -> Iterator[Stream]:
    for slot in nominal.pipeline.orders[row]:
        if stream := of_microbatch.get((slot.microbatch, PassKey(LLM, slot.stage, slot.backward))):
            stream.due = nominal.times[slot][0]
            yield stream


def _set_deadlines(
    gangs: list[Gang],
    nominal: Nominal,
    choice: Choice,
    of_microbatch: Mapping[tuple[int, PassKey], Stream],
) -> None:
    """Forwards are due in time for the LLM. Backwards come after all that is due, in order."""
    for gang in gangs:
        first = gang.microbatches[0]
        due = nominal.times[Slot(False, 0, first)][0]
        for key in sorted(gang.passes, reverse=True):
            stream = of_microbatch[first, key]
            if key.backward:
                stream.due = nominal.seconds + nominal.times[Slot(True, 0, first)][1]
            else:
                stream.due = due = due - choice.lead * gang.passes[key].seconds


def _bound(
    gangs: list[Gang],
    window: int,
    backbones: list[list[Stream]],
    of_microbatch: Mapping[tuple[int, PassKey], Stream],
) -> None:
    """On each row, an encoder's forward waits for the end of all that is `window` or more older."""
    last_passes = [{one.microbatches[0]: one for one in backbone} for backbone in backbones]
    unfinished: dict[tuple[int, int], list[Stream]] = defaultdict(list)  # by row and stage
    for gang in gangs:
        old = gang.microbatches[0] - window
        own = {key: of_microbatch[gang.microbatches[0], key] for key in gang.passes}
        for key, stream in own.items():
            waiting = unfinished[stream.row, key.stage]
            if key.backward:
                waiting.append(stream)
                continue
            if old in last_passes[stream.row]:
                last_passes[stream.row][old].then(stream)
            for _ in range(bisect.bisect_right(waiting, old, key=lambda s: s.microbatches[-1])):
                backward = waiting.pop(0)
                backward.then(stream)
                _hasten(backward, stream.due, of_microbatch)


def _hasten(
    backward: Stream, due: float, of_microbatch: Mapping[tuple[int, PassKey], Stream]
) -> None:
    """A backward that something waits for is due before that, as are those of later stages."""
    stream: Stream | None = backward
    while stream and stream.due > due:
        stream.due = due = math.nextafter(due, -math.inf)
        later = stream.key._replace(stage=stream.key.stage + 1)
        stream = of_microbatch.get((stream.microbatches[0], later))
