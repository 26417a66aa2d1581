"""Ranks candidates: all by the batched estimate, and the finalists by the scheduler itself."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from tqdm import tqdm

from optimus_fx.errors import PlanError
from optimus_fx.plan import Plan
from optimus_fx.planner.candidates import Candidate, Space
from optimus_fx.planner.estimate import Estimate, estimate
from optimus_fx.planner.loads import Sketch
from optimus_fx.schedule.memory import in_bytes
from optimus_fx.schedule.search import Request, merit, schedule
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Work

TOO_LARGE = "need more memory than the limit, even with no filling"
SLOWER = "are estimated to be slower than the finalists"
_VARIED = 8


class Misfit(PlanError):
    """A candidate cannot run. `kind` completes the sentence "So many candidates ..."."""

    def __init__(self, message: str, kind: str = "do not fit the model") -> None:
        super().__init__(message)
        self.kind = kind


class Subject(Protocol):
    """A job or a traced model."""

    def sketch(self, candidate: Candidate) -> Sketch:
        """Raises `Misfit`."""

    def work(self, candidate: Candidate) -> Work: ...

    def batches(self, candidate: Candidate) -> int:
        """How much data a step covers, in any unit."""


@dataclass
class Ranking:
    """`finalists` come best first. `dropped` has the others by why, each with a detail."""

    finalists: list[tuple[Candidate, Timeline]] = field(default_factory=list)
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

    def rank(
        self,
        space: Space,
        finalists: int,
        effort: float,
        candidates: Iterable[Candidate] | None = None,
        also: Sequence[Candidate] = (),
        margin: float = 0.1,
    ) -> Ranking:
        """`candidates` default to all of `space`; `also` are finalists whatever their estimate.
        The others' estimates are within `margin` of the best one's.
        If none fits the memory limit, the finalist is the one that comes nearest."""
        ranking, started = self._ranking, time.perf_counter()
        self._estimate([*also, *(space if candidates is None else candidates)])
        self._estimate(
            [one for best in self._by_estimate()[:_VARIED] for one in space.variations(best)]
        )
        ranking.estimate_seconds = time.perf_counter() - started
        if not ranking.estimates:
            misfits = [detail for own in ranking.dropped.values() for _, detail in own]
            raise PlanError(misfits[0] if misfits else "No layout of the LLM fits Plan.encoder.")

        ordered = self._by_estimate()
        chosen = [one for one in ordered[:finalists] if not self._excess(one)] or ordered[:1]
        chosen = [one for one in chosen if self._pace(one) <= self._pace(chosen[0]) * (1 + margin)]
        chosen += [one for one in also if one in ranking.estimates and one not in chosen]
        for candidate in self._progress(chosen, "scheduling finalists"):
            timeline = schedule(self._subject.work(candidate), self._request, effort)
            ranking.finalists.append((candidate, timeline))
        ranking.finalists.sort(key=lambda finalist: self._merit(*finalist))
        for candidate in (one for one in ordered if one not in chosen):
            seconds, least_bytes = ranking.estimates[candidate]
            if self._excess(candidate):
                ranking.dropped[TOO_LARGE].append((candidate, in_bytes(least_bytes)))
            else:
                ranking.dropped[SLOWER].append((candidate, f"{seconds:.3f} s"))
        return ranking

    def _estimate(self, candidates: Sequence[Candidate]) -> None:
        sketches = {}
        new = [one for one in dict.fromkeys(candidates) if one not in self._seen]
        self._seen.update(new)
        for candidate in new:
            try:
                sketches[candidate] = self._subject.sketch(candidate)
            except Misfit as misfit:
                self._ranking.dropped[misfit.kind].append((candidate, str(misfit)))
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
        excess, cost = merit(timeline, self._request)
        return excess, cost / self._subject.batches(candidate)

    def _progress(self, items: Iterable[Candidate], doing: str) -> "tqdm[Candidate]":
        return tqdm(items, doing, unit=" plans", disable=self._is_quiet)


def request_of(plan: Plan, capacity: int | None) -> Request:
    """A plan with no limit of its own stays within the device's `capacity` where it can."""
    return Request(plan.fill, plan.schedule, plan.memory_limit or capacity)
