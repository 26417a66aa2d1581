"""Writes a checkpoint from all ranks, at once or in the background. docs/checkpoints.md gives the
format. No rank waits for another while it writes: the last to finish commits."""

import atexit
import contextlib
import io
import logging
import os
import pickle
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.optim import Optimizer

from optimus_fx.checkpoint.decisions import decisions_of
from optimus_fx.checkpoint.optimizer_state import describe_optimizer, per_element_state
from optimus_fx.checkpoint.randomness import random_state
from optimus_fx.errors import CheckpointError
from optimus_fx.runtime.engine import Engine
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.weights.standins import with_wholes
from optimus_fx.storage import folders, pointer
from optimus_fx.storage.chunks import Chunk
from optimus_fx.storage.folders import Entry, failing_as

logger = logging.getLogger("optimus_fx")

FORMAT_VERSION = 2
_unreported: set["Save"] = set()  # failed background saves that nobody has awaited


@atexit.register
def _exit_if_a_save_is_lost() -> None:
    """Python ignores an exit handler's exception, and a scheduler reads only the status."""
    if _unreported:
        logger.error("Exiting with status 1, since a save in the background failed.")
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


class Save:
    """A collective save. In the `background`, it first copies this rank's share to host memory."""

    def __init__(
        self, engine: Engine, path: Path, optimizer: Optimizer | None, extra: Any, background: bool
    ) -> None:
        world = self._world = engine.world
        self._message = f"Cannot write a checkpoint to {path}"
        self._error: CheckpointError | None = None
        self._thread: threading.Thread | None = None
        self._hold: pointer.Hold | None = None
        random = random_state(world.device)
        header = _header(engine, optimizer, extra, random)
        entries: list[Iterable[Entry]] = []

        def begin() -> Path | None:
            engine.store.relink()
            lazy = _entries(engine, optimizer, header, random)
            with failing_as(self._message):
                entries.append(list(map(_copied, lazy)) if background else lazy)
                self._hold = None if world.rank else pointer.new_folder(path.absolute())
                return self._hold.folder if self._hold else None

        arguments = world.agree(begin)[0], entries.pop()
        if background:
            self._thread = threading.Thread(target=self._write_in_background, args=arguments)
            self._thread.start()
        else:
            self._write(*arguments)  # type: ignore[arg-type]

    def finish(self) -> None:
        """Collective. Waits for the write to end, and raises on all ranks if any failed."""

        def outcome() -> None:
            if self._thread is not None:
                self._thread.join()
            _unreported.discard(self)
            if self._error is not None:
                raise self._error

        try:
            self._world.agree(outcome)
        finally:
            self._remove_unused()

    def _remove_unused(self) -> None:
        """Removes unused folders, on rank 0. Call it only once no rank is writing."""
        if self._hold is not None:
            self._hold.release()
            with contextlib.suppress(OSError, CheckpointError):
                pointer.remove_unused(self._hold.folder.parent)

    def _write_in_background(self, folder: Path, entries: Iterable[Entry]) -> None:
        # A new thread starts on GPU 0, where any CUDA call would make a context for this rank.
        torch.get_device_module(self._world.device).set_device(self._world.device)
        self._write(folder, entries)

    def _write(self, folder: Path, entries: Iterable[Entry]) -> None:
        world, written = self._world, None
        try:
            with failing_as(self._message):
                try:
                    written = folders.write(folder, entries, world.rank, world.size)
                finally:
                    _commit_if_last(world, folder, written)
        except CheckpointError as error:
            self._error = error
            if self._thread is not None:
                _unreported.add(self)
                logger.error("%s", error)


def _commit_if_last(world: World, folder: Path, written: folders.Written | None) -> None:
    keys = [f"{folder.name} {rank}" for rank in world.everyone]
    world.store.set(keys[world.rank], pickle.dumps(written))  # type: ignore[arg-type]
    if world.store.add(folder.name, 1) < world.size:
        return
    try:
        of_ranks = [pickle.loads(world.store.get(key)) for key in keys]
        if None not in of_ranks:
            folders.commit(folder, of_ranks)
            pointer.remove_unused(folder.parent)
    finally:
        for key in (*keys, folder.name):
            world.store.delete_key(key)


