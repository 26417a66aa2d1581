"""Rules for SDPA, whichever of ATen's fused kernels the trace holds. Each kernel's backward reads
what its own forward saved, so the two are replaced together."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from optimus_fx.ir.graphs import aten, calls, is_attention, kernel_name, named, shape, value
from optimus_fx.ir.sizes import is_symbolic
from optimus_fx.passes.lowering.patterns import match
from optimus_fx.passes.lowering.rewrite import Declined, Rewrite, result_of
from optimus_fx.triton_kernels.attention import attention
from optimus_fx.triton_kernels.attention_backward import attention_backward
from optimus_fx.triton_kernels.attention_tiles import MAX_WIDTH

_TOKENS = 2  # the dimension
_UNPERMUTED = [0, 1, 2, 3]
_CUDNN_HIDDEN = -65504.0  # what PyTorch 2.11 makes of a boolean mask's False, for cuDNN


class _Call(NamedTuple):
    forward: Node
    backward: Node | None
    inputs: tuple[Node, ...]  # the query, key and value
    mask: Node | None
    scale: float
    is_causal: bool
    bounds: Node | None

    @property
    def gradient(self) -> Any:
        return self.backward and self.backward.args[0]


def _is_forward(node: Any) -> bool:
    return isinstance(node, Node) and is_attention(node) and "backward" not in kernel_name(node)


def _read(node: Node) -> _Call:
    given = named(node)
    query, key, values = inputs = given["query"], given["key"], given["value"]
    mask = given.get("attn_mask") or given.get("attn_bias")
    if "ranges" in given:
        raise Declined("each query sees its own range of keys")
    if given.get("dropout_p"):
        raise Declined("it has dropout")
    sizes = shape(query)
    if len(sizes) != 4 or shape(key) != shape(values) or shape(key)[::3] != sizes[::3]:
        raise Declined("its queries, keys and values differ in width or samples")
    if any(is_symbolic(shape(tensor)[dim]) for tensor in inputs for dim in (1, 3)):
        raise Declined("its heads vary in number or width")
    if not value(query).numel() or not value(key).numel() or sizes[3] > MAX_WIDTH:
        raise Declined(f"its heads are empty, or wider than {MAX_WIDTH}")
    if given["is_causal"] and sizes[_TOKENS] != shape(key)[_TOKENS]:
        raise Declined("it is causal, with other numbers of queries than keys")
    readers = {reader for saved in node.users if saved.args[1] for reader in saved.users}
    backward, *others = readers or [None]
    if others or (backward and kernel_name(backward) != f"{kernel_name(node)}_backward"):
        raise Declined("something other than its backward reads what it saves")
    if backward and result_of(backward, 3):
        raise Declined("its mask is learnt")
    scale = 1 / math.sqrt(sizes[3]) if given["scale"] is None else given["scale"]
    mask, is_causal = _plain_mask(mask, node) if mask else (None, False)
    scores = *sizes[:3], shape(key)[_TOKENS]
    pairs = zip(shape(mask)[::-1] if mask else (), scores[::-1], strict=False)
    if any(given_size not in (1, size) for given_size, size in pairs):
        raise Declined("its mask's sizes are not known to be those of its scores")
    is_causal = is_causal or given["is_causal"]
    return _Call(node, backward, inputs, mask, scale, is_causal, given.get("bounds"))


def _plain_mask(mask: Any, reader: Node) -> tuple[Node, bool]:
    """Undoes what SDPA does to a mask for ATen's kernels, and takes out its causal part."""
    if calls(mask, aten.expand.default):
        return _plain_mask(mask.args[0], reader)
    matched = match(mask, ("slice", ("constant_pad_nd", "mask", "pad"), len(shape(mask)) - 1, 0))
    if matched and not matched["pad"][0] and shape(matched["mask"]) == shape(mask):
        return _plain_mask(matched["mask"], reader)
    for hidden in (-math.inf, *[_CUDNN_HIDDEN] * ("cudnn" in kernel_name(reader))):
        zero, low = ("scalar_tensor", 0), ("scalar_tensor", hidden)
        if matched := match(mask, ("where", "shown", zero, low)):
            return _without_causal(matched["shown"], reader)
    return mask, False


def _without_causal(mask: Node, reader: Node) -> tuple[Node, bool]:
    """Splits the causal part off a padded mask, in the form that `capture/masks.py` writes."""
    matched = match(mask, ("bitwise_and", "causal", "keys"))
    queries, keys = (shape(arg)[_TOKENS] for arg in reader.args[:2])
    is_square = queries == keys and matched and isinstance(matched["keys"], Node)
    if matched and is_square and match(matched["causal"], ("tril", ("new_ones", "like"))):
        causal = matched["causal"]
        if causal.args[1:] in ((), (0,)) and shape(causal) == (queries, keys):
            return matched["keys"], True
    return mask, False


