"""Watches the user's optimizers, which see pieces of parameters and not the whole."""

import logging
import weakref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from optimus_fx.errors import PlanError
from optimus_fx.runtime.weights.elementwise import is_elementwise
from optimus_fx.runtime.weights.parameters import ParameterStore
from optimus_fx.storage.chunks import InMemory, Stored

logger = logging.getLogger("optimus_fx")


def watch_optimizers(store: ParameterStore, world_size: int) -> None:
    """Check each optimizer step for as long as `store` lives."""
    reference = weakref.ref(store)
    accepted: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def before_step(optimizer: Optimizer, *_: object) -> None:
        if (live := reference()) is not None and (own := names_in(optimizer, live)):
            if world_size > 1 and optimizer not in accepted:
                _check_elementwise(optimizer, next(iter(own.values())).device)
                accepted.add(optimizer)
            shard_state(optimizer, live)

    weakref.finalize(store, register_optimizer_step_pre_hook(before_step).remove)


def _check_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        verdict = is_elementwise(optimizer, device)
    name = type(optimizer).__name__
    if verdict is None:
        logger.warning(
            "Cannot tell whether %s is elementwise. Each rank holds flat pieces of the weights, so "
            "if it uses their shapes or norms, its updates are wrong.",
            name,
        )
    elif not verdict:
        raise PlanError(
            f"{name} needs whole matrices, but each rank holds pieces of them. Use an elementwise "
            "optimizer, such as AdamW or SGD, or one rank."
        )


def names_in(optimizer: Optimizer, store: ParameterStore) -> dict[str, torch.Tensor]:
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return {name: parameter for name, parameter in store.parameters.items() if id(parameter) in own}


def shard_state(optimizer: Optimizer, store: ParameterStore) -> None:
    """Cut down state that was made or loaded while its parameter was still whole, or unread."""
    for name, parameter in store.parameters.items():
        state = optimizer.state.get(parameter, {}) if name not in store.unread else {}
        for key, item in state.items():
            if isinstance(item, Stored):
                piece = store.piece_of(name, item)
                state[key] = piece.to(parameter.dtype) if piece.is_floating_point() else piece
            elif is_per_element(store, name, key, item) and item.shape == store.shapes[name]:
                piece = (
                    item if item.shape == parameter.shape else store.piece_of(name, InMemory(item))
                )
                state[key] = piece.to(parameter.device)
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") or group.get("capturable") else ():
            state = optimizer.state.get(parameter, {})
            if torch.is_tensor(state.get("step")) and state["step"].device != parameter.device:
                state["step"] = state["step"].to(parameter.device)


def is_per_element(store: ParameterStore, name: str, key: str, item: object) -> bool:
    """The named ones are counters, which a scalar parameter's state would otherwise resemble."""
    if not isinstance(item, torch.Tensor | Stored) or key in ("step", "mu_product", "eta", "mu"):
        return False
    return item.shape in (store.shapes[name], store.parameters[name].shape)
