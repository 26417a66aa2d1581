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
        own = Sharded.like(_meta(place.shape, piece.dtype), piece.device)
        own.cell = Cell(place, piece)
        return own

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
    own = Sharded.of(place, place.cut(InMemory(tensor.new_zeros(()).expand(place.shape)), device))
    own.copy_(tensor.detach())
    return own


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
    own = next(item for item in tree_leaves((args, kwargs)) if type(item) is Sharded)
    if _name(op).startswith("_amp_"):
        raise PlanError(SCALER_ADVICE)
    if torch.Tag.inplace_view in op.tags:
        raise PlanError(f"{op} would reshape {own!r}. Finish building the model before compile.")
    raise PlanError(
        f"torch.distributed cannot take {own!r}. Leave the call out: all ranks see the same "
        "weights, and step has already summed the gradients over the replicas."
    )


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    base, *rest = args

    def view(meta: Tensor, pick: Callable[[Any], Tensor]) -> Sharded:
        own, before = Sharded.like(meta, base.device), base.replay or (lambda whole: whole)
        own.cell = base.cell
        if op not in ALIASES or base.replay:
            own.replay = lambda whole: pick(op(before(whole), *rest, **kwargs))
        return own

    metas = _meta(base.cell.place.shape, base.cell.piece.dtype)
    metas = op(base.replay(metas) if base.replay else metas, *rest, **kwargs)
    if isinstance(metas, Tensor):
        return view(metas, lambda result: result)
    return [view(meta, lambda result, at=at: result[at]) for at, meta in enumerate(metas)]  # type: ignore[misc]


def _pieces(items: Sequence[Any], written: Sequence[Tensor]) -> tuple[Place, list[Any]] | None:
    """Cuts an elementwise operator's operands alike. Returns None if it needs a whole tensor."""
    first = next((item for item in items if type(item) is Sharded), None)
    if first is None or any(type(item) is not Sharded for item in written):
        return None
    place, found = first.cell.place, []
    for item in items:
        if type(item) is Sharded:
            if not item.lies_in(place):
                return None
            item = item.cell.piece
        elif isinstance(item, Tensor) and item.dim():
            sizes = zip(reversed(item.shape), reversed(place.shape), strict=False)
            if item.dim() > len(place.shape) or any(own not in (1, n) for own, n in sizes):
                return None
            item = place.cut(InMemory(item.expand(place.shape)), item.device)
        found.append(item)
    return place, found


def _on_pieces(op: Any, args: Any, kwargs: Any) -> Any:
    written = written_arguments(op, args, kwargs)
    named = {name: item for name, item in kwargs.items() if name != "memory_format"}
    if (cut := _pieces([*args, *named.values()], written)) is None:
        return _on_wholes(op, args, kwargs)
    place, items = cut
    result = op(*items[: len(args)], **dict(zip(named, items[len(args) :], strict=True)))
    for own in written:
        own.cell.note_change()  # type: ignore[attr-defined]
    return written[0] if written else tree_map_only(Tensor, lambda x: Sharded.of(place, x), result)


def _on_lists(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs a `foreach` operator or a fused optimizer, whose lists go side by side, on pieces."""
    count, written = len(args[0]), written_arguments(op, args, kwargs)
    lists = [at for at, item in enumerate(args) if type(item) is list and len(item) == count]
    rows = list(zip(*(args[at] for at in lists), strict=True))
    cuts = [_pieces(row, row[:1] if written else ()) for row in rows]
    if None in cuts:  # one row at a time, so that no rank holds the whole model
        results = [
            _on_wholes(op, [[x[row]] if at in lists else x for at, x in enumerate(args)], kwargs)
            for row in range(count)
        ]
        return None if written else [result[0] for result in results]
    places, local = zip(*cuts, strict=True)
    columns = dict(zip(lists, map(list, zip(*local, strict=True)), strict=True))
    results = op(*(columns.get(at, item) for at, item in enumerate(args)), **kwargs)
    for own in written:
        if type(own) is Sharded:
            own.cell.note_change()
    return None if written else list(map(Sharded.of, places, results))


def _reduce(op: Any, args: Any, kwargs: Any) -> Any:
    name, given = _name(op), named_arguments(op, args, kwargs)
    tensors = args[0] if name == "_foreach_norm" else [args[0]]
    is_simple = all(
        type(own) is Sharded and not own.replay and own.numel() and not own.is_complex()
        for own in tensors
    )
    if not is_simple or any(given.get(key) is not None for key in ("dim", "other", "out")):
        return _on_wholes(op, args, kwargs)
    if "norm" in name:
        reduction = norm_of_order(given["ord"])
    else:
        reduction = REDUCTIONS["sum" if name == "mean" else name]
    numbers = reduction([(own.cell.place, own.cell.piece) for own in tensors], name)
    if name == "_foreach_norm":
        pairs = zip(numbers, tensors, strict=True)
        return [number.to(own.device, given["dtype"] or own.dtype) for number, own in pairs]
    (own,) = tensors
    like = op(_meta(own.shape, own.dtype), *args[1:], **kwargs)
    number = numbers / own.numel() if name == "mean" else numbers
    return number.to(own.device, like.dtype).view(like.shape)


def _on_wholes(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator on gathered tensors, and writes its changes back to the pieces."""
    tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
    sharded = [item for item in tensors if type(item) is Sharded]
    written = [own for own in written_arguments(op, args, kwargs) if type(own) is Sharded]
    # As in `grad[:30] = 0`, a rank may need none of the other ranks' elements.
    is_local = len(sharded) == len(written) == 1 and (_is_elementwise(op) or _name(op) in _SCATTERS)
    wholes, name = {}, _name(op)
    for cell in dict.fromkeys(own.cell for own in sharded):
        place, piece = cell.place, cell.piece
        wholes[cell] = place.padded(piece) if is_local else place.gather(piece, name)
    given = {id(x): x.replay(wholes[x.cell]) if x.replay else wholes[x.cell] for x in sharded}
    local_args, local_kwargs = tree_map_only(Sharded, lambda x: given[id(x)], (args, kwargs))
    result = op(*local_args, **local_kwargs)
    results = [item for item in tree_leaves(result) if isinstance(item, Tensor)]
    if sharded and torch.Tag.nondeterministic_seeded in op.tags:  # ranks may have their own seeds
        for own in results:
            sharded[0].cell.place.world.broadcast(own)
    for cell in dict.fromkeys(own.cell for own in written):
        InMemory(wholes[cell]).fill(cell.place.chunks(cell.piece))
        cell.note_change()
    plain = (own for own in tensors if type(own) is not Sharded and own.dim())
    has_data = any(own.is_floating_point() or name == "embedding" for own in plain)
    trains = torch.is_grad_enabled() and any(own.requires_grad for own in sharded)
    if trains and has_data and any(own.is_floating_point() for own in results):
        raise PlanError(
            "A compiled model's weights were used with gradients outside compiled.step, which "
            "alone sums them over the replicas. Use step, or call the model under torch.no_grad()."
        )
    originals = {id(given[id(own)]): own for own in written}
    return tree_map_only(Tensor, lambda own: originals.get(id(own), own), result)
