"""Finds what an encoder computes from frozen weights alone, which may be cached by its input."""

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from optimus_fx.capture.trace import layer_call
from optimus_fx.cost.kernels import flops
from optimus_fx.ir.dimensions import Dimensions, dimensions, tensor_arguments
from optimus_fx.ir.graphs import (
    ancestors,
    arguments,
    aten,
    calls,
    is_attention,
    is_layer,
    is_random,
    is_source,
    is_view,
    kernel_name,
    operations,
    origin,
    result,
    shape,
    source,
    value,
)
from optimus_fx.ir.grid import LLM
from optimus_fx.ir.sizes import (
    Size,
    Sizes,
    evaluator,
    example_of,
    is_symbolic,
    is_tensor,
    quotient,
    substitute,
    symbol,
)
from optimus_fx.partitioner.parts import Dataflow

_KEEP_ORDER = aten.reshape.default, aten.clone.default, aten.contiguous.default
Axes = dict[Node, Any]  # the dimension that counts the images; a list for several results


@dataclass(frozen=True, eq=False)
class Frozen:
    """An encoder's cacheable work, which other nodes read only through its `features`. Those and
    the host's `inputs` are `items` items laid end to end. An item's features depend only on its own
    input and `shared_inputs`. `digest` and `sizes` identify that function, for any item count."""

    features: tuple[Node, ...]
    inputs: tuple[str, ...]
    shared_inputs: tuple[str, ...]
    items: Size
    digest: bytes
    sizes: Callable[[Sizes], tuple[int, ...]]


class _Description(NamedTuple):
    """A function as text, with the sizes taken out and listed beside it."""

    text: str
    sizes: list[Size]


def find_frozen(flow: Dataflow, part_of: Mapping[Node, str]) -> dict[str, Frozen]:
    """Maps encoders to their cacheable work, by image if images never mix, else by microbatch."""
    fixed = _fixed_nodes(flow)
    frozen = {}
    for part in dict.fromkeys(name for name in part_of.values() if name != LLM):
        region = {node for node, name in part_of.items() if name == part and node in fixed}
        if any(map(_is_heavy, region)):
            frozen[part] = _by_image(flow, region) or _frozen(flow, _features(flow, region), 1, {})
    return frozen


def content_digest(tensor: torch.Tensor) -> bytes:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha256(data.numpy().data).digest()


def _is_heavy(node: Node) -> bool:
    return is_layer(node) or bool(flops(node))


def _draws(node: Node) -> bool:
    nodes = operations(layer_call(node).joint.graph) if is_layer(node) else [node]
    return any(is_random(call.target, call.args, call.kwargs) for call in nodes)


def _fixed_nodes(flow: Dataflow) -> set[Node]:
    """Returns the forward nodes that depend on no random draw and no trainable weight."""
    graph, trainable = flow.trace.graph, flow.trace.trainable
    fixed = {
        node
        for node in graph.find_nodes(op="placeholder")
        if not is_source(node, "gradient", "scalar")
        and not (is_source(node, "parameter") and source(node).name in trainable)
    }
    for node in operations(graph):
        is_forward = not origin(node).backward
        if is_forward and fixed.issuperset(node.all_input_nodes) and not _draws(node):
            fixed.add(node)
    return fixed


def _features(flow: Dataflow, region: set[Node]) -> tuple[Node, ...]:
    def base(node: Node) -> Node:
        is_copy = calls(node, *_KEEP_ORDER) or (is_view(node) and not calls(node, operator.getitem))
        return base(node.all_input_nodes[0]) if is_copy and node.args[0] in region else node

    leaving = {base(node) for node in region if not region.issuperset(node.users)}
    return tuple(sorted(leaving, key=flow.position.__getitem__))


