"""Whole state under the model's own names, in memory and as a `torch.distributed.checkpoint`.

Nothing stored depends on the plan, so any plan loads it. docs/training.md gives the format.
"""

import io
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.optim import Optimizer

from optimus_fx.errors import CheckpointError
from optimus_fx.runtime.engine import Engine
from optimus_fx.runtime.optimizers import is_per_element, names_in, shard_state

FORMAT_VERSION = 1
_POINTER = "current"  # a file that names the folder of the last complete save
_FOLDER_PREFIX = "state-"


def full_state_dict(engine: Engine) -> dict[str, Any]:
    """Collective. Empty on all ranks but 0."""
    store, is_first = engine.store, engine.world.rank == 0
    wholes = {}
    for name, parameter in store.parameters.items():
        whole = store.gather(name, parameter.detach(), parameter.dtype)
        wholes.update({id(parameter): whole} if is_first else {})

    def whole_of(item: Any) -> Any:
        if id(item) in wholes:
            return wholes[id(item)]
        return item.detach().to("cpu", copy=True) if torch.is_tensor(item) else item

    items = engine.model.state_dict(keep_vars=True).items() if is_first else ()
    return {key: whole_of(item) for key, item in items}


def save(engine: Engine, path: Path, optimizer: Optimizer | None, extra: Any) -> None:
    model = full_state_dict(engine)
    tensors = {f"model.{key}": item for key, item in model.items() if torch.is_tensor(item)}
    header = {"version": FORMAT_VERSION, "steps": engine.steps_run, "extra": extra}
    if optimizer is not None:
        header["optimizer"] = _gather_optimizer(engine, optimizer, tensors)
    engine.world.agree(lambda: _write(path, header, tensors) if engine.world.rank == 0 else None)


def load(engine: Engine, path: Path, optimizer: Optimizer | None) -> Any:
    """Nothing changes until every rank has read and checked it all."""
    store = engine.store
    targets = engine.model.state_dict(keep_vars=True)
    targets = {key: item for key, item in targets.items() if torch.is_tensor(item)}
    names = {id(parameter): name for name, parameter in store.parameters.items()}
    header: dict[str, Any] = {}
    tensors: dict[str, torch.Tensor] = {}

    def read() -> None:
        store.relink()
        _read(path, header, tensors)
        shapes = {k: store.shapes.get(names.get(id(t), ""), t.shape) for k, t in targets.items()}
        _check_model(path, shapes, tensors)
        if optimizer is not None:
            _check_optimizer(path, _described(engine, optimizer), header.get("optimizer"))

    engine.world.agree(read)
    for key, target in targets.items():
        if id(target) in names:
            store.assign(names[id(target)], tensors[f"model.{key}"])
        else:
            target.copy_(tensors[f"model.{key}"])
    if optimizer is not None:
        _restore_optimizer(engine, optimizer, header["optimizer"], tensors)
    engine.steps_run = header["steps"]
    return header["extra"]


def _described(engine: Engine, optimizer: Optimizer) -> dict[str, Any]:
    names = {id(parameter): name for name, parameter in engine.store.parameters.items()}
    groups = [
        {**group, "params": [names[id(item)] for item in group["params"] if id(item) in names]}
        for group in optimizer.param_groups
    ]
    return {"type": type(optimizer).__name__, "groups": groups}


def _gather_optimizer(
    engine: Engine, optimizer: Optimizer, tensors: dict[str, torch.Tensor]
) -> dict[str, Any]:
    """Adds per-element state to `tensors`, and returns the rest."""
    shard_state(optimizer, engine.store)
    own = {
        name: optimizer.state.get(p, {}) for name, p in names_in(optimizer, engine.store).items()
    }
    dtypes, counters = {}, {}
    for name, state in own.items():
        for key, item in state.items():
            if is_per_element(key, item):
                dtypes[name, key] = item.dtype
            elif engine.store.holds(name):
                counters[name, key] = item.cpu() if torch.is_tensor(item) else item
    for their_dtypes, their_counters in engine.world.exchange(
        (dict(dtypes), dict(counters)), engine.world.everyone
    ):
        dtypes |= their_dtypes
        counters |= their_counters
    for (name, key), dtype in sorted(dtypes.items()):
        whole = engine.store.gather(name, own[name].get(key), dtype)
        tensors.update({f"optimizer.{name}.{key}": whole} if engine.world.rank == 0 else {})
    return {**_described(engine, optimizer), "counters": counters, "per_element": sorted(dtypes)}


