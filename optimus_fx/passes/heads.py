"""Lets several TP ranks share a key-value head, where there are fewer of those than ranks.

The keys and values are whole. Each rank takes the head that its queries need, and its share of
their gradient is a partial sum.
"""

import operator

import torch
from torch.fx import Node

from optimus_fx.ir.graphs import after_results, arguments, calls, named, shape, value
from optimus_fx.ir.sizes import blank, memory_order
from optimus_fx.partitioner.sharding import Shard, shares_heads
from optimus_fx.passes.conversions import Conversions

Tensor = torch.Tensor


def own_head(whole: Tensor, tp: int, tp_rank: int) -> Tensor:
    return whole.narrow(1, tp_rank * whole.shape[1] // tp, 1)


def among_heads(own: Tensor, heads: int, tp: int, tp_rank: int) -> Tensor:
    whole = own.new_zeros(own.shape[0], own.shape[2], heads, own.shape[3]).transpose(1, 2)
    own_head(whole, tp, tp_rank).copy_(own)
    return whole


def share_heads(attention: Node, ranks: Conversions) -> None:
    """Gives an attention kernel, forward or backward, a key-value head for each rank."""
    given, tp = named(attention), ranks.tp(attention)
    heads, state = shape(given["key"])[1], ranks.state(given["query"])
    if not shares_heads(heads, tp) or not isinstance(state, Shard):
        return
    if state.dim != 1 or not state.is_even:
        return

    def by_rank(val: Tensor) -> Tensor:
        return blank((val.shape[0], tp, *val.shape[2:]), val.dtype, memory_order(val))

    for operand in dict.fromkeys((given["key"], given["value"])):
        args = ranks.whole(operand, attention), tp, ranks.tp_rank()
        own = ranks.emit(
            attention, Shard.even(1, tp, tp), own_head, *args, val=by_rank(value(operand))
        )
        attention.replace_input_with(operand, own)
    if "grad_out" not in given and "grad_out_" not in given:
        return
    of_query, of_key, of_value, *rest = value(attention)
    attention.meta["val"] = of_query, by_rank(of_key), by_rank(of_value), *rest
    for result in list(attention.users):
        if calls(result, operator.getitem) and arguments(result)[1] in (1, 2):
            readers, call = list(result.users), (among_heads, result, heads, tp, ranks.tp_rank())
            with attention.graph.inserting_after(after_results(attention)):
                padded = ranks.emit(result, "partial", *call, val=value(result))
            result.meta["val"] = by_rank(value(result))
            for reader in readers:
                reader.replace_input_with(result, padded)
