"""Finds the encoders in AOTAutograd's graph of forward and backward, and lowers them in place."""

import logging
import operator
from collections.abc import Collection, Sequence

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument, map_arg

from optimus_fx.capture.normalize import may_become_alias, normalize, reads_past_its_input, restride
from optimus_fx.capture.strides import restore_layouts
from optimus_fx.ir.graphs import (
    Site,
    Source,
    SourceKind,
    after_results,
    ancestors,
    aten,
    calls,
    emit,
    is_backward,
    is_source,
    is_view,
    kernel_name,
    operations,
    result,
    site,
    value,
)
from optimus_fx.ir.grid import LLM
from optimus_fx.partitioner.parts import text_inputs, token_embedding
from optimus_fx.passes.lowering.choices import KernelChoices
from optimus_fx.report.kernels import kernels_table
from optimus_fx.torch_private import outside_tracing

logger = logging.getLogger("optimus_fx")

ENCODER = "encoder"
# Operations whose output holds the same token ids as an input.
_CARRIERS = {
    *("clone", "contiguous", "_to_copy", "copy", "cat", "constant_pad_nd", "index", "roll"),
    *("where", "masked_fill", "index_put", "slice_scatter", "select_scatter", "clamp", "mul"),
}


def lower_joint(
    module: GraphModule,
    forward_results: int,
    kinds: Sequence[SourceKind],
    known_text: Collection[int],
    device: torch.device,
    choices: KernelChoices | None,
) -> set[int]:
    """Lowers `module` in place. Returns which forward inputs, of these `kinds`, are text."""
    from optimus_fx.passes.lowering.lower import lower_to_triton  # the entry point needs no Triton

    graph, output = module.graph, module.graph.output_node()
    inputs, results = graph.find_nodes(op="placeholder"), result(graph)
    are_merged = len(inputs) < len(kinds)  # AOTAutograd merges written inputs that overlap
    if are_merged or any(map(reads_past_its_input, graph.nodes)):
        logger.warning("A graph with overlapping tensors stays as ATen.")
        return set()
    for index, node in enumerate(inputs):
        node.meta["source"] = Source(kinds[index] if index < len(kinds) else "scalar", node.name)
    text = {inputs[index] for index in known_text} or _text(list(graph.nodes))
    _assign_sites(graph, results[:forward_results], results[forward_results:], text)

    _keep_copies(graph)
    results = result(graph)

    # Passes drop what feeds no result, and change strides. Callers count on both as traced.
    views = ancestors((n for n in results[:forward_results] if isinstance(n, Node)), _is_alias)
    rebuilt = [(node, node.args) for node in sorted(filter(_is_alias, views))]
    roots = sorted(node for node in views if node.op == "call_function" and not _is_alias(node))
    effects = [node for node in graph.nodes if node.op != "output" and node.is_impure(False)]
    output.args = ([roots, list(results[forward_results:]), effects],)
    with torch.no_grad(), outside_tracing():
        normalize(graph)
        exposed = _exposed(graph)
        saved = {_root(node) for node in _saved(graph)}
        lower_to_triton(graph, device, choices.objection if choices else None)
        unsaved = (
            new for old, new in zip(exposed, _exposed(graph), strict=True) if old not in saved
        )
        _save_copies(graph, set(unsaved))
        restore_layouts(graph)
        new_roots, gradients, _ = result(graph)
        copies = _as_traced(graph, dict(zip(roots, new_roots, strict=True)), rebuilt)
    forward = map_arg(results[:forward_results], lambda node: copies.get(node, node))
    output.args = ([*forward, *gradients],)
    module.recompile()
    if logger.isEnabledFor(logging.INFO):
        nodes = operations(graph)
        parts = {part: [n for n in nodes if site(n).part == part] for part in (ENCODER, LLM)}
        logger.info("The optimus backend compiled a graph:\n%s", kernels_table(parts))
    return {inputs.index(node) for node in text}


def _text(nodes: list[Node]) -> set[Node]:
    return text_inputs(nodes, token_embedding(nodes, (), _carried_inputs), _carried_inputs)


