"""Makes a sharded model whole and ordinary on every rank for a while, as `generate` needs."""

from typing import Any

import torch
from torch import nn

from optimus_fx.errors import PlanError
from optimus_fx.plan import Plan
from optimus_fx.runtime.memory import free_memory
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.weights.parameters import ParameterStore
from optimus_fx.runtime.weights.sharded import Sharded
from optimus_fx.runtime.weights.standins import IS_GATHERED, StandIn, whole
from optimus_fx.storage.chunks import Chunk, InMemory
from optimus_fx.torch_private import become
from optimus_fx.words import in_bytes

Tensor = torch.Tensor


class WholeModel:
    """Collective. Swaps each parameter's piece for its whole value, until `release`."""

    def __init__(self, model: nn.Module, store: ParameterStore, world: World, plan: Plan) -> None:
        self._world = world
        self._parameters: list[Any] = list(model.parameters())
        away = [x for x in self._parameters if isinstance(x, StandIn) or x.device != world.device]

        def check() -> None:
            store.relink()
            _check_room(away, store, world, plan)

        world.agree(check)
        wholes = [whole(parameter).to(world.device) for parameter in away]
        self._gradients = [parameter.grad for parameter in self._parameters]
        self._own = [(parameter, parameter.detach()) for parameter in away]
        for parameter in self._parameters:
            parameter.grad, vars(parameter)[IS_GATHERED] = None, True
        for parameter, values in zip(away, wholes, strict=True):
            become(parameter, values)

    def release(self, keeps_changes: bool) -> None:
        """Collective if it `keeps_changes` to the weights. Gradients are as they were before."""
        changed = {at for at, pair in enumerate(self._own) if keeps_changes and _differs(*pair)}
        try:
            if keeps_changes:
                changed = changed.union(*self._world.exchange(changed, self._world.everyone))
        finally:
            self._restore(changed)

    def _restore(self, changed: set[int]) -> None:
        for at, (parameter, own) in enumerate(self._own):
            parameter.grad = None
            if at in changed and type(own) is not Sharded:
                continue  # no trace has placed it yet, so it can stay as it is
            if at in changed:
                InMemory(parameter).fill(own.cell.place.chunks(own.cell.piece))
                own.cell.note_change()
            become(parameter, own)
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
            del vars(parameter)[IS_GATHERED]


def _differs(parameter: Tensor, own: Any) -> bool:
    """Compares values, since a write through `.data`, as peft's merge makes, leaves no trace."""
    chunks = own.cell.place.chunks(own.cell.piece) if type(own) is Sharded else None
    return not all(
        torch.equal(parameter.detach()[chunk.slices], chunk.values.to(parameter.device))
        for chunk in ([Chunk.all_of(whole(own))] if chunks is None else chunks)
    )


def _check_room(parameters: list[Tensor], store: ParameterStore, world: World, plan: Plan) -> None:
    needed, free = sum(parameter.nbytes for parameter in parameters), free_memory(world.device)
    if plan.memory_limit is not None:
        free = min(free, max(plan.memory_limit - sum(x.nbytes for x in store.flats.values()), 0))
    if needed > free:
        raise PlanError(
            f"The whole model needs {in_bytes(needed)} more on each rank, and this one has "
            f"{in_bytes(free)} free{' under Plan.memory_limit' * bool(plan.memory_limit)}. Use "
            "predict, which stays sharded, or export the model and load it elsewhere."
        )
