"""Rules for LayerNorm and RMSNorm, as one operator or written out, with the residual's add."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from optimus_fx.ir.graphs import aten, calls, kernel_name, named, shape, site, value
from optimus_fx.passes.lowering.patterns import RMS_CORRECTIONS, match
from optimus_fx.passes.lowering.products import sums_columns
from optimus_fx.passes.lowering.rewrite import (
    DTYPES,
    Declined,
    Rewrite,
    are_alike,
    result_of,
    sole_user,
)
from optimus_fx.triton_kernels.norm import (
    MAX_WIDTH,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)

Fuses = Callable[[Node, Node], bool]  # whether an add may join this norm

_INVERSE_RMS = ("rsqrt", ("add", ("mean", ("pow", "x", 2), "dims", True), "eps"))


def _addends(x: Node, norm: Node, fuses: Fuses) -> tuple[Node, Node | None]:
    bound = match(x, ("add", "a", "b"))
    if bound and are_alike(x, bound["a"], bound["b"]) and fuses(x, norm):
        return bound["a"], bound["b"]
    return x, None


def _with_carried(of_input: Node, norm: Node, fuses: Fuses) -> tuple[Node, Node | None]:
    """Returns the sum of the norm's gradient and the residual's, if they fuse, and the latter."""
    total: Any = sole_user(of_input)
    bound = match(total, ("add", "own", "other"), own=of_input)
    if bound and are_alike(total, of_input, bound["other"]) and bound["other"] < norm:
        return (total, bound["other"]) if fuses(total, norm) else (of_input, None)
    return of_input, None


def _check_widths(widths: Any) -> None:
    if len(widths) != 1:
        raise Declined("it normalises several dimensions")
    if type(widths[0]) is not int or not 0 < widths[0] <= MAX_WIDTH:
        raise Declined(f"a row has more than {MAX_WIDTH:,} elements, or none")


def _operator(fuses: Fuses, rewrite: Rewrite, node: Node) -> None:
    if kernel_name(node) not in ("native_layer_norm", "_fused_rms_norm"):
        return
    given = named(node)
    x, weight, eps = given["input"], given["weight"], given["eps"]
    _check_widths(given["normalized_shape"])
    if eps is None:
        raise Declined("it leaves eps to ATen")
    addends = _addends(x, node, fuses)
    if "bias" in given:
        norm = rewrite.call(node, layer_norm, *addends, weight, given["bias"], eps)
    else:
        norm = rewrite.call(node, rms_norm, *addends, weight, eps, value(x).dtype)
    rewrite.replace(addends[1] and x, norm, 0)
    for index in range(len(value(node))):
        rewrite.replace(result_of(node, index), norm, index + 1)


def _operator_backward(fuses: Fuses, rewrite: Rewrite, node: Node) -> None:
    if kernel_name(node) not in ("native_layer_norm_backward", "_fused_rms_norm_backward"):
        return
    given = named(node)
    _check_widths(given["normalized_shape"])
    rewrite.unread += node.all_input_nodes
    of_input, *of_weights = (result_of(node, index) for index in range(len(value(node))))
    total, carried = _with_carried(of_input, node, fuses) if of_input else (None, None)
    inputs = [given[key] for key in ("grad_out", "input", "mean", "rstd", "weight") if key in given]
    kernel: Any = layer_norm_backward if "mean" in given else rms_norm_backward
    gradients = rewrite.call(node, kernel, *inputs, carried, any(of_weights))
    for index, old in enumerate((total, *of_weights)):
        rewrite.replace(old, gradients, index)


def _is_cast(node: Any) -> bool:
    """Whether `node` casts between two types that the kernels take, and so does not quantise."""
    if not calls(node, aten._to_copy.default):
        return False
    before, after = value(node.args[0]), value(node)
    types = {before.dtype, after.dtype}
    return len(types) == 2 and types <= DTYPES and before.device == after.device


def _uncast(node: Any) -> Any:
    return _uncast(node.args[0]) if _is_cast(node) else node


def _is_widened(x: Node) -> bool:
    """Whether the norm's float32 input is a copy of one in half precision."""
    return _is_cast(x) and value(x.args[0]).dtype in (torch.float16, torch.bfloat16)