def _header(
    engine: Engine, optimizer: Optimizer | None, extra: Any, random: dict[str, Any]
) -> dict[str, Any]:
    """Collective. Returns the checkpoint's plain data: counters, `extra` and optimizer settings."""
    world = engine.world
    sums = {name: zlib.crc32(encode(state)) for name, state in random.items()}
    reports = world.exchange((optimizer is not None, sums), world.everyone)
    has_optimizer, checksums = zip(*reports, strict=True)
    for rank in world.everyone:
        if has_optimizer[rank] != has_optimizer[0]:
            raise CheckpointError(f"Only one of ranks 0 and {rank} passed save an optimizer.")
    header = {
        "version": FORMAT_VERSION,
        "steps": engine.steps_run,
        "extra": with_wholes(extra),
        "ranks": world.size,
        "replica_size": engine.layout.llm.replica_size,
        "shared_generators": [
            name
            for name, first in checksums[0].items()
            if all(of_rank.get(name) == first for of_rank in checksums)
        ],
    }
    if optimizer is not None:
        header["optimizer"] = describe_optimizer(optimizer, engine.store, world)
    return header


def _entries(
    engine: Engine, optimizer: Optimizer | None, header: dict[str, Any], random: dict[str, Any]
) -> Iterator[Entry]:
    """Returns a lazy iterator of this rank's chunks. Plain data is encoded and checked at once."""
    world, store = engine.world, engine.store
    blobs = {f"random.{world.rank}": encode(random)}
    if world.rank == engine.replica[0]:
        blobs[f"decisions.{world.rank}"] = decisions_of(engine)
    if world.rank == 0:
        try:
            decode(blobs.setdefault("header", encode(header)))
        except Exception as error:
            raise CheckpointError(
                "`extra` may hold tensors, numbers, strings and None, in lists, tuples and dicts. "
                "So may the optimizer's groups and state."
            ) from error

    def generate() -> Iterator[Entry]:
        for key, data in blobs.items():
            yield _whole(key, torch.frombuffer(bytearray(data), dtype=torch.uint8))
        for key, (name, tensor) in engine.state().items():
            if name is not None:
                chunks = store.own_chunks(name, tensor)
                yield from (Entry(f"model.{key}", tensor.shape, chunk) for chunk in chunks)
            elif world.rank == 0:
                yield _whole(f"model.{key}", tensor.detach())
        for name, key, state in per_element_state(optimizer, store) if optimizer else ():
            for chunk in store.own_chunks(name, state):
                yield Entry(f"optimizer.{name}.{key}", state.shape, chunk)

    return generate()


def _whole(key: str, tensor: torch.Tensor) -> Entry:
    return Entry(key, tensor.shape, Chunk.all_of(tensor))


def _copied(entry: Entry) -> Entry:
    return entry._replace(chunk=Chunk(entry.chunk.offsets, entry.chunk.values.to("cpu", copy=True)))


def encode(data: Any) -> bytes:
    encoded = io.BytesIO()
    torch.save(_without_numpy_scalars(data), encoded)
    return encoded.getvalue()


def decode(data: bytes) -> Any:
    def locate(storage: Any, saved_on: str) -> Any:
        """Puts a tensor on this rank's GPU, not on that of the rank that saved it."""
        return storage.cuda() if saved_on != "cpu" and torch.cuda.is_available() else storage

    return torch.load(io.BytesIO(data), map_location=locate, weights_only=True)


def _without_numpy_scalars(data: Any) -> Any:
    """Converts numpy scalars, which an LR schedule written with numpy leaves in the optimizer."""
    if type(data) is dict:
        return {key: _without_numpy_scalars(member) for key, member in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(_without_numpy_scalars, data))
    return data.item() if isinstance(data, numpy.generic) else data
