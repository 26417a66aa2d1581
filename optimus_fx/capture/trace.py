"""A record's graph of forward and backward. Each layer call is one node each way."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from optimus_fx.capture import overrides
from optimus_fx.capture.gradients import accumulate, total_of
from optimus_fx.capture.interception import listening
from optimus_fx.capture.modules import Outline
from optimus_fx.capture.record import Flag, Line, Provenance, Record, Ref, Slot
from optimus_fx.capture.template import Joint, Template
from optimus_fx.capture.tracer import Call, Tracer
from optimus_fx.errors import CaptureError
from optimus_fx.ir.graphs import (
    Origin,
    Source,
    Weight,
    aten,
    calls,
    is_accumulation,
    is_layer,
    is_source,
    layer_backward,
    layer_forward,
    operations,
    remove_dead_nodes,
    result,
    source,
    value,
)
from optimus_fx.ir.sizes import Size, checker, evaluator, index_of, symbol
from optimus_fx.torch_private import (
    OpOverload,
    autograd_bookkeeping,
    operator_named,
    outside_tracing,
    with_plain_scalars,
)

Tensor = torch.Tensor
LOSS_SCALE = Source("scalar", "loss_scale")
_TAKE_TENSORS = aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor
_TAKE_TENSORS += aten.mul_.Tensor, aten.div_.Tensor, aten.add_.Tensor, aten.sub_.Tensor  # type: ignore[assignment]


def pooled_count(index: int) -> Source:
    return Source("scalar", f"count_{index}")


@dataclass(eq=False, repr=False)
class LayerCall:
    """The first argument of a `layer_forward` and its `layer_backward`.

    The forward's other arguments are the template's inputs, and it gives the template's results and
    a token. The backward takes the token, each result's gradient and each input's total, with None
    where there is none. It gives the gradients of the inputs at the places `returned`.
    """

    template: Template
    graded: tuple[bool, ...]
    sizes: tuple[Size, ...]  # the template's, in those of the record
    returned: tuple[int, ...] = ()

    @property
    def joint(self) -> Joint:
        return self.template.joint(self.graded)

    def __repr__(self) -> str:
        return f"template {self.template.digest}"


def layer_call(node: Node) -> LayerCall:
    return node.args[0]  # type: ignore[return-value]


@dataclass(frozen=True)
class TraceSpec:
    """For each of a structure's sizes, its number if that is fixed, or the first size that always
    equals it, as a symbol. For each plain number, None if it varies."""

    sizes: tuple[Size, ...]
    numbers: tuple[float | None, ...]


@dataclass(frozen=True, eq=False)
class Trace:
    """`graph` returns the loss, and adds `loss_scale` times each gradient to its placeholder."""

    graph: Graph
    admits: Callable[[Record], bool]
    lifted: Mapping[int, torch.dtype]  # the plain numbers that are inputs
    constants: Mapping[str, Tensor]
    media: frozenset[str]
    outline: Outline
    weights: Mapping[str, Weight]
    derived: dict[object, Any] = field(default_factory=dict, repr=False)  # what passes make of it

    @functools.cached_property
    def trainable(self) -> frozenset[str]:
        return frozenset(name for name, weight in self.weights.items() if weight.trains)

    @functools.cached_property
    def gradients(self) -> frozenset[str]:
        """The weights that may get one."""
        inputs = self.graph.find_nodes(op="placeholder")
        return frozenset(source(node).name for node in inputs if is_source(node, "gradient"))

    @functools.cached_property
    def certain_gradients(self) -> frozenset[str]:
        """Without those that only an opaque module gives, which it may leave out."""
        found: set[str] = set()
        for node in filter(is_accumulation, operations(self.graph)):
            totals: Any = node.args[:1]
            if calls(node, layer_backward):
                own, first = layer_call(node), 2 + len(layer_call(node).graded)
                totals = [
                    node.args[first + place] for place in own.joint.summed - own.joint.uncertain
                ]
            found.update(source(total).name for total in totals)
        return frozenset(found)

    @functools.cached_property
    def layers(self) -> list[Node]:
        return self.graph.find_nodes(op="call_function", target=layer_forward)

    @property
    def loss_dtype(self) -> torch.dtype:
        return value(result(self.graph)).dtype

    def inputs(self, record: Record) -> dict[str, Tensor]:
        """The values of its "batch" placeholders."""
        found = {str(index): tensor for index, tensor in enumerate(record.inputs)}
        for index, dtype in self.lifted.items():
            found[f"number_{index}"] = torch.tensor(record.numbers[index], dtype=dtype)
        return found


def trace_record(
    record: Record,
    spec: TraceSpec,
    templates: Mapping[str, Template],
    weights: Mapping[str, Weight],
    buffers: Mapping[str, tuple[torch.dtype, torch.Size]],
    outline: Outline,
    device: torch.device,
) -> Trace:
    structure, tracer = record.structure, Tracer(device)
    replay = _Replay(tracer, record, spec, templates, weights, buffers)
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
            own = weights[name]
            accumulate(graph, total_of(graph, name, tuple(own.shape), own.master), gradient)
    remove_dead_nodes(graph)
    admits = _checker(spec, tracer.symbols.guards(), replay.fixed)
    media = frozenset(structure.media)
    return Trace(graph, admits, replay.lifted, constants, media, outline, weights)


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
    """Makes a record's calls again, on fake tensors and under autograd."""

    def __init__(
        self,
        tracer: Tracer,
        record: Record,
        spec: TraceSpec,
        templates: Mapping[str, Template],
        weights: Mapping[str, Weight],
        buffers: Mapping[str, tuple[torch.dtype, torch.Size]],
    ) -> None:
        self.module = ""
        self.lifted: dict[int, torch.dtype] = {}
        self.fixed: dict[int, float] = {}
        self._tracer, self._record, self._spec = tracer, record, spec
        self._templates, self._weights, self._buffers = templates, weights, buffers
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
        trained = {name: own for name, own in weights.items() if own.requires_grad}
        if not loss.requires_grad:
            return loss, {}
        tracer.where = functools.partial(Origin, backward=True)
        scale = tracer.scalar(LOSS_SCALE, torch.float64).to(loss.dtype)
        _, *found = tracer.gradients([loss], [scale], [self._anchor, *trained.values()])
        return loss, dict(zip(trained, found, strict=True))

    def _filled(self, item: Any) -> Any:
        """With its sizes. A plain number is known by its place until its operator is."""
        if type(item) is Slot:
            if item.kind == "number":
                return _Number(next(self._next_number))
            return next(self._next_size) if item.kind == "size" else -next(self._next_size)
        if type(item) is Flag:
            return item.text == "True"
        return list(map(self._filled, item)) if type(item) is tuple else item

    def _tensor(self, ref: Ref, is_a_layers: bool = False) -> Tensor:
        """A layer sums its own weights' gradients, so autograd need not look for those."""
        if ref.kind == "parameter" and not is_a_layers:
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

    def _argument(self, item: Any) -> Any:
        if type(item) is Ref:
            return self._tensor(item)
        if type(item) is _Number:
            self.fixed[item.index] = self._record.numbers[item.index]
            return self.fixed[item.index]
        if isinstance(item, torch.device):
            return self._tracer.device
        return list(map(self._argument, item)) if type(item) is list else item

    def _lift(self, number: "_Number", beside: Tensor) -> Tensor:
        """A number that varies becomes an input, of a type that promotes nothing."""
        dtype = torch.promote_types(beside.dtype, torch.float32) if beside.dim() else beside.dtype
        self.lifted[number.index] = dtype
        given = Source("batch", f"number_{number.index}")
        return self._tracer.placeholder(
            given, self._tracer.empty((), dtype), provenance=Provenance(role="number")
        )

    def _call(self, line: Line) -> None:
        self.module, checkpoint, has_gradient, autocast = line.context
        self._tracer.where = functools.partial(Origin, self.module, checkpoint=checkpoint)
        kind, args = self._tracer.device.type, list(line.args)
        with (
            torch.set_grad_enabled(has_gradient),
            torch.autocast(kind, autocast, autocast is not None, False),
        ):
            if "::" not in line.op:
                template = self._templates[line.op]
                inputs = [
                    self._tensor(ref, is_a_layers=place in template.weights)
                    for place, ref in enumerate((*args[0], *args[1]))
                ]
                output = self._layer(template, inputs, args[2])
            else:
                op = operator_named(line.op)
                if op in _TAKE_TENSORS and type(args[1]) is _Number:
                    beside = self._argument(args[0])
                    if self._spec.numbers[args[1].index] is None and beside.is_floating_point():
                        args[1] = self._lift(args[1], beside)
                kwargs = {name: self._argument(item) for name, item in line.kwargs.items()}
                args = self._argument(args)
                if op not in _TAKE_TENSORS:
                    args, kwargs = with_plain_scalars(op, args, kwargs)
                with overrides.plain_kernels(op):
                    output = op(*args, **kwargs)
        for key, item in zip(
            line.results, [output] if torch.is_tensor(output) else output, strict=True
        ):
            self._values[Ref("value", key)] = item

    def _layer(self, template: Template, inputs: list[Tensor], sizes: list[Any]) -> Any:
        tracer = self._tracer
        call = LayerCall(template, (False,) * len(template.results), sizes=tuple(sizes))
        pairs = zip(inputs, template.differentiated, strict=True)
        if torch.is_grad_enabled() and any(x.requires_grad and not own for x, own in pairs):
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
                        tracer.empty(shape(sizes), own.dtype, own.order) for shape, own in pairs
                    ]
                    return [*made, tracer.empty((0,), torch.uint8)]

                *outputs, context.token = tracer.call(
                    Call(results, lambda nodes: (layer_forward, (call, *nodes))), inputs
                )
                context.set_materialize_grads(False)
                pairs = zip(outputs, template.results, strict=True)
                context.mark_non_differentiable(*(item for item, own in pairs if not own.trains))
                return tuple(outputs)

            @staticmethod
            def backward(context: Any, *given: Tensor | None) -> Any:
                call.graded = tuple(item is not None for item in given)
                if not any(call.graded):
                    return (None,) * (1 + len(inputs))
                with outside_tracing():
                    gradients = result(call.joint.graph)[1]
                call.returned = tuple(at for at, own in enumerate(gradients) if own is not None)

                def results() -> list[Tensor]:
                    made = [
                        tracer.empty(inputs[at].shape, inputs[at].dtype) for at in call.returned
                    ]
                    return [*made, tracer.empty((0,), torch.uint8)]

                def node(nodes: list[Node]) -> Any:
                    rest = iter(nodes[1:])
                    return layer_backward, (
                        call,
                        nodes[0],
                        *(next(rest) if own else None for own in call.graded),
                    )

                present = [item for item in given if item is not None]
                found = tracer.call(Call(results, node), [context.token, *present])
                by_place = dict(zip(call.returned, found, strict=False))
                return None, *map(by_place.get, range(len(inputs)))

        trains = any(template.differentiated[place] for place in template.weights)
        return Layer.apply(self._anchor if trains else None, *inputs)


@dataclass(frozen=True)
class _Number:
    index: int