def _emit(
    rewrite: Rewrite, call: _Call, bounds: Any, gradient: Node | None
) -> tuple[Node, Node | None]:
    """Adds the kernels. Returns the output, and one node that holds the three gradients."""
    args = *call.inputs, call.mask, bounds, call.scale, call.is_causal
    both = rewrite.call(call.forward, attention, *args)
    output = rewrite.item(both, 0)
    if call.backward is None:
        return output, None
    saved = gradient, output, rewrite.item(both, 1)
    return output, rewrite.call(call.backward, attention_backward, *args, *saved)


def _attention(rewrite: Rewrite, node: Node) -> None:
    if not _is_forward(node):
        return
    call = _read(node)
    output, gradients = _emit(rewrite, call, call.bounds, call.gradient)
    rewrite.replace(result_of(node, 0), output)
    if call.backward and gradients:
        for index in range(3):
            rewrite.replace(result_of(call.backward, index), gradients, index)


def causal_with_padding(rewrite: Rewrite, node: Node) -> None:
    """Lowers the LLM's padded attention. ATen's flash kernel has no mask; others need it dense."""
    if _is_forward(node) and (call := _read(node)).is_causal and call.mask:
        _attention(rewrite, node)


def _packed(rewrite: Rewrite, node: Node) -> None:
    """Attention over consecutive slices of one sequence, joined again, as in Qwen-VL's windows."""
    if not calls(node, aten.cat.default) or len(shape(node)) != 4:
        return
    outputs = [_unpermuted(piece)[0] for piece in node.all_input_nodes]
    if not all(calls(out, operator.getitem) and _is_forward(out.args[0]) for out in outputs):
        return
    windows = [_read(out.args[0]) for out in outputs]
    first, lengths = windows[0], [shape(out)[_TOKENS] for out in outputs]
    kinds = {(call.mask, call.scale, call.is_causal, not call.backward) for call in windows}
    if len(kinds) > 1 or first.mask or first.bounds or shape(outputs[0])[0] != 1:
        return
    if any(map(is_symbolic, lengths)):
        return
    cut = [[window.inputs[index] for window in windows] for index in range(3)]
    cut += [[window.gradient for window in windows]] if first.backward else []
    sources = [_source(pieces, lengths) for pieces in cut]
    results = {0: outputs} | {
        index + 1: [window.backward and result_of(window.backward, index) for window in windows]
        for index in range(3)
    }
    joins = {index: _join(pieces) for index, pieces in results.items() if any(pieces)}
    if None in sources or None in joins.values():
        return

    likes: Any = [first.forward] * 3 + [first.backward]
    whole = [rewrite.permuted(like, *src) for like, src in zip(likes, sources, strict=False) if src]
    bounds = 0, *itertools.accumulate(lengths)
    call = first._replace(inputs=tuple(whole[:3]))
    output, gradients = _emit(rewrite, call, bounds, whole[3] if first.backward else None)
    for index, join in joins.items():
        new = rewrite.item(gradients, index - 1) if index and gradients else output
        assert join is not None
        rewrite.replace(join[0], rewrite.permuted(new, new, join[1]))


def _unpermuted(node: Any) -> tuple[Any, list[int]]:
    is_permute = calls(node, aten.permute.default)
    return (node.args[0], list(node.args[1])) if is_permute else (node, _UNPERMUTED)


def _source(pieces: Sequence[Node], lengths: Sequence[int]) -> tuple[Node, list[int]] | None:
    """Finds the tensor and permutation that `pieces`, of these token counts, are cut from."""
    slices, orders = zip(*map(_unpermuted, pieces), strict=True)
    if not all(calls(cut, aten.slice.Tensor) for cut in slices):
        return None
    base, dim = slices[0].args[0], orders[0][_TOKENS]
    spans = itertools.pairwise((0, *itertools.accumulate(lengths)))
    for cut, order, span in zip(slices, orders, spans, strict=True):
        if cut.args != (base, dim, *span, 1) or order != orders[0]:
            return None
    return (base, orders[0]) if shape(base)[dim] == sum(lengths) else None


def _join(pieces: Sequence[Any]) -> tuple[Node, list[int]] | None:
    """Finds the `cat` along tokens that alone reads `pieces`, and the permutation before it."""

    def reader(node: Node | None) -> Any:
        users = [user for user in (node.users if node else ()) if not is_attention(user)]
        return users[0] if len(users) == 1 else None

    joined = [reader(n) if calls(reader(n), aten.permute.default) else n for n in pieces]
    cat, order = reader(joined[0]), _unpermuted(joined[0])[1]
    if any(reader(n) is not cat or _unpermuted(n)[1] != order for n in joined):
        return None
    is_join = calls(cat, aten.cat.default) and cat.args == (joined, order.index(_TOKENS))
    return (cat, order) if is_join else None


RULES = _packed, _attention
