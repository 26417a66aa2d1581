"""Watches the user's optimizers. An elementwise one steps on this rank's plain pieces, which is
quick. One that needs whole matrices has the ranks share them out. Any other steps on the sharded
tensors, which gather what it needs."""

import functools
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from optimus_fx.errors import PlanError
from optimus_fx.ir.graphs import aten
from optimus_fx.runtime.weights.elementwise import is_elementwise, is_matrixwise
from optimus_fx.runtime.weights.matrices import Update, update_by_matrix
from optimus_fx.runtime.weights.places import Place
from optimus_fx.runtime.weights.sharded import SCALER_ADVICE, Sharded, sharded_as
from optimus_fx.runtime.weights.standins import IS_COMPILED, IS_GATHERED, Unread
from optimus_fx.runtime.weights.state_dicts import Gathered
from optimus_fx.storage.chunks import Stored
from optimus_fx.torch_private import has_step_hooks

Tensor = torch.Tensor
_COUNTERS = "step", "mu_product", "eta", "mu"  # a scalar parameter's state would resemble them
_ORIGINALS = "optimus_originals"  # a twin's attribute, which maps its pieces to their parameters
_units: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
_watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@functools.cache
def watch_optimizers() -> None:
    """Hooks every optimizer's step. The hooks skip those with no parameter of a compiled model."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def is_per_element(parameter: Tensor, key: str, value: object) -> bool:
    is_tensor = key not in _COUNTERS and isinstance(value, Tensor | Stored)
    return is_tensor and value.shape == parameter.shape  # type: ignore[attr-defined]


def shard_state(optimizer: Optimizer) -> None:
    """Shards state that was made or loaded whole. Collective if some has another layout."""
    if optimizer not in _watched:
        _watched.add(optimizer)
        optimizer.register_state_dict_post_hook(_with_whole_state)
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {}) if type(parameter) is not Unread else {}
            place = parameter.cell.place if type(parameter) is Sharded else None
            for key, value in state.items():
                if type(value) is Sharded and value.cell.place is place:
                    continue
                if is_per_element(parameter, key, value):
                    state[key] = _placed_like(parameter, place, value)
                elif key == "step" and counts_on_device and torch.is_tensor(value):
                    state[key] = value if parameter.is_cpu else value.to(parameter.device)


def _placed_like(parameter: Tensor, place: Place | None, state: Tensor | Stored) -> Tensor:
    device = parameter.device
    if isinstance(state, Tensor):
        is_copy = type(state) is Gathered
        return state.to(device, copy=is_copy) if place is None else sharded_as(place, state, device)
    read = Sharded.of(place, place.cut(state, device)) if place else state.whole().to(device)
    return read.to(parameter.dtype) if read.is_floating_point() else read


def _with_whole_state(optimizer: Optimizer, described: dict[str, Any]) -> None:
    """Collective. Makes `state_dict()` the same on all ranks, and right under any plan."""

    def of(value: Any) -> Any:
        if isinstance(value, Stored):
            return value.whole()
        return Gathered.of(value) if type(value) is Sharded else value

    states = described["state"]
    for index in sorted(at for at in states if type(at) is int):
        states[index] = {key: of(states[index][key]) for key in states[index]}


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """Swaps the step's first argument for a twin that holds pieces, so an error leaves no trace."""
    is_ours = any(type(p) is Sharded or hasattr(p, IS_COMPILED) for p in parameters_of(optimizer))
    if not is_ours or _ORIGINALS in vars(optimizer):  # a twin comes here from `super().step()`
        return None
    if any(hasattr(parameter, IS_GATHERED) for parameter in parameters_of(optimizer)):
        raise PlanError("An optimizer cannot step inside `with compiled.gathered()`.")
    _refuse_scaler()
    shard_state(optimizer)
    first = next((p for p in parameters_of(optimizer) if type(p) is Sharded), None)
    # A closure or a hook may set gradients, or read the state, in mid-step.
    has_closure = any(arg is not None for arg in (*args[1:], *kwargs.values()))
    if first is None or has_closure or has_step_hooks(optimizer):
        return None
    if optimizer not in _units:
        with torch.random.fork_rng([first.device] if first.is_cuda else []):
            tests = {"element": is_elementwise, "matrix": is_matrixwise}
            units = (unit for unit, test in tests.items() if test(optimizer, first.device))
            _units[optimizer] = next(units, "model")
    if _units[optimizer] == "model":
        return None
    twin = _twin(optimizer) if _units[optimizer] == "element" else _step_matrices(optimizer)
    return (twin, *args[1:]), kwargs


