"""Runs an embedding and a cross-entropy on shards of the vocabulary, as Megatron-LM does.

No rank holds all the logits: the ranks exchange three numbers for each token.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from optimus_fx.ir.graphs import aten, is_accumulation, named, shape, value
from optimus_fx.ir.sizes import IS_LAST_RANK, blank
from optimus_fx.partitioner.sharding import Shard
from optimus_fx.passes.conversions import Conversions

Tensor = torch.Tensor

_ELSEWHERE = -1
_MEAN = 1  # ATen's number for that reduction


def own_indices(
    indices: Tensor, count: int, ranks: int, skipped: int | None, tp_rank: int
) -> Tensor:
    """Maps indices to this rank's `count` rows. An index that no rank has stays an error."""
    owner = indices.div(count, rounding_mode="floor")
    other = torch.where((owner >= 0) & (owner < ranks), _ELSEWHERE, count)
    local = torch.where(owner == tp_rank, indices - tp_rank * count, other)
    return local if skipped is None else local.masked_fill(indices == skipped, _ELSEWHERE)


def on_vocabulary_shards(node: Node, ranks: Conversions) -> Node | None:
    """Returns a replacement for a lookup or loss node that reads a vocabulary shard, or None."""
    rule = _RULES.get(node.target)
    return None if rule is None else rule(node, ranks)


def _even_along(dim: int, tensor: Node, ranks: Conversions) -> Shard | None:
    state = ranks.state(tensor)
    is_along = isinstance(state, Shard) and state.dim == dim % len(shape(tensor))
    return state if is_along and state.is_even and tensor not in ranks.scattered else None


def _localised(
    node: Node, indices: Node, shard: Shard, skipped: int | None, ranks: Conversions
) -> Node:
    sizes = shard.owners.count(0), ranks.tp(node)
    args = ranks.whole(indices, node), *sizes, skipped, ranks.tp_rank()
    return ranks.emit(node, "whole", own_indices, *args, val=blank(shape(indices), torch.int64))


def _zeroed_elsewhere(node: Node, rows: Node, indices: Node, ranks: Conversions) -> Node:
    column = ranks.emit(node, "whole", aten.reshape.default, indices, [*shape(indices), 1])
    is_elsewhere = ranks.emit(node, "whole", aten.eq.Scalar, column, _ELSEWHERE)
    return ranks.emit(node, "partial", aten.masked_fill.Scalar, rows, is_elsewhere, 0)


def _embedding(node: Node, ranks: Conversions) -> Node | None:
    given = named(node)
    if not (shard := _even_along(0, given["weight"], ranks)):
        return None
    indices = _localised(node, given["indices"], shard, None, ranks)
    valid = ranks.emit(node, "whole", aten.clamp_min.default, indices, 0)
    rows = ranks.emit(node, "whole", aten.embedding.default, given["weight"], valid)
    return _zeroed_elsewhere(node, rows, indices, ranks)


def _embedding_backward(node: Node, ranks: Conversions) -> Node | None:
    given, (reader, *others) = named(node), node.users
    if others or given["scale_grad_by_freq"] or not is_accumulation(reader):
        return None
    if not (shard := _even_along(0, reader.all_input_nodes[0], ranks)):
        return None
    padding = given["padding_idx"] if given["padding_idx"] >= 0 else None
    indices = _localised(node, given["indices"], shard, padding, ranks)
    rows = _zeroed_elsewhere(node, ranks.whole(given["grad_output"], node), indices, ranks)
    valid = ranks.emit(node, "whole", aten.clamp_min.default, indices, 0)
    args = rows, valid, shard.local_shape(shape(node), IS_LAST_RANK)[0], -1, False
    return ranks.emit(node, shard, node.target, *args, val=value(node))


def _widened(node: Node, tensor: Node, ranks: Conversions) -> Node:
    return _cast(node, tensor, torch.promote_types(value(tensor).dtype, torch.float32), ranks)


def _cast(node: Node, tensor: Node, dtype: torch.dtype, ranks: Conversions) -> Node:
    if value(tensor).dtype == dtype:
        return tensor
    return ranks.emit(node, ranks.state(tensor), aten._to_copy.default, tensor, dtype=dtype)


def _joint_logsumexp(node: Node, logits: Node, ranks: Conversions) -> Node:
    """Adds a logsumexp over all ranks along the sharded dimension, which it keeps."""
    dim, tp = ranks.state(logits).dim, ranks.tp(node)
    sizes = [tp if index == dim else size for index, size in enumerate(shape(logits))]
    call = aten.logsumexp.default, logits, [dim], True
    local = ranks.emit(node, Shard.even(dim, tp, tp), *call, val=blank(sizes, value(logits).dtype))
    return ranks.emit(node, "whole", aten.logsumexp.default, ranks.whole(local, node), [dim], True)


def _logsumexp(node: Node, ranks: Conversions) -> Node | None:
    given = named(node)
    if len(given["dim"]) != 1 or not _even_along(given["dim"][0], given["self"], ranks):
        return None
    total = _joint_logsumexp(node, _widened(node, given["self"], ranks), ranks)
    total = ranks.emit(node, "whole", aten.reshape.default, total, list(shape(node)))
    return _cast(node, total, value(node).dtype, ranks)


def _log_softmax(node: Node, ranks: Conversions) -> Node | None:
    given = named(node)
    if not (shard := _even_along(given["dim"], given["self"], ranks)):
        return None
    logits = _widened(node, given["self"], ranks)
    result = ranks.emit(node, shard, aten.sub.Tensor, logits, _joint_logsumexp(node, logits, ranks))
    return _cast(node, result, value(node).dtype, ranks)


def _log_softmax_backward(node: Node, ranks: Conversions) -> Node | None:
    given = named(node)
    if not (shard := _even_along(given["dim"], given["output"], ranks)):
        return None
    gradient = _widened(node, ranks.sharded(given["grad_output"], shard, node), ranks)
    total = ranks.emit(node, "partial", aten.sum.dim_IntList, gradient, [shard.dim], True)
    probs = ranks.emit(node, shard, aten.exp.default, _widened(node, given["output"], ranks))
    args = gradient, probs, ranks.whole(total, node)
    result = ranks.emit(node, shard, aten.addcmul.default, *args, value=-1)
    return _cast(node, result, value(node).dtype, ranks)


def _nll_loss(node: Node, ranks: Conversions) -> Node | None:
    """Shards `nll_loss`, forward or backward. Capture has spelt a mean as a sum over a count."""
    given = named(node)
    shard = _even_along(-1, given["self"], ranks)
    if not shard or given["reduction"] == _MEAN:
        return None
    given["target"] = _localised(node, given["target"], shard, given["ignore_index"], ranks)
    given["ignore_index"] = _ELSEWHERE
    if given["weight"] is not None:
        given["weight"] = ranks.sharded(given["weight"], Shard(0, shard.owners), node)
    state: Any = ["partial", "whole"]
    if "grad_output" in given:
        state, given["grad_output"] = shard, ranks.whole(given["grad_output"], node)
    return ranks.emit(node, state, node.target, *given.values(), val=value(node))


_RULES: dict[Any, Callable[[Node, Conversions], Node | None]] = {
    aten.embedding.default: _embedding,
    aten.embedding_dense_backward.default: _embedding_backward,
    aten.logsumexp.default: _logsumexp,
    aten._log_softmax.default: _log_softmax,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss,
}
