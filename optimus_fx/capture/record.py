"""What a host pass leaves: the operators that touch weights, with one line for each layer call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from optimus_fx.ir.sizes import Sizes
from optimus_fx.torch_private import OpOverload, is_mutating

Tensor = torch.Tensor
Role = Literal["", "given", "count", "number"]
Use = Literal["sum", "mean", "count", "reciprocal", "given"]


class Ref(NamedTuple):
    """Identifies a tensor in a record. A line's result, a host tensor or a `Count`'s pooled value
    has a number as its key, and a tensor of the model has a name."""

    kind: Literal["value", "input", "pooled", "parameter", "buffer", "module"]
    key: Any


class Fixed(tuple[Ref, ...]):
    """Refs to a layer's weights and buffers. A record keeps the tuple without looking inside."""


class Context(NamedTuple):
    module: str
    checkpoint: int
    has_gradient: bool
    autocast: torch.dtype | None


class Line(NamedTuple):
    """One recorded call. `op` is an ATen operator that is not yet decomposed, or a template's
    digest. In a `Structure`, an operator is given by name, such as `aten::mul.Tensor`."""

    op: Any
    args: Any
    kwargs: Any
    results: tuple[int | None, ...]  # None for a result that is one of its arguments
    context: Context


class Provenance(NamedTuple):
    """Where a host tensor comes from: the batch `fields` that it follows from, and those whose
    values it `carries` unchanged, such as token ids. A single number may have a `role`: it is
    "given" in the batch, a "count" that sums over the batch, or a plain "number" that varies."""

    fields: tuple[str, ...] = ()
    carries: tuple[str, ...] = ()
    role: Role = ""
    is_packed: bool = False  # whether it has a row for each live token, or the like
    is_divided: bool = False  # whether it stacks a tensor for each CP rank


class Structure(NamedTuple):
    """A record without its sizes and numbers. Records of equal structure share compilation."""

    inputs: tuple[tuple[torch.dtype, Any, Provenance], ...]  # with each one's shape
    lines: tuple[Line, ...]
    loss: Ref
    media: tuple[str, ...]  # the fields that hold pixels or samples of sound
    backward: bool


class Slot(NamedTuple):
    """Stands in a structure for the next size, for its negative, or for the next number."""

    kind: Literal["size", "negative", "number"]


SIZE, NEGATIVE, NUMBER = Slot("size"), Slot("negative"), Slot("number")


class Varying(int):
    """A size that follows the batch's values, so that no trace takes it for fixed."""


class Flag(NamedTuple):
    """A boolean, which in a structure must not equal a size of 0 or 1."""

    text: str


class CountName(NamedTuple):
    """Identifies a count. `head` is the module that made what is summed, from batch `fields`."""

    head: str
    kind: str
    fields: tuple[str, ...]
    ordinal: int


class Count(NamedTuple):
    """One microbatch's `value`, and the `use` that its graph makes of the whole step's."""

    name: CountName
    use: Use
    value: float
    offset: float


class Pooling(NamedTuple):
    """How a loss pools. An `obstacle` says why it is right only in a step of one microbatch.
    `may_cut` means that the result does not depend on which samples share a microbatch."""

    counts: tuple[Count, ...]
    obstacle: str | None
    may_cut: bool


class Outputs(NamedTuple):
    """What a record's one result holds: a loss of this `dtype` and then its `metrics`, or else the
    tensors that `named` describes. The `averaged` metrics are no sums over samples. `unpooled` has
    each metric that was left out, and why."""

    dtype: torch.dtype
    metrics: tuple[str, ...] = ()
    named: Any = None
    averaged: frozenset[str] = frozenset()
    unpooled: tuple[tuple[str, str], ...] = ()


class Skipped(NamedTuple):
    """What packing saved, for the tables. `layers` has each packed layer's sizes from before, and
    `products` the FLOPs by module. An obstacle is a reason, its first module and their number.
    Those that are `undivided` keep layers whole under CP."""

    layers: tuple[Sizes, ...] = ()
    products: tuple[tuple[str, int], ...] = ()
    obstacles: tuple[tuple[str, str, int], ...] = ()
    undivided: tuple[tuple[str, str, int], ...] = ()


class BatchView(NamedTuple):
    """An input that every rank can take from its own copy of the batch."""

    field: str
    shape: Sizes
    offset: int


