"""Proves from a template's graph that only its attention moves anything between tokens.

The samples and the tokens each have a symbol. The proof follows both from the inputs to the
results, and fails at an operator that needs one whole, loses it, or reads it as a number.
"""

import math
import operator
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from optimus_fx.capture.grouped import GROUPED_MM, ROUTING
from optimus_fx.capture.template import Template
from optimus_fx.capture.varlen import VARLEN_ATTENTION
from optimus_fx.ir.dimensions import dimensions, tensor_arguments
from optimus_fx.ir.graphs import (
    ancestors,
    arguments,
    aten,
    calls,
    is_attention,
    is_opaque,
    is_random,
    is_source,
    kernel_name,
    named,
    origin,
    result,
    shape,
    source,
    symbolic_arguments,
    value,
)
from optimus_fx.ir.sizes import Size, is_symbolic, is_tensor, plain, quotient

# For each symbol, its dimension and the product of the factors inside it in that dimension.
Places = dict[sympy.Symbol, tuple[int, Size]]
_FILLS = frozenset(("zeros", "ones", "full", "new_zeros", "new_ones", "new_full", "empty"))


class KeepsTokens(Exception):
    """The layer must run on all its tokens. The message says why."""


class Proof(NamedTuple):
    """`inputs` maps the place of each input that has tokens to its dimensions of samples, if it has
    one, and of tokens. The results have theirs in front."""

    samples: sympy.Symbol | None
    tokens: sympy.Symbol
    inputs: dict[int, tuple[int | None, int]]
    attention: Node | None
    mask: Node | None
    mask_inputs: tuple[int, ...]  # the places of those from which it is computed
    draws_once: bool  # for all tokens, as dropout on a weight does


def prove(template: Template) -> Proof:
    """Raises `KeepsTokens` if it cannot. The outcome is kept with the template."""
    known = template.joint(template.trains).derived
    if Proof not in known:
        try:
            known[Proof] = _Prover(template).run()
        except KeepsTokens as reason:
            known[Proof] = str(reason)
    if isinstance(known[Proof], str):
        raise KeepsTokens(known[Proof])
    return known[Proof]


def regroups_tokens(template: Template) -> bool:
    """Whether it makes rows of several tokens each and has no attention, as a patch merger."""
    sizes = (size for node in result(template.graph)[0] for size in shape(node)[:-1])
    regroups = any(is_symbolic(size) and not _is_symbol(size) for size in sizes)
    return regroups and not any(is_attention(x) or is_opaque(x) for x in template.graph.nodes)


def operands_of(attention: Node) -> list[Node]:
    return [named(attention)[name] for name in ("query", "key", "value")]


