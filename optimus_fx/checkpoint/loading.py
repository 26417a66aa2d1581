"""Reads a checkpoint under any plan. Nothing changes until the ranks have checked all of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from optimus_fx.checkpoint import saving
from optimus_fx.checkpoint.decisions import follow_decisions
from optimus_fx.checkpoint.optimizer_state import check_optimizer, restore_optimizer
from optimus_fx.checkpoint.randomness import set_random_state
from optimus_fx.errors import CheckpointError
from optimus_fx.runtime.engine import Engine
from optimus_fx.storage.chunks import Chunk, Stored
from optimus_fx.storage.folders import Folder, failing_as
from optimus_fx.storage.pointer import Hold, hold_current
from optimus_fx.storage.pretrained import find_weights


def load(engine: Engine, path: Path, optimizer: Optimizer | None) -> Any:
    """Collective. Restores the model, optimizer and random state. Returns the saved `extra`."""
    world, store, state = engine.world, engine.store, engine.state()
    message = f"Cannot read a checkpoint from {path}"
    header: dict[str, Any] = {}
    tensors: dict[str, Stored] = {}
    holds: list[Hold] = []

    def choose() -> str | None:
        """Rank 0 picks the folder for all ranks, since another job may be saving there."""
        store.relink()
        with failing_as(message):
            holds.extend([] if world.rank else [hold_current(path)])
        return holds[0].folder.name if holds else None

    def check(name: str) -> None:
        if not (path / name).exists():
            raise CheckpointError(f"Ranks see different folders at {path}. Use a shared one.")
        with failing_as(message):
            folder = Folder(Hold(path / name))
            folder.check(world.rank, world.size)
            tensors.update(folder.tensors())

    def check_fit() -> None:
        with failing_as(message):
            header.update(saving.decode(_bytes(tensors["header"])))
        if header["version"] > saving.FORMAT_VERSION:
            version = header["version"]
            raise CheckpointError(f"{path} has format version {version}. Upgrade optimus_fx.")
        _check_model(path, {key: t.shape for key, (_, t) in state.items()}, tensors)
        firsts: dict[str, Stored] = {}
        for key, (name, _) in state.items() if world.rank == 0 else ():
            stored = tensors[f"model.{key}"]
            if name and not stored.equals(firsts.setdefault(name, stored)):
                raise CheckpointError(
                    f"{path} is another model's checkpoint: {key} is tied to {name} only here."
                )
        if optimizer is not None:
            check_optimizer(path, optimizer, header.get("optimizer"))

    chosen = str(world.agree(choose)[0])
    world.agree(lambda: check(chosen))
    world.agree(check_fit)
    weights = {name: tensors[f"model.{key}"] for key, (name, _) in state.items() if name}

    def decisions_of(rank: int) -> bytes | None:
        return _bytes(tensors[key]) if (key := f"decisions.{rank}") in tensors else None

    def restore() -> None:
        for name, stored in weights.items():
            store.assign(name, stored)
        for key, (name_of_parameter, tensor) in state.items():
            if name_of_parameter is None:
                tensors[f"model.{key}"].fill([Chunk.all_of(tensor.detach())])

    world.agree(restore)
    follow_decisions(engine, decisions_of, weights)

    def restore_the_rest() -> None:
        if optimizer is not None:
            restore_optimizer(optimizer, store, header["optimizer"], tensors)
        set_random_state(_random_state(engine, header, tensors), world.device)
        engine.steps_run = header["steps"]

    world.agree(restore_the_rest)
    return header["extra"]


def load_weights(engine: Engine, folder: Path) -> None:
    """Collective. Reads a Hugging Face folder, whose names may be an older release's."""
    model, store = engine.model, engine.store

    def read() -> None:
        stored, _ = find_weights(model, folder, engine.world.rank == 0, {})
        for name in (name for name, _ in model.named_parameters() if name not in stored):
            raise CheckpointError(f"{folder} is another model's checkpoint: it lacks {name}.")
        for name, tensor in stored.items():
            if name in store.parameters:
                store.assign(name, tensor)
            else:
                tensor.fill([Chunk.all_of(model.get_buffer(name))])

    with engine.world.collective("Trainer"):
        engine.world.agree(read)


def _random_state(
    engine: Engine, header: Mapping[str, Any], tensors: Mapping[str, Stored]
) -> dict[str, Any]:
    """Returns this rank's generator states. Those equal on all ranks stay equal, as the user may
    shuffle with them. Others come from the same rank, or else the replica with the same number."""

    def of_rank(rank: int) -> dict[str, Any]:
        return saving.decode(_bytes(tensors[f"random.{rank}"])) if rank < header["ranks"] else {}

    rank, size = engine.world.rank, engine.layout.llm.replica_size
    if (header["ranks"], header["replica_size"]) != (engine.world.size, size):
        rank = rank // size * header["replica_size"]
    shared = {
        name: state for name, state in of_rank(0).items() if name in header["shared_generators"]
    }
    return of_rank(rank) | shared


def _bytes(stored: Stored) -> bytes:
    return stored.whole().numpy().tobytes()


def _check_model(path: Path, shapes: Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
    saved = {
        k.removeprefix("model."): t.shape for k, t in tensors.items() if k.startswith("model.")
    }
    for key in {**shapes, **saved}:
        if shapes.get(key) != saved.get(key):
            raise CheckpointError(
                f"{path} is another model's checkpoint: {key} is {saved.get(key, 'missing')} "
                f"there, and {shapes.get(key, 'missing')} here."
            )
