"""For each operator of a record, which rows of its operands each row of its result comes from."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from optimus_fx.capture.loss.draft import Draft, name_of
from optimus_fx.capture.packing.rows import FILLER, Array
from optimus_fx.capture.record import Line, Ref, refs_in
from optimus_fx.torch_private import is_mutating, named_arguments

Tensor = torch.Tensor
Shape = Sequence[int]
NO_REDUCTION, SUM = 0, 2  # ATen's numbers for a loss function's reductions
_MOST_NUMBERED = 1 << 20  # elements that are rows of their own, as a loss for each token is


class Read(NamedTuple):
    """An operand of `length` rows, each of shape `features`. `rows` has one of them, several or
    `FILLER` for each of the result's. None means the row of the same number."""

    ref: Ref
    length: int
    rows: Array | None = None
    features: Shape = ()


class Rule(NamedTuple):
    """A line's result as `length` rows. An operand that is not among the `reads` is read whole.

    A line that "computes" can run on any rows, with these `args`, and so can a "product", which is
    worth a gather. A "move" only renumbers rows. A "loss" is zero but in its labelled rows. A line
    that is "dense" runs on all rows, and is indifferent to the values in those that it omits.
    """

    kind: Literal["computes", "product", "move", "loss", "dense"]
    length: int
    reads: Sequence[Read]
    args: Sequence[Any] = ()


def rule_of(draft: Draft, line: Line, count: int) -> Rule | None:
    """`count` is the number of rows that the caller has in mind, which the rule may change."""
    rule = _rule_for(line.op)
    if rule is None or len(line.results) != 1:
        return None
    result = line.args[0] if line.results[0] is None else Ref("value", line.results[0])
    sizes = tuple(draft.meta(result).shape)
    return rule(draft, line, sizes, count) if all(sizes) else None


@functools.cache
def _rule_for(op: Any) -> Callable[..., Rule | None] | None:
    name = op.overloadpacket.__name__
    if is_mutating(op):
        return _put if name == "index_put_" else None
    return _RULES.get(name, _pointwise if torch.Tag.pointwise in op.tags else None)


def _leading(sizes: Shape, count: int, most: int) -> int:
    """Returns how many dimensions, at `most`, number `count` rows or the fewest pieces of them."""
    fitting = (dims for dims in range(1, most) if math.prod(sizes[:dims]) % count == 0)
    return next(fitting, most)


def _numbers(sizes: Shape, first: int = 0) -> Array:
    return np.arange(first, first + math.prod(sizes)).reshape(sizes)


def _broadcast(draft: Draft, ref: Ref, sizes: Shape, dims: int) -> Read:
    own = (1,) * (len(sizes) - draft.meta(ref).dim()) + tuple(draft.meta(ref).shape)
    if own[:dims] == tuple(sizes[:dims]):
        return Read(ref, math.prod(own[:dims]), None, own[dims:])
    rows = np.broadcast_to(_numbers(own[:dims]), sizes[:dims]).ravel()
    return Read(ref, math.prod(own[:dims]), rows, own[dims:])


def _pointwise(draft: Draft, line: Line, sizes: Shape, count: int) -> Rule | None:
    if not sizes or refs_in(line.kwargs):
        return None
    dims = _leading(sizes, count, len(sizes))
    operands = (
        x for x in dict.fromkeys(refs_in(line.args)) if draft.meta(x).dim() > len(sizes) - dims
    )
    reads = [_broadcast(draft, ref, sizes, dims) for ref in operands]
    return Rule("computes", math.prod(sizes[:dims]), reads, line.args)


def _on_features(draft: Draft, line: Line, count: int, features: int, args: Any) -> Rule | None:
    """The rule of a line that needs the last `features` dimensions of its first operand whole."""
    sizes = draft.meta(line.args[0]).shape
    if len(sizes) <= features or line.args[0] in refs_in(line.args[1:]):
        return None
    dims = _leading(sizes, count, len(sizes) - features)
    rows = math.prod(sizes[:dims])
    return Rule("computes", rows, [Read(line.args[0], rows, None, sizes[dims:])], args)


def _unary(draft: Draft, line: Line, _: Shape, count: int) -> Rule | None:
    return _on_features(draft, line, count, 0, line.args)


def _norm(draft: Draft, line: Line, _: Shape, count: int) -> Rule | None:
    return _on_features(draft, line, count, len(line.args[1]), line.args)


def _product(draft: Draft, line: Line, _: Shape, count: int) -> Rule | None:
    left, right, *bias = map(draft.meta, refs_in(line.args))
    if right.dim() != 2 or any(x.dim() > 1 for x in bias):
        return None
    rule = _on_features(draft, line, math.prod(left.shape[:-1]), 1, line.args)
    return rule and rule._replace(kind="product")


