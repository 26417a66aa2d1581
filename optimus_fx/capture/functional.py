"""Removes in-place operations from a traced graph, so that its edges are its only dependencies."""

from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from optimus_fx.capture.origins import label_new_nodes
from optimus_fx.errors import CaptureError
from optimus_fx.graphs import aten, calls, operations, origin, value
from optimus_fx.torch_private import is_mutating


class _Replay(Interpreter):
    def run_node(self, node: Node) -> Any:
        output = super().run_node(node)
        if node.op == "call_function":
            label_new_nodes(origin(node))
        return output


def functionalize(traced: GraphModule, mode: Any) -> GraphModule:
    """Needs fake values on the placeholders. Leaves the placeholders in the same order."""
    if not any(is_mutating(node.target) for node in traced.graph.nodes):
        return traced
    inputs = [value(node).detach() for node in traced.graph.find_nodes(op="placeholder")]
    replay = torch.func.functionalize(lambda *args: _Replay(traced).run(*args))
    with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        functional = make_fx(replay, tracing_mode=mode, _allow_non_fake_inputs=True)(*inputs)
    for node in operations(functional.graph):
        if calls(node, aten.copy_.default) and not node.users:
            # Only a write to the batch gets this far, and the caller's batch stays as it is.
            functional.graph.erase_node(node)
        elif is_mutating(node.target):
            raise CaptureError(
                f"Cannot trace module {origin(node).module!r}: {node.target} works in place and "
                "has no out-of-place form. Use an operation that returns its result."
            )
    return functional
