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
from optimus_fx.schedule.filling import CursorBuilder, Policy, Shares
from optimus_fx.schedule.shares import by_load, by_opening, even, nearby
from optimus_fx.schedule.stage_passes import StagePasses
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Work

FILLS = ("none", "coarse", "fine", "full")

# A level's search simulates at most this many steps, and fewer for a step that is over quickly.
_MAX_INSTRUCTIONS = 280_000
_INSTRUCTIONS_PER_STEP_SECOND = 100_000
_LEAST_TRIALS = 8
USUAL_ACTIVATION_BUDGET = 2.0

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
    work: Work, request: Request, effort: float = 1.0, like: Policy | None = None
) -> Timeline:
    """The best that it finds within the memory limit. If none fits, the one that needs least.

    With no `effort`, it is the usual choice for the request, or one `like` that for other work,
    with its shares dealt anew.
    """
    with collector_paused():
        search = _Search(work, request, effort, like)
        return search.timeline(search.best(like.fill if like else request.fill))


def retime(work: Work, policy: Policy) -> Timeline:
    """The timeline of a choice that a search has made."""
    return dispatch(CursorBuilder(StagePasses(work)), policy)


def cautious_cost(timeline: Timeline) -> float:
    """The step's time, with a price on memory and on a row that has no slack."""
    work, loads = timeline.work, [0.0] * timeline.work.llm.pp
    for part, groups in timeline.passes.groups.items():
        for index, group in enumerate(groups):
            pipeline = 0 if part == LLM else timeline.policy.shares[part][index]
            for key, one in group.passes.items():
                loads[work.grids[part].pp_ranks(work.llm, key.stage)[pipeline]] += (
                    one.compute_seconds
                )
    price = (1 + _MEMORY_WEIGHT) ** math.log2(max(timeline.fullest.peak, 1))
    return round((timeline.seconds + _SLACK_WEIGHT * max(loads)) * price, 12)


