"""Turns a recording into a trace: a plain graph that sums gradients, with its guards."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from optimus_fx.batch import Dimension, Microbatch
from optimus_fx.capture.host import HostProgram
from optimus_fx.capture.loss import pool_label_counts
from optimus_fx.capture.modules import Outline
from optimus_fx.capture.normalize import normalize
from optimus_fx.capture.recording import Recording, record
from optimus_fx.capture.shadow import cached_table
from optimus_fx.errors import CaptureError
from optimus_fx.graphs import (
    Origin,
    Source,
    Weight,
    add_source,
    after_results,
    aten,
    blank,
    calls,
    emit,
    origin,
    remove_dead_nodes,
    result,
    shape,
    value,
)
from optimus_fx.torch_private import (
    FakeTensor,
    tree_map,
    tree_map_only,
)

Tensor = torch.Tensor


@dataclass(frozen=True, eq=False)
class Trace:
    """`graph` returns the loss, and adds `loss_scale` times each gradient to its placeholder."""

    graph: Graph
    host: HostProgram
    constants: Mapping[str, Tensor]
    outline: Outline
    weights: Mapping[str, Weight]
    gradients: frozenset[str]
    reads_cache: bool  # whether it uses a table that the model kept from an earlier trace
    single_only: str | None  # why the loss is right only if a step has one microbatch
    any_length: "AnyLength | None" = None

    @functools.cached_property
    def trainable(self) -> frozenset[str]:
        return frozenset(name for name, weight in self.weights.items() if weight.trains)

    @property
    def loss_dtype(self) -> torch.dtype:
        return value(result(self.graph)).dtype


@dataclass(frozen=True, eq=False)
class AnyLength:
    """A trace serves every length that this `admits`. Its own sizes are those at the first of the
    `lengths`, and the `others` are the same trace at the rest."""

    dimensions: frozenset[Dimension]
    admits: Callable[[int], bool]
    lengths: tuple[int, ...]
    others: tuple[Trace, ...]


def capture(
    model: nn.Module,
    weights: Mapping[str, Weight],
    outline: Outline,
    microbatch: Microbatch,
    device: torch.device,
    backward: bool,
) -> Trace:
    """The graph is that of these `weights`: the model itself may hold only pieces of them."""
    return finish(record(model, weights, microbatch, device, backward), outline, microbatch)


def finish(
    recording: Recording,
    outline: Outline,
    microbatch: Microbatch,
    concrete: Callable[[Any], Any] = lambda number: number,
) -> Trace:
    """`concrete` gives each symbolic number a value."""
    graph, constants = _plain_graph(recording.module, recording.sources, concrete)
    reads_cache = any(isinstance(item, FakeTensor) for item in constants.values())
    constants = {name: _checked_constant(item) for name, item in constants.items()}
    normalize(graph)

    loss, gradients, guards = result(graph)
    differentiated = recording.differentiated
    counts, single_only = pool_label_counts(graph, loss, guards, microbatch.numbers, differentiated)
    host = HostProgram(graph, guards, counts)
    graph.output_node().args = (loss,)
    summed = {name: node for name, node in zip(differentiated, gradients, strict=True) if node}
    for name, gradient in summed.items():
        _accumulate(graph, name, gradient, recording.weights[name].master)
    remove_dead_nodes(graph)
    names = recording.weights, frozenset(summed)
    return Trace(graph, host, constants, outline, *names, reads_cache, single_only)


def is_symbolic(item: object) -> bool:
    return isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool)


def _plain_graph(
    traced: GraphModule, sources: list[Source], concrete: Callable[[Any], Any]
) -> tuple[Graph, dict[str, Tensor]]:
    """A copy in which every input is a placeholder with a source, and no value is fake."""

    def to_meta(fake: Tensor) -> Tensor:
        extent = concrete(fake.untyped_storage().nbytes()) // fake.element_size()
        sizes, strides = (list(map(concrete, own)) for own in (fake.shape, fake.stride()))
        offset = concrete(fake.storage_offset())
        return blank([extent], fake.dtype).as_strided(sizes, strides, offset)

    graph, constants = Graph(), {}
    copies: dict[Node, Any] = {}
    remaining = iter(sources)
    for node in traced.graph.nodes:
        if node.op == "placeholder":
            copies[node] = add_source(graph, next(remaining), to_meta(value(node)))
        elif is_symbolic(node.meta.get("val")):
            copies[node] = concrete(value(node))
        elif node.op == "get_attr":
            constant = constants[node.target] = getattr(traced, node.target)
            described = blank(constant.shape, constant.dtype)
            copies[node] = add_source(graph, Source("constant", node.target), described)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            val = tree_map_only(Tensor, to_meta, tree_map(concrete, node.meta.get("val")))
            copies[node].meta = {"origin": origin(node), "val": val}
    return graph, constants


def _checked_constant(constant: Tensor) -> Tensor:
    if isinstance(constant, FakeTensor):
        table = cached_table(constant)
        if table is None:
            raise CaptureError(
                f"The model's forward reads a tensor of shape {tuple(constant.shape)} that an "
                "earlier call computed from its batch or weights, and a compiled step carries no "
                "such state. Compute it in each call, or keep it in the training loop."
            )
        return table.to(constant.device)
    if constant.requires_grad or isinstance(constant, nn.Parameter):
        raise CaptureError(
            f"The model's forward reaches a weight of shape {tuple(constant.shape)} through "
            "a plain list, a closure or a global, so its gradient would be lost. Register it "
            "as an nn.Parameter and read it from its module (nn.ModuleList, nn.ParameterList)."
        )
    return constant


def _accumulate(graph: Graph, name: str, gradient: Node, dtype: torch.dtype) -> None:
    """Add each use's share where it arises, so that a tied weight's stages need not meet."""
    total = add_source(graph, Source("gradient", name), blank(shape(gradient), dtype))
    shares = [gradient]
    while shares:
        share = shares.pop()
        if _is_plain_sum(share):
            shares += share.args  # type: ignore[arg-type]
            continue
        with graph.inserting_after(after_results(share)):
            node = emit(graph, share, aten.add_.Tensor, total, share, val=value(total))
        node.meta = {"val": value(total), "origin": Origin(origin(share).module, backward=True)}


def _is_plain_sum(node: Node) -> bool:
    return (
        calls(node, aten.add.Tensor)
        and len(node.users) <= 1
        and not node.kwargs
        and all(isinstance(item, Node) and shape(item) == shape(node) for item in node.args)
    )
