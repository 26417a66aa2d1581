"""Makes the `Trace` of a record, by replaying its lines on fake tensors under autograd."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from optimus_fx.capture import attention, masks, overrides
from optimus_fx.capture.gradients import accumulate, total_of
from optimus_fx.capture.host_pass import HostPass
from optimus_fx.capture.interception import listening
from optimus_fx.capture.record import Flag, Line, Provenance, Record, Ref, Slot, results_of
from optimus_fx.capture.trace import (
    LOSS_SCALE,
    LayerCall,
    Trace,
    TraceSpec,
    layer_call,
    pooled_count,
)
from optimus_fx.capture.tracer import Call, Tracer
from optimus_fx.errors import CaptureError
from optimus_fx.ir.graphs import (
    Origin,
    Source,
    Weight,
    aten,
    calls,
    is_layer,
    layer_backward,
    layer_forward,
    operations,
    remove_dead_nodes,
    result,
    source,
)
from optimus_fx.ir.sizes import checker, evaluator, index_of, symbol
from optimus_fx.torch_private import (
    OpOverload,
    autograd_bookkeeping,
    operator_named,
    outside_tracing,
    with_plain_scalars,
)

Tensor = torch.Tensor
_TAKE_TENSORS = aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor
_TAKE_TENSORS += aten.mul_.Tensor, aten.div_.Tensor, aten.add_.Tensor, aten.sub_.Tensor  # type: ignore[assignment]


def trace_record(record: Record, spec: TraceSpec, host: HostPass, device: torch.device) -> Trace:
    weights, tracer = host.weights, Tracer(device)
    replay = _Replay(tracer, record, spec, host)
    try:
        with (
            torch.inference_mode(False),
            autograd_bookkeeping(True),
            listening(None),
            tracer.tracing(),
        ):
            loss, gradients = replay.run()
        graph = tracer.finish(
            (loss, gradients), functools.partial(_complete_layers, weights, tracer)
        )
    except CaptureError:
        raise
    except Exception as error:
        where = f"module {replay.module!r}" if replay.module else "the model's forward"
        raise CaptureError(f"Cannot trace {where}: {type(error).__name__}: {error}") from error
    loss, gradients = result(graph)
    graph.output_node().args = (loss,)
    constants = dict(tracer.constants)
    for node in graph.find_nodes(op="call_function", target=layer_forward):
        constants |= layer_call(node).template.constants
    for name, gradient in gradients.items():
        if gradient is not None:
            weight = weights[name]
            accumulate(graph, total_of(graph, name, tuple(weight.shape), weight.master), gradient)
    remove_dead_nodes(graph)
    admits = _checker(spec, tracer.symbols.guards(), replay.fixed)
    media = frozenset(record.structure.media)
    return Trace(graph, admits, replay.lifted, constants, media, host.outline, weights)


def _checker(
    spec: TraceSpec, guards: list[Any], fixed: dict[int, float]
) -> Callable[[Record], bool]:
    sizes = checker(guards)
    expected = evaluator(spec.sizes)
    numbers = {index: repr(number) for index, number in fixed.items()}

    def admits(record: Record) -> bool:
        is_alike = all(repr(record.numbers[index]) == text for index, text in numbers.items())
        return is_alike and expected(record.sizes) == record.sizes and sizes(record.sizes)

    return admits


def _complete_layers(weights: Mapping[str, Weight], tracer: Tracer, graph: Graph) -> None:
    """Drops the inputs that a layer does not read, and gives its backward the weights' totals."""
    given: dict[LayerCall, Any] = {}
    for node in filter(is_layer, operations(graph)):
        call = layer_call(node)
        if calls(node, layer_forward):
            call.sizes, given[call] = tuple(map(tracer.size, call.sizes)), node.args[1:]
            read: Any = (x if at in call.joint.inputs else None for at, x in enumerate(given[call]))
            node.args = node.args[0], *read
            continue
        totals: list[Node | None] = [None] * len(given[call])
        for place in sorted(call.joint.summed):
            name = source(given[call][place]).name
            totals[place] = total_of(graph, name, tuple(weights[name].shape), weights[name].master)
        node.args = *node.args, *totals


