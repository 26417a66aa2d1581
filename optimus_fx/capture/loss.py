"""Weights a mean cross-entropy by the label tokens of the whole step.

The step's loss is the average over microbatches. If each divides its summed cross-entropy by the
*average* label count in place of its own, that average is the mean over all label tokens.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from optimus_fx.errors import CaptureError
from optimus_fx.graphs import (
    Source,
    add_source,
    ancestors,
    arguments,
    aten,
    blank,
    calls,
    emit,
    is_matmul,
    is_random,
    is_source,
    is_view,
    kernel_name,
    operations,
    origin,
    source,
    value,
)

_CROSS_ENTROPY = {"nll_loss_forward", "nll_loss2d_forward", "_log_softmax", "logsumexp"}
_CASTS = {"_to_copy", "clone", "contiguous"}
_LINEAR = {"add", "sub", "neg", "cat", "sum", "mean", "where", "nan_to_num", *_CASTS}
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


def pool_label_counts(
    graph: Graph,
    loss: Node,
    guards: Collection[Node],
    numbers: Mapping[str, float],
    differentiated: Collection[str],
) -> tuple[dict[Term, Node | float], str | None]:
    """Put a scalar in place of each mean cross-entropy's count. `numbers` are the batch's own.

    Returns the counts, and if one cannot be pooled, why.
    """
    counts: dict[Term, Node | float] = {}
    obstacle = None
    for mean in dict.fromkeys(_means(loss, _read_counts(guards), numbers)):
        if reason := _count_obstacle(mean, numbers) or _backward_obstacle(mean, differentiated):
            obstacle = reason
            continue
        name = _head(mean.total), tuple(sorted(_batch_inputs(_after_logits(mean.total))))
        term = Term(*name, sum(other[:2] == name for other in counts))
        _divide_by(graph, mean, add_source(graph, Source("scalar", str(term)), _SCALAR))
        counts[term] = _unclamped(mean.count)
    return counts, obstacle


def _means(node: Any, read: Mapping[float, set[str]], given: Mapping[str, float]) -> list[_Mean]:
    """The innermost means in which `node` is linear, with factors that no batch changes."""
    if not isinstance(node, Node) or node.op != "call_function" or is_matmul(node):
        return []
    name, args = kernel_name(node), arguments(node)
    followed: Sequence[Any] = ()
    if name in _LINEAR or is_view(node):
        followed = node.all_input_nodes
    elif name in ("mul", "div"):
        pairs = [args[:2], args[1::-1]] if name == "mul" else [args[:2]]
        followed = [item for item, factor in pairs if not _batch_inputs(_ancestors(factor))]
    inner = [mean for item in followed if _has_entropy(item) for mean in _means(item, read, given)]
    return inner or _own_mean(node, read, given)


def _own_mean(
    node: Node, read: Mapping[float, set[str]], given: Mapping[str, float]
) -> list[_Mean]:
    name, args = kernel_name(node), arguments(node)
    if name == "mean" and value(node).numel() == 1 and _has_entropy(args[0]):
        return [_Mean(node, args[0], value(args[0]).numel())]
    if name == "div" and _has_entropy(args[0]) and not node.kwargs:
        total, count = args
        if isinstance(count, Node):
            is_count = value(count).numel() == 1 and not _has_entropy(count)
        else:  # as in `total / mask.sum().item()`
            is_read = count in read and read[count] <= _batch_inputs(_after_logits(total))
            is_count = value(total).numel() == 1 and (is_read or count in given.values())
        return [_Mean(node, total, count)] if is_count else []
    for total, factor in (args, args[::-1]) if name == "mul" else ():
        if (
            calls(factor := _unscaled(factor), aten.reciprocal.default)
            and value(factor).numel() == 1
        ):
            return [_Mean(factor, total, factor.args[0])] if _has_entropy(total) else []
    return []


def _count_obstacle(mean: _Mean, numbers: Mapping[str, float]) -> str | None:
    nodes = _ancestors(mean.count)
    if any(is_source(n, "parameter") or is_random(n.target, n.args, n.kwargs) for n in nodes):
        return (
            "The loss divides a cross-entropy by a count that depends on weights or random "
            "numbers, which cannot be pooled over microbatches. Choose the labels in the collator."
        )
    given = _batch_inputs(nodes) if all(value(node).dim() == 0 for node in nodes) else set()
    if not nodes and kernel_name(mean.node) == "div":
        given = {name for name, number in numbers.items() if number == mean.count}
    if given:
        return (
            f"The loss divides a cross-entropy by {min(given)}, which may count one microbatch or "
            "all of them. Leave it out of the batch: step weights a mean cross-entropy by all "
            "label tokens itself."
        )
    return None


def _backward_obstacle(mean: _Mean, differentiated: Collection[str]) -> str | None:
    weights = (
        source(node).name for node in ancestors([mean.total]) if is_source(node, "parameter")
    )
    if _backward_uses(mean) or not any(name in differentiated for name in weights):
        return None
    return (
        "The loss takes a mean cross-entropy whose backward pass is hand-written, so its label "
        "count cannot be pooled over microbatches. Have the autograd.Function return the sum, and "
        "divide by the count outside it."
    )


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


def _unclamped(count: Any) -> Node | float:
    """Without a guard against there being no labels, which pooling makes needless."""
    while isinstance(count, Node) and kernel_name(count) in ("clamp", "clamp_min"):
        count = arguments(count)[0]
    return count


def _read_counts(guards: Collection[Node]) -> dict[float, set[str]]:
    """Each count that forward read into Python, and the batch tensors that it came from."""
    reads = (arguments(guard) for guard in guards if calls(guard, aten.eq.Scalar))
    return {n: _batch_inputs(ancestors([node])) for node, n in reads if kernel_name(node) == "sum"}


def _ancestors(item: object) -> set[Node]:
    return ancestors([item]) if isinstance(item, Node) else set()


def _batch_inputs(nodes: Collection[Node]) -> set[str]:
    return {source(node).name for node in nodes if is_source(node, "batch")}


def _after_logits(total: Node) -> set[Node]:
    return ancestors([total], follow=lambda item: not is_matmul(item))


def _has_entropy(item: object) -> bool:
    nodes = _after_logits(item) if isinstance(item, Node) else ()
    return any(kernel_name(node) in _CROSS_ENTROPY for node in nodes)


def _head(total: Node) -> str:
    """The matrix that makes the logits. Not its bias: that is added apart on strided inputs."""
    products = filter(is_matmul, _after_logits(total))
    operands = [item for node in products for item in arguments(node)[-2:]]
    found = ancestors(operands, follow=lambda item: is_view(item) or kernel_name(item) in _CASTS)
    return min((source(node).name for node in found if is_source(node, "parameter")), default="")
