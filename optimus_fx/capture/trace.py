"""Traces one microbatch's forward and backward pass on fake weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.func import functional_call
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from optimus_fx.batch import Dimension, Microbatch
from optimus_fx.capture.functional import functionalize
from optimus_fx.capture.host import HostProgram
from optimus_fx.capture.loss import pool_label_counts
from optimus_fx.capture.modules import Outline
from optimus_fx.capture.normalize import normalize
from optimus_fx.capture.origins import OriginTracker
from optimus_fx.capture.overrides import Overrides
from optimus_fx.capture.shadow import ShadowMode, cached_table
from optimus_fx.capture.state import refusing_python_randomness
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
    FakeTensorMode,
    Symbol,
    has_gradient_hooks,
    tree_map,
    tree_map_only,
)

Tensor = torch.Tensor
_LOSS_SCALE = Source("scalar", "loss_scale")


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


@dataclass(frozen=True)
class Recording:
    """A trace before any pass has seen it. Its sizes may be symbolic."""

    module: GraphModule
    sources: list[Source]
    weights: Mapping[str, Weight]
    differentiated: list[str]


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


def record(
    model: nn.Module,
    weights: Mapping[str, Weight],
    microbatch: Microbatch,
    device: torch.device,
    backward: bool,
    length: tuple[Symbol, frozenset[Dimension]] | None = None,
) -> Recording:
    parameters = dict(model.named_parameters())
    trainable = [name for name, weight in weights.items() if weight.trains]
    for name in trainable:
        if has_gradient_hooks(parameters[name]):
            raise CaptureError(
                f"{name} has a gradient hook, which a compiled step would not call. Remove it, "
                "and change .grad after step."
            )
    real = {Source("buffer", name): buffer for name, buffer in model.named_buffers()}
    real |= {Source("batch", name): tensor for name, tensor in microbatch.tensors.items()}
    kinds = {Source("parameter", n): ([*w.shape], w.dtype) for n, w in weights.items()}
    kinds |= {item: ([*tensor.shape], tensor.dtype) for item, tensor in real.items()}
    kinds[_LOSS_SCALE] = ([], torch.float64)
    if length:
        for name, dim in length[1]:
            kinds[Source("batch", name)][0][dim] = length[0].size
    with length[0].mode if length else FakeTensorMode(allow_non_fake_inputs=True):
        fakes = {
            item: torch.empty(sizes, dtype=dtype, device=device)
            for item, (sizes, dtype) in kinds.items()
        }
    differentiated = trainable if backward else []
    for name in differentiated:
        fakes[Source("parameter", name)].requires_grad_()

    mode = "symbolic" if length else "fake"
    with refusing_python_randomness():
        traced = _Step(model, microbatch, differentiated).trace(fakes, real, mode)
    return Recording(functionalize(traced, mode), list(fakes), weights, differentiated)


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


class _Step(nn.Module):
    """Forward and backward in one call, so that both see the fake weights."""

    def __init__(self, model: nn.Module, microbatch: Microbatch, trainable: list[str]) -> None:
        super().__init__()
        self.model = model
        self._microbatch = microbatch
        self._trainable = trainable
        self._origins = OriginTracker()

    def trace(
        self, fakes: dict[Source, Tensor], real: dict[Source, Tensor], mode: Any
    ) -> GraphModule:
        def run(*tensors: Tensor) -> Any:
            inputs = dict(zip(fakes, tensors, strict=True))
            state = {
                item.name: tensor
                for item, tensor in inputs.items()
                if item.kind in ("parameter", "buffer")
            }
            shadows = ShadowMode(self._origins, state)
            for item, tensor in real.items():
                shadows.remember(inputs[item], tensor, is_batch=item.kind == "batch")
            swapped = {f"model.{slot}": state[name] for slot, name in _slots(self.model).items()}
            with shadows, self._origins.watching(self.model), _naming_routers(shadows):
                return functional_call(self, swapped, (inputs, shadows), tie_weights=False)

        try:
            with torch.inference_mode(False), torch.set_grad_enabled(bool(self._trainable)):
                tracer = make_fx(run, tracing_mode=mode, _allow_non_fake_inputs=True)
                return tracer(*fakes.values())
        except CaptureError:
            raise
        except Exception as error:
            raise CaptureError(
                f"Cannot trace {self._origins.location}: {type(error).__name__}: {error}\n"
                "Try model(**microbatch) on a model that is not compiled. If that fails too, mend "
                "the batch. If not, this module must use only torch operations on its tensors (no "
                ".numpy() or .data_ptr())."
            ) from error
        finally:
            torch.clear_autocast_cache()

    def forward(self, inputs: dict[Source, Tensor], shadows: ShadowMode) -> Any:
        batch = {item.name: tensor for item, tensor in inputs.items() if item.kind == "batch"}
        buffers = dict(self.model.named_buffers())
        with Overrides(shadows):
            loss = _loss_of(self.model(**self._microbatch.arguments(batch)))
        for name, buffer in self.model.named_buffers():
            if name in buffers and buffer is not buffers[name]:
                raise CaptureError(
                    f"The model's forward assigns a new value to the buffer {name}, which a "
                    "compiled step would lose. Make the update outside forward."
                )
        if not self._trainable or not loss.requires_grad:
            return loss, [None] * len(self._trainable), shadows.guards
        self._origins.in_backward = True
        # Checkpointed code runs again in backward, and must meet the same overrides. Given tensors
        # and not their edges, `grad` would itself be overridable, and would switch them off.
        weights = [get_gradient_edge(inputs[Source("parameter", n)]) for n in self._trainable]
        root, scale = get_gradient_edge(loss), inputs[_LOSS_SCALE].to(loss.dtype)
        # Eager's backward runs outside autocast, on the types that forward chose.
        with Overrides(shadows), torch.autocast(loss.device.type, enabled=False):
            gradients = torch.autograd.grad([root], weights, [scale], allow_unused=True)
        for name, gradient in zip(self._trainable, gradients, strict=True):
            if gradient is not None and gradient.layout != torch.strided:
                raise CaptureError(f"{name} has a sparse gradient. Build it with sparse=False.")
        return loss, list(gradients), shadows.guards


@contextlib.contextmanager
def _naming_routers(shadows: ShadowMode) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not shadows.router:
            raise
        raise CaptureError(
            f"Cannot trace the model: {shadows.router} routes tokens by its weights, as in a "
            "mixture of experts. That works only if every shape is fixed: run each expert on all "
            f"tokens and select with torch.where. Tracing stopped at: {error}"
        ) from error


def _slots(model: nn.Module) -> dict[str, str]:
    """Each place that holds a parameter or buffer, and that tensor's name. A module with two paths
    counts once: swapping its tensors twice would leave fake ones in it."""
    names = {id(item): name for name, item in (*model.named_parameters(), *model.named_buffers())}
    return {
        slot: names[id(item)]
        for path, module in model.named_modules()
        for members in (module.named_parameters, module.named_buffers)
        for slot, item in members(path, recurse=False, remove_duplicate=False)
    }


def _loss_of(output: Any) -> Tensor:
    loss = output
    if not isinstance(output, Tensor):
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        return loss.reshape(())
    if isinstance(loss, Tensor):
        found = f"a {loss.dtype} tensor of shape {tuple(loss.shape)}"
    else:
        found = f"a {type(output).__name__} with no loss"
    raise CaptureError(
        f"The model's forward returned {found}. It must return a scalar loss, or an object or "
        "dict with `loss`. A Hugging Face model does so when the batch has `labels`."
    )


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
