"""Matches small expressions in a graph."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import Node

from optimus_fx.ir.graphs import kernel_name

# A tuple is a kernel's name and patterns for its leading arguments. A string binds any argument,
# and must bind the same one wherever it recurs. Anything else must be equal.
Pattern = Any
Bindings = dict[str, Any]

_CONSTANTS = "new_ones", "scalar_tensor"  # their keywords are a type and a device


def match(node: Node, pattern: Pattern, **known: Any) -> Bindings | None:
    return next(_matches(node, pattern, known), None)


def _matches(arg: Any, pattern: Pattern, bound: Bindings) -> Iterator[Bindings]:
    if isinstance(pattern, str):
        if bound.get(pattern, arg) == arg:
            yield {**bound, pattern: arg}
    elif not isinstance(pattern, tuple):
        if arg == pattern:
            yield bound
    elif isinstance(arg, Node) and arg.op == "call_function":
        name, *patterns = pattern
        is_plain = not arg.kwargs or name in _CONSTANTS
        if kernel_name(arg) == name and is_plain and len(arg.args) >= len(patterns):
            yield from _match_all(arg.args, patterns, bound)
            if name in ("add", "mul"):
                yield from _match_all(arg.args[::-1], patterns, bound)


def _match_all(args: Sequence[Any], patterns: list[Pattern], bound: Bindings) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for extended in _matches(args[0], patterns[0], bound):
        yield from _match_all(args[1:], patterns[1:], extended)
