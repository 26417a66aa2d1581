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

# What autograd adds to the gradient of a written-out RMSNorm's input, beside `grad * rstd`.
_RMS_SLOPE = ("mul", ("mul", ("sum", ("mul", "grad", "x"), "dims", True), -0.5), ("pow", "rstd", 3))
# The backward of a mean expands and then divides, or in newer PyTorch divides and then expands.
_MEAN_BACKWARDS = ("div", ("expand", _RMS_SLOPE), "width"), ("expand", ("div", _RMS_SLOPE, "width"))
RMS_CORRECTIONS = [("mul", spread, ("mul", "x", 2.0)) for spread in _MEAN_BACKWARDS]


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
