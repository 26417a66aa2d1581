"""Weights a mean cross-entropy by the label tokens of the whole step.

The step's loss is the average over microbatches. If each divides its summed cross-entropy by the
*average* label count in place of its own, that average is the mean over all label tokens.
"""

import torch
from torch.fx import Graph, Node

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
    kernel_name,
    operations,
    origin,
    shape,
    value,
)

_CROSS_ENTROPY = {"nll_loss_forward", "nll_loss2d_forward", "_log_softmax"}
_SUMS = {"add", "sub", "neg", "reshape", "_to_copy", "clone"}


def pool_label_count(graph: Graph, loss: Node) -> Node | None:
    """Put the "denominator" scalar in place of the label count, and return the count's node.

    This applies if exactly one term of the loss is a cross-entropy divided by a count.
    """
    means = {term for term in _terms(loss) if _is_mean_cross_entropy(term)}
    if len(means) != 1:
        return None
    mean = means.pop()
    count = arguments(mean)[1]
    given = add_source(graph, Source("scalar", "denominator"), blank((), torch.float64))
    with graph.inserting_before(mean):
        pooled = emit(graph, mean, aten._to_copy.default, given, dtype=value(mean).dtype)
    for node in operations(graph):
        is_its_backward = origin(node).backward and origin(node).autograd == origin(mean).autograd
        if node is mean or is_its_backward:
            node.replace_input_with(count, pooled)
    while kernel_name(count) in ("clamp", "clamp_min"):  # a guard against no labels, now needless
        count = arguments(count)[0]
    return count


def _terms(node: Node) -> list[Node]:
    """The summands of a scalar, without their constant factors."""
    inputs = node.all_input_nodes
    is_scaled = calls(node, aten.mul.Tensor, aten.div.Tensor) and not isinstance(node.args[1], Node)
    if node.op == "call_function" and (is_scaled or kernel_name(node) in _SUMS):
        return [term for summand in inputs for term in _terms(summand)]
    return [node]


def _is_mean_cross_entropy(node: Node) -> bool:
    if not calls(node, aten.div.Tensor) or shape(node) != ():
        return False
    total, count = arguments(node)
    counted_from = ancestors([count])
    if not any(is_source(item, "batch") for item in counted_from) or any(
        is_source(item, "parameter") or is_random(item.target, item.args, item.kwargs)
        for item in counted_from
    ):
        return False
    summed_from = ancestors([total], follow=lambda item: not is_matmul(item))
    return any(kernel_name(item) in _CROSS_ENTROPY for item in summed_from)