class _Search:
    def __init__(self, work: Work, request: Request, effort: float, like: Policy | None) -> None:
        self._work, self._request, self._effort, self._like = work, request, effort, like
        self._passes = StagePasses(work)
        self._builder = CursorBuilder(self._passes)
        self._is_large = self._passes.size * _LEAST_TRIALS > _MAX_INSTRUCTIONS
        self._scores: dict[str, _Score] = {}
        self._kept: dict[str, Timeline] = {}

    def timeline(self, policy: Policy) -> Timeline:
        kept = self._kept.get(policy.fill)
        return kept if kept and kept.policy == policy else dispatch(self._builder, policy)

    def best(self, fill: str) -> Policy:
        """Each level also looks at the best of the one below, so it is never predicted slower."""
        best = self._climb(self._start(fill))
        depth = self._builder.llm_only(best.extra_warm_up).pipeline.depth
        # The levels below "fine" hold every microbatch's encoder activations.
        would_grow = self._work.encoders and len(self._work.microbatches) > depth + self._window
        if fill == "none" or not self._effort or (fill == "fine" and would_grow):
            return best
        if fill == "fine" and self._is_large and self._work.llm.tp > 1 and self._work.encoders:
            return best  # they leave thousands of bubbles empty, so are not worth simulating
        options = [best, self.best(FILLS[FILLS.index(fill) - 1])]
        return min(options, key=lambda one: (self._score(one).excess, self._score(one).seconds))

    def _start(self, fill: str) -> Policy:
        """The usual choice. Under a memory limit, filling is given up until it fits."""
        llm, is_zero_bubble = self._work.llm, self._request.schedule == "zero-bubble"
        extra_warm_up = llm.pp - 1 if llm.chunks > 1 or is_zero_bubble else 0
        shares = even(self._passes) if fill == "none" else by_load(self._passes)
        if fill == "coarse":
            shares = by_opening(self._passes, self._builder.llm_only(extra_warm_up))
        policy = Policy(fill, shares, extra_warm_up, is_zero_bubble=is_zero_bubble)
        if is_zero_bubble:
            policy = replace(policy, activation_budget=1.0)
        if policy.is_bounded and self._work.encoders:
            policy = replace(policy, window=self._window)
            if fill == "fine" and not is_zero_bubble:
                policy = replace(policy, extra_warm_up=self._least_extra_warm_up)
        if fill == "full":
            policy = replace(
                policy,
                activation_budget=USUAL_ACTIVATION_BUDGET,
                llm_runs_ahead=True,
                max_overrun=math.inf,
                slices=True,
            )
        if self._like:
            policy = replace(self._like, shares=shares)

        tried = [policy]
        for change in self._leaner(policy):
            if not self._score(tried[-1]).excess:
                break
            tried.append(replace(tried[-1], **change))
        return min(tried, key=self._score)

    def _leaner(self, policy: Policy) -> Iterator[dict[str, Any]]:
        needed = max(self._builder.llm_only(policy.extra_warm_up).needed_bytes)
        if policy.activation_budget and needed:
            activation_budget = policy.activation_budget - 1.1 * self._score(policy).excess / needed
            yield from (
                {"activation_budget": max(activation_budget, 1.0)},
                {"activation_budget": 1.0},
            )
        yield from (
            {"window": 0},
            {"llm_runs_ahead": False},
            {"extra_warm_up": 0},
            {"shares": even(self._passes)},
        )
        yield {"activation_budget": None}

    @property
    def _window(self) -> int:
        """A round of the LLM's pipeline, or a microbatch for each copy of an encoder."""
        llm, grids = self._work.llm, self._work.grids
        return max([2, llm.pp, *(llm.size // grids[name].size for name in self._work.encoders)])

    @functools.cached_property
    def _least_extra_warm_up(self) -> int:
        """The paper's warm-up adjustment: the shortest warm-up that costs the LLM no time, since
        that puts off the moment at which later microbatches need their features."""
        most = self._work.llm.pp - 1 if self._work.llm.chunks > 1 else 0
        allowed = self._builder.llm_only(most).seconds * (1 + 1e-9)
        return bisect.bisect_left(
            range(most),
            True,
            key=lambda extra_warm_up: self._builder.llm_only(extra_warm_up).seconds <= allowed,
        )

    def _climb(self, best: Policy) -> Policy:
        seconds = self._score(best).seconds
        trials = (
            min(_MAX_INSTRUCTIONS, _INSTRUCTIONS_PER_STEP_SECOND * seconds) // self._passes.size
        )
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

    def _changes(self, policy: Policy) -> Iterator[dict[str, Any]]:
        """The likeliest to help come first."""
        llm, fill = self._work.llm, policy.fill
        if fill == "full" and self._request.schedule == "auto" and llm.pp > 1 and llm.chunks == 1:
            yield {"extra_warm_up": llm.pp - 1, "is_zero_bubble": True, "activation_budget": 1.0}
        if fill == "full" and len(self._work.microbatches) < 2 * llm.pp:
            yield {"max_overrun": 2.0}  # the chain of passes decides, so fillers must not delay it
        if fill == "full":
            yield from (
                {"slices": False},
                {"activation_budget": 1.5},
                {"activation_budget": 1.0},
                {"llm_runs_ahead": False},
            )
        if policy.is_bounded:
            yield from ({"max_overrun": max_overrun} for max_overrun in (math.inf, 2.0, 1.0))
            if llm.chunks > 1 and not policy.is_zero_bubble:
                yield from (
                    {"extra_warm_up": extra_warm_up}
                    for extra_warm_up in (llm.pp - 1, self._least_extra_warm_up)
                )
        if fill == "full":
            yield {"activation_budget": 2 * USUAL_ACTIVATION_BUDGET}
        if fill == "none" or not self._work.encoders:
            return
        if policy.is_bounded:
            yield from ({"encoder_lead": encoder_lead} for encoder_lead in (2.0, 0.0, 8.0))
            yield {"window": 0}
        llm_only = self._builder.llm_only(policy.extra_warm_up)
        others: list[Shares] = [even(self._passes), by_opening(self._passes, llm_only)]
        yield from ({"shares": shares} for shares in others)
        yield from ({"shares": shares} for shares in nearby(self._passes, policy.shares))

    def _score(self, policy: Policy) -> _Score:
        key = repr(policy)
        if key not in self._scores:
            timeline = dispatch(self._builder, policy)
            ends = sum(pp_rank[-1].end ** 2 for pp_rank in timeline.by_pp_rank if pp_rank)
            excess = timeline.excess(self._request.memory_limit)
            score = _Score(excess, cautious_cost(timeline), ends, round(timeline.seconds, 12))
            self._scores[key] = score
            kept = self._kept.get(policy.fill)
            if kept is None or score < self._scores[repr(kept.policy)]:
                self._kept[policy.fill] = timeline
        return self._scores[key]
