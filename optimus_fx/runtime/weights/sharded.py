"""A tensor with a parameter's whole shape, of which each rank holds a piece.

An elementwise operator runs on the pieces, and a reduction to one number adds one all-reduce. Any
other operator gathers the whole, runs on that, and cuts what it changed. So each gives eager's
result, and those that communicate must be called on every rank.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from optimus_fx.errors import PlanError
from optimus_fx.runtime.weights.places import REDUCTIONS, Place, norm_of_order
from optimus_fx.runtime.weights.standins import ALIASES, StandIn
from optimus_fx.storage.chunks import InMemory
from optimus_fx.torch_private import (
    allow_foreach,
    named_arguments,
    tree_leaves,
    tree_map_only,
    written_arguments,
)

Tensor = torch.Tensor
SCALER_ADVICE = (
    "GradScaler would unscale gradients that were never scaled, since compiled.step has already "
    "run backward. Call optimizer.step() itself: float32 and bfloat16 need no loss scaling."
)
_LIKE = {"empty_like", "zeros_like", "ones_like", "full_like"}
_ELEMENTWISE = _LIKE | {"copy", "fill", "zero", "clone", "_to_copy", "masked_fill", "where"}
_SCATTERS = {"index_put", "index_fill", "index_copy", "index_add"}  # each element stays in place
_NEW = {"new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided"}
_OF_LISTS = ("_foreach_", "_fused_ada", "_fused_sgd")
_OF_WHOLE_LISTS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
_versions = itertools.count()


@dataclass(eq=False)
class Cell:
    """What a sharded tensor shares with its aliases. No `version` is given out twice."""

    place: Place
    piece: Tensor
    version: int = field(default_factory=_versions.__next__)
    changes: int = 0  # since the ranks last compared them

    def note_change(self) -> None:
        self.version, self.changes = next(_versions), self.changes + 1


class Sharded(StandIn):
    """A tensor of which this rank holds a piece. A view's `replay` makes it from the whole."""

    STATE = ("cell",)  # the attributes that a parameter loses with this type
    cell: Cell
    replay: Callable[[Tensor], Tensor] | None = None

    @staticmethod
    def of(place: Place, piece: Tensor) -> "Sharded":
        tensor = Sharded.like(_meta(place.shape, piece.dtype), piece.device)
        tensor.cell = Cell(place, piece)
        return tensor

    def lies_in(self, place: Place) -> bool:
        return self.cell.place is place and self.replay is None

    def _rebind(self, other: Tensor) -> None:
        """Sets `.data`, but keeps its memory, perhaps a bucket's. Aliases keep the old values."""
        old, before = self.cell, self.cell.piece.clone()
        is_alike = type(other) is Sharded and other.lies_in(old.place)
        if is_alike and other.cell is old:  # type: ignore[attr-defined]
            return
        self.detach().copy_(other)
        self.cell = other.cell if is_alike else Cell(old.place, old.piece)  # type: ignore[attr-defined]
        self.cell.piece, old.piece = old.piece, before
        self.cell.note_change()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # autograd, which would decompose it, is off
            result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return _rule(op)(op, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        name = self.cell.place.name
        return f"<a {self.dtype} tensor of shape {tuple(self.shape)}, sharded as {name} is>"


allow_foreach(Sharded)


def version_of_sharded(tensor: Tensor) -> int | None:
    return tensor.cell.version if type(tensor) is Sharded else None


def sharded_as(place: Place, tensor: Tensor, device: torch.device) -> Sharded:
    """Returns `tensor` sharded as `place` says. Collective if it is sharded in another way."""
    if type(tensor) is Sharded and tensor.lies_in(place):
        return tensor
    zeros = InMemory(tensor.new_zeros(()).expand(place.shape))
    sharded = Sharded.of(place, place.cut(zeros, device))
    sharded.copy_(tensor.detach())
    return sharded


@functools.lru_cache(maxsize=4096)
def _meta(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _name(op: Any) -> str:
    """Returns an operator's name, which is the same for its in-place form."""
    return op.overloadpacket.__name__.removesuffix("_")


def _is_elementwise(op: Any) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return (torch.Tag.pointwise in op.tags or _name(op) in _ELEMENTWISE) and not is_random


@functools.cache
def _rule(op: Any) -> Callable[[Any, Any, Any], Any]:
    name = _name(op)
    if op.namespace.endswith(("c10d", "c10d_functional")) or name.startswith("_amp_"):
        return _refuse
    if torch.Tag.inplace_view in op.tags:
        return _refuse
    if op.is_view:
        return _view
    if name in _NEW:
        return lambda op, args, kwargs: op(args[0].cell.piece, *args[1:], **kwargs)
    if name in ("linalg_vector_norm", "_foreach_norm", "mean", *REDUCTIONS):
        return _reduce
    if name.startswith(_OF_LISTS) and name not in _OF_WHOLE_LISTS:
        return _on_lists
    return _on_pieces if _is_elementwise(op) else _on_wholes


def _refuse(op: Any, args: Any, kwargs: Any) -> None:
    tensor = next(leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is Sharded)
    if _name(op).startswith("_amp_"):
        raise PlanError(SCALER_ADVICE)
    if torch.Tag.inplace_view in op.tags:
        raise PlanError(f"{op} would reshape {tensor!r}. Finish building the model before compile.")
    raise PlanError(
        f"torch.distributed cannot take {tensor!r}. Leave the call out: all ranks see the same "
        "weights, and step has already summed the gradients over the replicas."
    )


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    base, *rest = args

    def view(meta: Tensor, pick: Callable[[Any], Tensor]) -> Sharded:
        alias, before = Sharded.like(meta, base.device), base.replay or (lambda whole: whole)
        alias.cell = base.cell
        if op not in ALIASES or base.replay:
            alias.replay = lambda whole: pick(op(before(whole), *rest, **kwargs))
        return alias

    metas = _meta(base.cell.place.shape, base.cell.piece.dtype)
    metas = op(base.replay(metas) if base.replay else metas, *rest, **kwargs)
    if isinstance(metas, Tensor):
        return view(metas, lambda result: result)
    return [view(meta, lambda result, at=at: result[at]) for at, meta in enumerate(metas)]  # type: ignore[misc]


def _pieces(args: Sequence[Any], written: Sequence[Tensor]) -> tuple[Place, list[Any]] | None:
    """Cuts an elementwise operator's operands alike. Returns None if it needs a whole tensor."""
    first = next((arg for arg in args if type(arg) is Sharded), None)
    if first is None or any(type(arg) is not Sharded for arg in written):
        return None
    place, pieces = first.cell.place, []
    for arg in args:
        if type(arg) is Sharded:
            if not arg.lies_in(place):
                return None
            arg = arg.cell.piece
        elif isinstance(arg, Tensor) and arg.dim():
            sizes = zip(reversed(arg.shape), reversed(place.shape), strict=False)
            if arg.dim() > len(place.shape) or any(size not in (1, n) for size, n in sizes):
                return None
            arg = place.cut(InMemory(arg.expand(place.shape)), arg.device)
        pieces.append(arg)
    return place, pieces


def _on_pieces(op: Any, args: Any, kwargs: Any) -> Any:
    written = written_arguments(op, args, kwargs)
    named = {name: arg for name, arg in kwargs.items() if name != "memory_format"}
    if (cut := _pieces([*args, *named.values()], written)) is None:
        return _on_wholes(op, args, kwargs)
    place, pieces = cut
    result = op(*pieces[: len(args)], **dict(zip(named, pieces[len(args) :], strict=True)))
    for tensor in written:
        tensor.cell.note_change()  # type: ignore[attr-defined]
    return written[0] if written else tree_map_only(Tensor, lambda t: Sharded.of(place, t), result)


def _on_lists(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs a `foreach` operator or a fused optimizer, whose lists go side by side, on pieces."""
    count, written = len(args[0]), written_arguments(op, args, kwargs)
    lists = [at for at, arg in enumerate(args) if type(arg) is list and len(arg) == count]
    rows = list(zip(*(args[at] for at in lists), strict=True))
    cuts = [_pieces(row, row[:1] if written else ()) for row in rows]
    if None in cuts:  # one row at a time, so that no rank holds the whole model
        results = [
            _on_wholes(op, [[a[row]] if at in lists else a for at, a in enumerate(args)], kwargs)
            for row in range(count)
        ]
        return None if written else [result[0] for result in results]
    places, local = zip(*cuts, strict=True)
    columns = dict(zip(lists, map(list, zip(*local, strict=True)), strict=True))
    results = op(*(columns.get(at, arg) for at, arg in enumerate(args)), **kwargs)
    for tensor in written:
        if type(tensor) is Sharded:
            tensor.cell.note_change()
    return None if written else list(map(Sharded.of, places, results))


def _reduce(op: Any, args: Any, kwargs: Any) -> Any:
    name, given = _name(op), named_arguments(op, args, kwargs)
    tensors = args[0] if name == "_foreach_norm" else [args[0]]
    is_simple = all(
        type(tensor) is Sharded and not tensor.replay and tensor.numel() and not tensor.is_complex()
        for tensor in tensors
    )
    if not is_simple or any(given.get(key) is not None for key in ("dim", "other", "out")):
        return _on_wholes(op, args, kwargs)
    if "norm" in name:
        reduction = norm_of_order(given["ord"])
    else:
        reduction = REDUCTIONS["sum" if name == "mean" else name]
    numbers = reduction([(tensor.cell.place, tensor.cell.piece) for tensor in tensors], name)
    if name == "_foreach_norm":
        pairs = zip(numbers, tensors, strict=True)
        return [number.to(t.device, given["dtype"] or t.dtype) for number, t in pairs]
    (tensor,) = tensors
    like = op(_meta(tensor.shape, tensor.dtype), *args[1:], **kwargs)
    number = numbers / tensor.numel() if name == "mean" else numbers
    return number.to(tensor.device, like.dtype).view(like.shape)


def _on_wholes(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator on gathered tensors, and writes its changes back to the pieces."""
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    sharded = [t for t in tensors if type(t) is Sharded]
    written = [tensor for tensor in written_arguments(op, args, kwargs) if type(tensor) is Sharded]
    # As in `grad[:30] = 0`, a rank may need none of the other ranks' elements.
    is_local = len(sharded) == len(written) == 1 and (_is_elementwise(op) or _name(op) in _SCATTERS)
    wholes, name = {}, _name(op)
    for cell in dict.fromkeys(tensor.cell for tensor in sharded):
        place, piece = cell.place, cell.piece
        wholes[cell] = place.padded(piece) if is_local else place.gather(piece, name)
    given = {id(t): t.replay(wholes[t.cell]) if t.replay else wholes[t.cell] for t in sharded}
    local_args, local_kwargs = tree_map_only(Sharded, lambda t: given[id(t)], (args, kwargs))
    result = op(*local_args, **local_kwargs)
    results = [t for t in tree_leaves(result) if isinstance(t, Tensor)]
    if sharded and torch.Tag.nondeterministic_seeded in op.tags:  # ranks may have their own seeds
        for tensor in results:
            sharded[0].cell.place.world.broadcast(tensor)
    for cell in dict.fromkeys(tensor.cell for tensor in written):
        InMemory(wholes[cell]).fill(cell.place.chunks(cell.piece))
        cell.note_change()
    plain = (tensor for tensor in tensors if type(tensor) is not Sharded and tensor.dim())
    has_data = any(tensor.is_floating_point() or name == "embedding" for tensor in plain)
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sharded)
    if trains and has_data and any(tensor.is_floating_point() for tensor in results):
        raise PlanError(
            "A compiled model's weights were used with gradients outside compiled.step, which "
            "alone sums them over the replicas. Use step, or call the model under torch.no_grad()."
        )
    originals = {id(given[id(tensor)]): tensor for tensor in written}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
