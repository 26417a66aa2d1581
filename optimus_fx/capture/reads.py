"""What a layer's Python code reads, so that a template is used only while all of it is the same.

While the code runs, `Reads` notes the names. A `Snapshot` follows those names from any layer.
Layers whose snapshots have one description compute alike, and so share a template.
"""

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import logging
import numbers
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from optimus_fx.capture.checks import MISSING, Checks, Uncheckable
from optimus_fx.capture.hugging_face import is_output_collector
from optimus_fx.capture.interception import Stub, patched
from optimus_fx.clock import collector_paused
from optimus_fx.torch_private import MODULE_MEMBERS

_VALUES = (type(None), str, bytes, numbers.Number, enum.Enum, torch.dtype, torch.device, range)
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_CONTAINERS = (list, tuple, collections.deque)
# These packages are the machinery of tracing, whose state is no input of the model.
_LIBRARIES = frozenset(
    {"torch", "sympy", "mpmath", "numpy", "optimus_fx", *sys.stdlib_module_names}
)
_MACHINERY = {"__dict__", "__class__", "_call_impl", "_wrapped_call_impl", "_compiled_call_impl"}


class UsesPythonRandom(Uncheckable):
    def __init__(self) -> None:
        super().__init__("it draws from `random` or `numpy.random`")


class Reads:
    def __init__(self) -> None:
        self.attributes: dict[type, set[str]] = collections.defaultdict(
            set
        )  # read, by module class
        self.code: dict[types.CodeType, dict[str, Any]] = {}  # the code that ran, with its globals
        self.names: set[str] = set()  # all names that the code mentions

    @contextlib.contextmanager
    def tracking(self, is_isolated: bool = False) -> Iterator[None]:
        """Notes what the code inside reads. An outer `tracking` does too, unless `is_isolated`."""
        thread, outer = threading.get_ident(), sys.gettrace()
        read = object.__getattribute__
        read = read if is_isolated else vars(nn.Module).get("__getattribute__", read)

        def attribute(module: nn.Module, name: str) -> Any:
            if threading.get_ident() == thread:
                is_own = name == "__dict__" and _is_library(sys._getframe(1).f_globals, "torch.nn")
                self.attributes[type(module)].update(() if is_own else (name,))
            return read(module, name)

        def call(frame: types.FrameType, event: Any, argument: object) -> None:
            code = frame.f_code
            if code not in self.code and _is_model_code(frame.f_globals):
                self.code[code] = frame.f_globals
                self.names.update(code.co_names, (x for x in code.co_consts if type(x) is str))
            if hasattr(outer, "is_ours") and not is_isolated:
                outer(frame, event, argument)  # type: ignore[misc]

        call.is_ours = True  # type: ignore[attr-defined]
        # The collector's callbacks and finalizers would pass for the model's own code.
        with patched(nn.Module, "__getattribute__", attribute), collector_paused():
            sys.settrace(call)
            try:
                yield
            finally:
                sys.settrace(outer)


def _is_library(names: dict[str, Any], package: str) -> bool:
    return str(names.get("__name__")).startswith((package, "optimus_fx"))


def _is_model_code(names: dict[str, Any]) -> bool:
    name = str(names.get("__name__"))
    return name.partition(".")[0] not in _LIBRARIES or name.startswith("torch.nn.modules.")


def _current(variable: contextvars.ContextVar[Any], _: object, default: object) -> object:
    return variable.get(default)


def _item(items: Sequence[Any], index: int, _: object) -> object:
    return items[index]


def _exports(module: types.ModuleType, name: str) -> bool:
    """Whether `module` has `name`. A library's imports are omitted: they lead to every module."""
    member = vars(module).get(name, MISSING)
    if isinstance(member, types.ModuleType) and not _is_model_code(vars(module)):
        return member.__name__.startswith(module.__name__)
    return member is not MISSING