class _Prover:
    def __init__(self, template: Template) -> None:
        self._template, self._results = template, result(template.graph)[0]
        self._places: dict[Node, Any] = {}  # a list of them for a node with several results
        self._attention: Node | None = None
        self._draws_once = False
        leading = shape(self._results[0])[:-1] if self._results else ()
        self._axes = [size for size in leading if size != 1]

    def run(self) -> Proof:
        nodes = sorted(self._without_mask())
        for node in filter(is_opaque, nodes):
            raise KeepsTokens(f"{origin(node).module or 'it'} is opaque")
        if self._template.has_custom_backward:
            raise KeepsTokens("it has a backward of its own, which may not leave zeros as zeros")
        axes = self._axes
        if not 0 < len(set(axes)) == len(axes) <= 2 or not all(map(_is_symbol, axes)):
            raise KeepsTokens("its result is not samples of any number of tokens")
        for node in nodes:
            self._places[node] = self._visit(node)
        if not all(self._leads(node, axes) for node in self._results):
            raise KeepsTokens("a result does not begin with its samples and tokens")
        inputs = {
            int(source(node).name): self._input(node)
            for node in nodes
            if node.op == "placeholder" and self._places[node]
        }
        mask = self._attention and _mask_of(self._attention)
        read = (x for x in sorted(ancestors([mask] if mask else [])) if x.op == "placeholder")
        places = tuple(int(source(x).name) for x in read if not is_source(x, "constant"))
        samples = axes[0] if len(axes) > 1 else None
        return Proof(samples, axes[-1], inputs, self._attention, mask, places, self._draws_once)

    def _without_mask(self) -> set[Node]:
        nodes: set[Node] = set()
        pending = list(self._results)
        while pending:
            reached = ancestors(pending, lambda node: not _attends(node)) - nodes
            nodes |= reached
            pending = [arg for node in filter(_attends, reached) for arg in operands_of(node)]
        return nodes

    def _leads(self, node: Node, axes: list[sympy.Symbol]) -> bool:
        places = self._places[node]
        if places.keys() != set(axes):
            return False
        return [size for size in shape(node)[: places[axes[-1]][0] + 1] if size != 1] == axes

    def _input(self, node: Node) -> tuple[int | None, int]:
        dims = [self._places[node].get(axis, (None,))[0] for axis in self._axes]
        samples, tokens = dims if len(dims) > 1 else (None, dims[0])
        if tokens is None or (samples is not None and samples > tokens):
            raise KeepsTokens("an input has samples, but no tokens after them")
        return samples, tokens

    def _visit(self, node: Node) -> Any:
        if calls(node, operator.getitem):
            base, index = arguments(node)
            return self._places[base][index]
        if _attends(node):
            return self._attend(node)
        several = isinstance(value(node), tuple | list)
        outputs = value(node) if several else [value(node)]
        takes_sizes = calls(node, aten.reshape.default, aten.expand.default)
        is_fill = kernel_name(node) in _FILLS
        if not takes_sizes and not is_fill and any(map(self._in, symbolic_arguments(node))):
            raise self._mixes(node, "reads the number of tokens or samples")
        if node.op == "placeholder" or is_fill or not self._reads_tokens(node):
            found: list[Places] = [{} for _ in outputs]
        elif calls(node, aten.reshape.default):
            found = [self._reshaped(node)]
        elif calls(node, GROUPED_MM, *ROUTING):
            found = self._through_experts(node, outputs)
        else:
            found = self._by_labels(node)
        if node.op == "placeholder" or is_fill or calls(node, aten.expand.default):
            sizes = enumerate(shape(node))
            found[0] = {size: (dim, 1) for dim, size in sizes if size in self._axes} | found[0]
        for places, output in zip(found, outputs, strict=True):
            count = output.numel() if is_tensor(output) else 1
            if self._in(quotient(count, math.prod(places))) or count == 0:
                raise self._mixes(node)
        if is_random(node.target, node.args, node.kwargs):
            if 0 < len(found[0]) < len(self._axes):
                raise self._mixes(node, "draws once for several tokens, as stochastic depth does")
            self._draws_once |= not found[0]
        return found if several else found[0]

    def _in(self, size: Size) -> bool:
        """Whether `size` follows the samples or tokens. None is a quotient that is not whole."""
        return size is None or (is_symbolic(size) and not size.free_symbols.isdisjoint(self._axes))

    def _reads_tokens(self, node: Node) -> bool:
        return any(self._places[arg] for arg in node.all_input_nodes)

    def _mixes(self, node: Node, does: str = "may mix tokens") -> KeepsTokens:
        if node.op == "placeholder":
            return KeepsTokens("it reads a mask, or the like, outside scaled_dot_product_attention")
        where = f" in {origin(node).module}" if origin(node).module else ""
        return KeepsTokens(f"{kernel_name(node)}{where} {does}")

    def _reshaped(self, node: Node) -> Places:
        base, sizes, places = arguments(node)[0], shape(node), {}
        for axis, (dim, inner) in self._places[base].items():
            step = inner * math.prod(shape(base)[dim + 1 :])
            for new, size in enumerate(sizes):
                inside = quotient(step, math.prod(sizes[new + 1 :]))
                if inside is not None and quotient(size, inside * axis) is not None:
                    places[axis] = new, inside
        return places

    def _by_labels(self, node: Node) -> list[Places]:
        if (dims := dimensions(node)) is None:
            raise self._mixes(node)
        seen: dict[sympy.Symbol, set[Any]] = {}
        for arg, labels in zip(tensor_arguments(node), dims.inputs, strict=True):
            for axis, (dim, inner) in self._places[arg].items():
                seen.setdefault(axis, set()).add((labels[dim], inner))
        found: list[Places] = [{} for _ in dims.outputs]
        for axis, ((label, inner), *others) in seen.items():
            if label is None or others or not all(label in labels for labels in dims.outputs):
                raise self._mixes(node)
            for places, labels in zip(found, dims.outputs, strict=True):
                places[axis] = labels.index(label), inner
        return found

    def _through_experts(self, node: Node, outputs: list[Any]) -> list[Places]:
        """The experts' rows are sorted, but each belongs to one token and goes back to it."""
        first, *others = (arg for arg in node.all_input_nodes if self._places[arg])

        def like_first(rows: Size) -> Places:
            ratio, places = sympy.cancel(rows / shape(first)[0]), self._places[first].items()
            return {axis: (0, plain(inner * ratio)) for axis, (_, inner) in places}

        if any(self._places[arg] != like_first(shape(arg)[0]) for arg in (first, *others)):
            raise self._mixes(node)
        return [like_first(x.shape[0]) if self._in(x.shape[0]) else {} for x in outputs]

    def _attend(self, node: Node) -> list[Places]:
        *samples, tokens = self._axes
        places = {tokens: (2, 1)} | dict.fromkeys(samples, (0, 1))
        wanted = 4, (samples or [1])[0], tokens
        for arg in operands_of(node):
            if self._places[arg] != places or (len(shape(arg)), *shape(arg)[::2]) != wanted:
                raise KeepsTokens("its attention is not over its own samples' tokens")
        if self._attention is not None:
            raise KeepsTokens("it attends more than once")
        if is_random(node.target, node.args, node.kwargs):
            raise KeepsTokens("its attention has dropout")
        if named(node)["scale"] is None and is_symbolic(shape(operands_of(node)[0])[3]):
            raise KeepsTokens("its heads vary in width")
        self._attention = node
        return [places] * len(value(node))


def _mask_of(attention: Node) -> Node | None:
    """Returns the node of the windows' bounds, or of the mask before SDPA made a bias of it."""
    given = named(attention)
    mask: Any = given.get("attn_mask") or given.get("attn_bias") or given.get("bounds")
    while calls(mask, aten.expand.default):
        mask = mask.args[0]
    if not calls(mask, aten.where.self):
        return mask
    condition, *fills = arguments(mask)
    numbers = [fill.args[0] for fill in fills if calls(fill, aten.scalar_tensor.default)]
    return condition if numbers == [0, -math.inf] else mask


def _attends(node: Node) -> bool:
    return kernel_name(node).startswith("_scaled_dot_product") or calls(node, VARLEN_ATTENTION)


def _is_symbol(size: Size) -> bool:
    return isinstance(size, sympy.Symbol)