def _carried_inputs(index: Node) -> set[Node]:
    """Returns the batch tensors whose values reach `index` unchanged."""

    def has_ids(node: Node) -> bool:
        val = node.meta.get("val")
        return torch.is_tensor(val) and val.dtype != torch.bool and not val.is_floating_point()

    def carries(node: Node) -> bool:
        return has_ids(node) and (is_view(node) or kernel_name(node) in _CARRIERS)

    read = (node for node in ancestors([index], carries) if is_source(node, "batch"))
    return {n for n in read if not value(n).is_floating_point() and value(n).dtype != torch.uint8}


def _is_alias(node: Node) -> bool:
    return _is_alias(node.all_input_nodes[0]) if calls(node, operator.getitem) else is_view(node)


def _root(node: Node) -> Node:
    return _root(node.all_input_nodes[0]) if _is_alias(node) else node


def _backward_start(graph: Graph) -> Node:
    return next(filter(is_backward, graph.nodes), graph.output_node())


def _exposed(graph: Graph) -> list[Node]:
    """The tensors that the caller holds, and may change in place before backward."""
    return [*graph.find_nodes(op="placeholder"), *map(_root, result(graph)[0])]


def _saved(graph: Graph) -> list[Node]:
    others = (node for node in graph.nodes if not is_backward(node))
    return [node for node in others if any(map(is_backward, node.users))]


def _keep_copies(graph: Graph) -> None:
    """Clones the model's copies, so that none becomes an alias of a tensor the caller holds."""
    for node in operations(graph):
        if may_become_alias(node) and not site(node).backward:
            with graph.inserting_after(node):
                copy = emit(graph, node, aten.clone.default, node, val=value(node))
            node.replace_all_uses_with(copy, copy.__lt__)


def _save_copies(graph: Graph, roots: set[Node]) -> None:
    """Makes backward read copies of `roots`, which the traced backward did not read at all."""
    start = _backward_start(graph)
    for node in _saved(graph):
        if _root(node) in roots:
            with graph.inserting_before(start):
                copy = emit(graph, start.prev, aten.clone.default, node)
            node.replace_all_uses_with(copy, is_backward)


def _assign_sites(
    graph: Graph, results: Sequence[object], gradients: Sequence[object], text: set[Node]
) -> None:
    """Gives each node a part. The LLM's forward is what depends on the text, with its weights. Its
    backward is what reads those nodes or gives their gradients, and the ancestors of that."""
    inputs, nodes = graph.find_nodes(op="placeholder"), operations(graph)
    if not nodes:
        return
    last = after_results(max((n for n in results if isinstance(n, Node)), default=nodes[0]))
    forward, backward = [n for n in nodes if n <= last], [n for n in nodes if n > last]
    of_llm, of_data = set(text), {node for node in inputs if is_source(node, "batch")}
    for node in forward:
        for reached in (of_llm, of_data):
            if not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
    of_llm |= ancestors(of_llm, lambda n: n in of_llm or n not in of_data) - of_data
    for node in backward:
        if is_view(node) and node.all_input_nodes[0] in of_llm:
            of_llm.add(node)
    seeds = [node for node in backward if not of_llm.isdisjoint(node.all_input_nodes)]
    pairs = zip(inputs, gradients, strict=False)
    seeds += [grad for node, grad in pairs if node in of_llm and isinstance(grad, Node)]
    of_llm |= ancestors(seeds, lambda node: node > last).intersection(backward)
    for node in nodes:
        node.meta["site"] = Site(LLM if node in of_llm else ENCODER, 0, backward=node > last)


def _as_traced(
    graph: Graph, roots: dict[Node, Node], views: list[tuple[Node, tuple[Argument, ...]]]
) -> dict[Node, Node]:
    """Gives the forward's results the strides and the aliasing that AOTAutograd has noted."""
    copies: dict[Node, Node] = {}
    with graph.inserting_before(_backward_start(graph)):
        for old, new in roots.items():
            if torch.is_tensor(like := value(old)):
                new = emit(graph, old, restride, new, like.stride(), val=like)
                new = emit(graph, old, aten.detach.default, new, val=like)
            copies[old] = new
        for old, args in views:
            given = map_arg(args, lambda node: copies.get(node, node))
            copies[old] = emit(graph, old, old.target, *given, val=value(old))  # type: ignore[arg-type]
    return copies
