"""Chooses among schedules by simulating them: a few good starts, then one change at a time.

Shares are dealt by load and then adjusted, never enumerated. The budget counts simulated steps, not
time, so the same work always gets the same schedule.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from optimus_fx.clock import collector_paused
from optimus_fx.ir.grid import LLM
from optimus_fx.schedule.dispatch import dispatch
from optimus_fx.schedule.filling import Choice, Shares, StreamBuilder
from optimus_fx.schedule.passes import Passes
from optimus_fx.schedule.shares import by_load, by_opening, even, nearby
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Work

FILLS = ("none", "coarse", "fine", "full")

# A level's search simulates at most this many steps, and fewer for a step that is over quickly.
_MAX_STEPS = 280_000
_STEPS_PER_STEP_SECOND = 100_000
_LEAST_TRIALS = 8
USUAL_ROOM = 2.0

# Kernels run slower than predicted beside communication, and a row with no slack passes that on.
# So of two nearly equal schedules, the one whose busiest row has less work wins.
_SLACK_WEIGHT = 0.15
# Twice the peak memory has to buy this share of the step's time.
_MEMORY_WEIGHT = 0.02


@dataclass(frozen=True)
class Request:
    """The fields of a plan that bear on the order of work."""

    fill: str = "full"
    schedule: str = "auto"
    memory_limit: int | None = None

    @property
    def defers_weight_gradients(self) -> bool:
        return self.fill == "full" or self.schedule == "zero-bubble"


class _Score(NamedTuple):
    """The least wins. `squared_ends` breaks ties when several pipelines are critical at once."""

    excess: int
    cost: float
    squared_ends: float
    seconds: float


def schedule(
    work: Work, request: Request, effort: float = 1.0, like: Choice | None = None
) -> Timeline:
    """The best that it finds within the memory limit. If none fits, the one that needs least.

    With no `effort`, it is the usual choice for the request, or one `like` that for other work,
    with its shares dealt anew.
    """
    with collector_paused():
        search = _Search(work, request, effort, like)
        return search.timeline(search.best(like.fill if like else request.fill))


def retime(work: Work, choice: Choice) -> Timeline:
    """The timeline of a choice that a search has made."""
    return dispatch(StreamBuilder(Passes(work)), choice)


def cautious_cost(timeline: Timeline) -> float:
    """The step's time, with a price on memory and on a row that has no slack."""
    work, loads = timeline.work, [0.0] * timeline.work.llm.pp
    for part, gangs in timeline.passes.gangs.items():
        for index, gang in enumerate(gangs):
            pipeline = 0 if part == LLM else timeline.choice.shares[part][index]
            for key, one in gang.passes.items():
                loads[work.grids[part].rows(work.llm, key.stage)[pipeline]] += one.compute_seconds
    price = (1 + _MEMORY_WEIGHT) ** math.log2(max(timeline.fullest.peak, 1))
    return round((timeline.seconds + _SLACK_WEIGHT * max(loads)) * price, 12)


