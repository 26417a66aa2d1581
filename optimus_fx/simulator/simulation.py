"""Simulates a job, as this project or one of its baselines would run it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from optimus_fx.compiler.subject import Subjects
from optimus_fx.ir.grid import LLM, Grid
from optimus_fx.planner.candidates import Candidate, parallel_of
from optimus_fx.planner.ranking import CLOSE_CALL, Ranker, request_of
from optimus_fx.schedule.bound import lower_bound
from optimus_fx.schedule.bubbles import encoder_in_bubbles
from optimus_fx.schedule.memory import check_memory
from optimus_fx.schedule.search import Request, schedule
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Operation, Work
from optimus_fx.simulator.baselines import MegatronSubject
from optimus_fx.simulator.job import Job
from optimus_fx.simulator.limits import check_space
from optimus_fx.simulator.planning import settled, space_of, subjects_of, with_update

SYSTEMS = ("optimus", "megatron", "megatron-balanced")
_FINALISTS = 2
_FEW_INSTRUCTIONS = 50_000
_DRAWING = 10  # drawing takes as much memory as this many timelines


@dataclass(frozen=True)
class Simulation:
    """A simulated step. `job` has the planner's choices filled in."""

    job: Job
    system: str
    candidate: Candidate
    timeline: Timeline
    scheduling_seconds: float

    @property
    def encoder_hidden(self) -> float:
        """The share of the encoders' compute that does not make the step longer than that of the
        LLM alone, unfilled."""
        if not self.job.encoders:
            return 0.0
        is_ours = self.system == "optimus"
        work = self.timeline.work if is_ours else subjects_of(self.job).work(self.candidate)
        kernels = (x for x in work.microbatches[0] if x.part != LLM and not x.is_collective)
        rank_seconds = sum(kernel.seconds * work.grids[kernel.part].tp for kernel in kernels)
        mean = rank_seconds * len(work.microbatches) / work.llm.size
        alone = schedule(with_update(_without_encoders(work), self.job.cluster), Request("none"))
        return min(max(1 - (self.timeline.seconds - alone.seconds) / mean, 0.0), 1.0)

    def figures(self) -> dict[str, Any]:
        timeline, llm = self.timeline, self.candidate.llm
        gpus, has_experts = self.job.cluster.gpus, bool(self.job.llm.experts)

        def degrees(grid: Grid, *axes: str) -> dict[str, Any]:
            """Gives these axes, and `cp` and `fsdp` where they are used."""
            given = vars(parallel_of(grid, llm, gpus))
            axes += ("cp",) * (grid.cp > 1) + ("fsdp",) * bool(grid.fsdp)
            return {axis: given[axis] for axis in axes}

        encoders = ((name, x) for name, x in timeline.work.grids.items() if name != LLM)
        return {
            "system": self.system,
            "step_seconds": timeline.seconds,
            "lower_bound_seconds": lower_bound(timeline.passes),
            "encoder_hidden": self.encoder_hidden,
            "encoder_in_bubbles": encoder_in_bubbles(timeline),
            "peak_memory_bytes": timeline.fullest.peak,
            "peak_memory": timeline.fullest.at_peak,
            "peak_encoder_activation_bytes": max(rank.encoder_peak for rank in timeline.memory),
            "fits": timeline.fullest.peak <= self.job.memory_limit,
            "mfu": self.job.mfu(timeline.seconds),
            "scheduling_seconds": self.scheduling_seconds,
            "plan": {
                "llm": degrees(llm, "dp", "pp", "tp", *["ep"] * has_experts),
                "encoder": {name: degrees(grid, "pp", "tp") for name, grid in encoders},
                "microbatch": self.job.microbatch,
                "microbatches": len(timeline.work.microbatches),
                "schedule": timeline.schedule,
                "chunks": llm.chunks,
                "recompute": self.candidate.recompute,
                "fill": self.job.plan.fill if self.system == "optimus" else "none",
            },
        }


