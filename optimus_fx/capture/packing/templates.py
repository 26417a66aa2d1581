"""Derives from a token-wise template one that takes a single sample of packed tokens.

It rewrites the graph of forward and backward, so what the layer detaches stays detached.
"""

import functools
import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from optimus_fx.capture.packing.keys import gather_keys
from optimus_fx.capture.packing.tokenwise import KeepsTokens, Proof, operands_of, prove
from optimus_fx.capture.ranged import RANGED_ATTENTION, RANGED_ATTENTION_BACKWARD
from optimus_fx.capture.template import Template
from optimus_fx.capture.varlen import VARLEN_ATTENTION, VARLEN_ATTENTION_BACKWARD
from optimus_fx.capture.window_kernels import accumulator
from optimus_fx.ir.graphs import (
    Source,
    add_source,
    ancestors,
    arguments,
    aten,
    calls,
    emit,
    is_attention,
    named,
    operations,
    origin,
    remove_dead_nodes,
    result,
    shape,
    source,
    value,
    with_sizes,
)
from optimus_fx.ir.sizes import Size, blank, is_symbolic, is_tensor, resized, substitute, symbol

_HEADS_SIDE_BY_SIDE = 0, 2, 1, 3


class Variant(NamedTuple):
    """How a packed template attends. After its own inputs it takes the windows, or their bounds,
    the ranges, the rows that it `selects` as queries and results, and the order of the keys that it
    `gathers` from so many CP ranks and its inverse, as far as it needs those. After its own sizes
    it takes the windows' length, the queries and the scores."""

    is_ranged: bool = False
    is_causal: bool = False
    selects: bool = False
    is_divided: bool = False
    gathers: int = 0


def packed_template(template: Template, variant: Variant, size_count: int) -> Template:
    """Raises `KeepsTokens` if the variant `selects` and the layer cannot."""
    known = template.joint(template.trains).derived
    if variant not in known:
        pack = functools.partial(_pack, prove(template), variant, size_count)
        try:
            known[variant] = template.rewritten(pack, "".join(str(int(x)) for x in variant))
            known[variant].is_divided = variant.is_divided
        except KeepsTokens as reason:
            known[variant] = str(reason)
    if isinstance(known[variant], str):
        raise KeepsTokens(known[variant])
    return known[variant]


def _pack(proof: Proof, variant: Variant, size_count: int, given: Graph) -> Graph:
    one_sample = {} if proof.samples is None else {proof.samples: 1}
    copies = with_sizes(given.nodes, functools.partial(substitute, symbols=one_sample))
    graph = copies[given.output_node()].graph
    if proof.attention is None:
        return graph
    windows, queries, scores = (symbol(size_count + offset) for offset in range(3))
    rows = queries if variant.selects else proof.tokens
    results, gradients = result(graph)
    added = 1 + variant.is_ranged + variant.selects + 2 * bool(variant.gathers)
    graph.output_node().args = ((results, [*gradients, *[None] * added]),)

    def new_input(place: int, *sizes: Size) -> Node:
        name = str(len(gradients) + place)
        return add_source(graph, Source("batch", name), blank(sizes, torch.int64))

    if variant.is_ranged:
        kernels = _replace_attention(graph, [new_input(0, windows), new_input(1, 2, rows)], scores)
    else:
        kernels = _replace_attention(graph, [new_input(0, windows)], variant.is_causal)
    if variant.selects:
        _Selection(graph, proof.tokens, new_input(2, queries), kernels).run()
    if variant.gathers:
        orders = [new_input(place, variant.gathers * proof.tokens) for place in range(added)[-2:]]
        gather_keys(kernels, variant.gathers, *orders)
    return graph


def _replace_attention(graph: Graph, given: list[Node], last: Any) -> list[Node]:
    """Returns the new kernel, and then its backward if there is one. They take what is `given`
    after the value, and `last` after the scale."""
    forward, *backwards = filter(is_attention, operations(graph))
    targets = (VARLEN_ATTENTION, VARLEN_ATTENTION_BACKWARD)
    targets = (RANGED_ATTENTION, RANGED_ATTENTION_BACKWARD) if len(given) > 1 else targets
    repeated = operands_of(forward)
    sums = [_take(old, index) for old in backwards for index in (1, 2)]
    grouped, summed = list(map(_before_repeat, repeated[1:])), list(map(_after_sum, sums))
    is_grouped = all(grouped) and all(new or not old for old, new in zip(sums, summed, strict=True))
    operands: Any = [repeated[0], *grouped] if is_grouped else repeated
    scale = named(forward)["scale"]
    scale = 1 / math.sqrt(shape(operands[0])[3]) if scale is None else scale

    def call(old: Node, target: Any, args: Any, vals: Any, replaced: Any) -> list[Node]:
        with graph.inserting_before(old):
            new = emit(graph, old, target, *args, scale, last, val=tuple(vals))
            items = [emit(graph, old, operator.getitem, new, i, val=x) for i, x in enumerate(vals)]
        for before, after in zip(replaced, items, strict=False):
            if before is not None:
                before.replace_all_uses_with(after)
        return [new, *items]

    def like(sizes: Any) -> Any:
        return blank(sizes, value(operands[0]).dtype, _HEADS_SIDE_BY_SIDE)

    rows = shape(operands[0])[:3]
    vals = like((*rows, shape(operands[2])[3])), blank(rows, accumulator(value(operands[0]).dtype))
    kernel, *saved = call(forward, targets[0], (*operands, *given), vals, [_take(forward, 0)])
    kernels = [kernel]
    for old in backwards:
        args = old.args[0], *operands, *given, *saved
        replaced = _take(old, 0), *(summed if is_grouped else sums)
        kernels += call(old, targets[1], args, [like(shape(x)) for x in operands], replaced)[:1]
    remove_dead_nodes(graph)
    return kernels


