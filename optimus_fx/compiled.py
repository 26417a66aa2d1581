"""`compile`, and the model that it returns."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.optim import Optimizer

from optimus_fx.batch import LIST_ADVICE, Batch, from_example, split
from optimus_fx.compiler import CompiledStep, check_triton
from optimus_fx.errors import CaptureError, PlanError
from optimus_fx.explanation import Explanation
from optimus_fx.plan import NO_PLAN, Plan, check_fit
from optimus_fx.report.table import table
from optimus_fx.runtime import checkpoint
from optimus_fx.runtime.engine import Engine
from optimus_fx.runtime.optimizers import watch_optimizers
from optimus_fx.runtime.parameters import IS_PIECE
from optimus_fx.runtime.world import World, join


def compile(
    model: nn.Module, plan: Plan | None = None, *, example: Batch | None = None
) -> "CompiledModel":
    """Call on every rank. The result owns `model`, whose weights become rank 0's, then shards.

    It traces at the first step, or at once given an `example` microbatch (or a list of them).
    With no `plan`, every rank is a replica if that fits in memory; if not, the planner searches.
    """
    return CompiledModel(model, NO_PLAN if plan is None else plan, join(), example)


class CompiledModel:
    """Made by `compile`. Methods that say "collective" must be called on every rank."""

    def __init__(self, model: nn.Module, plan: Plan, world: World, example: Batch | None) -> None:
        _check_agreement(model, plan, world)
        for tensor in (*model.parameters(), *model.buffers()):
            world.broadcast(tensor.detach())
        for buffer in model.buffers():
            buffer.data = buffer.data.to(world.device)
        self._plan = plan
        self._engine = Engine(model, plan, world)
        self._latest: tuple[CompiledStep, object] | None = None
        watch_optimizers(self._engine.store, world.size)
        if example is not None:
            prepared = self._engine.prepare(lambda: from_example(example, plan.microbatches), True)
            self._latest = prepared.step, prepared.module

    @property
    def dp_rank(self) -> int:
        """This rank's LLM replica. All ranks of a replica must pass the same batch."""
        return self._engine.world.rank // self._engine.promise_replica_size()

    @property
    def dp_size(self) -> int:
        return self._engine.world.size // self._engine.promise_replica_size()

    def step(self, batch: Batch) -> torch.Tensor:
        """Collective. Forward and backward; adds to `.grad`; returns all replicas' loss."""
        return self._run(batch, backward=True)

    def evaluate(self, batch: Batch) -> torch.Tensor:
        """Collective. The loss, in eval mode, with no gradients."""
        modes = {module: module.training for module in self._engine.model.modules()}
        self._engine.model.eval()
        try:
            return self._run(batch, backward=False)
        finally:
            for module, training in modes.items():
                if module.training != training:
                    module.train(training)

    @torch.inference_mode(False)  # what it allocates lasts into training
    def _run(self, batch: Batch, backward: bool) -> torch.Tensor:
        pieces = self._plan.microbatches
        try:
            prepared = self._engine.prepare(lambda: split(batch, pieces), backward)
        except CaptureError as error:
            if pieces > 1 and not isinstance(batch, list | tuple):
                error.add_note(f"If a value of the batch is not indexed by sample: {LIST_ADVICE}")
            raise
        if backward or self._latest is None:
            self._latest = prepared.step, prepared.module
        return self._engine.run(prepared)

    @torch.inference_mode(False)
    def calibrate(self, batch: Batch) -> None:
        """Collective. Times each segment in a dry run of `step(batch)`, which changes no weight or
        gradient. Later schedules and predictions use those times."""
        cut = functools.partial(split, batch, self._plan.microbatches)
        self._engine.calibrate(self._engine.prepare(cut, backward=True))
        prepared = self._engine.prepare(cut, backward=True)
        self._latest = prepared.step, prepared.module

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The model's own objects. From the first trace, each holds only this rank's piece."""
        return iter(self._engine.store.parameters.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        return iter(self._engine.store.parameters.values())

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Collective. Clips by the whole model's 2-norm, and returns that norm."""
        return self._engine.store.clip_gradients(max_norm)

    def full_state_dict(self) -> dict[str, Any]:
        """Collective. The unsharded state on rank 0, on the CPU; an empty dict on the others."""
        return checkpoint.full_state_dict(self._engine)

    def save(
        self, path: str | os.PathLike[str], optimizer: Optimizer | None = None, extra: Any = None
    ) -> None:
        """Collective. Writes the folder `path`; a save that fails leaves the previous one whole."""
        checkpoint.save(self._engine, Path(path), optimizer, extra)

    def load(self, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> Any:
        """Collective. Works under any plan, before the first step too. Returns `extra`."""
        return checkpoint.load(self._engine, Path(path), optimizer)

    @property
    def graph_module(self) -> GraphModule:
        """The graph of this rank's latest step."""
        step, module = self._traced()
        if not isinstance(module, GraphModule):  # the step made the same calls from a plain list
            module = step.graph_module(self._engine.world.rank)
            self._latest = step, module
        return module

    @property
    def encoder_cache_hit_rate(self) -> float:
        """The share of this replica's images, so far, whose frozen encoder did not have to run."""
        cache = self._engine.features
        return cache.items_served / cache.items_asked if cache and cache.items_asked else 0.0

    def table(
        self,
        rank: int | None = None,
        *,
        view: str | None = None,
        part: str | None = None,
        microbatch: int | None = None,
    ) -> str:
        """The latest step as text: a "summary", the nodes "before" or "after" the rewrite, which
        "kernels" are Triton's and why the others are not, or why each of the "traces" was made."""
        text = table(self._traced()[0], self._engine.world.rank, rank, view, part, microbatch)
        is_summary = (view or "summary", part, microbatch) == ("summary", None, None)
        cache = self._engine.features
        return f"{text}\n\n{cache}" if cache and is_summary else text

    @property
    def explanation(self) -> Explanation:
        """The latest step as `explain` gives it: its settled plan, predictions and timeline."""
        return Explanation(self._traced()[0])

    def _traced(self) -> tuple[CompiledStep, object]:
        if self._latest is None:
            raise RuntimeError("Nothing is traced yet. Call step, or pass compile an `example`.")
        return self._latest


def _check_agreement(model: nn.Module, plan: Plan, world: World) -> None:
    def describe() -> dict[str, object]:
        check_fit(plan, model, world.size)
        check_triton(plan)
        described: dict[str, object] = {f"Plan.{key}": item for key, item in vars(plan).items()}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_meta:
                raise PlanError(f"{name} is on the meta device. Load the weights, or use explain.")
            if getattr(tensor, IS_PIECE, False):
                raise PlanError(
                    f"{name} was sharded by an earlier compile. Build the model again, and give "
                    "it that one's full_state_dict()."
                )
            described[name] = tuple(tensor.shape), tensor.dtype
        return described

    first, *others = world.agree(describe)
    for rank, other in enumerate(others, start=1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise PlanError(
                    f"{key} is {first.get(key, 'missing')} on rank 0 and "
                    f"{other.get(key, 'missing')} on rank {rank}. Compile the same model and plan "
                    "on every rank."
                )
