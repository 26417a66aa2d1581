"""Stores a data file's samples as a memory-mapped `datasets.Dataset`, and tries each of them."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from torch.utils.data import DataLoader

from optimus_fx.data.conversations import conversation_of
from optimus_fx.data.encoding import Encoder
from optimus_fx.data.images import Located, locate
from optimus_fx.data.rows import read_rows
from optimus_fx.errors import DataError

_SHOWN = 20
_BATCH_ROWS, _BATCH_BYTES = 1024, 16 << 20
_IMAGE = pyarrow.struct({"path": pyarrow.string(), "bytes": pyarrow.large_binary()})
_SCHEMA = pyarrow.schema(
    {
        "number": pyarrow.int64(),
        "place": pyarrow.string(),
        "messages": pyarrow.string(),
        "images": pyarrow.list_(_IMAGE),
        "image_key": pyarrow.int64(),  # equal for samples with the same images, and 0 with none
    }
)


@dataclass
class Problems:
    """The `count` of bad samples, and the number and complaint of the first few."""

    count: int = 0
    first: list[tuple[int, str]] = field(default_factory=list)

    def add(self, number: int, place: str, cause: object) -> None:
        self.count += 1
        self.first += [(number, f"{place}: {str(cause).removesuffix('.')}.")][
            : _SHOWN - len(self.first)
        ]


def report(problems: Sequence[Problems]) -> None:
    """Raises one error for all the `problems`, if there are any."""
    if count := sum(own.count for own in problems):
        lines = [text for _, text in sorted(x for own in problems for x in own.first)][:_SHOWN]
        lines += [f"... and {count - _SHOWN:,} more."] * (count > _SHOWN)
        heading = f"{count:,} sample{'s' * (count > 1)} cannot be trained on:"
        raise DataError("\n  ".join([heading, *lines]))


def write_table(source: Path, target: Path, images: Path, may_fetch: bool) -> Problems:
    """Writes the good samples of the data file `source`. Paths lead from the folder `images`."""
    problems = Problems()

    def samples() -> Iterator[dict[str, Any]]:
        number = 0
        for number, (where, row) in enumerate(read_rows(source), start=1):
            place = f"{source}, {where}"
            try:
                messages, sources = conversation_of(row)
                located = [locate(image, images, may_fetch) for image in sources]
            except DataError as error:
                problems.add(number, place, error)
                continue
            values = number, place, json.dumps(messages), located, _key_of(located)
            yield dict(zip(_SCHEMA.names, values, strict=True))
        if not number:
            raise DataError(f"{source} has no samples.")

    with pyarrow.ipc.new_stream(str(target), _SCHEMA) as writer:
        for batch in _batches(samples()):
            writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, _SCHEMA))
    return problems


def _key_of(images: list[Located]) -> int:
    digest = hashlib.blake2b(digest_size=7)
    for image in images:
        digest.update(image["bytes"] or repr(image["path"]).encode())
    return 1 + int.from_bytes(digest.digest()) if images else 0


def _batches(samples: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch, size = [], 0
    for sample in samples:
        batch.append(sample)
        size += len(sample["messages"]) + sum(len(x["bytes"] or b"") for x in sample["images"])
        if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield from [batch] if batch else []


def open_table(path: Path) -> datasets.Dataset:
    return datasets.Dataset.from_file(str(path))


@dataclass(frozen=True)
class _Trial:
    encoder: Encoder

    def __call__(self, sample: dict[str, Any]) -> tuple[int, str, str] | None:
        try:
            self.encoder.encode([sample])
        except DataError as error:
            return sample["number"], sample["place"], str(error)
        return None


def try_samples(
    table: datasets.Dataset, indices: Iterable[int], encoder: Encoder, workers: int
) -> Problems:
    """Decodes and encodes each sample, as training will."""
    problems = Problems()
    trial: Any = _Trial(encoder)
    trials = DataLoader(table, None, sampler=indices, collate_fn=trial, num_workers=workers)
    for problem in filter(None, trials):
        problems.add(*problem)
    return problems
