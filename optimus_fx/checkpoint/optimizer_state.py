"""An optimizer's state by parameter name, as a checkpoint holds it."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from optimus_fx.errors import CheckpointError
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.weights.optimizers import is_per_element, parameters_of, shard_state
from optimus_fx.runtime.weights.parameters import ParameterStore
from optimus_fx.runtime.weights.standins import IS_COMPILED, with_wholes
from optimus_fx.storage.chunks import Stored

logger = logging.getLogger("optimus_fx")

_Key = tuple[str, str]  # a parameter's name, and a key of its state


def _has_own_format(optimizer: Optimizer) -> bool:
    """Whether it overrides `state_dict`, as a wrapper does. Its state is then saved whole."""
    return type(optimizer).state_dict is not Optimizer.state_dict


def per_element_state(
    optimizer: Optimizer, store: ParameterStore
) -> Iterator[tuple[str, str, torch.Tensor | Stored]]:
    for name, key, value in () if _has_own_format(optimizer) else _state(optimizer, store):
        if is_per_element(store.parameters[name], key, value):
            yield name, key, value


def describe_optimizer(optimizer: Optimizer, store: ParameterStore, world: World) -> dict[str, Any]:
    """Collective. Returns all of the optimizer's state but the per-element tensors' values. Only
    rank 0's result is complete."""
    if _has_own_format(optimizer):
        return {"type": type(optimizer).__name__, "state_dict": with_wholes(optimizer.state_dict())}
    shard_state(optimizer)
    members = enumerate(parameters_of(optimizer))
    outside = {at: optimizer.state.get(p) for at, p in members if not hasattr(p, IS_COMPILED)}
    counters, per_element = _counters_and_keys(optimizer, store, world)
    return {
        "type": type(optimizer).__name__,
        "groups": _groups(optimizer, store),
        "counters": counters,
        "outside": with_wholes({at: state for at, state in outside.items() if state}),
        "per_element": sorted(per_element),
    }


def _counters_and_keys(
    optimizer: Optimizer, store: ParameterStore, world: World
) -> tuple[dict[_Key, Any], set[_Key]]:
    """Collective. Returns, on rank 0, the state that is not per element, and the keys of the rest.

    All ranks count every parameter's steps, so they send nothing unless their keys differ.
    """
    counters: dict[_Key, Any] = {}
    per_element: set[_Key] = set()

    def digest_of_keys() -> bytes:
        for name, key, value in _state(optimizer, store):
            if is_per_element(store.parameters[name], key, value):
                per_element.add((name, key))
            else:
                counters[name, key] = value
        keys = sorted(map(repr, counters)), sorted(map(repr, per_element))
        return hashlib.sha256(repr(keys).encode()).digest()

    def on_host() -> tuple[dict[_Key, Any], set[_Key]] | None:
        if digests.index(digests[world.rank]) != world.rank:
            return None
        return {key: v.cpu() if torch.is_tensor(v) else v for key, v in wholes.items()}, per_element

    digests = world.agree(digest_of_keys)
    wholes = with_wholes(counters)
    shares = list(filter(None, world.agree(on_host) if len(set(digests)) > 1 else [on_host()]))
    merged = {key: value for values, _ in reversed(shares) for key, value in values.items()}
    return merged, {key for _, keys in shares for key in keys}


def check_optimizer(path: Path, optimizer: Optimizer, saved: Mapping[str, Any] | None) -> None:
    if saved is None:
        raise CheckpointError(f"{path} was saved without an optimizer. Load it without one.")
    if type(optimizer).__name__ != saved["type"]:
        raise CheckpointError(
            f"{path} holds the state of a {saved['type']}, not of a {type(optimizer).__name__}. "
            "Build the optimizer as it was, or load without it."
        )


def restore_optimizer(
    optimizer: Optimizer,
    store: ParameterStore,
    saved: Mapping[str, Any],
    tensors: Mapping[str, Stored],
) -> None:
    """Loads the saved state. A parameter that the saved optimizer did not train starts afresh."""
    if "state_dict" in saved:
        optimizer.load_state_dict(saved["state_dict"])
        return
    position = {id(parameter): index for index, parameter in enumerate(parameters_of(optimizer))}
    index_of = {name: position[id(p)] for name, p in _names_in(optimizer, store).items()}
    known = {name for name, _ in (*saved["counters"], *saved["per_element"])}
    # An optimizer such as Adagrad makes its state in its constructor alone.
    fresh = _state(optimizer, store) if type(optimizer) is torch.optim.Adagrad else ()
    initial = {(name, key): value for name, key, value in fresh if name not in known}
    foreign = position.keys() - map(id, store.parameters.values())  # these keep their state
    outside = (parameter for parameter in optimizer.state if id(parameter) in foreign)
    state = {position[id(parameter)]: optimizer.state[parameter] for parameter in outside}
    foreign_positions = {position[identity] for identity in foreign}
    state |= {at: kept for at, kept in saved.get("outside", {}).items() if at in foreign_positions}
    for (name, key), value in (initial | saved["counters"]).items():
        if name in index_of:
            state.setdefault(index_of[name], {})[key] = value
    groups = [
        {**settings, "params": [position[id(parameter)] for parameter in group["params"]]}
        for settings, group in zip(
            _settings(optimizer, store, saved), optimizer.param_groups, strict=True
        )
    ]
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    for name, key in saved["per_element"]:
        if name in index_of:
            optimizer.state[store.parameters[name]][key] = tensors[f"optimizer.{name}.{key}"]
    shard_state(optimizer)


def _names_in(optimizer: Optimizer, store: ParameterStore) -> dict[str, torch.Tensor]:
    ids = set(map(id, parameters_of(optimizer)))
    return {name: parameter for name, parameter in store.parameters.items() if id(parameter) in ids}


def _state(optimizer: Optimizer, store: ParameterStore) -> Iterator[tuple[str, str, Any]]:
    for name, parameter in _names_in(optimizer, store).items():
        yield from ((name, key, value) for key, value in optimizer.state.get(parameter, {}).items())


def _groups(optimizer: Optimizer, store: ParameterStore) -> list[dict[str, Any]]:
    names = {id(parameter): name for name, parameter in store.parameters.items()}
    return [
        {**group, "params": [names[id(p)] for p in group["params"] if id(p) in names]}
        for group in optimizer.param_groups
    ]


def _settings(
    optimizer: Optimizer, store: ParameterStore, saved: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yields each group's saved settings, matching groups by the parameters that both optimize."""
    ours, theirs = _groups(optimizer, store), saved["groups"]
    if [set(group["params"]) for group in ours] == [set(group["params"]) for group in theirs]:
        yield from theirs
        return
    shared = set.intersection(*({n for g in side for n in g["params"]} for side in (ours, theirs)))
    by_members = {frozenset(shared.intersection(group["params"])): group for group in theirs}
    for index, group in enumerate(ours):
        members = frozenset(shared.intersection(group["params"]))
        if members and members in by_members:
            settings = {k: v for k, v in by_members[members].items() if k != "param_names"}
            yield settings | {key: group[key] for key in ("param_names",) if key in group}
        else:
            logger.warning(
                "Parameter group %d is not in the checkpoint, so it keeps its settings.", index
            )
            yield group