def _by_image(flow: Dataflow, region: set[Node]) -> Frozen | None:
    """Returns the region's cacheable work by image, or None if it may mix images."""
    nodes = sorted(ancestors(region), key=flow.position.__getitem__)
    inputs = [node for node in nodes if is_source(node, "batch") and shape(node)]
    counts = {shape(node)[0] for node in inputs if flow.inputs[node] & flow.media}
    if len(counts) != 1 or (images := counts.pop()) in (0, 1):
        return None
    axes = _image_axes(nodes, {node: 0 for node in inputs if shape(node)[0] == images}, images)
    if not all(node in axes for node in region if _is_heavy(node) and flow.inputs[node]):
        return None
    features = _features(flow, region.intersection(axes))
    if not all(type(axes[n]) is int and math.prod(shape(n)[: axes[n]]) == 1 for n in features):
        return None
    return _frozen(flow, features, images, axes)


def _image_axes(nodes: list[Node], given: Axes, images: Size) -> Axes:
    """Finds each node's image axis. Omits nodes that may mix images, and all that follows them."""
    axes = dict(given)
    mixed: set[Node] = set()
    for node in nodes:
        if not mixed.isdisjoint(node.all_input_nodes):
            mixed.add(node)
        elif any(arg in axes for arg in node.all_input_nodes):
            if (axis := _axis(node, axes, images)) is None:
                mixed.add(node)
            else:
                axes[node] = axis
    return axes


def _template_axes(layer: Node, axes: Axes, images: Size) -> tuple[list[Node], Axes, Size] | None:
    """Returns a layer's template nodes, their image axes and the template's count of images."""
    joint, args = layer_call(layer).joint, arguments(layer)[1:]
    placeholders = joint.graph.find_nodes(op="placeholder")
    inputs = (node for node in placeholders if is_source(node, "activation", "batch"))
    outer = {node: args[int(source(node).name)] for node in inputs if source(node).name.isdigit()}
    given = {node: axes[arg] for node, arg in outer.items() if arg in axes}
    counts = {shape(node)[axis] for node, axis in given.items()}
    if len(counts) > 1 or any(shape(outer[node])[axis] != images for node, axis in given.items()):
        return None
    key = _template_axes, tuple(given.items())
    if key not in joint.derived:
        nodes, count = sorted(ancestors(result(joint.graph)[0])), counts.pop() if counts else 1
        joint.derived[key] = nodes, _image_axes(nodes, given, count), count
    return joint.derived[key]


def _axis(node: Node, axes: Axes, images: Size) -> Any:
    """Returns the dimension whose outermost factor counts the images, or one for each result. None
    if the operation may mix images, or treat them differently."""
    first = node.all_input_nodes[0]
    if calls(node, operator.getitem):
        return axes[first][node.args[1]]
    if is_layer(node):
        inner = _template_axes(node, axes, images)
        results = result(layer_call(node).joint.graph)[0]
        return inner and [*map(inner[1].get, results), None]
    if calls(node, aten.reshape.default):
        before, sizes = math.prod(shape(first)[: axes[first]]), shape(node)
        starts = (dim for dim in range(len(sizes)) if math.prod(sizes[:dim]) == before)
        return next((dim for dim in starts if quotient(sizes[dim], images) is not None), None)
    dims, tensors = _dimensions(node), tensor_arguments(node)
    if dims is None:
        return None
    pairs = list(zip(tensors, dims.inputs, strict=True))
    label, *others = {labels[axes[arg]] for arg, labels in pairs if arg in axes}
    if label is None or others:
        return None
    if any(_stride(t, x.index(label)) for t, x in pairs if t not in axes and label in x):
        return None  # another operand differs from image to image
    outputs = [labels.index(label) if label in labels else None for labels in dims.outputs]
    return outputs if isinstance(value(node), tuple | list) else outputs[0]


def _stride(node: Node, dim: int) -> int:
    return example_of(value(node)).stride(dim)


