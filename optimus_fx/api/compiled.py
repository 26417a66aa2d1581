"""`compile`, and the model that it returns."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import nn
from torch.fx import GraphModule
from torch.optim import Optimizer

from optimus_fx.api.explanation import Explanation
from optimus_fx.api.profile import Profile
from optimus_fx.capture.batch import LIST_ADVICE, Batch, from_example, split
from optimus_fx.capture.objective import Loss
from optimus_fx.capture.outputs import ALL_OUTPUTS
from optimus_fx.capture.precision import computing_in
from optimus_fx.checkpoint import exporting, loading
from optimus_fx.checkpoint.saving import Save
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.cost.model import Timings
from optimus_fx.cost.timings_file import read_timings
from optimus_fx.errors import CaptureError, PlanError
from optimus_fx.ir.graphs import aten
from optimus_fx.plan import NO_PLAN, Plan
from optimus_fx.report.table import table
from optimus_fx.runtime.engine import Engine
from optimus_fx.runtime.execution import Prepared
from optimus_fx.runtime.ranks.exchanges import TIMEOUT_SECONDS
from optimus_fx.runtime.ranks.launch import join
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.records import Mode
from optimus_fx.runtime.results import pooled_scalars, shared_predictions
from optimus_fx.runtime.start import agree_on_objective, take_weights
from optimus_fx.runtime.weights.optimizers import watch_optimizers
from optimus_fx.runtime.weights.places import check_same_tensors
from optimus_fx.runtime.weights.sharded import Sharded
from optimus_fx.runtime.weights.state_dicts import watch_state_dicts
from optimus_fx.runtime.weights.wholes import WholeModel
from optimus_fx.storage.pretrained import Weights

P = ParamSpec("P")
R = TypeVar("R")

_LONGEST_TIMEOUT = 1e9
_DRY = Mode(backward=True, is_dry=True)


def compile(
    model: nn.Module,
    plan: Plan | None = None,
    *,
    loss: Loss | None = None,
    example: Batch | None = None,
    weights: Weights | None = None,
    profile: str | os.PathLike[str] | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> "CompiledModel":
    """Call on every rank. The result owns `model`, whose weights become rank 0's, then shards.

    `loss(model, microbatch)` takes the place of `model(**microbatch)`. It returns the loss, or a
    dict with "loss" and further scalars, which become `CompiledModel.metrics`.
    It traces at the first step, or at once given an `example` microbatch (or a list of them).
    With no `plan`, every rank is a replica if that fits in memory; if not, the planner searches.
    Given `weights`, a safetensors folder or a hub name, `model` may be on the meta device.
    `profile` is a file from `Profile.save`. A rank waits `timeout` seconds for another.
    """
    if not isinstance(timeout, int | float) or not 0 < timeout < _LONGEST_TIMEOUT:
        raise PlanError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    plan = NO_PLAN if plan is None else plan
    return CompiledModel(model, plan, join(timeout), example, weights, profile, timeout, loss)


def _collective(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    @functools.wraps(method)
    def call(self: "CompiledModel", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self._calling(method.__name__):
            return method(self, *args, **kwargs)

    return call


def _checked_names(names: Sequence[str] | None) -> tuple[str, ...]:
    if names is None:
        return ALL_OUTPUTS
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, list | tuple) or {type(name) for name in listed} != {str}:
        raise PlanError(f'predict takes names of outputs, such as ["logits"], not {names!r}.')
    return tuple(dict.fromkeys(listed))


class CompiledModel:
    """Made by `compile`. Methods that say "collective" must be called on every rank."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        world: World,
        example: Batch | None,
        weights: Weights | None = None,
        profile: str | os.PathLike[str] | None = None,
        timeout: float = TIMEOUT_SECONDS,
        loss: Loss | None = None,
    ) -> None:
        self._plan, self._timeout = plan, timeout
        self._latest: CompiledStep | None = None
        self._save: Save | None = None
        self._wholes: WholeModel | None = None
        self._metrics: dict[str, torch.Tensor] = {}
        with world.collective("compile", timeout):
            objective = agree_on_objective(model, loss, plan, world)
            timings = world.agree(
                lambda: profile and not world.rank and read_timings(Path(profile))
            )[0]
            self._engine = Engine(objective, plan, world)
            self._sources = take_weights(objective, self._engine.store, world, weights)
            watch_optimizers()
            watch_state_dicts(objective)
            if isinstance(timings, Timings):
                self._engine.use_timings(timings)
            if example is not None:
                cut = functools.partial(from_example, example, plan.microbatches)
                self._latest = self._engine.prepare(cut, _DRY).step

    @property
    def dp_rank(self) -> int:
        """This rank's LLM replica. All ranks of a replica must pass the same batch."""
        return self._engine.world.rank // self._engine.promise_replica_size()

    @property
    def dp_size(self) -> int:
        return self._engine.world.size // self._engine.promise_replica_size()

    @_collective
    def step(self, batch: Batch, *, profile: bool = False) -> torch.Tensor:
        """Collective. Forward and backward; adds to `.grad`; returns all replicas' loss.

        With `profile`, it times the step and probes the links, for `CompiledModel.profile`.
        """
        return self._run(batch, Mode(backward=True, profile=profile))

    @_collective
    def evaluate(self, batch: Batch) -> torch.Tensor:
        """Collective. The loss, in eval mode, with no gradients."""
        with self._engine.objective.evaluating():
            return self._run(batch, Mode(backward=False))

    @property
    def metrics(self) -> dict[str, float]:
        """The scalars that came beside the latest `step`'s or `evaluate`'s loss, pooled as its
        terms are. Reading them waits for the device."""
        return {name: metric.item() for name, metric in self._metrics.items()}

    @_collective
    def predict(self, batch: Batch, names: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """Collective. Runs the model in eval mode. For each of this replica's microbatches, returns
        a dict of the outputs with these `names`, or else of all that are tensors."""
        engine = self._engine
        predicted = engine.world.agree(lambda: _checked_names(names))[engine.world.rank]
        with engine.objective.evaluating():
            prepared = self._prepare(batch, Mode(backward=False, predicted=predicted))
            results = engine.run(prepared)
        self._latest = self._latest or prepared.step
        return shared_predictions(engine.world, engine.replica, prepared, results)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        """Collective. Inside it the model is whole and ordinary on every rank, for `generate`."""
        engine = self._engine
        with self._calling("gathered"):
            self._wholes = WholeModel(engine.objective, engine.store, engine.world, self._plan)
        wholes, has_ended_well = self._wholes, False
        try:
            with computing_in(self._plan.dtype, engine.world.device):
                yield engine.model
            has_ended_well = True
        finally:
            self._wholes = None
            with self._calling("the end of gathered"):
                wholes.release(keeps_changes=has_ended_well)

    @contextlib.contextmanager
    def _calling(self, name: str) -> Iterator[None]:
        if self._wholes is not None:
            raise PlanError(f"{name} cannot be called inside `with compiled.gathered()`.")
        # Tensors allocated here are later used in training.
        with self._engine.world.collective(name, self._timeout), torch.inference_mode(False):
            yield

    def _run(self, batch: Batch, mode: Mode) -> torch.Tensor:
        engine, prepared = self._engine, self._prepare(batch, mode)
        if mode.backward or self._latest is None:
            self._latest = prepared.step
        loss, self._metrics = pooled_scalars(engine.world, prepared, engine.run(prepared))
        return loss

    def _prepare(self, batch: Batch, mode: Mode) -> Prepared:
        pieces, size = self._plan.microbatches, self._plan.microbatch_size
        cut, uncut = functools.partial(split, batch, pieces, size), lambda: split(batch, 1)
        try:
            return self._engine.prepare(cut, mode, uncut)
        except CaptureError as error:
            if (pieces > 1 or size) and not isinstance(batch, list | tuple):
                error.add_note(f"If a value of the batch is not indexed by sample: {LIST_ADVICE}")
            raise

    @_collective
    def calibrate(self, batch: Batch) -> None:
        """Collective. Times each segment in a dry run of `step(batch)`, which changes no weight or
        gradient. Later schedules and predictions use those times."""
        self._engine.calibrate(self._prepare(batch, _DRY))
        self._latest = self._prepare(batch, _DRY).step

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yields the model's parameters. They keep their shapes, but a rank holds only a shard."""
        return self._engine.model.named_parameters()

    def parameters(self) -> Iterator[nn.Parameter]:
        return self._engine.model.parameters()

    @_collective
    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Collective. Clips by the whole model's 2-norm, and returns that norm."""
        world = self._engine.world
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        if not any(type(gradient) is Sharded for gradient in gradients):  # their norm does this
            check_same_tensors(world, [])
        # Unlike PyTorch's own clipping, it does not round each norm to a narrow type.
        types = (gradient.dtype for gradient in gradients)
        wide = functools.reduce(torch.promote_types, types, torch.float32)
        norms = aten._foreach_norm.Scalar(gradients, 2, dtype=wide) if gradients else []
        norm = torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return norm.to(world.device, torch.get_default_dtype())

    @_collective
    def full_state_dict(self) -> dict[str, Any]:
        """Collective. The unsharded state on rank 0, on the CPU; an empty dict on the others."""
        return exporting.full_state_dict(self._engine)

    @_collective
    def export(
        self, folder: str | os.PathLike[str], *, module: str = "", merge: bool = False
    ) -> None:
        """Collective. Writes what `from_pretrained` needs of the model, or of the `module` at a
        path. For a peft model that is the adapter, unless it is to `merge` it into the weights."""
        exporting.export(self._engine, Path(folder), module, merge, self._sources)

    @_collective
    def save(
        self,
        path: str | os.PathLike[str],
        optimizer: Optimizer | None = None,
        extra: Any = None,
        *,
        background: bool = False,
    ) -> None:
        """Collective. Writes the folder `path`; a save that fails leaves the previous one whole.

        In the `background`, it returns once each rank has copied its share to host memory.
        """
        self._finish_save()
        self._save = Save(self._engine, Path(path), optimizer, extra, background)
        if not background:
            self._finish_save()

    @_collective
    def wait_for_save(self) -> None:
        """Collective. Returns once a background save is complete, or raises why it failed."""
        self._finish_save()

    def _finish_save(self) -> None:
        save, self._save = self._save, None
        if save is not None:
            save.finish()

    @_collective
    def load(self, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> Any:
        """Collective. Works under any plan, before the first step too. Returns `extra`."""
        self._finish_save()
        return loading.load(self._engine, Path(path), optimizer)

    @property
    def profile(self) -> Profile:
        """The measurements of the latest `step(batch, profile=True)`."""
        if self._engine.measured is None:
            raise RuntimeError("No step has been profiled. Call step(batch, profile=True).")
        return Profile(self._engine.measured, self._engine.world.rank)

    @property
    def graph_module(self) -> GraphModule:
        """The graph of this rank's latest step."""
        return self._traced().graph(self._engine.world.rank).graph_module

    @property
    def encoder_cache_hit_rate(self) -> float:
        """The share of this replica's images, so far, whose frozen encoder did not have to run."""
        cache = self._engine.features
        return cache.hit_rate if cache else 0.0

    def table(
        self,
        rank: int | None = None,
        *,
        view: str | None = None,
        part: str | None = None,
        microbatch: int | None = None,
    ) -> str:
        """The latest step as text: a "summary", the nodes "before" or "after" the rewrite, which
        "kernels" are Triton's and why the others are not, why each of the "traces" was made, or
        how many tokens this rank's "experts" took."""
        asked = rank, view, part, microbatch
        text = table(self._traced(), self._engine.world.rank, *asked, loads=self._engine.loads)
        is_summary = (view or "summary", part, microbatch) == ("summary", None, None)
        cache = self._engine.features
        return f"{text}\n\n{cache}" if cache and is_summary else text

    @property
    def explanation(self) -> Explanation:
        """The latest step as `explain` gives it: its settled plan, predictions and timeline."""
        return Explanation(self._traced())

    def _traced(self) -> CompiledStep:
        if self._latest is None:
            raise RuntimeError("Nothing is traced yet. Call step, or pass compile an `example`.")
        return self._latest
