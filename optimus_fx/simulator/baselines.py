"""Megatron-LM as a baseline: the job's kernels in one pipeline, which nothing fills."""

import functools
from dataclasses import replace

from optimus_fx.compiler.analysis import Analysis, TracedMicrobatch
from optimus_fx.ir.grid import LLM
from optimus_fx.partitioner.layout import Part
from optimus_fx.partitioner.stages import cut_stages
from optimus_fx.planner.candidates import Candidate
from optimus_fx.schedule.work import Work
from optimus_fx.simulator.job import Job
from optimus_fx.simulator.model import traced_job
from optimus_fx.simulator.planning import JobSubject


class MegatronSubject(JobSubject):
    """The encoders' layers join the LLM's first stage or, if `is_balanced`, are cut with it."""

    def __init__(self, job: Job, is_balanced: bool, timelines: int = 1) -> None:
        assert job.plan.llm is not None
        vocab = job.llm.vocab + -job.llm.vocab % job.plan.llm.tp  # Megatron-LM pads it
        shapes = replace(job.llm, vocab=vocab), tuple(job.encoders.items())
        self._traced = traced_job(
            *shapes, job.plan.recompute == "selective", job.plan.llm.cp, chunks=1
        )
        self._apart, self._is_balanced = self._traced.microbatch(1).analysis, is_balanced
        self._chain = Analysis(self._apart.flow, dict.fromkeys(self._apart.part_of, LLM))
        super().__init__(job, timelines, job.plan.llm.cp)

    def microbatch_of(self, samples: int, is_brief: bool = False) -> TracedMicrobatch:
        return self._traced.microbatch(samples)._replace(analysis=self._chain)

    def given_parts(self, candidate: Candidate) -> dict[str, Part]:
        if self._is_balanced:
            return {}
        llm, seconds = candidate.llm, functools.partial(self.node_seconds, self._chain)
        stages = cut_stages(self._apart.flow, self._apart.part_of, LLM, llm, llm, seconds)
        return {LLM: Part(llm, dict.fromkeys(self.layers[LLM], 0) | stages)}

    def work(self, candidate: Candidate) -> Work:
        """Its selective recomputation is a checkpoint in the model, and repeats less than ours."""
        is_selective = candidate.recompute == "selective"
        return super().work(replace(candidate, recompute="none") if is_selective else candidate)
