"""Learns costs from the live job, and says when another schedule would pay.

A few steps in each hundred are timed. Half of them fit a new schedule, and the other half judge it
against the one that runs, so that noise cannot argue for a change.
"""

import logging
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from optimus_fx.clock import is_reproducible
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.cost.hardware import Links, capacity
from optimus_fx.cost.model import Correction
from optimus_fx.planner.ranking import request_of
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.timing.links import measure_links
from optimus_fx.runtime.timing.stopwatch import Totals, summed
from optimus_fx.schedule.replay import seconds_with
from optimus_fx.schedule.search import schedule
from optimus_fx.schedule.stage_passes import COLLECTIVE, SEND
from optimus_fx.schedule.timeline import Event, Timeline
from optimus_fx.schedule.work import Operation, Work

logger = logging.getLogger("optimus_fx")

_PERIOD = 100
_TIMED = range(3, 7)  # of each period; the first steps of a run still warm up
_LEAST_GAIN = 0.03
_LEAST_DRIFT = 0.1  # of the costs since the last search, to search again
_UNEXPLAINED = 1.15  # a step this far from what its kernels explain puts the links in doubt
_LINK_CHANGE = 1.5


class TimedStep(NamedTuple):
    totals: Totals
    seconds: float


class Learner:
    def __init__(self, world: World) -> None:
        self.switches = 0
        self._world = world
        self._timed: list[TimedStep] = []
        self._searched = Correction()
        self._unexplained = 1.0

    def is_due(self, steps_run: int) -> bool:
        return steps_run % _PERIOD in _TIMED and self._world.size > 1 and not is_reproducible()

    def forget(self) -> None:
        """What it has seen is relative to costs that have changed."""
        self._timed, self._searched = [], Correction()

    def learn(
        self, steps_run: int, timed: TimedStep, step: CompiledStep, replica: tuple[int, ...]
    ) -> tuple[Correction, Links] | None:
        """Collective. The costs to switch to, on all ranks or on none."""
        world, place = self._world, steps_run % _PERIOD
        self._timed = [*self._timed[: place - _TIMED.start], timed]
        if place != _TIMED[-1] or len(self._timed) < len(_TIMED):
            return None
        of_ranks = world.exchange(self._timed, replica)
        totals = [summed(own.totals for own in one) for one in zip(*of_ranks, strict=True)]
        seconds = statistics.median(
            max(s.seconds for s in one) for one in zip(*of_ranks, strict=True)
        )
        self._timed, correction = [], Correction.of(summed(totals))
        links = self._links(step, correction, seconds)
        has_drifted = links != step.timeline.work.links
        has_drifted |= correction.distance(self._searched, summed(totals)) > _LEAST_DRIFT
        if not any(world.exchange(has_drifted, world.everyone)):
            return None
        self._searched = correction
        verdicts = world.agree(
            lambda: _judge(step, totals, links) if world.rank == replica[0] else None
        )
        now, then, price = map(max, zip(*filter(None, verdicts), strict=True))
        if now - then < max(_LEAST_GAIN * now, price / _PERIOD):
            return None
        self.switches += 1
        if world.rank == 0:
            logger.info("Switching schedule, from %.3f s to a predicted %.3f s a step.", now, then)
        return correction, links

    def _links(self, step: CompiledStep, correction: Correction, seconds: float) -> Links:
        """Collective. Overlap hides how long a message took, so links are measured anew."""
        world, old = self._world, step.timeline.work.links
        explained = _replayed(step, step.timeline, correction, Correction(), old)
        seen = world.exchange((seconds, explained), world.everyone)
        unexplained = max(own for own, _ in seen) / max(own for _, own in seen)
        if _is_within(unexplained / self._unexplained, _UNEXPLAINED):
            return old
        self._unexplained, new = unexplained, measure_links(world, step.layout, old)
        changed = (name for name, r in _slower(new, old).items() if not _is_within(r, _LINK_CHANGE))
        return replace(old, **{name: getattr(new, name) for name in changed})


def _judge(
    step: CompiledStep, totals: Sequence[Totals], links: Links
) -> tuple[float, float, float]:
    """The seconds of a step now and after a switch, and those of the switch itself."""
    fitted, held_out = (Correction.of(summed(totals[first::2])) for first in (0, 1))
    start = time.perf_counter()
    other = schedule(_corrected(step, fitted, links), request_of(step.plan, capacity(step.device)))
    price = 2 * (time.perf_counter() - start)  # it searches again, and writes the graphs
    now = _replayed(step, step.timeline, held_out, Correction(), links)
    return now, _replayed(step, other, held_out, fitted, links), price


def _corrected(step: CompiledStep, correction: Correction, links: Links) -> Work:
    work = step.timeline.work
    slower = _slower(links, work.links)
    scaled: dict[int, tuple[Operation, ...]] = {}
    for operations, signatures in zip(work.microbatches, step.signatures, strict=True):
        if id(operations) not in scaled:
            factors = (
                slower["tensor"] if own.is_collective else correction[signature]
                for own, signature in zip(operations, signatures, strict=True)
            )
            pairs = zip(operations, factors, strict=True)
            scaled[id(operations)] = tuple(replace(o, seconds=o.seconds * f) for o, f in pairs)
    gathers, reductions = (
        tuple(replace(sync, seconds=sync.seconds * slower["data"]) for sync in syncs)
        for syncs in (work.gathers, work.reductions)
    )
    microbatches = tuple(scaled[id(operations)] for operations in work.microbatches)
    return replace(
        work, microbatches=microbatches, links=links, gathers=gathers, reductions=reductions
    )


def _replayed(
    step: CompiledStep, timeline: Timeline, true: Correction, assumed: Correction, links: Links
) -> float:
    slower = _slower(links, timeline.work.links)

    def factor(event: Event) -> float:
        if event.instruction.kind in (COLLECTIVE, SEND):
            return slower["tensor" if event.instruction.kind == COLLECTIVE else "pipeline"]
        for copy, index in event.instruction.operations:
            signature = step.signatures[event.cursor.microbatches[copy]][index]
            return true[signature] / assumed[signature]
        return 1.0

    return seconds_with(timeline, factor, slower["data"])


def _slower(new: Links, old: Links) -> Mapping[str, float]:
    return {name: link.bandwidth / getattr(new, name).bandwidth for name, link in vars(old).items()}


def _is_within(ratio: float, factor: float) -> bool:
    return 1 / factor < ratio < factor
