"""Presents a job to the planner."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from optimus_fx.compiler.analysis import TracedMicrobatch
from optimus_fx.compiler.lowering import Target
from optimus_fx.compiler.subject import ModelSubject, Subjects
from optimus_fx.compiler.workload import OPTIMIZER_COPIES
from optimus_fx.cost.hardware import Cluster
from optimus_fx.cost.model import CostModel
from optimus_fx.errors import PlanError
from optimus_fx.ir.grid import Grid
from optimus_fx.partitioner.layout import Layout
from optimus_fx.plan import divisors
from optimus_fx.planner.candidates import Candidate, Space
from optimus_fx.planner.loads import Sketch
from optimus_fx.planner.ranking import (
    Ranker,
    Ranking,
    request_of,
)
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Work
from optimus_fx.simulator.job import Job
from optimus_fx.simulator.limits import check_candidate, check_space
from optimus_fx.simulator.model import chunks_of, traced_job

# What `plan` searches, with the value that leaves each field of a plan open.
SEARCHED = {"llm": None, "encoder": None, "chunks": None, "schedule": "auto", "recompute": "auto"}
_LARGEST_MICROBATCH = 16
_LEAST_CP_TOKENS = 4096  # of a sample, for each rank
_TRIED_PER_FINALIST = 3
_AS_JOBS_RUN: dict[str, Any] = {"kernels": "aten", "encoder_cache": None}
# A rank zeroes all its gradients, and moves 38 bytes for each float32 weight that it optimizes.
_UPDATE_PASSES = 38 / 4


def space_of(job: Job, microbatches: Collection[int] = ()) -> Space:
    """Returns the candidates that the job's plan allows."""
    asked = job.plan.encoder
    encoders = {n: asked.get(n) if isinstance(asked, Mapping) else asked for n in job.encoders}
    has_scores = any(part.attention == "unfused" for part in job.parts.values())
    return Space(
        job.plan,
        job.cluster.gpus,
        job.llm.layers,
        encoders,
        job.cluster.gpus_per_server,
        widest=job.cluster.gpus_per_server,
        microbatches=sorted(microbatches or [job.microbatch]),
        recomputes=("none", "selective", "full") if has_scores else ("none", "full"),
        eps=divisors(max(job.llm.experts, 1)),
        cps=[
            1 << power for power in range(max(job.llm.tokens // _LEAST_CP_TOKENS, 1).bit_length())
        ],
    )


def open_space(job: Job, keep: Collection[str]) -> Space:
    """Returns the candidates that `plan` searches, with the fields in `keep` fixed."""
    opened = {name: value for name, value in SEARCHED.items() if name not in keep}
    if "chunks" in keep and job.plan.chunks is None:
        opened["chunks"] = 1  # type: ignore[assignment]
    sizes = [
        size
        for size in divisors(job.batch)
        if size <= _LARGEST_MICROBATCH and size.bit_count() == 1
    ]
    return space_of(
        job.with_plan(**opened), () if "microbatch" in keep else {*sizes, job.microbatch}
    )


def plan_job(job: Job, keep: Collection[str], count: int, shows_progress: bool) -> Ranking:
    """Ranks the best `count` candidates and the job's plan. Estimates are a few percent off, so
    several times as many get a quick schedule first."""
    check_space(job, space := open_space(job, keep), timelines=count + 1)
    subject = subjects_of(job.with_plan(memory_limit=job.memory_aim), timelines=count + 1)
    ranker = Ranker(subject, request_of(space.plan, job.memory_aim), shows_progress)
    given = []
    with contextlib.suppress(PlanError):  # the search may yet find one that runs
        given = [ranker.estimate(space_of(job))] if job.plan.llm else []
    ranker.estimate(space)
    shortlist = ranker.shortlist(_TRIED_PER_FINALIST * count)
    best = [candidate for candidate, _ in ranker.schedule_with_fallback(shortlist, 0.0, count)]
    return ranker.ranking(ranker.schedule_each([*best, *given], effort=1.0))


def settled(job: Job, candidate: Candidate) -> Job:
    plan = candidate.settle(job.plan, job.cluster.gpus)
    plan = replace(
        plan,
        microbatches=job.batch
        * candidate.llm.replica_size
        // job.cluster.gpus
        // candidate.microbatch,
        microbatch_size=candidate.microbatch,
    )
    return replace(job, plan=plan, microbatch=candidate.microbatch)


def subjects_of(job: Job, timelines: int = 1) -> Subjects:
    return Subjects(functools.partial(JobSubject, job, timelines))


class JobSubject(ModelSubject):
    """Lowers and costs a job's model with the compiler. It refuses a candidate if the search and
    this many further `timelines` would not fit in the host's memory."""

    def __init__(self, job: Job, timelines: int = 1, cp: int = 1) -> None:
        self._job, self._timelines, self._cp = job, timelines, cp
        self._microbatch = functools.cache(self.microbatch_of)
        plan = replace(job.plan, **_AS_JOBS_RUN)
        target = Target(plan, torch.device("cuda"), job.cluster, is_frugal=plan.is_frugal)
        layout, costs = Layout(job.cluster.gpus, Grid()), CostModel(job.cluster.hardware())
        super().__init__(layout, [self._microbatch(job.microbatch)], target, costs)

    def microbatch_of(self, samples: int, is_brief: bool = False) -> TracedMicrobatch:
        job = self._job
        chunks = chunks_of(job.llm, job.microbatch, self._cp)  # so that all sizes share a trace
        traced = traced_job(job.llm, tuple(job.encoders.items()), False, self._cp, chunks)
        return traced.microbatch(samples, is_brief)

    def step_of(self, candidate: Candidate) -> Sequence[TracedMicrobatch]:
        count = check_candidate(self._job, candidate, self._timelines)
        return [self._microbatch(candidate.microbatch)] * count

    def typical_of(self, candidate: Candidate) -> TracedMicrobatch:
        return self._microbatch(candidate.microbatch, True)

    def widths_with(self, part: str, candidate: Candidate) -> dict[str, int]:
        """A job's search comes to every degree of every part, so this takes fewest lowerings."""
        return dict.fromkeys(candidate.grids, candidate.grids[part].tp)

    def batches(self, candidate: Candidate) -> int:
        return 1  # every candidate takes the job's batch

    def cost(self, timeline: Timeline) -> float:
        return timeline.seconds

    def sketch(self, candidate: Candidate) -> Sketch:
        cluster, llm = self._job.cluster, candidate.llm
        passes = 1 / max(llm.fsdp * llm.cp, 1) + _UPDATE_PASSES * llm.size / cluster.gpus
        return replace(super().sketch(candidate), update_pace=passes / cluster.memory_bandwidth)

    def work(self, candidate: Candidate) -> Work:
        return with_update(super().work(candidate), self._job.cluster)


def with_update(work: Work, cluster: Cluster) -> Work:
    """Adds the time of the optimizer's update, which is no part of a compiled step."""
    moved = (
        sum(nbytes for name, nbytes in held.items() if name.endswith("gradients"))
        + _UPDATE_PASSES * held.get("optimizer state", 0) / OPTIMIZER_COPIES
        for held in work.resident
    )
    return replace(work, update_seconds=cluster.hardware().kernel_seconds(0, max(moved)))
