"""Finds what an encoder computes from frozen weights alone, which may be cached by its input."""

import functools
import hashlib
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from optimus_fx.cost.kernels import flops
from optimus_fx.graphs import (
    ancestors,
    aten,
    calls,
    is_attention,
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
from optimus_fx.partitioner.dimensions import Dimensions, dimensions, tensor_arguments
from optimus_fx.partitioner.parts import Dataflow
from optimus_fx.schedule.work import LLM

_KEEP_ORDER = aten.reshape.default, aten.clone.default, aten.contiguous.default
_LEAST_SHARE = 0.9  # of the frozen FLOPs, that caching image by image has to cover


@dataclass(frozen=True, eq=False)
class Frozen:
    """All else reads the frozen work through its `features`. They and the batch's `inputs` consist
    of this many `items`, one after another, and each item's features follow from its own input.

    `digest` is equal for equal functions of one item, whatever the number of items.
    """

    features: tuple[Node, ...]
    inputs: tuple[str, ...]
    items: int
    digest: bytes


def find_frozen(flow: Dataflow, part_of: Mapping[Node, str]) -> dict[str, Frozen]:
    """An item is an image where the graph shows that images do not mix, else the microbatch."""
    fixed = _fixed_nodes(flow)
    found = {}
    for part in dict.fromkeys(name for name in part_of.values() if name != LLM):
        own = {node for node, name in part_of.items() if name == part and node in fixed}
        if any(map(flops, own)):
            found[part] = _by_image(flow, own) or _frozen(flow, _features(flow, own), 1, {})
    return found


def content_digest(tensor: torch.Tensor) -> bytes:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha256(data.numpy().data).digest()


def _fixed_nodes(flow: Dataflow) -> set[Node]:
    """Those with no random draw and no trainable weight behind them."""
    graph, trainable = flow.trace.graph, flow.trace.trainable
    fixed = {
        node
        for node in graph.find_nodes(op="placeholder")
        if not is_source(node, "gradient", "scalar")
        and not (is_source(node, "parameter") and source(node).name in trainable)
    }
    for node in operations(graph):
        is_forward = not origin(node).backward and fixed.issuperset(node.all_input_nodes)
        if is_forward and not is_random(node.target, node.args, node.kwargs):
            fixed.add(node)
    return fixed


def _features(flow: Dataflow, region: set[Node]) -> tuple[Node, ...]:
    def base(node: Node) -> Node:
        is_copy = calls(node, *_KEEP_ORDER) or (is_view(node) and not calls(node, operator.getitem))
        return base(node.all_input_nodes[0]) if is_copy and node.args[0] in region else node

    leaving = {base(node) for node in region if not region.issuperset(node.users)}
    return tuple(sorted(leaving, key=flow.position.__getitem__))


def _by_image(flow: Dataflow, own: set[Node]) -> Frozen | None:
    nodes = sorted(ancestors(own), key=flow.position.__getitem__)
    inputs = [node for node in nodes if is_source(node, "batch")]
    counts = {shape(node)[:1] for node in inputs}
    if len(counts) != 1 or (images := math.prod(counts.pop())) < 2:
        return None
    axes: dict[Node, Any] = dict.fromkeys(inputs, 0)
    for node in nodes:
        readers = [item for item in node.all_input_nodes if flow.inputs[item]]
        if readers and all(item in axes for item in readers):
            axis = _axis(node, axes, images)
            axes.update({} if axis is None else {node: axis})
    region = own.intersection(axes)
    features = _features(flow, region)
    if sum(map(flops, region)) < _LEAST_SHARE * sum(map(flops, own)):
        return None
    if not all(type(axes[n]) is int and math.prod(shape(n)[: axes[n]]) == 1 for n in features):
        return None
    return _frozen(flow, features, images, axes)


def _axis(node: Node, axes: Mapping[Node, Any], images: int) -> Any:
    """The dimension whose outermost factor counts the images, or one for each result. None if the
    operation may mix images, or treat one unlike another."""
    first = node.all_input_nodes[0]
    if calls(node, operator.getitem):
        return axes[first][node.args[1]]
    if calls(node, aten.reshape.default):
        before, sizes = math.prod(shape(first)[: axes[first]]), shape(node)
        starts = (dim for dim in range(len(sizes)) if math.prod(sizes[:dim]) == before)
        return next((dim for dim in starts if sizes[dim] % images == 0), None)
    dims, tensors = _dimensions(node), tensor_arguments(node)
    if dims is None:
        return None
    pairs = list(zip(tensors, dims.inputs, strict=True))
    label, *others = {labels[axes[item]] for item, labels in pairs if item in axes}
    if label is None or others:
        return None
    if any(value(t).stride(x.index(label)) for t, x in pairs if t not in axes and label in x):
        return None  # another operand differs from image to image
    found = [labels.index(label) if label in labels else None for labels in dims.outputs]
    return found if isinstance(value(node), tuple | list) else found[0]


def _dimensions(node: Node) -> Dimensions | None:
    """With the samples of attention and convolutions, which tensor parallelism does not cut."""
    if not is_attention(node) and not calls(node, aten.convolution.default):
        return dimensions(node)
    first, *others = map(value, tensor_arguments(node))

    def labels(item: Any, may_have_samples: bool = True) -> tuple[int | None, ...]:
        count = item.dim() if torch.is_tensor(item) else 0
        has_samples = may_have_samples and count and len(item) == len(first)
        return tuple(0 if has_samples and not dim else None for dim in range(count))

    rest = [labels(item, is_attention(node) and item.dim() == first.dim()) for item in others]
    results = value(node) if is_attention(node) else [value(node)]
    return Dimensions([labels(first), *rest], list(map(labels, results)))


def _frozen(
    flow: Dataflow, features: tuple[Node, ...], items: int, axes: Mapping[Node, Any]
) -> Frozen:
    digests: dict[Node, str] = {}

    def operand(reader: Node, node: Node) -> Any:
        """With one item's shape. What is the same for all items may be expanded to their number."""
        if not torch.is_tensor(value(node)):
            return digests[node]
        axis = axes.get(node)
        if type(axes.get(reader)) is int and not flow.inputs[node]:
            is_aligned = len(shape(node)) == len(shape(reader))
            is_expanded = is_aligned and not value(node).stride(axes[reader])
            axis = axes[reader] if is_expanded and shape(node)[axes[reader]] % items == 0 else None
        return digests[node], [
            n // items if dim == axis else n for dim, n in enumerate(shape(node))
        ]

    def described(node: Node) -> object:
        if is_source(node, "constant"):
            return content_digest(flow.trace.constants[source(node).name])
        if node.op == "placeholder":
            return source(node), value(node).dtype
        operands = map_arg((node.args, node.kwargs), functools.partial(operand, node))
        return kernel_name(node), str(node.target), operands

    nodes = sorted(ancestors(features), key=flow.position.__getitem__)
    for node in nodes:
        # These differ with the number of images. What they do shows in their readers' operands.
        if calls(node, *_KEEP_ORDER) if flow.inputs[node] else calls(node, aten.expand.default):
            digests[node] = digests[node.all_input_nodes[0]]
        else:
            digests[node] = hashlib.sha256(repr(described(node)).encode()).hexdigest()
    inputs = tuple(sorted(source(node).name for node in nodes if is_source(node, "batch")))
    whole = repr([digests[node] for node in features]).encode()
    return Frozen(features, inputs, items, hashlib.sha256(whole).digest())
