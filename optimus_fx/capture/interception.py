"""Hands a listener the calls that no torch mode sees: modules, custom functions, checkpoints."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from optimus_fx.errors import CaptureError
from optimus_fx.torch_private import (
    APPLY_READS,
    CHECKPOINT,
    FUNCTION_APPLY,
    IS_APPLY_NATIVE,
    MODULE_CALL,
)

call_module: Callable[..., Any] = getattr(*MODULE_CALL)
_checkpoint_steps = getattr(*CHECKPOINT)
_MISSING = object()
_lock = threading.RLock()  # the patches are process-wide
_thread = threading.local()


class Listener:
    """Knows which modules are running, and under which checkpoint. A checkpointed function runs
    once, as if it were not: the compiler does the recomputation."""

    def __init__(self) -> None:
        self.checkpoint = 0
        self._checkpoints = 0

    def on_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def on_forward(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Called for a module that has a `Stub`. The module's hooks run outside this call."""
        raise NotImplementedError

    @contextlib.contextmanager
    def checkpointing(self) -> Iterator[None]:
        outer, self._checkpoints = self.checkpoint, self._checkpoints + 1
        self.checkpoint = outer or self._checkpoints
        try:
            yield
        finally:
            self.checkpoint = outer


class Stub:
    """Takes the place of a module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.original = module, vars(module).get("forward")
        self.handle: torch.Tensor | None = None  # stands for an opaque module among the inputs

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.original is not None:
            return self.original(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        """Lets `inspect.signature` see the real `forward`."""
        return self.original or type(self.module).forward.__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (listener := _listener()) is None:
            return self.forward(*args, **kwargs)
        return listener.on_forward(self.module, self, args, kwargs)


def _listener() -> Listener | None:
    return getattr(_thread, "listener", None)


def _on_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (listener := _listener()) is None:
        return call_module(module, *args, **kwargs)
    return listener.on_module(module, args, kwargs)


def apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls the base implementation in which `function.apply` ends."""
    outer, _thread.applying = getattr(_thread, "applying", None), function
    try:
        return super(FUNCTION_APPLY[0], function).apply(*args, **kwargs)
    finally:
        _thread.applying = outer


def _on_attribute(function: Any, name: str) -> Any:
    """Stops an `apply` that has gone round the listener, whose backward would be lost."""
    if name == APPLY_READS and _listener() and function is not getattr(_thread, "applying", None):
        call = f"{function.__name__}.apply"
        raise CaptureError(f"it calls {call} through an alias. Write {call}(...) in its place.")
    return type.__getattribute__(function, name)


def _on_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (listener := _listener()) is None:
        return apply_function(function, *args, **kwargs)
    if function is torch.utils.checkpoint.CheckpointFunction:
        with listener.checkpointing():
            return args[0](*args[2:])
    return listener.on_function(function, args, kwargs)


def _on_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
    if (listener := _listener()) is None:
        yield from _checkpoint_steps(*args, **kwargs)
        return
    with listener.checkpointing():
        yield


_PATCHES = (
    (*MODULE_CALL, _on_module),
    (*FUNCTION_APPLY, classmethod(_on_function)),
    (*CHECKPOINT, _on_checkpoint),
    *[(type(torch.autograd.Function), "__getattribute__", _on_attribute)] * IS_APPLY_NATIVE,
)


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    with _lock, contextlib.ExitStack() as stack:
        for patch in _PATCHES:
            stack.enter_context(patched(*patch))
        _check_patches()
        yield


@contextlib.contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Sends this thread's calls, and no other's, to `listener`. Needs `intercepting`."""
    outer, _thread.listener = _listener(), listener
    try:
        yield
    finally:
        _thread.listener = outer


class _Unheard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any) -> bool:
        return False


_ALIAS = _Unheard.apply


class _Hearing(Listener):
    def on_function(self, function: Any, args: Any, kwargs: Any) -> bool:
        return True


@functools.cache
def _check_patches() -> None:
    """A release of PyTorch that goes round them would give wrong gradients with no error."""
    with listening(listener := _Hearing()):
        heard = [_Unheard.apply(), checkpoint(lambda: listener.checkpoint, use_reentrant=False)]
        with contextlib.suppress(CaptureError):
            heard.append(_ALIAS())
    if not all(heard):
        raise CaptureError(
            f"PyTorch {torch.__version__} hides custom functions or checkpoints from tracing. "
            "Use a release from 2.11 to 2.16."
        )
