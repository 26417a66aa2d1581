"""Chooses among schedules by simulating them: a few good starts, then one change at a time.

Shares are dealt by load and then adjusted, never enumerated. The search counts the instructions
that it simulates, not its own time, so the same work always gets the same schedule.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from optimus_fx.clock import collector_paused
from optimus_fx.schedule.dispatch import dispatch
from optimus_fx.schedule.filling import CursorBuilder, Policy
from optimus_fx.schedule.shares import by_llm_span, by_load, even, nearby
from optimus_fx.schedule.stage_passes import StagePasses
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Work

FILLS = ("none", "coarse", "fine", "full")

# Each fill's search simulates at most this many instructions, and fewer for a short step.
_MAX_INSTRUCTIONS = 280_000
_INSTRUCTIONS_PER_SECOND = 100_000  # of the step
_LEAST_TRIALS = 8
USUAL_BUDGET = 2.0  # see `Policy.activation_budget`

# Kernels run slower than predicted beside communication, and a rank with no slack passes that on.
# So of two nearly equal schedules, the one whose busiest pipeline rank has less work wins.
_SLACK_WEIGHT = 0.15
# Twice the peak memory has to buy this share of the step's time.
_MEMORY_WEIGHT = 0.06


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
    """The lowest wins. `squared_ends` breaks ties when several pipelines are critical at once."""

    excess: int
    cost: float
    squared_ends: float
    seconds: float


def schedule(
    work: Work, request: Request, effort: float = 1.0, like: Policy | None = None
) -> Timeline:
    """Returns the best schedule found within the memory limit, or else the one that needs least.

    With no `effort`, it takes the request's usual policy, or `like` with its shares dealt anew.
    """
    with collector_paused():
        search = _Search(work, request, effort, like)
        return search.timeline(search.best(like.fill if like else request.fill))


def retime(work: Work, policy: Policy) -> Timeline:
    """Schedules `work` by a policy that a search has already chosen."""
    return dispatch(CursorBuilder(StagePasses(work)), policy)


def cautious_cost(timeline: Timeline) -> float:
    """Returns the step's time, with a price on memory and on a pipeline rank that has no slack."""
    loads = [0.0] * timeline.work.llm.pp
    for group, key, pp_rank in timeline.passes.placed(timeline.policy.shares):
        loads[pp_rank] += group.passes[key].compute_seconds
    price = (1 + _MEMORY_WEIGHT) ** math.log2(max(timeline.fullest.peak, 1))
    return round((timeline.seconds + _SLACK_WEIGHT * max(loads)) * price, 12)


