"""Which dimensions of an operation's inputs and outputs are the same one, as in einsum.

An operation can run on shards of any labelled dimension. An output that lacks the label is then a
partial sum. `None` marks a dimension that is broadcast, or that the operation needs whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from optimus_fx.ir.graphs import arguments, has_tag, is_attention, kernel_name, named, shape, value
from optimus_fx.ir.sizes import is_tensor
from optimus_fx.torch_private import OpOverload, tree_leaves

Label = int | str | None
Labels = tuple[Label, ...]


@dataclass(frozen=True)
class Dimensions:
    """`inputs` follows `tensor_arguments`, and `outputs` the node's outputs."""

    inputs: list[Labels]
    outputs: list[Labels]


def tensor_arguments(node: Node) -> list[Node]:
    """Returns the nodes among a call's arguments, in order and with repeats."""
    leaves = tree_leaves((list(node.args), dict(node.kwargs)))
    return [leaf for leaf in leaves if isinstance(leaf, Node)]


def dimensions(node: Node) -> Dimensions | None:
    if is_attention(node):
        return _attention(node)
    if not isinstance(node.target, OpOverload):
        return None
    if node.target.namespace != "aten":
        own = _OWN_RULES.get(kernel_name(node)) if node.target.namespace == "optimus_fx" else None
        return own and own(node)
    rule = _RULES.get(kernel_name(node))
    if rule is not None:
        return rule(node)
    return _elementwise(node) if has_tag(node, torch.Tag.pointwise) else None


def _outputs(node: Node) -> list[Any]:
    return list(value(node)) if isinstance(value(node), tuple | list) else [value(node)]


def _aligned(sizes: tuple[int, ...], whole: tuple[int, ...], labels: Labels) -> Labels:
    """The labels of a tensor that is broadcast to `whole`."""
    skipped = len(whole) - len(sizes)
    return tuple(
        None if size == 1 != whole[skipped + dim] else labels[skipped + dim]
        for dim, size in enumerate(sizes)
    )


def _all_but(count: int, *dims: int) -> Labels:
    excluded = {dim % max(count, 1) for dim in dims}
    return tuple(None if dim in excluded else dim for dim in range(count))


def _elementwise(node: Node) -> Dimensions:
    whole = tuple(_outputs(node)[0].shape)
    labels = _all_but(len(whole))
    inputs = [_aligned(shape(tensor), whole, labels) for tensor in tensor_arguments(node)]
    return Dimensions(inputs, [labels] * len(_outputs(node)))


def _along_one(node: Node) -> Dimensions:
    labels = _all_but(len(shape(node)), named(node)["dim"])
    return Dimensions([labels] * len(tensor_arguments(node)), [labels])


def _by_index(node: Node) -> Dimensions | None:
    """An index that is smaller than the tensor in another dimension leaves some of it out."""
    tensors, dim = tensor_arguments(node), named(node)["dim"]
    labels = _all_but(len(shape(tensors[0])), dim)
    others = {tuple(x for x, y in zip(shape(t), labels) if y is not None) for t in tensors}  # noqa: B905
    is_alike = len(others) == 1 and all(len(shape(t)) == len(labels) for t in tensors)
    return Dimensions([labels] * len(tensors), [labels] * len(_outputs(node))) if is_alike else None


def _grouped(node: Node) -> Dimensions:
    """Rows and experts have no labels, since `counts` ties them together."""
    *inputs, output = _GROUPED[kernel_name(node)]
    given = zip(inputs, node.args, strict=True)
    return Dimensions([labels for labels, arg in given if arg is not None], [output])


def _among_ranks(node: Node) -> Dimensions:
    """CP's collectives add or remove a first dimension, which counts its ranks."""
    counts = len(shape(node.args[0])), len(shape(node))
    given, made = ((None,) * (n - min(counts)) + _all_but(min(counts)) for n in counts)
    return Dimensions([given], [made])


