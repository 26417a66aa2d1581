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
_SURELY_FITS = 0.85  # of the memory limit, by estimate
_VARIED = 8  # how many of the best are also tried with another grid for each encoder


class Infeasible(PlanError):
    """A candidate cannot run. `kind` completes the sentence "So many candidates ..."."""

    def __init__(self, message: str, kind: str = "do not fit the model") -> None:
        super().__init__(message)
        self.kind = kind


class Subject(Protocol):
    """A job or a traced model."""

    def sketch(self, candidate: Candidate) -> Sketch:
        """Returns what the estimate needs of a candidate, or raises `Infeasible`."""

    def work(self, candidate: Candidate) -> Work: ...

    def batches(self, candidate: Candidate) -> int:
        """Returns how much data a step covers, in any unit."""

    def cost(self, timeline: Timeline) -> float:
        """Returns a step's seconds, plus whatever else counts against it."""


class Finalist(NamedTuple):
    candidate: Candidate
    timeline: Timeline


@dataclass
class Ranking:
    """`finalists` come best first. `dropped` has the others by reason, each with a detail."""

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
        """Estimates `candidates`, by default all of `space`. Returns the best estimated so far."""
        ranking, started = self._ranking, time.perf_counter()
        self._estimate(list(space if candidates is None else candidates))
        self._estimate([v for c in self._by_estimate()[:_VARIED] for v in space.variations(c)])
        ranking.estimate_seconds += time.perf_counter() - started
        if not ranking.estimates:
            reasons = [detail for dropped in ranking.dropped.values() for _, detail in dropped]
            raise PlanError(reasons[0] if reasons else "No layout of the LLM fits Plan.encoder.")
        return self._by_estimate()[0]

    def shortlist(self, count: int, margin: float = math.inf) -> list[Candidate]:
        """Returns the `count` best by estimate that fit in memory and are within `margin` of the
        first. If no candidate fits, it returns the one that comes nearest."""
        first, *others = self._by_estimate()[:count]
        slowest = self._pace(first) * (1 + margin)
        return [first, *(c for c in others if not self._excess(c) and self._pace(c) <= slowest)]

    def schedule_each(
        self, candidates: Iterable[Candidate], effort: float, most: int | None = None
    ) -> list[Finalist]:
        """Schedules each candidate, and returns the `most` best in order."""
        finalists: list[Finalist] = []
        for candidate in self._progress(dict.fromkeys(candidates), "scheduling"):
            work = self._subject.work(candidate)
            finalists.append(Finalist(candidate, schedule(work, self._request, effort)))
            finalists = self._best(finalists, most)
        return finalists

    def _best(self, finalists: list[Finalist], most: int | None) -> list[Finalist]:
        return sorted(finalists, key=lambda finalist: self._score(*finalist))[:most]

    def schedule_with_fallback(
        self, candidates: Sequence[Candidate], effort: float, most: int | None = None
    ) -> list[Finalist]:
        """Like `schedule_each`, but it also tries leaner candidates if none of these fits.

        That can happen because estimates of memory are a little off.
        """
        finalists, limit = self.schedule_each(candidates, effort, most), self._request.memory_limit
        if not limit or not self._ranking.estimates or not finalists[0].timeline.excess(limit):
            return finalists
        needs = {c: estimated.least_bytes for c, estimated in self._ranking.estimates.items()}
        safe = [c for c in self._by_estimate() if needs[c] <= _SURELY_FITS * limit]
        leanest = {c.recompute: c for c in sorted(needs, key=lambda c: -needs[c])}
        leaner = {*safe[:1], *leanest.values()}
        untried = [c for c in self._by_estimate() if c in leaner.difference(candidates)]
        return self._best([*finalists, *self.schedule_each(untried, effort, most)], most)

    def ranking(self, finalists: list[Finalist]) -> Ranking:
        """Returns the result: `finalists`, and the reason why each other candidate lost."""
        ranking, chosen = self._ranking, {candidate for candidate, _ in finalists}
        dropped = defaultdict(list, ranking.dropped)
        for candidate in (c for c in self._by_estimate() if c not in chosen):
            seconds, least_bytes = ranking.estimates[candidate]
            if self._excess(candidate):
                dropped[TOO_LARGE].append((candidate, in_bytes(least_bytes)))
            else:
                dropped[SLOWER].append((candidate, f"{seconds:.4g} s by estimate"))
        return replace(ranking, finalists=finalists, dropped=dropped)

    def _estimate(self, candidates: Sequence[Candidate]) -> None:
        sketches = {}
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self._seen]
        self._seen.update(new)
        for candidate in new:
            try:
                sketches[candidate] = self._subject.sketch(candidate)
            except Infeasible as error:
                self._ranking.dropped[error.kind].append((candidate, str(error)))
        if sketches:
            with self._progress(sketches, "estimating") as bar:
                results = estimate(list(sketches.values()), self._request, self._device, bar.update)
            self._ranking.estimates.update(zip(sketches, results, strict=True))

    def _by_estimate(self) -> list[Candidate]:
        return sorted(self._ranking.estimates, key=lambda c: (self._excess(c), self._pace(c)))

    def _pace(self, candidate: Candidate) -> float:
        """Returns the estimated seconds per unit of data."""
        return self._ranking.estimates[candidate].seconds / self._subject.batches(candidate)

    def _excess(self, candidate: Candidate) -> float:
        limit = self._request.memory_limit
        return max(self._ranking.estimates[candidate].least_bytes - limit, 0) if limit else 0

    def _score(self, candidate: Candidate, timeline: Timeline) -> tuple[int, float]:
        cost = self._subject.cost(timeline) / self._subject.batches(candidate)
        return timeline.excess(self._request.memory_limit), cost

    def _progress(self, items: Iterable[Candidate], doing: str) -> "tqdm[Candidate]":
        return tqdm(items, doing, unit=" plans", disable=self._is_quiet)


def request_of(plan: Plan, capacity: int | None) -> Request:
    """Returns a plan's request. With no limit of its own, it aims to stay within `capacity`."""
    return Request(plan.fill, plan.schedule, plan.memory_limit or capacity)
