"""Keeps a layer's Python code from telling a symbolic size from a number, or needlessly fixing it.

PyTorch guards what code does with a size. No guard covers asking for its type or its text.
"""

import contextlib
import dis
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from optimus_fx.capture.interception import patched
from optimus_fx.capture.reads import Reads
from optimus_fx.torch_private import SYMBOLIC_NUMBERS, FakeTensor, hint_of


def _len(obj: Any) -> Any:
    return obj.shape[0] if isinstance(obj, FakeTensor) and obj.dim() else len(obj)


def _isinstance(obj: Any, kinds: Any) -> bool:
    return isinstance(hint_of(obj), kinds)


def _type(obj: Any) -> type:
    return type(hint_of(obj))


def _globals_of(code: types.CodeType) -> set[str]:
    return {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}


@contextlib.contextmanager
def sizes_as_numbers(reads: Reads, checked_range: Callable[..., range]) -> Iterator[None]:
    """Shadows a few builtins in the modules whose code has run, for the length of a trace."""

    def text(number: Any) -> str:
        if sys._getframe(1).f_code not in reads.code:
            return str(number.node)
        return repr(type(hint_of(number))(number))  # the conversion leaves a guard

    with contextlib.ExitStack() as stack:
        for kind in SYMBOLIC_NUMBERS:
            stack.enter_context(patched(kind, "__repr__", text))
        for code, names in list(reads.code.items()):
            shadows: dict[str, Any] = {
                "len": _len,
                "range": checked_range,
                "isinstance": _isinstance,
            }
            if "type" in code.co_names and {"type", "int"} <= _globals_of(code):
                shadows["type"] = _type
            for name in (shadows.keys() & code.co_names) - names.keys():
                names[name] = shadows[name]
                stack.callback(names.pop, name)
        yield
