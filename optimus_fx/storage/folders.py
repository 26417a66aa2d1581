"""A checkpoint's folder: a `torch.distributed.checkpoint`, and its checksums."""

import contextlib
import hashlib
import io
import json
import math
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from optimus_fx.errors import CheckpointError
from optimus_fx.storage import pointer
from optimus_fx.storage.chunks import Chunk, Stored
from optimus_fx.storage.pointer import CHECKSUMS, Hold

_METADATA = ".metadata"
_FILE_BYTES = 64 << 20  # PyTorch copies all that goes into one file
_METADATA_NAMES = re.compile(
    r"torch\.distributed\.checkpoint\.metadata\.\w*(Metadata|MetadataIndex|Properties|Meta|ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem\._StorageInfo"
    r"|torch\.(Size|serialization\._get_layout)|pathlib(\._local)?\.(Posix|Windows)Path"
)


class Entry(NamedTuple):
    """A chunk of the tensor `key`, whose whole has this `shape`."""

    key: str
    shape: torch.Size
    chunk: Chunk


@dataclass
class Written:
    """What one rank has put on disk."""

    items: list[planner.WriteItem] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    files: dict[str, tuple[int, str]] = field(default_factory=dict)  # sizes and checksums


@contextlib.contextmanager
def failing_as(message: str) -> Iterator[None]:
    """Turns any error into a `CheckpointError` that starts with `message`."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        first: BaseException = error
        while first.__context__ is not None and not isinstance(first, OSError):
            first = first.__context__  # `torch.save` hides a full disk behind an error of its own
        cause = first if isinstance(first, OSError) else error
        raise CheckpointError(f"{message}: {cause}") from error


def write(folder: Path, entries: Iterable[Entry], rank: int, ranks: int) -> Written:
    written = Written()
    for number, batch in enumerate(_batches(entries)):
        items = list(map(_write_item, batch))
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(False, rank=rank + number * ranks, use_collectives=False)
        plan = writer.prepare_local_plan(planner.SavePlan(items))
        written.results += writer.write_data(plan, _SavePlanner(items, batch)).wait()  # type: ignore[arg-type]
        written.items += items
    names = {result.storage_data.relative_path for result in written.results}
    written.files = {name: _checksum(folder / name) for name in names}
    return written


def commit(folder: Path, of_ranks: Sequence[Written]) -> None:
    files = {name: summary for written in of_ranks for name, summary in written.files.items()}
    for name in files:
        if not (folder / name).exists():
            raise CheckpointError(
                f"Ranks see different folders at {folder.parent}. Use a shared one."
            )
    items = (item for written in of_ranks for item in written.items)
    described = metadata.Metadata(_tensor_metadata(items))
    dcp.FileSystemWriter(folder).finish(described, [written.results for written in of_ranks])
    files[_METADATA] = _checksum(folder / _METADATA)
    pointer.write_durably(folder / CHECKSUMS, json.dumps(files))
    pointer.point_to(folder)


def _unpickle(data: bytes) -> Any:
    """Loads a checkpoint's index, and refuses to call anything but the index's own classes."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_type = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
            if "." in name or not (is_type or _METADATA_NAMES.fullmatch(f"{module}.{name}")):
                raise pickle.UnpicklingError(f"it would run {module}.{name}")
            return super().find_class(module, name)

    return Restricted(io.BytesIO(data)).load()