def _weighted(node: Any, x: Node) -> tuple[Any, Node] | None:
    """Splits a product into a tensor with the shape of `x` and a weight for each column."""
    if calls(node, aten.mul.Tensor) and len(node.all_input_nodes) == 2:
        for rows, weight in (node.args, node.args[::-1]):
            if shape(rows) == shape(x) and shape(weight) == shape(x)[-1:]:
                return rows, weight
    return None


def _is_rowwise(bound: dict[str, Any]) -> bool:
    x = bound["x"]
    is_last = len(shape(x)) > 1 and list(bound["dims"] or ()) in ([-1], [len(shape(x)) - 1])
    return is_last and value(x).dtype == torch.float32


def _written_out(fuses: Fuses, rewrite: Rewrite, node: Node) -> None:
    """Matches `weight * (x * rsqrt(mean(x ** 2) + eps))`, perhaps in float32 between two casts."""
    bound = match(node, ("mul", "x", _INVERSE_RMS))
    if not bound or isinstance(bound["eps"], Node) or not _is_rowwise(bound):
        return
    _check_widths(shape(node)[-1:])
    rstd = next(arg for arg in node.all_input_nodes if arg is not bound["x"])
    x = bound["x"].args[0] if _is_widened(bound["x"]) else bound["x"]
    output: Any = sole_user(node) if _is_cast(sole_user(node)) else node
    weighted = _weighted(sole_user(output), x)
    output, weight = (sole_user(output), weighted[1]) if weighted else (output, None)
    addends = _addends(x, node, fuses)
    norm = rewrite.call(rstd, rms_norm, *addends, weight, bound["eps"], value(output).dtype)
    for index, old in enumerate((addends[1] and x, output, rstd)):
        rewrite.replace(old, norm, index)


def _written_out_backward(fuses: Fuses, rewrite: Rewrite, node: Node) -> None:
    """Autograd adds two terms to x's gradient: `grad * rstd`, and a correction through the mean."""
    matches = (match(node, ("add", "rest", correction)) for correction in RMS_CORRECTIONS)
    bound = next(filter(None, matches), None)
    if not bound or not _is_rowwise(bound) or not are_alike(node, bound["x"], bound["grad"]):
        return
    x, rstd, direct = bound["x"], bound["rstd"], ("mul", "grad", "rstd")
    if bound["width"] != shape(x)[-1] or shape(rstd) != (*shape(x)[:-1], 1):
        return
    earlier = match(bound["rest"], ("add", "carried", direct), **bound)
    is_carried = earlier and are_alike(node, earlier["carried"])
    if not is_carried and not match(bound["rest"], direct, **bound):
        return
    _check_widths(shape(x)[-1:])

    weighted = _weighted(_uncast(bound["grad"]), x)
    gradient, weight = weighted or (bound["grad"], None)
    of_weight = _weight_gradient(gradient, x, rstd) if weight else None
    first = min(filter(None, (_uncast(bound["grad"]), of_weight))) if weight else bound["rest"]
    total: Any = node
    if not earlier and _is_widened(x) and _is_cast(sole_user(node)):
        total = sole_user(node)
        x, total = (x.args[0], total) if are_alike(total, x.args[0]) else (x, node)
    total, carried = (total, earlier["carried"]) if earlier else _with_carried(total, first, fuses)
    inputs = gradient, x, rstd, weight, carried, of_weight is not None
    gradients = rewrite.call(first, rms_norm_backward, *inputs)
    rewrite.replace(total, gradients, 0)
    rewrite.replace(of_weight, gradients, 1)


def _weight_gradient(gradient: Node, x: Node, rstd: Node) -> Node | None:
    for user in gradient.users:
        normed = (match(user, ("mul", "grad", "normed"), grad=gradient) or {}).get("normed")
        is_share = match(_uncast(normed), ("mul", "x", "rstd"), x=x, rstd=rstd)
        if is_share and sums_columns(sole_user(user)):
            return sole_user(user)
    return None


def _is_same_site(add: Node, norm: Node) -> bool:
    """Full recomputation keeps what enters a layer, and a fused add would make that two tensors."""
    return site(add) == site(norm)


RULES = tuple(
    functools.partial(rule, fuses)
    for rule in (_operator_backward, _written_out_backward, _operator, _written_out)
    for fuses in (_is_same_site, lambda add, norm: False)
)