def _along(draft: Draft, line: Line, _: Shape, count: int) -> Rule | None:
    """A softmax, a reduction or a `gather`, with its dimensions counted from the back."""
    if len(line.args) < 2:
        return None
    tensor, dims, *rest = line.args
    is_list, rank = isinstance(dims, list | tuple), draft.meta(tensor).dim()
    listed: list[Any] = list(dims) if is_list else [dims]
    if not rank or not listed or any(type(dim) is not int for dim in listed):
        return None
    listed = [dim % rank - rank for dim in listed]
    rule = _on_features(
        draft, line, count, -min(listed), [tensor, listed if is_list else listed[0], *rest]
    )
    if rule is None or name_of(line) != "gather":
        return rule
    index, features = draft.meta(rest[0]).shape, len(rule.reads[0].features)
    if index[:-features] != draft.meta(tensor).shape[:-features]:
        return None
    return rule._replace(reads=[*rule.reads, Read(rest[0], rule.length, None, index[-features:])])


def _on_host(draft: Draft, arg: Any) -> Tensor | None:
    return draft.meta(arg) if type(arg) is Ref and arg.kind == "input" else None


def _masking(draft: Draft, line: Line, sizes: Shape, count: int) -> Rule | None:
    """`x * mask`, `where` and `masked_fill` read nothing of the rows that the host's mask hides."""
    name, args = name_of(line), line.args
    at = 0 if name == "where" or _on_host(draft, args[1]) is None else 1
    mask = _on_host(draft, args[at])
    if mask is None or not sizes or mask.dim() != len(sizes) or len(args) < 2:
        return _pointwise(draft, line, sizes, count)
    dims = max((dim + 1 for dim, size in enumerate(mask.shape) if size > 1), default=0)
    hides_rows = dims and mask.shape[:dims] == sizes[:dims] and (dims < len(sizes) or dims <= 2)
    if not hides_rows or (mask.is_floating_point() and mask.all()):
        return _pointwise(draft, line, sizes, count)
    is_set = (mask != 0).numpy().ravel()
    shown = {"where": {1: is_set, 2: ~is_set}, "masked_fill": {0: ~is_set}}.get(
        name, {1 - at: is_set}
    )
    reads = []
    for place, is_shown in shown.items():
        if type(args[place]) is Ref:
            read = _broadcast(draft, args[place], sizes, dims)
            rows = np.arange(len(is_set)) if read.rows is None else read.rows
            reads.append(read._replace(rows=np.where(is_shown, rows, FILLER)))
    return Rule("dense", len(is_set), reads)


def _transposed_from(draft: Draft, ref: Ref) -> Ref | None:
    """Returns the tensor of three dimensions whose last two `ref` swaps, if there is one."""
    line = draft.maker(ref)
    if line is None or draft.meta(ref).dim() != 3 or draft.tensor(ref).memory.is_written:
        return None
    if name_of(line) == "permute":
        is_swap = [dim % 3 for dim in line.args[1]] == [0, 2, 1]
    else:
        is_swap = name_of(line) == "transpose" and {dim % 3 for dim in line.args[1:]} == {1, 2}
    keeps_gradient = is_swap and draft.tensor(ref).trains == draft.tensor(line.args[0]).trains
    return line.args[0] if keeps_gradient else None


def _loss(draft: Draft, line: Line, _: Shape, count: int) -> Rule | None:
    given = named_arguments(line.op, line.args, line.kwargs)
    logits, labels = given["self"], _on_host(draft, given["target"])
    logits = logits if draft.meta(logits).dim() == 2 else _transposed_from(draft, logits)
    if logits is None or labels is None or given["reduction"] not in (NO_REDUCTION, SUM):
        return None
    if labels.is_floating_point():
        return None
    is_counted, count = (labels != given["ignore_index"]).numpy().ravel(), labels.numel()
    rows = np.where(is_counted, np.arange(count), FILLER)
    read = Read(logits, count, rows, draft.meta(logits).shape[-1:])
    return Rule("loss", count, [read], list((given | {"self": logits}).values()))


def _reshape(draft: Draft, line: Line, _: Shape, count: int) -> Rule:
    return Rule("move", count, [Read(line.args[0], count)])