class Snapshot:
    """All values that `reads` reaches from `roots`. Its `tensors` are inputs, and may change."""

    def __init__(self, roots: Sequence[Any], reads: Reads, path: str) -> None:
        self.roots = roots
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []  # of the tensors
        self._reads, self._names = reads, sorted(reads.names)
        self._seen: dict[object, int] = {}
        self._alive: list[object] = []
        # The checks of its modules, of its code, and of each other object. Like layers have most
        # of them in common.
        self._modules, self._code = Checks(), Checks()
        self._objects: list[Checks] = []
        self._common = self._code  # where the next check goes
        described = [self._describe(root, path) for root in roots]
        for code, names in reads.code.items():
            for name in code.co_names:
                if name in names:
                    described.append(self._once(names, name, name))
                elif name in sys.modules:  # a function may import it
                    described.append(self._describe(sys.modules[name], name))
        self.description = described
        self._groups = [
            self._modules,
            *(group.shared() for group in (self._code, *self._objects) if group),
        ]
        del self._code, self._objects, self._common, self._seen

    def holds(self) -> bool:
        return all(map(Checks.hold, self._groups))

    def change(self) -> str:
        """Returns the name of something that has changed."""
        changes = filter(None, map(Checks.change, self._groups))
        return next(changes, "a hook, or a container's length")

    def _follow(self, getter: Any, key: Any, label: str, checks: Checks | None = None) -> object:
        """Adds a check of `getter(key, default)`, and describes the value."""
        checks = self._common if checks is None else checks
        return self._describe(checks.add(getter, key, label), label)

    def _once(self, names: Any, name: str, label: str, owner: object = None) -> object:
        key = id(owner or names), name
        if key in self._seen:
            return None
        self._seen[key] = len(self._seen)
        getter = names.get if owner is None else _getter_of_class(owner)
        return self._follow(getter, name, label, self._code)

    def _describe(self, obj: Any, label: str) -> object:
        if obj is MISSING or isinstance(obj, _VALUES):
            return type(obj), repr(obj)  # NaN equals itself as text
        if isinstance(obj, tuple) and not hasattr(obj, "__dict__"):
            return type(obj), [self._describe(member, label) for member in obj]
        if id(obj) in self._seen:
            return self._seen[id(obj)]
        self._seen[id(obj)] = len(self._seen)
        self._alive.append(obj)
        if isinstance(obj, torch.Tensor):
            self.tensors.append(obj)
            self.names.append(label)
            return "a tensor"
        return type(obj), self._contents(obj, label)

    def _contents(self, obj: Any, label: str) -> object:
        if isinstance(obj, nn.Module):
            return self._module(obj, label)
        if isinstance(obj, Stub):
            forward = obj.original or self._inherited(type(obj.module), ["forward"], label)
            held = self._describe((obj.module, obj.handle), label)
            return held, self._describe(forward, label) if obj.original else forward
        if isinstance(obj, types.FunctionType):
            return obj.__code__, obj.__code__ in self._reads.code and self._function(obj, label)
        if isinstance(obj, types.MethodType):
            return self._describe((obj.__func__, obj.__self__), label)
        if isinstance(obj, functools.partial):
            return self._describe((obj.func, obj.args, obj.keywords), label)
        if isinstance(obj, staticmethod | classmethod):
            return self._describe(obj.__func__, label)
        if isinstance(obj, property):
            return self._describe(obj.fget, label)
        if isinstance(obj, types.ModuleType):
            names = [name for name in self._names if _exports(obj, name)]
            return obj, [self._once(vars(obj), name, f"{label}.{name}") for name in names]
        if isinstance(obj, type):
            return obj, self._of_class(obj, label)
        if isinstance(obj, contextvars.ContextVar):
            if is_output_collector(obj):
                return None
            return self._follow(functools.partial(_current, obj), None, label)
        bound_to = getattr(obj, "__self__", None) if callable(obj) else None
        if isinstance(obj, _GENERATORS) or isinstance(bound_to, _GENERATORS):
            raise UsesPythonRandom
        if obj is os.environ:
            read = functools.partial(dict.get, vars(obj)["_data"])
            return [self._follow(read, obj.encodekey(x), x) for x in self._names if x.isupper()]
        if isinstance(obj, np.ndarray):
            return obj.shape, obj.dtype, self._copy(obj.tobytes, label)
        if isinstance(obj, set | frozenset):
            return self._copy(functools.partial(frozenset, obj), label)
        if self._common is not self._code:
            return self._object(obj, label)
        self._objects.append(Checks())
        self._common = self._objects[-1]
        try:
            return self._object(obj, label)
        finally:
            self._common = self._code

    def _copy(self, read: Callable[[], object], label: str) -> object:
        self._common.copies.append((read, read(), label))
        return self._common.copies[-1][1]

    def _object(self, obj: Any, label: str) -> object:
        package = type(obj).__module__.partition(".")[0]
        if isinstance(obj, logging.Logger) or package in ("torch", "typing", "optimus_fx"):
            return _Identity(obj)
        contents: list[object] = []
        if isinstance(obj, dict):
            contents.append(self._items(obj, label))
        elif isinstance(obj, _CONTAINERS):
            self._common.add_length(obj)
            contents += [
                self._follow(functools.partial(_item, obj), at, label) for at in range(len(obj))
            ]
        if isinstance(getattr(obj, "__dict__", None), dict):
            contents.append(self._items(vars(obj), label, by_name=True))
        slots = (name for kind in type(obj).__mro__ for name in vars(kind).get("__slots__", ()))
        read = functools.partial(getattr, obj)
        contents += [self._follow(read, name, label) for name in slots if not name.startswith("__")]
        if not contents and not isinstance(obj, _CONTAINERS):
            return _Identity(obj)
        return contents, self._describe(type(obj), label)

    def _items(self, items: dict[Any, Any], label: str, by_name: bool = False) -> list[object]:
        self._common.add_length(items)
        get = functools.partial(dict.get, items)
        return [
            (
                self._describe(key, label),
                self._follow(get, key, f"{label}.{key}" if by_name else f"{label}[{key!r}]"),
            )
            for key in list(dict.keys(items))
        ]

    def _function(self, function: types.FunctionType, label: str) -> object:
        def follow(owner: object, attribute: str, label: str) -> object:
            return self._follow(functools.partial(getattr, owner), attribute, label, self._code)

        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        defaults, attributes = ("__defaults__", "__kwdefaults__"), vars(function)
        return (
            [follow(cell, "cell_contents", name) for name, cell in cells],
            [follow(function, name, label) for name in defaults if getattr(function, name)],
            [self._once(attributes, name, label) for name in self._names if name in attributes],
        )

    def _of_class(self, kind: type, label: str) -> object:
        """Describes the members that were named or ran: special methods run without being named."""
        bases = [base for base in kind.__mro__ if _is_model_code({"__name__": base.__module__})]
        names = [
            name
            for base in bases
            for name, member in vars(base).items()
            if name in self._reads.names
            or getattr(getattr(member, "__func__", member), "__code__", None) in self._reads.code
        ]
        return self._inherited(kind, names, label)

    def _inherited(self, kind: type, names: Sequence[str], label: str) -> list[object]:
        """Describes `names` in every base, since `super()` reads past the first that has one."""
        self._code.add_length(_getter_of_class(kind).__self__)  # type: ignore[attr-defined]
        return [
            self._once(vars(base), name, f"{base.__name__}.{name}", base)
            for name in names
            for base in kind.__mro__
            if base not in (nn.Module, object) and name in vars(base)
        ]

    def _module(self, module: nn.Module, label: str) -> object:
        attrs, kind, checks = vars(module), type(module), self._modules
        names = self._reads.attributes.get(kind, set())
        names = (names | attrs.keys() if "__dict__" in names else names) - _MACHINERY
        contents = [self._follow(functools.partial(getattr, module), "__class__", label, checks)]
        for name in sorted(names):
            holders = (attrs[members] for members in MODULE_MEMBERS if name in attrs[members])
            holder = attrs if name in attrs else next(holders, attrs)
            if name in MODULE_MEMBERS:
                contents.append(self._items(attrs[name], label, by_name=True))
            elif name.startswith(("_forward_", "_backward_")) and name in attrs:
                contents.append(self._hooks(attrs[name]))
            else:
                path = f"{label}.{name}".lstrip(".")
                contents.append(self._follow(holder.get, name, path, checks))
        return contents, self._inherited(kind, sorted(names - attrs.keys()), label)

    def _hooks(self, hooks: dict[int, Any]) -> list[object]:
        """Describes hooks without their keys, which number all the hooks of the process."""
        self._modules.add_length(hooks)
        return [self._follow(hooks.get, key, "a hook", self._modules) for key in hooks]


@functools.lru_cache(maxsize=1024)
def _getter_of_class(kind: type) -> Callable[[Any, Any], Any]:
    """Returns `get` of the class's real dict. The view from `vars` is slow, and new each time."""
    return gc.get_referents(vars(kind))[0].get


class _Identity:
    """Equal only for the same object, which it keeps alive so that no other takes its address."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item
