"""Turns what the user passes to `step` into microbatches."""

import enum
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from optimus_fx.errors import BatchError
from optimus_fx.torch_private import keystr, tree_flatten_with_path, tree_unflatten

Batch = Mapping[str, Any] | Sequence[Mapping[str, Any]]

LIST_ADVICE = "Pass a list of microbatch dicts instead, each made by your collator."
_PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Home(NamedTuple):
    """The replica that was given a microbatch, its place there, and the seed of its host pass."""

    replica: int
    place: int
    seed: int


@dataclass(frozen=True, eq=False)
class Microbatch:
    """The keyword arguments of one forward pass, flattened by name. `is_cut` means that `step`
    split a dict into several microbatches. Once replicas have traded some, each has a `home`.
    One that `is_padding` runs only to keep its replica in step, and adds to no result."""

    leaves: dict[str, Any]
    structure: Any
    is_cut: bool = False
    home: Home | None = None
    is_padding: bool = False

    @staticmethod
    def of(arguments: object, is_cut: bool = False) -> "Microbatch":
        if not isinstance(arguments, Mapping) or not arguments:
            got = "an empty dict" if isinstance(arguments, Mapping) else type(arguments).__name__
            raise BatchError(f"A microbatch must be a dict of forward's arguments, not {got}.")
        flat, structure = tree_flatten_with_path(_plain_containers(arguments))
        leaves = {}
        for path, leaf in flat:
            name = str(path[0].key) + keystr(path[1:])  # type: ignore[attr-defined]
            leaves[name] = _checked(name, leaf)
        return Microbatch(leaves, structure, is_cut)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: leaf for name, leaf in self.leaves.items() if torch.is_tensor(leaf)}

    @property
    def numbers(self) -> dict[str, float]:
        return {name: leaf for name, leaf in self.leaves.items() if type(leaf) in (int, float)}

    def arguments(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Rebuilds the keyword arguments, substituting `tensors` by name."""
        leaves = [tensors.get(name, leaf) for name, leaf in self.leaves.items()]
        return tree_unflatten(leaves, self.structure)

    def portable(self) -> dict[str, Any]:
        """Returns the arguments as copies, since a view would be pickled with its whole storage."""
        return self.arguments({name: x.to("cpu", copy=True) for name, x in self.tensors.items()})

    def doubled(self) -> "Microbatch":
        """Returns this microbatch concatenated with itself."""
        return Microbatch.of(_twice(self.arguments({})))

    def checksums(self) -> dict[str, int]:
        """Hashes each argument, to detect that two ranks were given different data."""
        return {
            name: zlib.crc32(repr(_digest(leaf)).encode()) for name, leaf in self.leaves.items()
        }


def split(batch: Batch, pieces: int, size: int | None = None) -> list[Microbatch]:
    """Cuts a dict by sample into at most `pieces` microbatches, or else into the fewest that have
    at most `size` samples. A list is already cut."""
    if isinstance(batch, list | tuple):
        return [Microbatch.of(arguments) for arguments in batch]
    whole = Microbatch.of(batch)
    if pieces == 1 and size is None:
        return [whole]
    assert isinstance(batch, Mapping)
    columns = {name: _rows(field) for name, field in batch.items() if _rows(field) is not None}
    nested = [name for name in whole.tensors if name not in batch]
    if nested or len(set(columns.values())) != 1:
        problem = f"{nested[0]} is nested" if nested else f"their first dimensions are {columns}"
        field = f"microbatch_size={size}" if size else f"microbatches={pieces}"
        raise BatchError(
            f"Plan.{field} cuts a dict by sample, but its values are not all "
            f"indexed by sample: {problem}. {LIST_ADVICE}"
        )
    samples = next(iter(columns.values()))
    if not samples:
        raise BatchError("The batch has no samples.")
    microbatches, pieces = [], -(-samples // size) if size else min(pieces, samples)
    for rows in torch.arange(samples).tensor_split(pieces):
        cut = {name: batch[name][int(rows[0]) : int(rows[-1]) + 1] for name in columns}
        microbatches.append(Microbatch.of({**batch, **cut}, is_cut=pieces > 1))
    return microbatches


def from_example(example: Batch, pieces: int) -> list[Microbatch]:
    """Repeats one example microbatch to fill a step. A list is used as it is."""
    if not isinstance(example, list | tuple):
        return [Microbatch.of(example)] * pieces
    if not example:
        raise BatchError("The example is an empty list. Pass at least one microbatch.")
    return split(example, pieces)


def _twice(field: Any) -> Any:
    if isinstance(field, dict):
        return {name: _twice(member) for name, member in field.items()}
    if _rows(field) is None:
        return field
    return torch.cat([field, field]) if torch.is_tensor(field) else field * 2


def _rows(field: Any) -> int | None:
    has_rows = isinstance(field, list) or (torch.is_tensor(field) and field.dim() > 0)
    return len(field) if has_rows else None


def _plain_containers(field: Any) -> Any:
    if isinstance(field, Mapping):
        return {key: _plain_containers(field[key]) for key in field}
    return field


def _checked(name: str, leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        if leaf.requires_grad:
            raise BatchError(
                f"{name} requires a gradient, but only the model's parameters get one. "
                "Detach it, or compute it inside the model."
            )
        return leaf.contiguous()
    if not isinstance(leaf, _PLAIN):
        raise BatchError(
            f"{name} is a {type(leaf).__name__}. A batch may hold tensors, numbers, strings and "
            "None, in lists and dicts: convert it, or leave it out."
        )
    return leaf


def _digest(leaf: Any) -> object:
    if not torch.is_tensor(leaf):
        return leaf
    if leaf.numel() <= 1:
        return leaf.shape, leaf.tolist()
    return leaf.shape, bit_sums(leaf).tolist()


def bit_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Checksums a tensor with integer sums, which agree across devices and thread counts."""
    kind = _INTEGER_OF_SIZE.get(tensor.element_size(), torch.int64)
    bits = tensor.contiguous().view(-1).view(kind)
    strips = bits[: len(bits) // 61 * 61].view(61, len(bits) // 61)
    return torch.cat([strips.sum(1, dtype=bits.dtype), bits[strips.numel() :]])
