"""One rank's step as a flat list of calls, and the one executor of such a list.

A list is ten times as quick to write as an `fx.Graph` with its generated code, which matters for
a step that may never recur. `graph_module` shows the same calls to the user as FX.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from optimus_fx.ir.program import Action
from optimus_fx.torch_private import has_forward_hooks, tree_leaves, tree_map_only

Around = Callable[[Action, Callable[..., Any], list[Any]], Any]
_INPUTS = "transport", "state", "microbatches"


class Register(int):
    """Names a value by its index in the executor's list of values."""


@dataclass(slots=True)
class Node:
    """A call that writes its result to one register, or its tuple of results to a slice of them."""

    function: Callable[..., Any]
    forward: Callable[..., Any]  # a module's `__call__` costs the host more than a kernel does
    reads: list[int]
    writes: Any
    name: str | None
    action: Action | None = None
    frees: list[int] = field(default_factory=list)


class RankGraph:
    def __init__(self) -> None:
        self.inputs = tuple(map(Register, range(len(_INPUTS))))
        self.nodes: list[Node] = []
        self.module_names: dict[Any, str] = {}
        self.batch_inputs: dict[int | None, set[str]] = defaultdict(set)  # by microbatch
        self._constants: list[Any] = [None] * len(_INPUTS)  # the registers before a step
        self._last_users: dict[int, Node] = {}
        self._outputs: Any = None

    def call(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> Register:
        register = self._allocate(None)
        self._last_users[register] = self._add(function, args, register, name)
        return register

    def call_segment(self, module: nn.Module, args: Any, count: int, name: str) -> list[Register]:
        """Adds a call that has `count` results, and returns their registers."""
        self.module_names.setdefault(module, f"segment_{len(self.module_names)}")
        first = len(self._constants)
        registers = [self._allocate(None) for _ in range(count)]
        node = self._add(module, args, slice(first, first + count), name)
        self._last_users.update(dict.fromkeys(registers, node))
        return registers

    def finish(self, outputs: Any) -> None:
        """Sets what a step returns, and has every other value freed after its last use."""
        self._outputs, returned = outputs, set(tree_leaves(outputs))
        for register in self._last_users.keys() - returned:
            self._last_users[register].frees.append(register)

    def _allocate(self, constant: Any) -> Register:
        self._constants.append(constant)
        return Register(len(self._constants) - 1)

    def _add(self, function: Any, args: Any, writes: Any, name: str | None) -> Node:
        reads = [arg if type(arg) is Register else self._allocate(arg) for arg in args]
        self.nodes.append(
            node := Node(
                function,
                getattr(function, "forward", function),
                list(map(int, reads)),
                writes,
                name,
            )
        )
        self._last_users.update(dict.fromkeys(reads, node))
        return node

    def __call__(self, *inputs: Any, around: Around | None = None) -> Any:
        """Runs the step. If there is an `around`, it makes each call that has an action."""
        values = [*inputs, *self._constants[len(inputs) :]]
        read, is_hooked = values.__getitem__, any(map(has_forward_hooks, self.module_names))
        for node in self.nodes:
            run = node.function if is_hooked else node.forward
            if around and node.action:
                result = around(node.action, run, list(map(read, node.reads)))
            else:
                result = run(*map(read, node.reads))
            values[node.writes], result = result, None
            for register in node.frees:
                values[register] = None
        return tree_map_only(Register, read, self._outputs)

    @functools.cached_property
    def graph_module(self) -> GraphModule:
        """The same calls of the same modules. A node's `Action` is in its `meta["action"]`."""
        graph = Graph()
        values = [*map(graph.placeholder, _INPUTS), *self._constants[len(_INPUTS) :]]
        for node in self.nodes:
            module_name = self.module_names.get(node.function)
            op = "call_module" if module_name else "call_function"
            args = tuple(values[register] for register in node.reads)
            call: Any = graph.create_node(op, module_name or node.function, args, name=node.name)
            call.meta.update({"action": node.action} if node.action else {})
            if isinstance(node.writes, slice):
                indices = range(node.writes.stop - node.writes.start)
                call = [graph.call_function(operator.getitem, (call, index)) for index in indices]
            values[node.writes] = call
        graph.output(tree_map_only(Register, values.__getitem__, self._outputs))
        modules = {name: module for module, name in self.module_names.items()}
        return GraphModule(modules, graph, "Step")