def _step_matrices(optimizer: Optimizer) -> Optimizer:
    """Collective. Steps the sharded parameters, and returns a twin that holds the others."""

    def step(wholes: dict[Tensor, Update]) -> None:
        twin = _blank_twin(optimizer)
        for group, given in zip(twin.param_groups, optimizer.param_groups, strict=True):
            for parameter in filter(wholes.__contains__, given["params"]):
                group["params"].append(wholes[parameter].parameter)
                twin.state[wholes[parameter].parameter] = wholes[parameter].state
        twin.param_groups = [group for group in twin.param_groups if group["params"]]
        type(optimizer).step(twin)

    members = (p for p in parameters_of(optimizer) if type(p) is Sharded and p.grad is not None)
    update_by_matrix({p: optimizer.state[p] for p in members}, step, is_per_element)
    twin = _blank_twin(optimizer)
    for group, given in zip(twin.param_groups, optimizer.param_groups, strict=True):
        group["params"] += (
            parameter for parameter in given["params"] if type(parameter) is not Sharded
        )
        twin.state.update({p: optimizer.state.get(p, {}) for p in group["params"]})
    return twin


def _blank_twin(optimizer: Optimizer) -> Optimizer:
    """Returns a shallow copy of the optimizer whose groups have no parameters."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), **{_ORIGINALS: {}})
    twin.state = defaultdict(dict)
    twin.param_groups = [{**group, "params": []} for group in optimizer.param_groups]
    return twin


def _refuse_scaler() -> None:
    """Refuses a `GradScaler` that scales. It marks no optimizer, so this searches the callers."""
    frame: Any = sys._getframe(2)
    for _ in range(8):
        if frame.f_globals.get("__name__") == torch.amp.GradScaler.__module__:
            if frame.f_locals["self"].get_scale() != 1:
                raise PlanError(SCALER_ADVICE)
            return
        frame = frame.f_back or frame


def _twin(optimizer: Optimizer) -> Optimizer:
    """Returns a shallow copy of the optimizer that holds plain pieces for its sharded tensors."""
    twin = _blank_twin(optimizer)
    originals: dict[Tensor, Sharded] = vars(twin)[_ORIGINALS]
    is_stock, steps = type(optimizer).__module__.startswith("torch.optim."), []
    for group, own in zip(optimizer.param_groups, twin.param_groups, strict=True):
        members = own["params"]
        for parameter in group["params"]:
            if type(parameter) is not Sharded:
                members.append(parameter)
                twin.state[parameter] = optimizer.state.get(parameter, {})
                continue
            cell, state, gradient = parameter.cell, optimizer.state.get(parameter), parameter.grad
            if gradient is not None:
                cell.note_change()
            if is_stock and gradient is None:
                continue
            if is_stock and state and _only_counts(cell.piece, state):
                steps += [state["step"]] if "step" in state else []
                continue
            piece = cell.piece if is_stock else nn.Parameter(cell.piece, parameter.requires_grad)
            members.append(piece)
            originals[piece] = parameter
            if gradient is not None:
                piece.grad = sharded_as(cell.place, gradient, piece.device).cell.piece
            twin.state[piece] = {
                key: value.cell.piece if type(value) is Sharded else value
                for key, value in (state or {}).items()
            }
    if steps:
        aten._foreach_add_.Scalar(steps, 1)
    return twin


def _only_counts(piece: Tensor, state: dict[str, Any]) -> bool:
    """Whether a step would only increment `step`, as for a parameter of another pipeline stage."""
    return not piece.numel() and all(type(v) is Sharded or k == "step" for k, v in state.items())


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Copies a twin's state and settings back to the optimizer."""
    if (twin := args[0]) is optimizer:
        return
    originals = vars(twin).pop(_ORIGINALS)
    for piece, state in vars(twin).pop("state").items():
        if piece not in originals:
            optimizer.state.update({piece: state} if state else {})
            continue
        parameter, piece.grad = originals[piece], None
        cell, kept = parameter.cell, optimizer.state[parameter] if state else {}
        if piece is not cell.piece and piece.data_ptr() != cell.piece.data_ptr():
            cell.piece.copy_(piece.detach())  # it has assigned to `.data`
        for key, value in state.items():
            if type(before := kept.get(key)) is not Sharded or before.cell.piece is not value:
                is_piece = is_per_element(piece, key, value)
                kept[key] = Sharded.of(cell.place, value) if is_piece else value
    for group, stepped in zip(optimizer.param_groups, vars(twin).pop("param_groups"), strict=True):
        group.update(stepped, params=group["params"])
    vars(optimizer).update(vars(twin))
