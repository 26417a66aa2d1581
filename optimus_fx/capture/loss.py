"""Weights a mean cross-entropy by the label tokens of the whole step.

The step's loss is the average over microbatches. If each divides its summed cross-entropy by the
*average* label count in place of its own, that average is the mean over all label tokens.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from optimus_fx.errors import CaptureError
from optimus_fx.graphs import (
    Source,
    add_source,
    ancestors,
    arguments,
    aten,
    calls,
    emit,
    is_layer,
    is_matmul,
    is_opaque,
    is_random,
    is_source,
    is_view,
    kernel_name,
    layer_forward,
    named,
    operations,
    origin,
    source,
    value,
)
from optimus_fx.sizes import Sizes, blank, evaluate, is_tensor

_CROSS_ENTROPY = {"nll_loss_forward", "nll_loss2d_forward", "_log_softmax", "logsumexp"}
_CASTS = {"_to_copy", "clone", "contiguous"}
_LINEAR = {"add", "sub", "neg", "cat", "sum", "mean", "where", "nan_to_num", *_CASTS}
_MEAN = 1  # ATen's number for that reduction
_SCALAR = blank((), torch.float64)


class Term(NamedTuple):
    """Names a mean cross-entropy so that it is recognised on another path through the model."""

    head: str
    inputs: tuple[str, ...]
    ordinal: int


LabelCounts = dict[Term, float]


class _Mean(NamedTuple):
    """`node` divides the cross-entropies in `total` by `count`."""

    node: Node
    total: Node
    count: Any


def average_counts(microbatches: Sequence[LabelCounts]) -> dict[str, float]:
    """The scalars that `pool_label_counts` asks for, given all replicas' microbatches."""
    averages = {}
    for head in dict.fromkeys(term.head for counts in microbatches for term in counts):
        own = [{t: n for t, n in counts.items() if t.head == head} for counts in microbatches]
        terms, most = set().union(*own), max(map(len, own))
        if len(terms) > most > 1:
            raise CaptureError(
                f"Microbatches take different sets of cross-entropies from {head or 'one head'}, "
                "so it is unclear which share a mean. Compute the same terms in each, with -100 "
                "for the labels that it lacks."
            )
        for term in terms:
            total = sum(n for counts in own for t, n in counts.items() if t == term or most == 1)
            averages[str(term)] = (total or 1) / len(microbatches)
    return averages


def count_labels(
    counts: Mapping[Term, Any], inputs: Callable[[Source], torch.Tensor], sizes: Sizes
) -> LabelCounts:
    """One microbatch's, from the counts that `pool_label_counts` returned."""

    def computed(item: Any) -> Any:
        if not isinstance(item, Node):
            return torch.device("cpu") if isinstance(item, torch.device) else evaluate(item, sizes)
        if item.op == "placeholder":
            return inputs(source(item))
        args, kwargs = map_aggregate((item.args, item.kwargs), computed)
        return item.target(*args, **kwargs)  # type: ignore[operator]

    return {term: float(computed(count)) for term, count in counts.items()}


def pool_label_counts(graph: Graph, loss: Node) -> tuple[dict[Term, Any], str | None]:
    """Put a scalar in place of each mean cross-entropy's count.

    Returns the counts, and if one cannot be pooled, why.
    """
    counts: dict[Term, Any] = {}
    means, obstacle = dict.fromkeys(_means(loss)), None
    pooled = set().union(*(_after_logits(mean.total) for mean in means))
    if any(_hides_mean(node, node in pooled) for node in _after_logits(loss)):
        obstacle = (
            "The loss takes a mean cross-entropy inside an autograd.Function or an opaque module, "
            "so its label count cannot be pooled over microbatches. Have that return the sum, and "
            "divide by the count outside it."
        )
    for mean in means:
        if reason := _count_obstacle(mean):
            obstacle = reason
            continue
        name = _head(mean.total), tuple(sorted(_batch_inputs(_after_logits(mean.total))))
        term = Term(*name, sum(other[:2] == name for other in counts))
        _divide_by(graph, mean, add_source(graph, Source("scalar", str(term)), _SCALAR))
        counts[term] = _unclamped(mean.count)
    return counts, obstacle