def _take(kernel: Node, index: int) -> Node | None:
    return next((user for user in kernel.users if user.args[1] == index), None)


def _before_repeat(node: Node) -> Node | None:
    """Finds the keys or values from before their heads were repeated, as a mask makes models do.
    A single head stays repeated, since TP divides only the repeats."""
    chain = [node]
    for target in (aten.reshape, aten.clone, aten.expand, aten.reshape):
        if not calls(chain[-1], target.default) or len(_forward_users(chain[-1])) > 1:
            return None
        chain.append(arguments(chain[-1])[0])
    *_, expanded, single, base = map(shape, chain)
    if len(base) != 4 or base[1] == 1 or single != (*base[:2], 1, *base[2:]):
        return None
    is_repeat = (*expanded[:2], *expanded[3:]) == base and shape(node)[2:] == base[2:]
    return chain[-1] if is_repeat else None


def _forward_users(node: Node) -> list[Node]:
    return [user for user in node.users if not origin(user).backward]


def _after_sum(gradient: Node | None) -> Node | None:
    """Finds the gradient from after its repeated heads have been summed."""
    chain: list[Any] = [gradient]
    for target in (aten.reshape.default, aten.sum.dim_IntList, aten.reshape.default):
        if chain[-1] is None or len(chain[-1].users) != 1:
            return None
        chain.append(next(iter(chain[-1].users)))
        if not calls(chain[-1], target):
            return None
    is_sum = (
        list(chain[2].args[1]) == [2]
        and shape(chain[3]) == shape(chain[2])[:2] + shape(chain[2])[3:]
    )
    return chain[3] if is_sum else None


class _Selection:
    """Keeps all rows only for the keys and values, and for the gradients that they add to.

    Any other node runs on the selected rows. Its gradient would have been zero in the others.
    """

    def __init__(self, graph: Graph, tokens: Size, index: Node, kernels: list[Node]) -> None:
        self._graph, self._tokens, self._index, self._kernels = graph, tokens, index, kernels
        self._converted: dict[Node, Node] = {}
        inputs = graph.find_nodes(op="placeholder")
        self._gradients = {x for x in inputs if source(x).name.startswith("grad_")}
        self._whole = {x for x in inputs if x not in self._gradients}

    def run(self) -> None:
        graph, nodes = self._graph, operations(self._graph)
        self._classify(nodes)
        for node in nodes:
            keys = operands_of(node)[1:] if node in self._kernels else ()
            for arg in filter(self._has_tokens, node.all_input_nodes):
                is_kept = arg in keys or calls(node, operator.getitem)
                if not is_kept and (arg in self._whole) != (node in self._whole):
                    node.replace_input_with(arg, self._convert(arg, node))
        results, gradients = result(graph)
        output = graph.output_node()
        output.args = (
            ([self._to(x, False) for x in results], [self._to(x, True) for x in gradients]),
        )
        rows = {self._tokens: shape(self._index)[0]}
        change = functools.partial(substitute, symbols=rows)
        for node in (*self._gradients, *nodes):
            if node not in self._whole:
                node.args, node.kwargs = map_aggregate((node.args, node.kwargs), change)
                before, node.meta["val"] = value(node), resized(value(node), change)
                if node in self._kernels[1:]:
                    node.meta["val"] = value(node)[0], *before[1:]

    def _classify(self, nodes: list[Node]) -> None:
        forward, *backward = self._kernels
        for node in nodes:
            given = [arg for arg in node.all_input_nodes if arg in self._gradients]
            if given:
                self._gradients.add(node)
            is_of_keys = calls(node, operator.getitem) and given == backward and node.args[1]
            if given and (is_of_keys or not self._whole.isdisjoint(given)):
                self._whole.add(node)
        read = (arg for node in self._whole for arg in node.all_input_nodes)
        values = [*operands_of(forward)[1:], *(x for x in read if x not in self._gradients)]
        self._whole |= ancestors(values)
        items = (x for x in nodes if calls(x, operator.getitem) and x.args[0] in self._whole)
        self._whole.update(list(items))
        if forward in self._whole or not set(operands_of(forward)[1:]).isdisjoint(forward.args[:1]):
            raise KeepsTokens("its queries are its keys")

    def _has_tokens(self, node: Node) -> bool:
        sizes = shape(node) if is_tensor(value(node)) else ()
        return any(is_symbolic(size) and self._tokens in size.free_symbols for size in sizes)

    def _to(self, node: Node | None, whole: bool) -> Node | None:
        if node is None or not self._has_tokens(node) or (node in self._whole) == whole:
            return node
        return self._convert(node, self._graph.output_node())

    def _convert(self, node: Node, reader: Node) -> Node:
        """Selects the rows of a whole tensor, or spreads those of a gradient among zeros."""
        if node not in self._converted:
            if self._tokens not in (sizes := list(shape(node))):
                raise KeepsTokens("its tokens share a dimension with its features")
            dim, graph = sizes.index(self._tokens), self._graph
            call: Any = aten.index_select_backward.default, node, list(sizes), dim, self._index
            if node in self._whole:
                call = aten.index_select.default, node, dim, self._index
                sizes[dim] = shape(self._index)[0]
            with graph.inserting_before(reader):
                new = graph.call_function(call[0], call[1:])
            where = origin(node if reader.op == "output" else reader)
            where = replace(where, backward=where.backward or node in self._gradients)
            new.meta.update(val=blank(sizes, value(node).dtype), origin=where)
            self._converted[node] = new
        return self._converted[node]
