"""Writes one rank's whole step as a `RankGraph`, in the order of a verified program."""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from optimus_fx.ir.graphs import Source, kernel_name, shape, value
from optimus_fx.ir.program import Action, Program, Task
from optimus_fx.ir.sizes import evaluator_of_shape, is_symbolic
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes import communication, rank_graph
from optimus_fx.passes.calls import Call, Lowered, Scope, Value
from optimus_fx.passes.conversions import TP_RANK
from optimus_fx.passes.experts import IS_PADDING, LOADS
from optimus_fx.passes.rank_graph import RankGraph, Register
from optimus_fx.passes.segment import SEED, SIZES, Segment
from optimus_fx.passes.slices import Sliced, Span, pieces
from optimus_fx.passes.unsharded import Unsharded, unless_padding
from optimus_fx.triton_kernels import devices

_MODEL_STATE = ("parameter", "gradient", "buffer", "module")
_START_OF_COLLECTIVE = {
    "all-reduce": communication.start_all_reduce,
    "tp-all-gather": communication.start_gather_shards,
    "tp-reduce-scatter": communication.start_scatter_sum,
    "cp-all-gather": communication.start_gather_shards,
    "cp-reduce-scatter": communication.start_scatter_sum,
    "ep-counts": communication.start_counts,
    "ep-dispatch": communication.start_dispatch,
    "ep-combine": communication.start_combine,
}


class Context(NamedTuple):
    microbatches: Sequence[Lowered]
    layout: Layout
    rank: int
    device: torch.device
    inductor: bool
    synced: Collection[int]
    may_pad: bool  # whether any microbatch may be padding, and not only all of them


def interleave(program: Program, context: Context) -> RankGraph:
    """The graph takes `(transport, state, microbatches)`, where a value is found by its source's
    kind and then its name. It returns the results that this rank has, by microbatch, and its piece
    of each reduced bucket."""
    return _Writer(context).write(program)


def communications_only(program: Program, context: Context) -> RankGraph:
    """A graph that starts and waits as the step does, and sends zeros in place of any result."""
    return _CommunicationWriter(context).write(program)


def channel(send: Task) -> str:
    """Encoders have their own, so that the LLM's activations never queue behind their traffic."""
    return "llm" if send.is_llm else "encoder"


def world_ranks(task: Task, layout: Layout, rank: int) -> tuple[int, ...]:
    """Returns all the ranks that a communication joins `rank` to."""
    if task.axis == "FSDP" or (task.phase is None and task.index in layout.kept):
        return layout.sharers(layout.buckets[task.index], rank)
    if task.phase is None:
        return layout.copies(layout.buckets[task.index], rank)
    if task.axis in ("CP", "EP"):
        return layout.context_group(rank) if task.axis == "CP" else layout.expert_group(rank)
    return tuple(layout.rank_at(position, rank) for position in task.ranks)


def node_name(verb: str, task: Task) -> str:
    part = task.part.rpartition(".")[2]
    when = "bucket" if task.microbatch is None else f"{task.phase}{task.microbatch}"
    action = "" if task.is_compute else f"{verb}_{task.kind}_".replace("-", "_")
    return f"{action}{part}_{when}_{task.index}"