@dataclass(frozen=True, eq=False)
class Record:
    """One microbatch's computation: a structure, and the values that fill its slots."""

    structure: Structure
    sizes: Sizes
    numbers: tuple[float, ...]
    inputs: tuple[Any, ...]
    pooling: Pooling
    varying: frozenset[int]  # the places of the sizes that were `Varying`
    skipped: Skipped
    outputs: Outputs
    seed: int = 0  # of what `forward` drew on the host

    def equals(self, other: "Record") -> bool:
        if (self.structure, self.sizes) != (other.structure, other.sizes):
            return False
        pairs = zip(self.inputs, other.inputs, strict=True)
        return repr(self.numbers) == repr(other.numbers) and all(
            ((a == b) | ((a != a) & (b != b))).all() for a, b in pairs
        )

    def packed(self, batch: dict[str, Tensor]) -> "Record":
        """Returns a copy to send to the replica's other ranks, without the batch's data."""

        def pack(tensor: Tensor) -> Any:
            for name, field in batch.items():
                offset = tensor.storage_offset() - field.storage_offset()
                is_inside = 0 <= offset <= field.numel() - tensor.numel()
                is_alike = is_inside and field.dtype == tensor.dtype
                if is_alike and field.untyped_storage() is tensor.untyped_storage():
                    return BatchView(name, tuple(tensor.shape), int(offset))
            return tensor.clone()  # a view would be pickled with its whole storage

        return replace(self, inputs=tuple(map(pack, self.inputs)))

    def unpacked(self, batch: dict[str, Tensor]) -> "Record":
        def unpack(sent: Any) -> Tensor:
            if not isinstance(sent, BatchView):
                return sent
            count = torch.Size(sent.shape).numel()
            return batch[sent.field].view(-1)[sent.offset : sent.offset + count].view(sent.shape)

        return replace(self, inputs=tuple(map(unpack, self.inputs)))


def refs_in(args: Any) -> list[Ref]:
    """Returns the refs among a line's arguments, at any depth."""
    refs = []
    for arg in args.values() if type(args) is dict else args:
        if type(arg) is Ref:
            refs.append(arg)
        elif type(arg) in (list, tuple, dict):
            refs += refs_in(arg)
    return refs


def map_refs(arg: Any, change: Callable[[Ref], Any]) -> Any:
    """Returns a line's arguments, with `change` applied to each `Ref`."""
    if type(arg) is Ref:
        return change(arg)
    if type(arg) is dict:
        return {name: map_refs(member, change) for name, member in arg.items()}
    return [map_refs(member, change) for member in arg] if type(arg) in (list, tuple) else arg


def results_of(output: Any) -> Sequence[Any]:
    return output if isinstance(output, list | tuple) else [output]


def make_record(
    lines: Sequence[Line],
    inputs: Sequence[tuple[Tensor, Provenance]],
    loss: Ref,
    media: tuple[str, ...],
    backward: bool,
    pooling: Pooling,
    skipped: Skipped,
    outputs: Outputs,
) -> Record:
    """Drops what the loss does not need, and numbers the rest in the order of first use."""
    sizes: list[int] = []
    varying: list[int] = []
    numbers: list[float] = []
    values: dict[int | None, int | None] = {None: None}
    used: dict[int, int] = {}

    def encoded(arg: Any) -> Any:
        kind = type(arg)
        if kind is Ref:
            if arg.kind == "input":
                return Ref("input", used.setdefault(arg.key, len(used)))
            return Ref("value", values[arg.key]) if arg.kind == "value" else arg
        if (kind is int or kind is Varying) and abs(arg) > 1:
            varying.extend([len(sizes)] * (kind is Varying))
            sizes.append(abs(arg))
            return SIZE if arg > 0 else NEGATIVE
        if kind is Varying:
            return int(arg)
        if kind is float:
            numbers.append(arg)
            return NUMBER
        if kind is Fixed:
            return arg
        if kind is bool:
            return Flag(str(arg))
        return tuple(map(encoded, arg)) if isinstance(arg, list | tuple) else arg

    encoded_lines = []
    for op, args, kwargs, results, context in needed_lines(lines, loss):
        args, kwargs = encoded(args), encoded(tuple(kwargs.items()))
        for key in results:
            values.setdefault(key, len(values))
        name = op.name() if isinstance(op, OpOverload) else op
        encoded_lines.append(Line(name, args, kwargs, tuple(map(values.get, results)), context))
    loss = encoded(loss)
    taken = [inputs[index] for index in used]
    shapes = (
        list(map(Varying, x.shape[origin.is_divided :])) if origin.is_packed else x.shape
        for x, origin in taken
    )
    described = tuple((x.dtype, encoded(next(shapes)), origin) for x, origin in taken)
    structure = Structure(described, tuple(encoded_lines), loss, media, backward)
    tensors = tuple(tensor.detach().contiguous() for tensor, _ in taken)
    details = pooling, frozenset(varying), skipped, outputs
    return Record(structure, tuple(sizes), tuple(numbers), tensors, *details)


def needed_lines(lines: Sequence[Line], loss: Ref) -> list[Line]:
    needed, kept = {loss.key} if loss.kind == "value" else set(), []
    for line in reversed(lines):
        if not needed.isdisjoint(line.results) or is_mutating(line.op):
            needed.update(ref.key for ref in refs_in(line[1:3]) if ref.kind == "value")
            kept.append(line)
    return kept[::-1]