def _dimensions(node: Node) -> Dimensions | None:
    """Like `dimensions`, but labels the samples of attention and convolutions, which TP ignores."""
    if not is_attention(node) and not calls(node, aten.convolution.default):
        return dimensions(node)
    first, *others = map(value, tensor_arguments(node))

    def labels(val: Any, may_have_samples: bool = True) -> tuple[int | None, ...]:
        count = val.dim() if is_tensor(val) else 0
        has_samples = may_have_samples and count and val.shape[0] == first.shape[0]
        return tuple(0 if has_samples and not dim else None for dim in range(count))

    rest = [labels(val, is_attention(node) and val.dim() == first.dim()) for val in others]
    results = value(node) if is_attention(node) else [value(node)]
    return Dimensions([labels(first), *rest], list(map(labels, results)))


def _frozen(flow: Dataflow, features: tuple[Node, ...], items: Size, axes: Axes) -> Frozen:
    kernels = sorted(node for node in ancestors(features) if node.op != "placeholder")
    # Inputs come in the order of their first use, which no other part of the record changes.
    nodes = list(dict.fromkeys(arg for node in kernels for arg in (*node.all_input_nodes, node)))
    text, sizes = _describe(nodes, features, items, axes)
    inputs = [node for node in nodes if is_source(node, "batch")]
    each = tuple(source(node).name for node in inputs if node in axes)
    shared = tuple(source(node).name for node in inputs if node not in axes)
    digest = hashlib.sha256(text.encode()).digest()
    return Frozen(features, each, shared, items, digest, evaluator(sizes))


def _describe(nodes: list[Node], results: Any, items: Size, axes: Axes) -> _Description:
    digests: dict[Node, str] = {}
    sizes: list[Size] = []
    inputs = [node for node in nodes if is_source(node, "batch", "activation")]

    def operand(reader: Node, arg: Any) -> Any:
        """Describes an argument at one item's shape, undoing any expansion to the item count."""
        if is_symbolic(arg) or (type(arg) is int and abs(arg) > 1):
            sizes.append(arg)
            return "a size"
        if not isinstance(arg, Node):
            return arg
        if not is_tensor(value(arg)):
            return digests[arg]
        axis, along = axes.get(arg), axes.get(reader)
        if type(along) is int and arg not in axes and len(shape(arg)) == len(shape(reader)):
            repeats = not _stride(arg, along) and quotient(shape(arg)[along], items) is not None
            axis = along if repeats else None
        sizes.extend(quotient(n, items) if dim == axis else n for dim, n in enumerate(shape(arg)))
        return digests[arg], len(shape(arg))

    def described(node: Node) -> object:
        if node in inputs:
            return inputs.index(node), value(node).dtype
        if node.op == "placeholder":
            return source(node), value(node).dtype
        given = node.args[1:] if is_layer(node) else node.args
        operands = map_aggregate((given, node.kwargs), functools.partial(operand, node))
        if not is_layer(node):
            return kernel_name(node), str(node.target), operands
        inner = _describe_layer(node, axes, items)
        bound = {symbol(place): size for place, size in enumerate(layer_call(node).sizes)}
        sizes.extend(substitute(size, bound) for size in inner.sizes)
        return inner.text, operands

    for node in nodes:
        # These differ with the number of images. What they do shows in their readers' operands.
        if calls(node, *_KEEP_ORDER) if node in axes else calls(node, aten.expand.default):
            digests[node] = digests[node.all_input_nodes[0]]
        else:
            digests[node] = hashlib.sha256(repr(described(node)).encode()).hexdigest()
    return _Description(repr([digests[node] for node in results]), sizes)


def _describe_layer(layer: Node, axes: Axes, items: Size) -> _Description:
    joint, inner = layer_call(layer).joint, _template_axes(layer, axes, items)
    assert inner is not None
    nodes, inner_axes, count = inner
    if (key := (_describe_layer, id(inner_axes))) not in joint.derived:
        text, sizes = _describe(nodes, result(joint.graph)[0], count, inner_axes)
        # The template's digest has all its fixed sizes.
        symbolic = list(dict.fromkeys(filter(is_symbolic, sizes)))
        joint.derived[key] = _Description(text + joint.template.digest, symbolic)
    return joint.derived[key]