class _Writer:
    def __init__(self, context: Context) -> None:
        self._graph = RankGraph()
        self._transport, self._state, self._microbatches = self._graph.inputs
        self._lowered, self._layout, self._rank, self._device, self._inductor = context[:5]
        self._synced, self._may_pad = context.synced, context.may_pad
        self._position = self._layout.position(self._rank)
        self._cp_rank = self._layout.cp_rank(self._rank)
        new_total = functools.partial(self._item, self._state, "new_total")
        self._unsharded = Unsharded(self._graph, self._layout, self._rank, new_total)
        self._results: dict[int, Register] = {}
        self._reduced: dict[int, Register] = {}
        self._free_multiprocessors = 0
        self._items: dict[tuple[Register, object], Register] = {}
        self._values: dict[tuple[int | None, Value], Register] = {}
        self._slicers: dict[str, torch.nn.Module] = {}
        self._pending: dict[Task, Register] = {}

    def write(self, program: Program) -> RankGraph:
        busy_until = 0.0  # when the collectives that were started are predicted to end
        for action in program.actions[self._position]:
            self._unsharded.note_needs(action.task)
            start, end = program.times[action.task]
            if action.verb == "run" and self._segment(action.task).has_triton_product:
                self._leave_free(devices.NCCL_MULTIPROCESSORS * (busy_until > (start + end) / 2))
            elif action.verb == "start" and action.task.kind != "send":
                busy_until = max(busy_until, end)
            getattr(self, action.verb)(action)
        self._leave_free(0)
        self._graph.finish((self._results, self._reduced))
        return self._graph

    def _leave_free(self, multiprocessors: int) -> None:
        """Keeps Triton's kernels off the multiprocessors that a collective beside them needs."""
        if multiprocessors != self._free_multiprocessors:
            self._free_multiprocessors = multiprocessors
            self._graph.call(devices.leave_free, multiprocessors)

    def _act(self, action: Action, function: Any, *args: Any) -> Register:
        result = self._graph.call(function, *args, name=node_name(*action))
        self._graph.nodes[-1].action = action
        return result

    def run(self, action: Action) -> None:
        task = action.task
        if task.is_slice:
            return self._run_slice(action)
        self._call_segment(task, self._segment(task))
        self._graph.nodes[-1].action = action

    def _run_slice(self, action: Action) -> None:
        """The action goes on the slice's last heavy kernel."""
        task, main = action.task, None
        for place, piece in enumerate(pieces(self._segment(task))):
            if (span := piece.part_of(task.span)) is None:
                continue
            if isinstance(piece.work, Segment):
                self._call_segment(task, piece.work, f"kernel_{place}_of_")
                main = self._graph.nodes[-1]
            else:
                main = self._call_slice(task, piece.work, span)
        (main or self._add_nothing(task)).action = action

    def _add_nothing(self, task: Task) -> rank_graph.Node:
        """A slice may lie within a kernel that cannot be cut, and that has already run."""
        self._graph.call(tuple, name=f"{node_name('run', task)}_slice_{task.span[0]}")
        return self._graph.nodes[-1]

    def _call_slice(self, task: Task, cut: Sliced, span: Span) -> rank_graph.Node:
        first, last, units = span
        if cut.before and not first:
            self._call_segment(task, cut.before, "before_")
        name = f"slice_of_{kernel_name(cut.kernel).replace('.', '_')}"
        if name not in self._slicers:
            self._slicers[name] = cut.module()
            self._graph.module_names[self._slicers[name]] = name
        key = task.microbatch, Value(self._call(task).scope, cut.kernel)
        so_far = self._values[key] if first else None
        args = map_arg(cut.kernel.args, lambda node: self._input(node, task))
        label = f"{node_name('run', task)}_slice_{task.span[0]}"
        self._values[key] = self._graph.call(self._slicers[name], span, so_far, *args, name=label)
        node = self._graph.nodes[-1]
        if cut.after and last == units:
            self._call_segment(task, cut.after, "after_")
        return node

    def _call_segment(self, task: Task, segment: Segment, prefix: str = "") -> None:
        module, name = segment.module(self._device, self._inductor), node_name("run", task)
        inputs = [self._input(node, task) for node in segment.inputs]
        results = self._graph.call_segment(module, inputs, len(segment.outputs), prefix + name)
        for output, register in zip(segment.outputs, results, strict=True):
            self._define(task, output, register)

    def start(self, action: Action) -> None:
        task = action.task
        ranks = world_ranks(task, self._layout, self._rank)
        call: tuple[Any, ...]
        if task.kind in _START_OF_COLLECTIVE:
            call = _START_OF_COLLECTIVE[task.kind], *self._operands(task), ranks
        elif task.kind != "send":
            call = self._bucket_collective(task, ranks)
        elif self._rank == ranks[0]:
            sent = self._input(self._sent_node(task), task)
            call = communication.start_send, sent, ranks[1], channel(task)
        else:
            node = self._sent_node(task)
            kind = self._sizes(node, task), value(node).dtype
            call = communication.start_receive, *kind, ranks[0], channel(task)
        self._pending[task] = self._act(action, call[0], self._transport, *call[1:])

    def _bucket_collective(self, task: Task, ranks: tuple[int, ...]) -> tuple[Any, ...]:
        index, layout, gathers = task.index, self._layout, task.kind.endswith("all-gather")
        if task.kind == "fsdp-reduce-scatter":
            return communication.start_reshard, self._unsharded.take_total(task), ranks, ()
        flat = self._item(self._state, "bucket" if gathers else "bucket_gradient", index)
        if task.kind == "fsdp-all-gather":
            return communication.start_unshard, flat, ranks, ()
        if index not in layout.kept:
            start = (
                communication.start_all_gather if gathers else communication.start_reduce_scatter
            )
            return start, flat, ranks
        copies = layout.copies(layout.buckets[index], self._rank) if index in self._synced else ()
        start_both = communication.start_unshard if gathers else communication.start_reshard
        return start_both, flat, ranks, copies

    def _operands(self, task: Task) -> list[int]:
        operands = [self._input(node, task) for node in self._segment(task).inputs]
        if task.kind == "ep-counts":
            operands.append(self._source(IS_PADDING, self._call(task).scope, task))
        return operands

    def wait(self, action: Action) -> None:
        task = action.task
        result = self._act(action, communication.wait, self._pending.pop(task))
        if task.kind in _START_OF_COLLECTIVE:
            self._define(task, self._segment(task).outputs[0], result)
        elif task.kind == "reduce-scatter":
            self._reduced[task.index] = result
        elif task.kind == "fsdp-reduce-scatter":
            self._add_to_total(task.index, result)
        elif task.axis or (task.kind == "all-gather" and task.index in self._layout.kept):
            self._unsharded.note_gathered(task, result)
        elif task.kind == "send" and self._position == task.ranks[1]:
            received = Value(self._call(task).scope, self._sent_node(task))
            self._values[task.microbatch, received] = result

    def _add_to_total(self, bucket: int, shard: Register) -> None:
        total = self._item(self._state, "bucket_gradient", bucket)
        self._graph.call(torch.Tensor.add_, total, shard)

    def _call(self, task: Task) -> Call:
        assert task.microbatch is not None
        return self._lowered[task.microbatch].calls[task.index]

    def _segment(self, task: Task) -> Segment:
        return self._call(task).segment

    def _sent_node(self, send: Task) -> Node:
        segment, scope, _ = self._call(send)
        return next(node for node in segment.outputs if Value(scope, node).name == send.value)

    def _sizes(self, node: Node, task: Task) -> Register | tuple[int, ...]:
        if not any(map(is_symbolic, shape(node))):
            return shape(node)
        sizes = self._source(SIZES, self._call(task).scope, task)
        return self._graph.call(evaluator_of_shape(shape(node)), sizes)

    def _tp_rank(self, task: Task) -> int:
        return self._rank % self._layout.parts[task.part].grid.tp

    def _define(self, task: Task, node: Node, register: Register) -> None:
        assert task.microbatch is not None
        defined = Value(self._call(task).scope, node)
        self._values[task.microbatch, defined] = register
        is_first = self._tp_rank(task) == self._cp_rank == 0
        if is_first and defined == self._lowered[task.microbatch].loss:
            self._results[task.microbatch] = register

    def _input(self, node: Node, task: Task) -> int:
        scope = self._call(task).scope
        resolved = scope.resolve(node)
        if isinstance(resolved, Value):
            return self._values[task.microbatch, resolved]
        return self._source(resolved, scope, task)

    def _source(self, source: Source, scope: Scope, task: Task) -> int:
        if source == TP_RANK:
            return self._tp_rank(task)
        if source.kind == "parameter" and self._unsharded.has_weight(source.name):
            return self._unsharded.weight(source.name, task)
        if source.kind == "gradient" and self._unsharded.has_total(source.name):
            total = self._unsharded.total(source.name, task)
            if self._layout.parameters[source.name].ep > 1:  # other replicas' tokens add to it
                return total
            return self._graph.call(unless_padding, total, self._source(IS_PADDING, scope, task))
        may_be_padding = source.kind == "gradient" and self._may_pad
        if source.kind in _MODEL_STATE and not may_be_padding:
            return self._item(self._state, source.kind, source.name)
        if source.kind == "batch":
            self._graph.batch_inputs[task.microbatch].add(source.name)
        item = self._item(self._microbatches, task.microbatch, source.kind, source.name)
        if source == SEED:  # layers share their segments, but not their random numbers
            stream = scope.draw + (self._cp_rank * scope.is_divided << 32)
            return self._graph.call(operator.add, item, stream)
        if source == LOADS:
            return self._item(item, scope.module)
        return self._item(item, scope.binding) if source == SIZES else item

    def _item(self, register: Register, *keys: Any) -> Register:
        for key in keys:
            if (register, key) not in self._items:
                self._items[register, key] = self._graph.call(operator.getitem, register, key)
            register = self._items[register, key]
        return register


class _CommunicationWriter(_Writer):
    def write(self, program: Program) -> RankGraph:
        for action in program.actions[self._position]:
            if action.verb != "run":
                getattr(self, action.verb)(action)
        self._graph.finish(())
        return self._graph

    def _operands(self, task: Task) -> list[int]:
        """It offers no rows, but it keeps to the routes that the ranks have agreed on."""
        rows, *route = self._segment(task).inputs
        operands: list[int] = [self._input(rows, task)]
        operands += (self._values[task.microbatch, Value(self._call(task).scope, x)] for x in route)
        if task.kind == "ep-combine":
            operands[0] = self._graph.call(_as_many_as_received, *operands)
        return [*operands, True] if task.kind == "ep-counts" else operands

    def _add_to_total(self, bucket: int, shard: Register) -> None:
        pass

    def _input(self, node: Node, task: Task) -> Register:
        zeros = functools.partial(torch.zeros, dtype=value(node).dtype, device=self._device)
        return self._graph.call(zeros, self._sizes(node, task))


def _as_many_as_received(rows: torch.Tensor, route: communication.Route) -> torch.Tensor:
    return rows.new_zeros(sum(route.receives), rows.shape[1])