class Folder:
    """A complete save. Later saves leave it alone while any of its `tensors` is in use."""

    def __init__(self, hold: Hold) -> None:
        self.path, self._hold = hold.folder.absolute(), hold
        self._files = json.loads((self.path / CHECKSUMS).read_text())
        self._check_file(_METADATA)
        self._metadata = _unpickle((self.path / _METADATA).read_bytes())
        self._reader = dcp.FileSystemReader(self.path)
        self._reader.set_up_storage_reader(self._metadata, False)

    def tensors(self) -> dict[str, Stored]:
        entries = self._metadata.state_dict_metadata
        return {key: _Saved(self, key, entry) for key, entry in entries.items()}

    def check(self, rank: int, ranks: int) -> None:
        """Verifies the checksums of this rank's share of the data files."""
        names = sorted({info.relative_path for info in self._metadata.storage_data.values()})
        if any(Path(name).name != name for name in names):
            raise CheckpointError(f"{self.path} names a file outside itself.")
        for name in names[rank::ranks]:
            self._check_file(name)

    def read(self, items: list[planner.ReadItem], chunks: Sequence[Chunk]) -> None:
        with failing_as(f"Cannot read a checkpoint from {self.path.parent}"):
            self._reader.read_data(planner.LoadPlan(items), _LoadPlanner(chunks)).wait()  # type: ignore[arg-type]

    def _check_file(self, name: str) -> None:
        (size, checksum), (expected_size, expected) = _checksum(self.path / name), self._files[name]
        if size < expected_size:
            raise CheckpointError(
                f"{self.path / name} is cut short: {size} of {expected_size} bytes."
            )
        if checksum != expected:
            raise CheckpointError(f"{self.path / name} is corrupt: its checksum has changed.")


class _Saved(Stored):
    is_lasting = False  # users delete old checkpoints

    def __init__(self, folder: Folder, key: str, entry: metadata.TensorStorageMetadata) -> None:
        self.shape, self.dtype = entry.size, entry.properties.dtype
        self._folder, self._key, self._entry = folder, key, entry

    def fill(self, chunks: Sequence[Chunk]) -> None:
        boxes = list(map(_box, chunks))
        self._folder.read(create_read_items_for_chunk_list(self._key, self._entry, boxes), chunks)


class _SavePlanner:
    """The part of a `SavePlanner` that a writer calls."""

    def __init__(self, items: Sequence[planner.WriteItem], entries: Sequence[Entry]) -> None:
        self._entries = {item.index: entry for item, entry in zip(items, entries, strict=True)}

    def resolve_data(self, item: planner.WriteItem) -> torch.Tensor:
        return self._entries[item.index].chunk.values


class _LoadPlanner:
    """The part of a `LoadPlanner` that a reader calls."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks

    def resolve_tensor(self, item: planner.ReadItem) -> torch.Tensor:
        assert item.dest_index.index is not None
        target = self._chunks[item.dest_index.index].values
        for dim, (start, length) in enumerate(zip(item.dest_offsets, item.lengths, strict=True)):
            target = target.narrow(dim, start, length)
        return target

    def commit_tensor(self, *_: object) -> None:
        """The reader has written in place."""


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        if (size := size + entry.chunk.values.nbytes) >= _FILE_BYTES:
            yield batch
            batch, size = [], 0
    yield from filter(None, [batch])


def _box(chunk: Chunk) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(torch.Size(chunk.offsets), chunk.values.shape)


def _write_item(entry: Entry) -> planner.WriteItem:
    properties = metadata.TensorProperties(entry.chunk.values.dtype)
    data = planner.TensorWriteData(_box(entry.chunk), properties, entry.shape)
    index = metadata.MetadataIndex(entry.key, entry.chunk.offsets)
    return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)


def _tensor_metadata(items: Iterable[planner.WriteItem]) -> dict[str, Any]:
    tensors: dict[str, metadata.TensorStorageMetadata] = {}
    for item in items:
        data = item.tensor_data
        assert data is not None
        empty = metadata.TensorStorageMetadata(data.properties, data.size, [])
        tensors.setdefault(item.index.fqn, empty).chunks.append(data.chunk)
    for key, tensor in tensors.items():
        if sum(math.prod(chunk.sizes) for chunk in tensor.chunks) != math.prod(tensor.size):
            raise CheckpointError(
                f"The ranks' pieces of {key} do not make a whole. Step the optimizer on all ranks."
            )
    return tensors


def _checksum(file: Path) -> tuple[int, str]:
    with file.open("rb") as stream:
        return file.stat().st_size, hashlib.file_digest(stream, "sha256").hexdigest()
