"""Writes one rank's whole step as an `fx.GraphModule`, in the order of a verified program."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from optimus_fx.ir.graphs import Source, kernel_name, shape, value
from optimus_fx.ir.program import Program, Task
from optimus_fx.ir.sizes import evaluator_of_shape, is_symbolic
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes import communication
from optimus_fx.passes.calls import Call, Lowered, Scope, Value
from optimus_fx.passes.conversions import TP_RANK
from optimus_fx.passes.segment import SEED, SIZES, Segment
from optimus_fx.passes.slices import sliced
from optimus_fx.passes.tape import Tape
from optimus_fx.triton_kernels import devices

_OF_THE_MODEL = ("parameter", "gradient", "buffer", "module")
_START_OF_COLLECTIVE = {
    "all-reduce": communication.start_all_reduce,
    "tp-all-gather": communication.start_gather_shards,
    "tp-reduce-scatter": communication.start_scatter_sum,
}


class Context(NamedTuple):
    microbatches: Sequence[Lowered]
    layout: Layout
    rank: int
    device: torch.device
    inductor: bool


def interleave(program: Program, context: Context) -> GraphModule:
    """The graph takes `(transport, state, microbatches)`; both of the latter map a source's kind,
    then its name, to a value. It returns this rank's losses, and its piece of each reduced bucket.

    Calls of segments, starts and waits have their `Action` in `meta["action"]`.
    """
    graph = Graph()
    modules: dict[str, torch.nn.Module] = {}
    _Writer(graph, modules, context).write(program)
    return GraphModule(modules, graph, "Step")


def interleave_on_tape(program: Program, context: Context) -> Tape:
    """It makes the same calls as the graph."""
    modules: dict[str, torch.nn.Module] = {}
    tape = Tape(modules)
    _Writer(tape, modules, context).write(program)
    return tape


def communications_on_tape(program: Program, context: Context) -> Tape:
    """It starts and waits as the graph does, with zeros for all that segments would compute."""
    tape = Tape({})
    _Drainer(tape, {}, context).write(program)
    return tape


def channel(send: Task) -> str:
    """Activations never queue behind an encoder's traffic."""
    return "llm" if send.is_llm else "encoder"


def node_name(verb: str, task: Task) -> str:
    part = task.part.rpartition(".")[2]
    when = "bucket" if task.microbatch is None else f"{task.phase}{task.microbatch}"
    action = "" if task.is_compute else f"{verb}_{task.kind}_".replace("-", "_")
    return f"{action}{part}_{when}_{task.index}"


