"""A step's calls as a plain list. It takes a tenth of the time to write that an `fx.Graph` and its
generated code take, which matters for a step that may never recur."""

from collections.abc import Callable, Mapping
from typing import Any

from optimus_fx.torch_private import tree_leaves, tree_map_only

Around = Callable[[Any, Callable[..., Any], list[Any]], Any]


class Call:
    __slots__ = "args", "meta", "result", "target"

    def __init__(self, target: Any, args: tuple[Any, ...]) -> None:
        self.target, self.args = target, args
        self.meta: dict[str, Any] = {}
        self.result: Any = None


class Tape:
    """It has the methods of `fx.Graph` that `interleave` uses. Only the output may nest calls."""

    def __init__(self, modules: Mapping[str, Callable[..., Any]]) -> None:
        self._modules = modules
        self._inputs: list[Call] = []
        self._calls: list[Call] = []
        self._output: Any = None
        self._last_reads: dict[Call, Call | None] = {}

    def placeholder(self, name: str) -> Call:
        self._inputs.append(Call(name, ()))
        return self._inputs[-1]

    def call_function(self, target: Any, args: tuple[Any, ...], name: str = "") -> Call:
        self._calls.append(Call(target, args))
        return self._calls[-1]

    def create_node(self, op: str, target: str, args: tuple[Any, ...], name: str) -> Call:
        return self.call_function(self._modules[target], args)

    def output(self, results: Any) -> None:
        self._output = results
        reads = ((item, call) for call in self._calls for item in call.args if type(item) is Call)
        self._last_reads = dict(reads) | dict.fromkeys(tree_leaves(results))

    def __call__(self, *inputs: Any, around: Around | None = None) -> Any:
        """Given `around`, that makes each call that has an action."""
        for placeholder, item in zip(self._inputs, inputs, strict=True):
            placeholder.result = item
        try:
            for call in self._calls:
                args = [x.result if type(x) is Call else x for x in call.args]
                if around and call.meta:
                    call.result = around(call.meta["action"], call.target, args)
                else:
                    call.result = call.target(*args)
                args.clear()
                for item in (call, *call.args):  # free what nothing else will read
                    if type(item) is Call and self._last_reads.get(item, call) is call:
                        item.result = None
            return tree_map_only(Call, lambda call: call.result, self._output)
        finally:
            for call in (*self._inputs, *self._calls):
                call.result = None
