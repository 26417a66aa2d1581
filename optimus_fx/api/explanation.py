"""`explain`: the graphs and tables of any world size, in one process, with nothing launched."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from optimus_fx.capture.batch import Batch, from_example
from optimus_fx.capture.objective import Loss, Objective
from optimus_fx.compiler.compiler import Compiler
from optimus_fx.compiler.lowering import check_triton
from optimus_fx.compiler.peers import SingleProcess
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.cost.hardware import cluster_named
from optimus_fx.plan import NO_PLAN, Parallel, Plan, check_fit, divisors, require_count
from optimus_fx.planner.candidates import Candidate
from optimus_fx.report.table import check_index, table
from optimus_fx.report.timelines import before_and_after, export


def explain(
    model: nn.Module,
    plan: Plan | None,
    example: Batch,
    world_size: int | None = None,
    *,
    gpu: str | None = None,
    loss: Loss | None = None,
) -> "Explanation":
    """Compiles a step of `plan.microbatches` copies of `example`, or of a list of microbatches.

    `model` stays as it is, and may be on the meta device. `world_size` defaults to the LLM's ranks.
    `gpu`, such as "h100-80gb", predicts for those GPUs in place of this machine's device.
    `loss` is as for `compile`.
    """
    plan = NO_PLAN if plan is None else plan
    if world_size is None:
        world_size = (getattr(plan, "llm", None) or Parallel()).least_ranks
    require_count("world_size", world_size)
    check_fit(plan, model, world_size)
    check_triton(plan)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    cluster = None if gpu is None else cluster_named(gpu, world_size)
    compiler = Compiler(Objective(model, loss), plan, device, world_size, False, cluster)
    peers = SingleProcess()
    microbatches = from_example(example, plan.microbatches)

    def records() -> list[Any]:
        with compiler.host.recording(backward=True, is_dry=True) as record:
            made = {id(x): record(x, 0, True) for x in dict.fromkeys(microbatches)}
        return [made[id(x)] for x in microbatches]

    if plan.llm is None:
        compiler.choose_llm(records, divisors(world_size), peers)
    traced = compiler.trace(records())
    traced = [traced[index] for index in compiler.running_order(traced)]
    while (layout := compiler.grown_layout(traced, peers)) is not None:
        compiler.use_layout(layout)
    synced = compiler.layout.buckets_with(traced[0].analysis.trace.trainable)
    return Explanation(compiler.compile_step(traced, True, synced, None, peers))


class Explanation:
    """Made by `explain`, or `CompiledModel.explanation`. Printing it gives the summary."""

    def __init__(self, step: CompiledStep) -> None:
        self._step = step

    @property
    def step_seconds(self) -> float:
        """The predicted step time."""
        return self._step.timeline.seconds

    @property
    def peak_memory_bytes(self) -> int:
        """The predicted peak of the fullest rank."""
        return self._step.timeline.fullest.peak

    @property
    def plan(self) -> Plan:
        """The plan, with the planner's choices filled in."""
        layout = self._step.layout
        encoders = tuple((name, layout.parts[name].grid) for name in layout.encoders)
        candidate = Candidate(layout.llm, encoders, layout.recompute)
        plan = candidate.settle(self._step.plan, layout.world_size)
        return replace(plan, schedule=self._step.timeline.schedule)

    def export_timeline(self, path: str | os.PathLike[str]) -> None:
        """Writes the step before and after bubble filling, as a Perfetto trace (.json) or a picture
        (.png, .svg or .pdf)."""
        export(before_and_after(self._step.timeline, self._step.plan.fill), Path(path))

    @functools.cached_property
    def graph_module(self) -> GraphModule:
        """Rank 0's graph."""
        return self.graph_module_of(0)

    def graph_module_of(self, rank: int) -> GraphModule:
        check_index("rank", rank, self._step.layout.world_size)
        return self._step.graph(rank).graph_module

    def table(
        self,
        rank: int | None = None,
        *,
        view: str | None = None,
        part: str | None = None,
        microbatch: int | None = None,
    ) -> str:
        """As `CompiledModel.table`."""
        return table(self._step, 0, rank, view, part, microbatch)

    def __repr__(self) -> str:
        return self.table()
