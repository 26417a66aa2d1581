"""Ranks candidates: all by the batched estimate, and the finalists by the scheduler itself."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from tqdm import tqdm

from optimus_fx.errors import PlanError
from optimus_fx.plan import Plan
from optimus_fx.planner.candidates import Candidate, Space
from optimus_fx.planner.estimate import Estimate, estimate
from optimus_fx.planner.loads import Sketch
from optimus_fx.schedule.search import Request, schedule
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Work
from optimus_fx.words import in_bytes

TOO_LARGE = "need more memory than the limit, even with no filling"
TOO_MANY_STAGES = "have more stages than layers"
UNEVEN_HEADS = "have a tp that does not divide the heads"
SLOWER = "are slower, by estimate or by a first schedule"
CLOSE_CALL = 0.1  # an estimate that is no further behind the best may yet win
_SURELY_FITS = 0.85
_VARIED = 8


class Infeasible(PlanError):
    """A candidate cannot run. `kind` completes the sentence "So many candidates ..."."""

    def __init__(self, message: str, kind: str = "do not fit the model") -> None:
        super().__init__(message)
        self.kind = kind


class Subject(Protocol):
    """A job or a traced model."""

    def sketch(self, candidate: Candidate) -> Sketch:
        """Raises `Infeasible`."""

    def work(self, candidate: Candidate) -> Work: ...

    def batches(self, candidate: Candidate) -> int:
        """How much data a step covers, in any unit."""

    def cost(self, timeline: Timeline) -> float:
        """A step's seconds, with whatever else counts against it."""


class Finalist(NamedTuple):
    candidate: Candidate
    timeline: Timeline


@dataclass
class Ranking:
    """`finalists` come best first. `dropped` has the others by why, each with a detail."""

    finalists: list[Finalist] = field(default_factory=list)
    estimates: dict[Candidate, Estimate] = field(default_factory=dict)
    dropped: dict[str, list[tuple[Candidate, str]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    estimate_seconds: float = 0.0


class Ranker:
    def __init__(self, subject: Subject, request: Request, shows_progress: bool = False) -> None:
        self._subject, self._request, self._is_quiet = subject, request, not shows_progress
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._ranking = Ranking()
        self._seen: set[Candidate] = set()

    def estimate(self, space: Space, candidates: Iterable[Candidate] | None = None) -> Candidate:
        """Adds `candidates`, by default all of `space`. Returns the best so far."""
        ranking, started = self._ranking, time.perf_counter()
        self._estimate(list(space if candidates is None else candidates))
        self._estimate(
            [v for best in self._by_estimate()[:_VARIED] for v in space.variations(best)]
        )
        ranking.estimate_seconds += time.perf_counter() - started
        if not ranking.estimates:
            reasons = [detail for own in ranking.dropped.values() for _, detail in own]
            raise PlanError(reasons[0] if reasons else "No layout of the LLM fits Plan.encoder.")
        return self._by_estimate()[0]

    def shortlist(self, count: int, margin: float = math.inf) -> list[Candidate]:
        """The best by estimate that fit the memory limit and are within `margin` of the first.
        If none fits, the one that comes nearest."""
        first, *others = self._by_estimate()[:count]
        slowest = self._pace(first) * (1 + margin)
        return [first, *(c for c in others if not self._excess(c) and self._pace(c) <= slowest)]

    def schedule_each(
        self, candidates: Iterable[Candidate], effort: float, most: int | None = None
    ) -> list[Finalist]:
        """Schedules each, and keeps the `most` best. The best comes first."""
        finalists: list[Finalist] = []
        for candidate in self._progress(dict.fromkeys(candidates), "scheduling"):
            work = self._subject.work(candidate)
            finalists.append(Finalist(candidate, schedule(work, self._request, effort)))
            finalists = self._best(finalists, most)
        return finalists

    def _best(self, finalists: list[Finalist], most: int | None) -> list[Finalist]:
        return sorted(finalists, key=lambda finalist: self._merit(*finalist))[:most]

    def schedule_with_fallback(
        self, candidates: Sequence[Candidate], effort: float, most: int | None = None
    ) -> list[Finalist]:
        """A race. Estimates of memory are a little off, so if none fits, leaner ones join it."""
        finalists, limit = self.schedule_each(candidates, effort, most), self._request.memory_limit
        estimates = self._ranking.estimates
        if not limit or not estimates or not finalists[0].timeline.excess(limit):
            return finalists
        safe = [c for c in self._by_estimate() if estimates[c].least_bytes <= _SURELY_FITS * limit]
        largest_first = sorted(estimates, key=lambda one: -estimates[one].least_bytes)
        leaner = {*safe[:1], *{one.recompute: one for one in largest_first}.values()}
        untried = [c for c in self._by_estimate() if c in leaner.difference(candidates)]
        return self._best([*finalists, *self.schedule_each(untried, effort, most)], most)

    def ranking(self, finalists: list[Finalist]) -> Ranking:
        ranking, chosen = self._ranking, {candidate for candidate, _ in finalists}
        dropped = defaultdict(list, ranking.dropped)
        for candidate in (one for one in self._by_estimate() if one not in chosen):
            seconds, least_bytes = ranking.estimates[candidate]
            if self._excess(candidate):
                dropped[TOO_LARGE].append((candidate, in_bytes(least_bytes)))
            else:
                dropped[SLOWER].append((candidate, f"{seconds:.4g} s by estimate"))
        return replace(ranking, finalists=finalists, dropped=dropped)

    def _estimate(self, candidates: Sequence[Candidate]) -> None:
        sketches = {}
        new = [one for one in dict.fromkeys(candidates) if one not in self._seen]
        self._seen.update(new)
        for candidate in new:
            try:
                sketches[candidate] = self._subject.sketch(candidate)
            except Infeasible as error:
                self._ranking.dropped[error.kind].append((candidate, str(error)))
        if sketches:
            with self._progress(sketches, "estimating") as bar:
                found = estimate(list(sketches.values()), self._request, self._device, bar.update)
            self._ranking.estimates.update(zip(sketches, found, strict=True))

    def _by_estimate(self) -> list[Candidate]:
        return sorted(self._ranking.estimates, key=lambda one: (self._excess(one), self._pace(one)))

    def _pace(self, candidate: Candidate) -> float:
        return self._ranking.estimates[candidate].seconds / self._subject.batches(candidate)

    def _excess(self, candidate: Candidate) -> float:
        limit = self._request.memory_limit
        return max(self._ranking.estimates[candidate].least_bytes - limit, 0) if limit else 0

    def _merit(self, candidate: Candidate, timeline: Timeline) -> tuple[int, float]:
        cost = self._subject.cost(timeline) / self._subject.batches(candidate)
        return timeline.excess(self._request.memory_limit), cost

    def _progress(self, items: Iterable[Candidate], doing: str) -> "tqdm[Candidate]":
        return tqdm(items, doing, unit=" plans", disable=self._is_quiet)


def request_of(plan: Plan, capacity: int | None) -> Request:
    """A plan with no limit of its own stays within the device's `capacity` where it can."""
    return Request(plan.fill, plan.schedule, plan.memory_limit or capacity)