class _Replay:
    def __init__(self, tracer: Tracer, record: Record, spec: TraceSpec, host: HostPass) -> None:
        self.module = ""
        self.lifted: dict[int, torch.dtype] = {}
        self.fixed: dict[int, float] = {}
        self._tracer, self._record, self._spec = tracer, record, spec
        self._templates, self._weights = host.library.templates, host.weights
        self._buffers = {name: (dtype, shape) for name, dtype, shape in host.buffers}
        self._values: dict[Ref, Tensor] = {}
        self._outside_layers: dict[Ref, None] = {}
        # An input of every layer that has weights to train, so that autograd runs its backward.
        fake = tracer.empty((), torch.float32)
        self._anchor = tracer.placeholder(Source("scalar", "anchor"), fake)
        self._anchor.requires_grad = record.structure.backward
        self._sizes: list[Any] = []
        for index, (hint, size) in enumerate(zip(record.sizes, spec.sizes, strict=True)):
            if size == symbol(index):
                self._sizes.append(tracer.symbols.new(hint, size))
            else:
                self._sizes.append(size if type(size) is int else self._sizes[index_of(size)])
        self._next_size, self._next_number = iter(self._sizes), iter(range(len(record.numbers)))

    def run(self) -> tuple[Tensor, dict[str, Tensor | None]]:
        tracer, structure = self._tracer, self._record.structure
        lines = [
            line._replace(args=self._filled(line.args), kwargs=dict(self._filled(line.kwargs)))
            for line in structure.lines
        ]
        for index, (dtype, shape, provenance) in enumerate(structure.inputs):
            fake = tracer.empty(self._filled(shape), dtype)
            self._values[Ref("input", index)] = tracer.placeholder(
                Source("batch", str(index)), fake, provenance=provenance
            )
        for line in lines:
            self._call(line)
        self.module, tracer.where = "", Origin
        loss = self._tensor(structure.loss)
        if not isinstance(tracer.node_of(loss).target, OpOverload):
            loss = loss.clone()  # the loss needs a node of its own, which has a site
        weights = {ref.key: self._values[ref] for ref in self._outside_layers}
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        if not loss.requires_grad:
            return loss, {}
        tracer.where = functools.partial(Origin, backward=True)
        scale = tracer.scalar(LOSS_SCALE, torch.float64).to(loss.dtype)
        scale = scale.expand(loss.shape) if loss.dim() else scale  # metrics are detached
        _, *gradients = tracer.gradients([loss], [scale], [self._anchor, *trained.values()])
        return loss, dict(zip(trained, gradients, strict=True))

    def _filled(self, arg: Any) -> Any:
        """Fills in the sizes. A number stays a `_Number` until its operator is known."""
        if type(arg) is Slot:
            if arg.kind == "number":
                return _Number(next(self._next_number))
            return next(self._next_size) if arg.kind == "size" else -next(self._next_size)
        if type(arg) is Flag:
            return arg.text == "True"
        return list(map(self._filled, arg)) if type(arg) is tuple else arg

    def _tensor(self, ref: Ref, is_layer_weight: bool = False) -> Tensor:
        """Returns `ref`'s fake tensor. Autograd skips a layer's weights: the layer sums those."""
        if ref.kind == "parameter" and not is_layer_weight:
            self._outside_layers[ref] = None
        if ref.kind == "pooled":
            return self._tracer.scalar(pooled_count(ref.key), torch.float64)
        if ref not in self._values:
            if ref.kind == "parameter":
                weight = self._weights[ref.key]
                fake = self._tracer.empty(weight.shape, weight.dtype)
                fake.requires_grad = weight.trains and self._record.structure.backward
            else:
                dtype, shape = (
                    self._buffers[ref.key] if ref.kind == "buffer" else (torch.float32, (0,))
                )
                fake = self._tracer.empty(shape, dtype)
            self._values[ref] = self._tracer.placeholder(Source(ref.kind, ref.key), fake)  # type: ignore[arg-type]
        return self._values[ref]

    def _argument(self, arg: Any) -> Any:
        if type(arg) is Ref:
            return self._tensor(arg)
        if type(arg) is _Number:
            self.fixed[arg.index] = self._record.numbers[arg.index]
            return self.fixed[arg.index]
        if isinstance(arg, torch.device):
            return self._tracer.device
        return list(map(self._argument, arg)) if type(arg) is list else arg

    def _lift(self, number: "_Number", beside: Tensor) -> Tensor:
        """Turns a varying number into an input, of a type that promotes nothing."""
        dtype = torch.promote_types(beside.dtype, torch.float32) if beside.dim() else beside.dtype
        self.lifted[number.index] = dtype
        given = Source("batch", f"number_{number.index}")
        return self._tracer.placeholder(
            given, self._tracer.empty((), dtype), provenance=Provenance(role="number")
        )

    def _call(self, line: Line) -> None:
        self.module, checkpoint, has_gradient, autocast = line.context
        self._tracer.where = functools.partial(Origin, self.module, checkpoint=checkpoint)
        with (
            torch.set_grad_enabled(has_gradient),
            torch.autocast(self._tracer.device.type, autocast, autocast is not None, False),
        ):
            output = self._operator(line) if "::" in line.op else self._layer(line)
        for key, tensor in zip(line.results, results_of(output), strict=True):
            self._values[Ref("value", key)] = tensor

    def _operator(self, line: Line) -> Any:
        op, args = operator_named(line.op), list(line.args)
        if op in _TAKE_TENSORS and type(args[1]) is _Number:
            beside = self._argument(args[0])
            if self._spec.numbers[args[1].index] is None and beside.is_floating_point():
                args[1] = self._lift(args[1], beside)
        kwargs = {name: self._argument(arg) for name, arg in line.kwargs.items()}
        args = self._argument(args)
        if op not in _TAKE_TENSORS:
            args, kwargs = with_plain_scalars(op, args, kwargs)
        if op is aten.scaled_dot_product_attention.default:
            return attention.attend(masks.attention_arguments(args, kwargs))
        with overrides.plain_kernels(op):
            return op(*args, **kwargs)

    def _layer(self, line: Line) -> Any:
        tracer, template = self._tracer, self._templates[line.op]
        refs, fixed, sizes, *added = line.args  # a packed template takes more inputs
        inputs = [
            self._tensor(ref, is_layer_weight=place in template.weights)
            for place, ref in enumerate((*refs, *fixed, *itertools.chain(*added)))
        ]
        call = LayerCall(template, (False,) * len(template.results), sizes=tuple(sizes))
        pairs = zip(inputs, template.differentiated, strict=True)
        if torch.is_grad_enabled() and any(x.requires_grad and not allowed for x, allowed in pairs):
            raise CaptureError(
                f"Cannot trace module {self.module!r}: an input needs a gradient that its "
                "template does not give."
            )

        class Layer(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, anchor: Tensor | None, *inputs: Tensor) -> Any:
                def results() -> list[Tensor]:
                    pairs = zip(template.shapes, template.results, strict=True)
                    made = [
                        tracer.empty(shape(sizes), out.dtype, out.order) for shape, out in pairs
                    ]
                    return [*made, tracer.empty((0,), torch.uint8)]

                *outputs, context.token = tracer.call(
                    Call(results, lambda nodes: (layer_forward, (call, *nodes))), inputs
                )
                context.set_materialize_grads(False)
                pairs = zip(outputs, template.results, strict=True)
                context.mark_non_differentiable(
                    *(tensor for tensor, out in pairs if not out.trains)
                )
                return tuple(outputs)

            @staticmethod
            def backward(context: Any, *given: Tensor | None) -> Any:
                call.graded = tuple(grad is not None for grad in given)
                if not any(call.graded):
                    return (None,) * (1 + len(inputs))
                with outside_tracing():
                    gradients = result(call.joint.graph)[1]
                call.returned = tuple(at for at, grad in enumerate(gradients) if grad is not None)

                def results() -> list[Tensor]:
                    made = [
                        tracer.empty(inputs[at].shape, inputs[at].dtype) for at in call.returned
                    ]
                    return [*made, tracer.empty((0,), torch.uint8)]

                def node(nodes: list[Node]) -> Any:
                    rest = iter(nodes[1:])
                    incoming = (next(rest) if is_graded else None for is_graded in call.graded)
                    return layer_backward, (call, nodes[0], *incoming)

                present = [grad for grad in given if grad is not None]
                grads = tracer.call(Call(results, node), [context.token, *present])
                by_place = dict(zip(call.returned, grads, strict=False))
                return None, *map(by_place.get, range(len(inputs)))

        trains = any(template.differentiated[place] for place in template.weights)
        return Layer.apply(self._anchor if trains else None, *inputs)


@dataclass(frozen=True)
class _Number:
    index: int