class _Writer:
    def __init__(self, graph: Any, modules: dict[str, torch.nn.Module], context: Context) -> None:
        self.graph, self.modules = graph, modules
        self.losses: list[Node] = []
        self.reduced: dict[Any, Node] = {}
        self._lowered, self._layout, self._rank, self._device, self._inductor = context
        self._first_rank = self._rank - self._rank % self._layout.llm.size
        self._left_free = 0
        self._transport = self.graph.placeholder("transport")
        self._state = self.graph.placeholder("state")
        self._microbatches = self.graph.placeholder("microbatches")
        self._items: dict[tuple[Node, object], Node] = {}
        self._values: dict[tuple[int | None, Value], Node] = {}
        self._module_names: dict[torch.nn.Module, str] = {}
        self._pending: dict[Task, Node] = {}

    def write(self, program: Program) -> None:
        busy_until = 0.0  # when the collectives that were started are predicted to end
        for action in program.actions[self._rank - self._first_rank]:
            start, end = program.times[action.task]
            if action.verb == "run":
                self.share_device(action.task, is_beside_collective=busy_until > (start + end) / 2)
            elif action.verb == "start" and action.task.kind != "send":
                busy_until = max(busy_until, end)
            getattr(self, action.verb)(action.task).meta["action"] = action
        self.leave_free(0)
        self.graph.output((self.losses, self.reduced))

    def share_device(self, task: Task, is_beside_collective: bool) -> None:
        if self._segment(task).has_heavy_triton:
            self.leave_free(devices.NCCL_MULTIPROCESSORS if is_beside_collective else 0)

    def leave_free(self, multiprocessors: int) -> None:
        if multiprocessors != self._left_free:
            self._left_free = multiprocessors
            self.graph.call_function(devices.leave_free, (multiprocessors,))

    def run(self, task: Task) -> Node:
        segment = self._segment(task)
        return self._run_slice(task, segment) if task.is_slice else self._call(task, segment)

    def _run_slice(self, task: Task, segment: Segment) -> Node:
        cut, (first, last, units) = sliced(segment), task.span
        assert cut is not None
        if cut.before and not first:
            self._call(task, cut.before, "before_")
        kernel, own = cut.kernel, Value(self._of(task).scope, cut.kernel)
        args = map_arg(kernel.args, lambda node: self._input(node, task))
        target = f"slice_of_{kernel_name(kernel).replace('.', '_')}"
        if target not in self.modules:
            self.modules[target] = cut.module()
        so_far = self._values[task.microbatch, own] if first else None
        name = f"{node_name('run', task)}_slice_{first}"
        node = self.graph.create_node("call_module", target, (task.span, so_far, *args), name=name)
        self._values[task.microbatch, own] = node
        if cut.after and last == units:
            self._call(task, cut.after, "after_")
        return node

    def _call(self, task: Task, segment: Segment, prefix: str = "") -> Node:
        module = segment.module(self._device, self._inductor)
        target = self._module_names.setdefault(module, f"segment_{len(self.modules)}")
        self.modules[target] = module
        inputs = tuple(self._input(node, task) for node in segment.inputs)
        call = self.graph.create_node(
            "call_module", target, inputs, name=prefix + node_name("run", task)
        )
        for index, output in enumerate(segment.outputs):
            self._define(task, output, self._item(call, index))
        return call

    def start(self, task: Task) -> Node:
        ranks = tuple(self._first_rank + rank for rank in task.ranks)
        call: tuple[Any, ...]
        if task.kind in _START_OF_COLLECTIVE:
            operand = self._input(self._segment(task).inputs[0], task)
            call = _START_OF_COLLECTIVE[task.kind], operand, ranks
        elif task.kind == "all-gather":
            flat = self._item(self._state, "bucket", task.index)
            call = communication.start_all_gather, flat, self._layout.in_all_replicas(task.ranks)
        elif task.kind == "reduce-scatter":
            flat = self._item(self._state, "bucket_gradient", task.index)
            holders = self._layout.in_all_replicas(task.ranks)
            call = communication.start_reduce_scatter, flat, holders
        elif self._rank == ranks[0]:
            sent = self._input(self._cargo(task), task)
            call = communication.start_send, sent, ranks[1], channel(task)
        else:
            dtype = value(self._cargo(task)).dtype
            sizes = self._sizes(self._cargo(task), task)
            call = communication.start_receive, sizes, dtype, ranks[0], channel(task)
        name = node_name("start", task)
        self._pending[task] = self.graph.call_function(
            call[0], (self._transport, *call[1:]), name=name
        )
        return self._pending[task]

    def wait(self, task: Task) -> Node:
        start = self._pending.pop(task)
        node = self.graph.call_function(communication.wait, (start,), name=node_name("wait", task))
        if task.kind in _START_OF_COLLECTIVE:
            self._define(task, self._segment(task).outputs[0], node)
        elif task.kind == "reduce-scatter":
            self.reduced[task.index] = node
        elif start.target is communication.start_receive:
            self._values[task.microbatch, Value(self._of(task).scope, self._cargo(task))] = node
        return node

    def _of(self, task: Task) -> Call:
        assert task.microbatch is not None
        return self._lowered[task.microbatch].calls[task.index]

    def _segment(self, task: Task) -> Segment:
        return self._of(task).segment

    def _cargo(self, send: Task) -> Node:
        call = self._of(send)
        return next(x for x in call.segment.outputs if Value(call.scope, x).name == send.value)

    def _sizes(self, node: Node, task: Task) -> Node | tuple[int, ...]:
        if not any(map(is_symbolic, shape(node))):
            return shape(node)
        sizes = self._given(SIZES, self._of(task).scope, task)
        return self.graph.call_function(evaluator_of_shape(shape(node)), (sizes,))

    def _tp_rank(self, task: Task) -> int:
        return self._rank % self._layout.parts[task.part].grid.tp

    def _define(self, task: Task, original: Node, node: Node) -> None:
        assert task.microbatch is not None
        own = Value(self._of(task).scope, original)
        self._values[task.microbatch, own] = node
        if own == self._lowered[task.microbatch].loss and self._tp_rank(task) == 0:
            self.losses.append(node)

    def _input(self, node: Node, task: Task) -> Node | int:
        scope = self._of(task).scope
        own = scope.resolve(node)
        if isinstance(own, Value):
            return self._values[task.microbatch, own]
        return self._given(own, scope, task)

    def _given(self, given: Source, scope: Scope, task: Task) -> Node | int:
        if given == TP_RANK:
            return self._tp_rank(task)
        if given.kind in _OF_THE_MODEL:
            return self._item(self._state, given.kind, given.name)
        item = self._item(self._microbatches, task.microbatch, given.kind, given.name)
        if given == SEED:  # layers share their segments, but not their random numbers
            return self.graph.call_function(operator.add, (item, scope.draw))
        return self._item(item, scope.binding) if given == SIZES else item

    def _item(self, node: Node, *keys: Any) -> Node:
        for key in keys:
            if (node, key) not in self._items:
                self._items[node, key] = self.graph.call_function(operator.getitem, (node, key))
            node = self._items[node, key]
        return node


class _Drainer(_Writer):
    def write(self, program: Program) -> None:
        for verb, task in program.actions[self._rank - self._first_rank]:
            if verb != "run":
                getattr(self, verb)(task)
        self.graph.output(())

    def _input(self, node: Node, task: Task) -> Node:
        zeros = functools.partial(torch.zeros, dtype=value(node).dtype, device=self._device)
        return self.graph.call_function(zeros, (self._sizes(node, task),))