class _Search:
    def __init__(self, work: Work, request: Request, effort: float, like: Policy | None) -> None:
        self._work, self._request, self._effort, self._like = work, request, effort, like
        self._passes = StagePasses(work)
        self._builder = CursorBuilder(self._passes)
        self._is_large = self._passes.size * _LEAST_TRIALS > _MAX_INSTRUCTIONS
        # A round of the LLM's pipeline, or a microbatch for each copy of an encoder.
        copies = (work.llm.size // work.grids[name].size for name in work.encoders)
        self._window = max(2, work.llm.pp, *copies)
        self._scores: dict[str, _Score] = {}
        self._best_by_fill: dict[str, Timeline] = {}

    def timeline(self, policy: Policy) -> Timeline:
        best = self._best_by_fill.get(policy.fill)
        return best if best and best.policy == policy else dispatch(self._builder, policy)

    def best(self, fill: str) -> Policy:
        """Returns the best policy for `fill`.

        It also looks at the best of the fill below, so more filling is never predicted slower.
        """
        best, llm = self._climb(self._start(fill)), self._work.llm
        depth = self._builder.llm_only(best.extra_warm_up).pipeline.depth
        # The fills below "fine" hold every microbatch's encoder activations.
        would_grow = self._work.encoders and len(self._work.microbatches) > depth + self._window
        if fill == "none" or not self._effort or (fill == "fine" and would_grow):
            return best
        if self._work.swept_encoders:
            return best  # their turns follow from the fill, so all replicas must have one
        if fill == "fine" and self._is_large and llm.tp * llm.ep > 1 and self._work.encoders:
            return best  # lower fills leave thousands of bubbles empty, so are not worth simulating
        lower = self.best(FILLS[FILLS.index(fill) - 1])
        own, other = self._score(best), self._score(lower)
        is_faster = (own.excess, own.seconds) <= (other.excess, other.seconds)
        is_worthwhile = fill != "full" or own <= other  # its memory must buy time
        return best if is_faster and is_worthwhile else lower

    def _start(self, fill: str) -> Policy:
        """Returns the usual policy. Under a memory limit, filling is given up until it fits."""
        llm, is_zero_bubble = self._work.llm, self._request.schedule == "zero-bubble"
        warm_up = llm.pp - 1 if llm.chunks > 1 or is_zero_bubble else 0
        shares = even(self._passes) if fill == "none" else by_load(self._passes)
        if fill == "coarse":
            shares = by_llm_span(self._passes, self._builder.llm_only(warm_up))
        budget = USUAL_BUDGET if fill == "full" else 1.0 if is_zero_bubble else None
        usual = Policy(fill, shares, warm_up, activation_budget=budget)
        if usual.is_bounded and self._work.encoders:
            usual = replace(usual, window=self._window)
            if fill == "fine" and not is_zero_bubble:
                usual = replace(usual, extra_warm_up=self._least_warm_up)
        if fill == "full":
            usual = replace(
                usual,
                llm_runs_ahead=True,
                max_overrun=math.inf,
                slices=True,
                slices_passes=llm.tp * llm.ep * llm.cp > 1,
            )
        usual = replace(usual, is_zero_bubble=is_zero_bubble)

        tried = [replace(self._like, shares=shares) if self._like else usual]
        for change in self._leaner(tried[0]):
            if not self._score(tried[-1]).excess:
                break
            tried.append(replace(tried[-1], **change))
        return min(tried, key=self._score)

    def _leaner(self, policy: Policy) -> Iterator[dict[str, Any]]:
        """Yields changes that each save more memory, on top of the ones before."""
        needed = max(self._builder.llm_only(policy.extra_warm_up).needed_bytes)
        if policy.activation_budget and needed:
            budget = policy.activation_budget - 1.1 * self._score(policy).excess / needed
            yield from _each("activation_budget", max(budget, 1.0), 1.0)
        yield from ({"window": 0}, {"llm_runs_ahead": False}, {"extra_warm_up": 0})
        yield from ({"shares": even(self._passes)}, {"activation_budget": None})

    @functools.cached_property
    def _least_warm_up(self) -> int:
        """The least extra warm-up that costs the LLM no time: the paper's warm-up adjustment."""
        # A shorter warm-up puts off the moment at which later microbatches need their features.
        llm, llm_only = self._work.llm, self._builder.llm_only
        most = llm.pp - 1 if llm.chunks > 1 else 0
        allowed = llm_only(most).seconds * (1 + 1e-9)
        return bisect.bisect_left(range(most), True, key=lambda n: llm_only(n).seconds <= allowed)

    def _climb(self, best: Policy) -> Policy:
        """Takes each single change that helps, until none does or the trials run out."""
        instructions = min(_MAX_INSTRUCTIONS, _INSTRUCTIONS_PER_SECOND * self._score(best).seconds)
        trials = max(instructions // self._passes.size, 0 if self._is_large else _LEAST_TRIALS)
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

    def _changes(self, policy: Policy) -> Iterator[dict[str, Any]]:
        """Yields changes to try on a policy, the likeliest to help first."""
        llm, fill = self._work.llm, policy.fill
        if fill == "full" and self._request.schedule == "auto" and llm.pp > 1 and llm.chunks == 1:
            yield {"extra_warm_up": llm.pp - 1, "is_zero_bubble": True, "activation_budget": 1.0}
        if fill == "full" and len(self._work.microbatches) < 2 * llm.pp:
            yield {"max_overrun": 2.0}  # the chain of passes decides, so fillers must not delay it
        if fill == "full":
            yield from ({"slices": False}, {"slices_passes": False})
            yield from (*_each("activation_budget", 1.5, 1.0), {"llm_runs_ahead": False})
        if policy.is_bounded and self._work.encoders:
            yield from _each("window", 0, self._window // 2)
        if policy.is_bounded:
            yield from _each("max_overrun", math.inf, 2.0, 1.0)
            if llm.chunks > 1 and not policy.is_zero_bubble:
                yield from _each("extra_warm_up", llm.pp - 1, self._least_warm_up)
        if fill == "full":
            yield {"activation_budget": 2 * USUAL_BUDGET}
        if fill == "none" or not self._work.encoders:
            return
        if policy.is_bounded:
            yield from _each("encoder_lead", 2.0, 0.0, 8.0)
        llm_only = self._builder.llm_only(policy.extra_warm_up)
        yield from _each("shares", even(self._passes), by_llm_span(self._passes, llm_only))
        yield from ({"shares": shares} for shares in nearby(self._passes, policy.shares))

    def _score(self, policy: Policy) -> _Score:
        key = repr(policy)
        if key not in self._scores:
            timeline = dispatch(self._builder, policy)
            ends = sum(events[-1].end ** 2 for events in timeline.by_pp_rank if events)
            excess = timeline.excess(self._request.memory_limit)
            score = _Score(excess, cautious_cost(timeline), ends, round(timeline.seconds, 12))
            self._scores[key] = score
            best = self._best_by_fill.get(policy.fill)
            if best is None or score < self._scores[repr(best.policy)]:
                self._best_by_fill[policy.fill] = timeline
        return self._scores[key]


def _each(field: str, *values: object) -> list[dict[str, Any]]:
    return [{field: value} for value in values]
