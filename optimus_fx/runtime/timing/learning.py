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
from optimus_fx.cost.hardware import MEASURED_LINKS, Links
from optimus_fx.cost.model import Correction
from optimus_fx.ir.grid import AXES
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.timing.links import measure_links
from optimus_fx.runtime.timing.stopwatch import Totals, summed
from optimus_fx.schedule.replay import replay
from optimus_fx.schedule.search import schedule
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
        """Whether the next step should be timed."""
        return steps_run % _PERIOD in _TIMED and self._world.size > 1 and not is_reproducible()

    def forget(self) -> None:
        """Drops all measurements, since they are relative to costs that have changed."""
        self._timed, self._searched = [], Correction()

    def learn(
        self, steps_run: int, timed: TimedStep, step: CompiledStep, replica: tuple[int, ...]
    ) -> tuple[Correction, Links] | None:
        """Collective. Records a step. Returns the costs to switch to, on all ranks or on none."""
        world, place = self._world, steps_run % _PERIOD
        self._timed = [*self._timed[: place - _TIMED.start], timed]
        if place != _TIMED[-1] or len(self._timed) < len(_TIMED):
            return None
        by_step = list(zip(*world.exchange(self._timed, replica), strict=True))
        totals = [summed(rank.totals for rank in ranks) for ranks in by_step]
        seconds = statistics.median(max(rank.seconds for rank in ranks) for ranks in by_step)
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
        """Collective. Returns the links, measured anew if kernels do not explain the step time."""
        # Overlap hides how long a message took, so the step's own times cannot give the links.
        world, old = self._world, step.timeline.work.links
        explained = replay(step.timeline, _corrected(step, correction, old)).seconds
        seen = world.exchange((seconds, explained), world.everyone)
        unexplained = max(measured for measured, _ in seen) / max(replayed for _, replayed in seen)
        if _is_within(unexplained / self._unexplained, _UNEXPLAINED):
            return old
        self._unexplained, new = unexplained, measure_links(world, step.layout, old)
        changed = (name for name, r in _slower(new, old).items() if not _is_within(r, _LINK_CHANGE))
        return replace(old, **{name: getattr(new, name) for name in changed})


def _judge(
    step: CompiledStep, totals: Sequence[Totals], links: Links
) -> tuple[float, float, float]:
    """Returns the seconds of a step now, of a step after a switch, and of the switch itself."""
    fitted, held_out = (Correction.of(summed(totals[first::2])) for first in (0, 1))
    start = time.perf_counter()
    other = schedule(_corrected(step, fitted, links), step.request)
    price = 2 * (time.perf_counter() - start)  # it searches again, and writes the graphs
    work = _corrected(step, held_out, links)
    return replay(step.timeline, work).seconds, replay(other, work).seconds, price


def _corrected(step: CompiledStep, correction: Correction, links: Links) -> Work:
    """Returns the step's work with corrected kernel times, on other links."""
    work = step.timeline.work
    slower = _slower(links, work.links)

    def rescaled(operation: Operation, signature: int) -> Operation:
        link = "tensor" if AXES[operation.collective] == "TP" else "data"
        factor = slower[link] if operation.is_collective else correction[signature]
        return replace(operation, seconds=operation.seconds * factor)

    scaled: dict[int, tuple[Operation, ...]] = {}
    for operations, signatures in zip(work.microbatches, step.signatures, strict=True):
        if id(operations) not in scaled:
            scaled[id(operations)] = tuple(map(rescaled, operations, signatures))
    microbatches = tuple(scaled[id(operations)] for operations in work.microbatches)
    return replace(work.with_syncs(slower["data"]), microbatches=microbatches, links=links)


def _slower(new: Links, old: Links) -> Mapping[str, float]:
    """Returns, by kind of link, how many times as long a byte takes on `new` as on `old`."""
    return {x: getattr(old, x).bandwidth / getattr(new, x).bandwidth for x in MEASURED_LINKS}


def _is_within(ratio: float, factor: float) -> bool:
    return 1 / factor < ratio < factor