class _Search:
    def __init__(self, work: Work, request: Request, effort: float, like: Choice | None) -> None:
        self._work, self._request, self._effort, self._like = work, request, effort, like
        self._passes = Passes(work)
        self._builder = StreamBuilder(self._passes)
        self._is_large = self._passes.size * _LEAST_TRIALS > _MAX_STEPS
        self._scores: dict[str, _Score] = {}
        self._kept: dict[str, Timeline] = {}

    def timeline(self, choice: Choice) -> Timeline:
        kept = self._kept.get(choice.fill)
        return kept if kept and kept.choice == choice else dispatch(self._builder, choice)

    def best(self, fill: str) -> Choice:
        """Each level also looks at the best of the one below, so it is never predicted slower."""
        best = self._climb(self._start(fill))
        depth = self._builder.nominal(best.spare).pipeline.depth
        # The levels below "fine" hold every microbatch's encoder activations.
        would_grow = self._work.encoders and len(self._work.microbatches) > depth + self._window
        if fill == "none" or not self._effort or (fill == "fine" and would_grow):
            return best
        if fill == "fine" and self._is_large and self._work.llm.tp > 1 and self._work.encoders:
            return best  # they leave thousands of bubbles empty, so are not worth simulating
        options = [best, self.best(FILLS[FILLS.index(fill) - 1])]
        return min(options, key=lambda one: (self._score(one).excess, self._score(one).seconds))

    def _start(self, fill: str) -> Choice:
        """The usual choice. Under a memory limit, filling is given up until it fits."""
        llm, is_zero_bubble = self._work.llm, self._request.schedule == "zero-bubble"
        spare = llm.pp - 1 if llm.chunks > 1 or is_zero_bubble else 0
        shares = even(self._passes) if fill == "none" else by_load(self._passes)
        if fill == "coarse":
            shares = by_opening(self._passes, self._builder.nominal(spare))
        choice = Choice(fill, shares, spare, is_zero_bubble=is_zero_bubble)
        if is_zero_bubble:
            choice = replace(choice, room=1.0)
        if choice.is_bounded and self._work.encoders:
            choice = replace(choice, window=self._window)
            if fill == "fine" and not is_zero_bubble:
                choice = replace(choice, spare=self._least_spare)
        if fill == "full":
            choice = replace(choice, room=USUAL_ROOM, ahead=True, stretch=math.inf, slices=True)
        if self._like:
            choice = replace(self._like, shares=shares)

        tried = [choice]
        for change in self._leaner(choice):
            if not self._score(tried[-1]).excess:
                break
            tried.append(replace(tried[-1], **change))
        return min(tried, key=self._score)

    def _leaner(self, choice: Choice) -> Iterator[dict[str, Any]]:
        needed = max(self._builder.nominal(choice.spare).needed_bytes)
        if choice.room and needed:
            room = choice.room - 1.1 * self._score(choice).excess / needed
            yield from ({"room": max(room, 1.0)}, {"room": 1.0})
        yield from ({"window": 0}, {"ahead": False}, {"spare": 0}, {"shares": even(self._passes)})
        yield {"room": None}

    @property
    def _window(self) -> int:
        """A round of the LLM's pipeline, or a microbatch for each copy of an encoder."""
        llm, grids = self._work.llm, self._work.grids
        return max([2, llm.pp, *(llm.size // grids[name].size for name in self._work.encoders)])

    @functools.cached_property
    def _least_spare(self) -> int:
        """The paper's warm-up adjustment: the shortest warm-up that costs the LLM no time, since
        that puts off the moment at which later microbatches need their features."""
        most = self._work.llm.pp - 1 if self._work.llm.chunks > 1 else 0
        allowed = self._builder.nominal(most).seconds * (1 + 1e-9)
        return bisect.bisect_left(
            range(most), True, key=lambda spare: self._builder.nominal(spare).seconds <= allowed
        )

    def _climb(self, best: Choice) -> Choice:
        seconds = self._score(best).seconds
        trials = min(_MAX_STEPS, _STEPS_PER_STEP_SECOND * seconds) // self._passes.size
        trials = max(trials, 0 if self._is_large else _LEAST_TRIALS)
        limit = len(self._scores) + self._effort * trials
        improved = True
        while improved:
            improved = False
            for change in self._changes(best):
                if len(self._scores) >= limit:
                    return best
                if self._score(neighbour := replace(best, **change)) < self._score(best):
                    best, improved = neighbour, True
        return best

    def _changes(self, choice: Choice) -> Iterator[dict[str, Any]]:
        """The likeliest to help come first."""
        llm, fill = self._work.llm, choice.fill
        if fill == "full" and self._request.schedule == "auto" and llm.pp > 1 and llm.chunks == 1:
            yield {"spare": llm.pp - 1, "is_zero_bubble": True, "room": 1.0}
        if fill == "full" and len(self._work.microbatches) < 2 * llm.pp:
            yield {"stretch": 2.0}  # the chain of passes decides, so fillers must not delay it
        if fill == "full":
            yield from ({"slices": False}, {"room": 1.5}, {"room": 1.0}, {"ahead": False})
        if choice.is_bounded:
            yield from ({"stretch": stretch} for stretch in (math.inf, 2.0, 1.0))
            if llm.chunks > 1 and not choice.is_zero_bubble:
                yield from ({"spare": spare} for spare in (llm.pp - 1, self._least_spare))
        if fill == "full":
            yield {"room": 2 * USUAL_ROOM}
        if fill == "none" or not self._work.encoders:
            return
        if choice.is_bounded:
            yield from ({"lead": lead} for lead in (2.0, 0.0, 8.0))
            yield {"window": 0}
        nominal = self._builder.nominal(choice.spare)
        others: list[Shares] = [even(self._passes), by_opening(self._passes, nominal)]
        yield from ({"shares": shares} for shares in others)
        yield from ({"shares": shares} for shares in nearby(self._passes, choice.shares))

    def _score(self, choice: Choice) -> _Score:
        key = repr(choice)
        if key not in self._scores:
            timeline = dispatch(self._builder, choice)
            ends = sum(row[-1].end ** 2 for row in timeline.rows if row)
            excess = timeline.excess(self._request.memory_limit)
            score = _Score(excess, cautious_cost(timeline), ends, round(timeline.seconds, 12))
            self._scores[key] = score
            kept = self._kept.get(choice.fill)
            if kept is None or score < self._scores[repr(kept.choice)]:
                self._kept[choice.fill] = timeline
        return self._scores[key]