def simulate(job: Job, system: str = "optimus", is_drawn: bool = False) -> Simulation:
    started, timelines = time.perf_counter(), _DRAWING if is_drawn else 1
    is_ours = system == "optimus"
    candidate, timeline = (
        _as_optimus(job, timelines) if is_ours else _as_megatron(job, system, timelines)
    )
    seconds = time.perf_counter() - started
    check_memory(timeline, job.plan.memory_limit)
    return Simulation(settled(job, candidate), system, candidate, timeline, seconds)


def _as_optimus(job: Job, timelines: int) -> tuple[Candidate, Timeline]:
    check_space(job, space_of(job), timelines)
    subject = subjects_of(job, timelines)
    ranker = Ranker(subject, request_of(job.plan, job.cluster.memory))
    finalists = ranker.schedule_each([_best(job, subject)], effort=1.0)
    first = finalists[0]
    # Where the fill levels are close, the layout that suits "fine" may be the better one.
    is_close = first.candidate.llm.tp == 1 or first.timeline.passes.size < _FEW_INSTRUCTIONS
    if job.plan.fill == "full" and is_close:
        other = _best(job.with_plan(fill="fine"), subject)
        finalists += ranker.schedule_each({other} - {first.candidate}, effort=1.0)
    return min(finalists, key=lambda finalist: _merit(job, finalist.timeline))


def _merit(job: Job, timeline: Timeline) -> tuple[int, float]:
    return timeline.excess(job.memory_limit), timeline.seconds


def _best(job: Job, subject: Subjects) -> Candidate:
    """Returns the best candidate that the job's plan allows."""
    space = space_of(job)
    if len(candidates := list(space)) == 1:
        return candidates[0]
    ranker = Ranker(subject, request_of(job.plan, job.cluster.memory))
    ranker.estimate(space)
    shortlist = ranker.shortlist(_FINALISTS, CLOSE_CALL)
    return ranker.schedule_with_fallback(shortlist, 0.0, most=1)[0].candidate


def _as_megatron(job: Job, system: str, timelines: int) -> tuple[Candidate, Timeline]:
    """A baseline takes the job's LLM layout, and its own best chunks if those are open. Its
    encoders share the LLM's TP, and it has no zero-bubble schedule."""
    if job.plan.llm is None or job.plan.recompute == "auto":
        check_space(job, space_of(job), timelines)
        chosen = settled(job, _best(job, subjects_of(job, timelines))).plan
        job = job.with_plan(llm=chosen.llm, recompute=chosen.recompute)
    assert job.plan.llm is not None
    job = job.with_plan(encoder=replace(job.plan.llm, dp=None, pp=1, ep=1, cp=1))
    check_space(job, space_of(job), timelines)
    subject = MegatronSubject(job, system == "megatron-balanced", timelines)
    options = ((x, schedule(subject.work(x), Request("none"))) for x in space_of(job))
    return min(options, key=lambda option: _merit(job, option[1]))


def _without_encoder_bytes(held: Mapping[str, int]) -> dict[str, int]:
    return {name: nbytes for name, nbytes in held.items() if not name.startswith("encoder")}


def _without_encoders(work: Work) -> Work:
    operations = work.microbatches[0]
    kept = [index for index, operation in enumerate(operations) if operation.part == LLM]
    moved_to = {old: new for new, old in enumerate(kept)}

    def renumbered(operation: Operation) -> Operation:
        inputs = (x for x in operation.inputs if x.producer in moved_to)
        return replace(
            operation, inputs=tuple(replace(x, producer=moved_to[x.producer]) for x in inputs)
        )

    microbatch = tuple(renumbered(operations[index]) for index in kept)
    return replace(
        work,
        grids={LLM: work.llm},
        resident=tuple(map(_without_encoder_bytes, work.resident)),
        sweeps={key: sweep for key, sweep in work.sweeps.items() if key.part == LLM},
        microbatches=(microbatch,) * len(work.microbatches),
        gathers=tuple(sync for sync in work.gathers if sync.part == LLM),
        reductions=tuple(sync for sync in work.reductions if sync.part == LLM),
    )