def _restore_optimizer(
    engine: Engine, optimizer: Optimizer, saved: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> None:
    position = {
        id(parameter): index
        for index, parameter in enumerate(
            p for group in optimizer.param_groups for p in group["params"]
        )
    }
    whole = {(name, key): tensors[f"optimizer.{name}.{key}"] for name, key in saved["per_element"]}
    state: dict[int, dict[str, Any]] = {}
    for (name, key), item in (saved["counters"] | whole).items():
        piece = engine.store.piece_of(name, item) if (name, key) in whole else item
        state.setdefault(position[id(engine.store.parameters[name])], {})[key] = piece
    groups = [
        {**settings, "params": [position[id(parameter)] for parameter in group["params"]]}
        for settings, group in zip(saved["groups"], optimizer.param_groups, strict=True)
    ]
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _check_model(
    path: Path, shapes: dict[str, torch.Size], tensors: dict[str, torch.Tensor]
) -> None:
    saved = {
        k.removeprefix("model."): t.shape for k, t in tensors.items() if k.startswith("model.")
    }
    for key in shapes | saved:
        if shapes.get(key) != saved.get(key):
            raise CheckpointError(
                f"{path} is another model's checkpoint: {key} is {saved.get(key, 'missing')} "
                f"there, and {shapes.get(key, 'missing')} here."
            )


def _check_optimizer(path: Path, own: dict[str, Any], saved: dict[str, Any] | None) -> None:
    if saved is None:
        raise CheckpointError(f"{path} was saved without an optimizer. Load it without one.")
    members = [[sorted(group["params"]) for group in item["groups"]] for item in (own, saved)]
    if own["type"] != saved["type"] or members[0] != members[1]:
        raise CheckpointError(
            f"{path} holds the state of a {saved['type']} with {len(members[1])} parameter groups, "
            "unlike this optimizer's. Build the optimizer as it was, or load without it."
        )


def _write(path: Path, header: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """The pointer moves last, in one step, so a failed save leaves the previous one whole."""
    encoded = io.BytesIO()
    try:
        torch.save(header, encoded)
        torch.load(io.BytesIO(encoded.getvalue()), weights_only=True)
    except Exception as error:
        raise CheckpointError(
            "`extra` may hold tensors, numbers, strings and None, in lists, tuples and dicts."
        ) from error
    folder = path / f"{_FOLDER_PREFIX}{uuid.uuid4().hex}"
    with _failing_as(f"Cannot write a checkpoint to {path}"):
        folder.mkdir(parents=True)
        stored = {**tensors, "header": torch.frombuffer(encoded.getbuffer(), dtype=torch.uint8)}
        dcp.save(stored, checkpoint_id=folder, no_dist=True)
        with open(folder / _POINTER, "w") as pointer:
            pointer.write(folder.name)
            pointer.flush()
            os.fsync(pointer.fileno())
        (folder / _POINTER).replace(path / _POINTER)
    for older in set(path.glob(_FOLDER_PREFIX + "[0-9a-f]" * 32)) - {folder}:
        shutil.rmtree(older)


def _read(path: Path, header: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    with _failing_as(f"Cannot read a checkpoint from {path}"):
        folder = path / (path / _POINTER).read_text().strip()
        entries: Any = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        for key, entry in entries.items():
            tensors[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
        header |= torch.load(io.BytesIO(bytes(tensors.pop("header").tolist())), weights_only=True)
    if header["version"] > FORMAT_VERSION:
        raise CheckpointError(f"{path} has format version {header['version']}. Upgrade optimus_fx.")


@contextmanager
def _failing_as(message: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except (Exception, dcp.CheckpointException) as error:
            raise CheckpointError(f"{message}: {error}") from error
