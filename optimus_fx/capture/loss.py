"""Weights a mean cross-entropy by the label tokens of the whole step.

The step's loss is the average over microbatches. If each divides its summed cross-entropy by the
*average* label count in place of its own, that average is the mean over all label tokens.
"""

from collections import Counter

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
    is_view,
    kernel_name,
    operations,
    origin,
    shape,
    source,
    value,
)

_CROSS_ENTROPY = {"nll_loss_forward", "nll_loss2d_forward", "_log_softmax"}
_CASTS = {"_to_copy", "clone"}
_SUMS = {"add", "sub", "neg", "reshape", *_CASTS}


def pool_label_counts(graph: Graph, loss: Node) -> dict[str, Node]:
    """For each term of the loss that is a cross-entropy divided by a count, put a scalar in place
    of the count. Returns the counts by their scalars' names.

    A name comes from the term's head, so that it is the same on every path through the model.
    """
    counts: dict[str, Node] = {}
    terms_of_head: Counter[str] = Counter()
    for mean in list(filter(_is_mean_cross_entropy, dict.fromkeys(_terms(loss)))):
        head = _head(mean)
        name = f"labels {terms_of_head[head]} of {head}"
        terms_of_head[head] += 1
        counts[name] = _replace_count(graph, mean, name)
    return counts


def _replace_count(graph: Graph, mean: Node, name: str) -> Node:
    count = arguments(mean)[1]
    given = add_source(graph, Source("scalar", name), blank((), torch.float64))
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
    """The summands of a scalar, without the factors that are the same for every microbatch."""
    if node.op == "call_function" and kernel_name(node) in _SUMS:
        return [term for summand in node.all_input_nodes for term in _terms(summand)]
    if calls(node, aten.mul.Tensor, aten.div.Tensor) and shape(node) == ():
        first, second = node.args
        if isinstance(first, Node) and not _reads_batch(second):
            return _terms(first)
        if calls(node, aten.mul.Tensor) and isinstance(second, Node) and not _reads_batch(first):
            return _terms(second)
    return [node]


def _reads_batch(item: object) -> bool:
    return isinstance(item, Node) and any(is_source(node, "batch") for node in ancestors([item]))


def _after_logits(total: Node) -> set[Node]:
    return ancestors([total], follow=lambda item: not is_matmul(item))


def _head(mean: Node) -> str:
    """The weights of the products that make the logits."""
    products = filter(is_matmul, _after_logits(arguments(mean)[0]))
    operands = [item for node in products for item in node.all_input_nodes]
    found = ancestors(operands, follow=lambda item: is_view(item) or kernel_name(item) in _CASTS)
    return min((source(node).name for node in found if is_source(node, "parameter")), default="")


def _is_mean_cross_entropy(node: Node) -> bool:
    if not calls(node, aten.div.Tensor) or shape(node) != ():
        return False
    total, count = arguments(node)
    if not _reads_batch(count) or any(
        is_source(item, "parameter") or is_random(item.target, item.args, item.kwargs)
        for item in ancestors([count])
    ):
        return False
    return any(kernel_name(item) in _CROSS_ENTROPY for item in _after_logits(total))