def _means(node: Any) -> list[_Mean]:
    """The innermost means in which `node` is linear, with factors that no batch changes."""
    if not isinstance(node, Node) or node.op != "call_function" or _makes_logits(node):
        return []
    name, args = kernel_name(node), arguments(node)
    followed: Sequence[Any] = ()
    if name in _LINEAR or is_view(node):
        followed = node.all_input_nodes
    elif name in ("mul", "div"):
        pairs = [args[:2], args[1::-1]] if name == "mul" else [args[:2]]
        followed = [item for item, factor in pairs if not _batch_inputs(_ancestors(factor))]
    inner = [mean for item in followed if _has_entropy(item) for mean in _means(item)]
    return inner or _own_mean(node)


def _own_mean(node: Node) -> list[_Mean]:
    name, args = kernel_name(node), arguments(node)
    if name == "mean" and value(node).numel() == 1 and _has_entropy(args[0]):
        return [_Mean(node, args[0], value(args[0]).numel())]
    if name == "div" and _has_entropy(args[0]) and not node.kwargs and isinstance(args[1], Node):
        total, count = args
        is_count = value(count).numel() == 1 and not _has_entropy(count)
        if _role(count) == "read":  # it was matched by its value, which may be chance
            is_count = _batch_inputs([count]) <= _batch_inputs(_after_logits(total))
        return [_Mean(node, total, count)] if is_count and _role(count) != "number" else []
    for total, factor in (args, args[::-1]) if name == "mul" else ():
        if (
            calls(factor := _unscaled(factor), aten.reciprocal.default)
            and value(factor).numel() == 1
        ):
            return [_Mean(factor, total, factor.args[0])] if _has_entropy(total) else []
    return []


def _count_obstacle(mean: _Mean) -> str | None:
    nodes = _ancestors(mean.count)
    inputs = [node for node in nodes if node.op == "placeholder"]
    if not all(is_source(node, "batch", "buffer") for node in inputs) or any(
        is_random(node.target, node.args, node.kwargs) or is_layer(node) for node in nodes
    ):
        return (
            "The loss divides a cross-entropy by a count that depends on weights or random "
            "numbers, which cannot be pooled over microbatches. Choose the labels in the collator."
        )
    if given := _batch_inputs([node for node in inputs if _role(node) == "given"]):
        return (
            f"The loss divides a cross-entropy by {min(given)}, which may count one microbatch or "
            "all of them. Leave it out of the batch: step weights a mean cross-entropy by all "
            "label tokens itself."
        )
    return None


def _inner_kernels(node: Node) -> list[Node]:
    """The forward of a template that is called on labels."""
    if not calls(node, layer_forward):
        return []
    kinds = [value(item).dtype for item in node.all_input_nodes if is_source(item, "batch")]
    nodes = operations(arguments(node)[0].template.graph) if torch.int64 in kinds else ()
    return [own for own in nodes if not origin(own).backward]


def _is_entropy(node: Node) -> bool:
    """What an opaque module makes of labels is taken to be one, if it is a single number."""
    inner = _inner_kernels(node)
    if any(map(is_opaque, inner)):
        return any(item.dim() == 0 for item in value(node))
    return any(kernel_name(own) in _CROSS_ENTROPY for own in (node, *inner))


def _hides_mean(node: Node, is_divided: bool) -> bool:
    if not calls(node, layer_forward) or not _is_entropy(node):
        return False
    inner = _inner_kernels(node)
    if any(map(is_opaque, inner)):
        return not is_divided

    def is_mean(own: Node) -> bool:
        if kernel_name(own).startswith("nll_loss"):
            return bool(named(own)["reduction"] == _MEAN)
        is_number = is_tensor(value(own)) and value(own).numel() == 1
        return kernel_name(own) in ("div", "mean") and is_number and _has_entropy(own.args[0])

    return any(map(is_mean, inner))