def _view(draft: Draft, line: Line, sizes: Shape, count: int) -> Rule | None:
    """Makes the same view of the rows' numbers, which have no stride along the features."""
    base, *rest = line.args
    whole = draft.meta(base).shape
    if count == math.prod(sizes) and whole.numel() <= _MOST_NUMBERED:
        numbers = line.op(torch.arange(whole.numel()).view(whole), *rest, **line.kwargs)
        return Rule("move", count, [Read(base, whole.numel(), numbers.numpy().ravel())])
    if len(whole) < 2 or not sizes:
        return None
    rows = math.prod(whole[:-1])
    numbers = line.op(torch.arange(rows).view(*whole[:-1], 1).expand(whole), *rest, **line.kwargs)
    if numbers.stride(-1) or sizes[-1] != whole[-1]:
        return _feature_slice(draft, line, count) or _pooled(draft, line, sizes)
    return Rule("move", math.prod(sizes[:-1]), [Read(base, rows, numbers[..., 0].numpy().ravel())])


def _feature_slice(draft: Draft, line: Line, count: int) -> Rule | None:
    is_cut = name_of(line) in ("slice", "select", "narrow")
    return _along(draft, line, (), count) if is_cut else None


def _pooled(draft: Draft, line: Line, sizes: Shape) -> Rule | None:
    """Pooling over frames, between the two transposes that it needs, as in audio encoders."""
    pooled = _transposed_from(draft, Ref("value", line.results[0]))
    pool = draft.maker(pooled)
    if pool is None or name_of(pool) not in ("avg_pool1d", "max_pool1d"):
        return None
    given = named_arguments(pool.op, pool.args, pool.kwargs)
    frames = _transposed_from(draft, given["self"])
    if frames is None or any(given["padding"]) or given["ceil_mode"] or pool.args[5:]:
        return None
    if any(step != 1 for step in given.get("dilation", ())):
        return None
    (length,), (step,) = given["kernel_size"], given["stride"] or given["kernel_size"]
    numbers = _numbers(draft.meta(frames).shape[:2])
    windows = np.lib.stride_tricks.sliding_window_view(numbers, length, 1)[:, ::step]
    rows = math.prod(sizes[:2])
    return Rule("dense", rows, [Read(frames, numbers.size, windows.reshape(rows, length))])


def _indexed(draft: Draft, line: Line, sizes: Shape, count: int) -> Rule | None:
    base, *rest = line.args
    whole = draft.meta(base).shape
    indices = [None] * (rest[0] % max(len(whole), 1)) + rest[1:] if len(rest) > 1 else rest[0]
    values = [slice(None) if x is None else _on_host(draft, x) for x in indices]
    if not whole or any(x is None for x in values):
        return None
    dims = max(len(values), len(whole) - 1)
    if dims == len(whole) and whole.numel() > _MOST_NUMBERED:
        return None
    numbers = torch.arange(math.prod(whole[:dims])).view(whole[:dims])
    rows = numbers[tuple(values)].numpy().ravel()
    return Rule("move", len(rows), [Read(base, numbers.numel(), rows)])


def _put(draft: Draft, line: Line, sizes: Shape, count: int) -> Rule | None:
    base, *rest = line.args
    return None if base in refs_in(rest) else Rule("dense", count, [Read(base, count)])


def _cat(draft: Draft, line: Line, sizes: Shape, count: int) -> Rule | None:
    pieces, dim = line.args[0], line.args[1] if len(line.args) > 1 else 0
    shapes = [draft.meta(piece).shape for piece in pieces]
    if dim % len(sizes) == len(sizes) - 1 or any(len(x) != len(sizes) or 0 in x for x in shapes):
        return None
    starts = np.cumsum([0, *(math.prod(shape[:-1]) for shape in shapes)]).tolist()
    numbered = [_numbers(shape[:-1], start) for shape, start in zip(shapes, starts, strict=False)]
    rows = np.concatenate(numbered, dim % len(sizes)).ravel()
    reads = [
        Read(piece, end - start, np.where((start <= rows) & (rows < end), rows - start, FILLER))
        for piece, start, end in zip(pieces, starts, starts[1:], strict=False)
    ]
    return Rule("dense", len(rows), reads)


_RULES: dict[str, Callable[..., Rule | None]] = {
    name: rule
    for rule, names in (
        (_unary, "to _to_copy detach dropout gelu silu relu mish softplus square"),
        (_pointwise, "multiply divide true_divide subtract rsub"),
        (_norm, "layer_norm rms_norm"),
        (_product, "linear matmul mm"),
        (_along, "softmax log_softmax logsumexp sum mean amax argmax gather"),
        (_masking, "mul where masked_fill __and__ bitwise_and logical_and"),
        (_loss, "cross_entropy_loss nll_loss_nd"),
        (_reshape, "reshape flatten unflatten squeeze unsqueeze alias contiguous clone"),
        (_view, "slice select narrow permute transpose movedim"),
        (_indexed, "index index_select"),
        (_put, "index_put"),
        (_cat, "cat concat"),
    )
    for name in names.split()
}