def _rows(node: Node) -> Dimensions:
    labels = _all_but(len(shape(node)), named(node)["dim"])
    return Dimensions([labels, (None,) * len(shape(named(node)["index"]))], [labels])


def _select(node: Node) -> Dimensions:
    labels = _all_but(len(shape(node)) + 1, arguments(node)[1])
    return Dimensions([labels], [tuple(label for label in labels if label is not None)])


def _select_backward(node: Node) -> Dimensions:
    labels = _all_but(len(shape(node)), arguments(node)[2])
    return Dimensions([tuple(label for label in labels if label is not None)], [labels])


def _permute(node: Node) -> Dimensions:
    return Dimensions([_all_but(len(shape(node)))], [tuple(arguments(node)[1])])


def _reduction(node: Node) -> Dimensions:
    given = named(node)
    count = len(shape(given["self"]))
    dims = given.get("dim") or range(count)
    kept = _all_but(count, *dims)
    output = kept if given.get("keepdim") else tuple(label for label in kept if label is not None)
    return Dimensions([_all_but(count) if kernel_name(node) == "sum" else kept], [output])


def _matmul(node: Node) -> Dimensions:
    batch: Labels = ("batch",) * (len(shape(node)) - 2)
    output = (*batch, "rows", "columns")
    inputs = [(*batch, "rows", "inner"), (*batch, "inner", "columns")]
    bias = tensor_arguments(node)[:-2]
    return Dimensions([_aligned(shape(b), shape(node), output) for b in bias] + inputs, [output])


def _attention(node: Node) -> Dimensions:
    def heads(tensor: Any) -> Labels:
        count = tensor.dim() if is_tensor(tensor) else 0
        has_heads = count >= 3 and tensor.shape[1] != 1
        return tuple("heads" if dim == 1 and has_heads else None for dim in range(count))

    inputs = [heads(value(tensor)) for tensor in tensor_arguments(node)]
    return Dimensions(inputs, [heads(output) for output in _outputs(node)])


def _norm(node: Node) -> Dimensions:
    given = named(node)
    count = len(shape(given["input"]))
    labels = _all_but(count, *range(count - len(given["normalized_shape"]), count))

    def of(tensor: Any) -> Labels:
        dims = 0 if tensor is None else tensor.dim()
        return labels if dims == count else (None,) * dims

    inputs = [of(value(tensor)) for tensor in tensor_arguments(node)]
    return Dimensions(inputs, [of(output) for output in _outputs(node)])


_GROUPED: dict[str, list[Labels]] = {
    "grouped_mm": [(None,), (None, "out"), (None, "in"), (None, "in", "out"), (None, "out")],
    "grouped_outer": [(None,), (None, "left"), (None, "right"), (None, "left", "right")],
    "grouped_sum": [(None,), (None, "out"), (None, "out")],
}
_OWN_RULES = dict.fromkeys(_GROUPED, _grouped) | {
    "gather_ranks": _among_ranks,
    "scatter_ranks": _among_ranks,
}
_RULES: dict[str, Callable[[Node], Dimensions | None]] = {
    name: rule
    for rule, names in (
        (_elementwise, "expand _to_copy clone contiguous copy empty_like rand_like randn_like"),
        (_elementwise, "bernoulli native_dropout native_dropout_backward masked_fill"),
        (_elementwise, "gelu gelu_backward silu silu_backward mish mish_backward"),
        (_elementwise, "leaky_relu leaky_relu_backward elu elu_backward softplus_backward"),
        (_along_one, "slice slice_backward cat _softmax _safe_softmax _softmax_backward_data"),
        (_by_index, "topk gather scatter scatter_add"),
        (_rows, "index_select index_select_backward"),
        (_select, "select"),
        (_select_backward, "select_backward"),
        (_permute, "permute"),
        (_reduction, "sum mean amax linalg_vector_norm"),
        (_matmul, "mm addmm bmm baddbmm"),
        (_norm, "native_layer_norm native_layer_norm_backward"),
        (_norm, "_fused_rms_norm _fused_rms_norm_backward"),
    )
    for name in names.split()
}