def _backward_uses(mean: _Mean) -> list[Node]:
    """Where autograd applies the count to the gradient."""
    backward = [node for node in operations(mean.node.graph) if origin(node).backward]
    if calls(mean.node, aten.reciprocal.default):
        return [n for n in backward if any(_unscaled(i) is mean.node for i in n.all_input_nodes)]
    number = origin(mean.node).autograd
    own = [node for node in backward if number is not None and origin(node).autograd == number]
    # Checkpointing recomputes under the same number, and autograd's own division comes last.
    return [node for node in own if kernel_name(node) == "div"][-1:]


def _unscaled(factor: Any) -> Any:
    while calls(factor, aten.mul.Tensor) and not isinstance(factor.args[1], Node):
        factor = factor.args[0]
    return factor


def _divide_by(graph: Graph, mean: _Mean, scalar: Node) -> None:
    """In forward and in backward."""
    node, uses = mean.node, _backward_uses(mean)
    wide = torch.promote_types(value(node).dtype, torch.float32)
    with graph.inserting_before(node):
        is_mean = kernel_name(node) == "mean"
        dtype = wide if is_mean else value(node).dtype
        pooled = emit(graph, node, aten._to_copy.default, scalar, dtype=dtype)
        if is_mean:
            total = emit(graph, node, aten.sum.default, mean.total, dtype=wide)
            quotient = emit(graph, node, aten.div.Tensor, total, pooled)
            cast = emit(graph, node, aten._to_copy.default, quotient, dtype=value(node).dtype)
            node.target, node.kwargs = aten.reshape.default, {}
            node.args = cast, list(value(node).shape)
    if calls(node, aten.reciprocal.default):
        node.args = (pooled,)  # backward reads this node's result
        return
    for division in uses if is_mean else (node, *uses):
        division.target, division.args = aten.div.Tensor, (division.args[0], pooled)


def _unclamped(count: Any) -> Any:
    """Without a guard against there being no labels, which pooling makes needless."""
    while isinstance(count, Node) and kernel_name(count) in ("clamp", "clamp_min"):
        count = arguments(count)[0]
    return count


def _role(node: Node) -> str:
    return node.meta["provenance"].role if is_source(node, "batch") else ""


def _ancestors(item: object) -> set[Node]:
    return ancestors([item]) if isinstance(item, Node) else set()


def _batch_inputs(nodes: Collection[Node]) -> set[str]:
    """The fields of the batch that the host computed these from."""
    inputs = (node for node in nodes if is_source(node, "batch") and "provenance" in node.meta)
    return {name for node in inputs for name in node.meta["provenance"].fields}


def _makes_logits(node: Node) -> bool:
    if not calls(node, layer_forward):
        return is_matmul(node)
    return any(map(is_matmul, operations(arguments(node)[0].template.graph))) or any(
        is_source(item, "module") for item in node.all_input_nodes
    )


def _after_logits(total: Node) -> set[Node]:
    return ancestors([total], follow=lambda item: not _makes_logits(item))


def _has_entropy(item: object) -> bool:
    return any(map(_is_entropy, _after_logits(item) if isinstance(item, Node) else ()))


def _head(total: Node) -> str:
    """The matrix that makes the logits. Not its bias: that is added apart on strided inputs."""
    products = filter(_makes_logits, _after_logits(total))
    operands = [
        item
        for node in products
        for item in (node.all_input_nodes if is_layer(node) else arguments(node)[-2:])
    ]
    found = ancestors(operands, follow=lambda item: is_view(item) or kernel_name(item) in _CASTS)
    return min((source(node).name for node in found if is_source(node, "parameter")), default="")
