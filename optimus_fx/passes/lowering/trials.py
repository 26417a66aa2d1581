"""Runs a rewrite and the ATen nodes that it would replace on the same made-up inputs."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument, map_arg

from optimus_fx.capture.strides import restore_layouts
from optimus_fx.clock import time_call
from optimus_fx.cost.measure import even_bounds, is_bounds, storage_like
from optimus_fx.ir.graphs import is_triton, kernel_name, portable_repr, shape, value, with_sizes
from optimus_fx.ir.sizes import Sizes, evaluate, memory_order
from optimus_fx.passes.lowering.rewrite import Rewrite

Tensor = torch.Tensor

# The relative error of a whole result that rounding explains. One element may have eight times it.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_TF32_TOLERANCE = 4e-3


class Outcome(NamedTuple):
    fault: str = ""  # how Triton went wrong
    triton_seconds: float = 0.0
    aten_seconds: float = 0.0


def describe(rewrite: Rewrite) -> str:
    """Returns a key that is equal, across processes too, for rewrites that one trial settles."""
    inputs = rewrite.inputs
    names: dict[Node, int] = {}

    def name(node: Node) -> Argument:
        return names.setdefault(node, len(names))

    nodes = (*rewrite.nodes, *rewrite.old_nodes)
    code = [(kernel_name(n), map_arg((n, n.args, n.kwargs), name)) for n in nodes]
    kinds = [(shape(node), memory_order(value(node)), value(node).dtype) for node in inputs]
    return portable_repr((code, kinds))


class Trial:
    def __init__(self, rewrite: Rewrite, sizes: Sizes) -> None:
        """Builds both versions of the rewrite, at these `sizes` of its graph."""
        nodes = [*rewrite.old_nodes, *rewrite.nodes]
        fixed = with_sizes(nodes, lambda size: evaluate(size, sizes)).__getitem__
        read = {arg for node in nodes for arg in node.all_input_nodes}
        inputs = [fixed(node) for node in rewrite.inputs if node in read]
        kernels = dict.fromkeys(kernel_name(node) for node in rewrite.nodes if is_triton(node))
        shapes = ", ".join("x".join(map(str, shape(node))) for node in inputs)
        self.name = f"{' and '.join(kernels)} on {shapes}"
        self._likes = [value(node) for node in inputs]
        self._aten = _module(inputs, rewrite.old_nodes, rewrite.replacements, fixed)
        self._triton = _module(inputs, rewrite.nodes, rewrite.replacements.values(), fixed)
        self._tokens = {
            place: shape(user.args[0])[2]
            for place, node in enumerate(inputs)
            for user in node.users
            if is_bounds(node, user)
        }
        self._convolves = any("convolution" in kernel_name(node) for node in rewrite.old_nodes)

    def run(self, device: torch.device) -> Outcome:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            try:
                return self._compare(device)
            except torch.OutOfMemoryError:  # no sign of a fault, but nothing was checked
                return Outcome("", float("inf"), 0.0)
            except Exception as error:  # Triton's own errors have no narrower base in common
                return Outcome(f"it raised {type(error).__name__}: {error}")

    def _compare(self, device: torch.device) -> Outcome:
        modules = self._triton, self._aten
        sides = [functools.partial(module, *self._inputs(device)) for module in modules]
        tolerance = max(_TOLERANCE.get(like.dtype, 0.0) for like in self._likes)
        is_tf32 = self._convolves or torch.backends.cuda.matmul.fp32_precision == "tf32"
        tolerance = max(tolerance, _TF32_TOLERANCE * (device.type == "cuda" and is_tf32))
        for actual, expected in zip(*(side() for side in sides), strict=True):
            allowed = max(tolerance, _TOLERANCE[expected.dtype])
            if not (error := _error(actual.float(), expected.float())) <= allowed:
                return Outcome(f"it is off by {error:.2g}, where rounding explains {allowed:.2g}")
        return Outcome("", *(time_call(side, device) for side in sides))

    def _inputs(self, device: torch.device) -> list[Tensor]:
        """Makes the same inputs each time, from a private generator, so training's is intact."""
        generator, inputs = torch.Generator(device).manual_seed(0), []
        for place, like in enumerate(self._likes):
            if place in self._tokens:
                inputs.append(even_bounds(self._tokens[place], len(like)))
                continue
            storage = storage_like(like, device)
            if like.dtype == torch.bool:
                storage.bernoulli_(0.8, generator=generator)
            else:
                storage.normal_(0, 0.5, generator=generator)
            inputs.append(storage.as_strided(like.shape, like.stride()))
            if like.dtype == torch.bool:  # ATen's kernels disagree on a query that sees no key
                inputs[-1][..., :1].fill_(True)
        return inputs


def _error(actual: Tensor, expected: Tensor) -> float:
    """Returns the relative error, or NaN if either side has one. Tiny results count as `floor`."""
    difference, floor = actual - expected, 1e-2
    whole = difference.square().mean().sqrt() / expected.square().mean().sqrt().clamp(min=floor)
    worst = difference.abs().max() / expected.abs().max().clamp(min=floor)
    return torch.maximum(whole, worst / 8).item()


def _module(
    inputs: list[Node], nodes: list[Node], results: Iterable[Node], fixed: Callable[[Node], Node]
) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node, placeholder in copies.items():
        placeholder.meta["val"] = value(node)
    for node in map(fixed, nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[fixed(node)] for node in results])
    restore_layouts(graph)
    return GraphModule(torch.nn.Module(), graph)
