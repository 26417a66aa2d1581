"""What a step differentiates: the model's own loss, or that of the user's function."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from optimus_fx.errors import PlanError

Loss = Callable[[Any, dict[str, Any]], Any]
_MAX_MEMBERS = 64  # a longer list or dict holds data, and is not searched for modules


class Objective(nn.Module):
    """The model, and any modules outside it that `loss` refers to, such as a teacher. The model's
    modules keep their paths, and each other one is named after the variable that holds it."""

    def __init__(self, model: nn.Module, loss: Loss | None = None) -> None:
        super().__init__()
        if not (loss is None or callable(loss)):
            raise PlanError(f"loss must be a function of (model, microbatch), not {loss!r}.")
        self.roots, known = {"": model}, set(model.modules())
        for name, module in _modules_in(loss, "loss", set(), set(), None):
            if module not in known:
                known.update(module.modules())
                while name in self.roots or hasattr(model, name):
                    name += "_"
                self.roots[name] = module
        vars(self)["loss"] = loss  # `setattr` would register it if it is a module

    @property
    def model(self) -> nn.Module:
        return self.roots[""]

    @property
    def has_loss(self) -> bool:
        return vars(self)["loss"] is not None

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """PyTorch finds parameters and buffers through this too."""
        memo = set() if memo is None else memo
        for name, root in self.roots.items():
            yield from root.named_modules(memo, name, remove_duplicate)

    def get_submodule(self, target: str) -> nn.Module:
        name, _, rest = target.partition(".")
        root = self.roots.get(name)
        return self.model.get_submodule(target) if root is None else root.get_submodule(rest)

    def outputs_of(self, microbatch: dict[str, Any]) -> Any:
        """What `predict` picks from."""
        return self.model(**microbatch)

    def compute(self, microbatch: dict[str, Any]) -> Any:
        loss = vars(self)["loss"]
        if loss is None:
            return self.model(**microbatch)
        # A module that calls the model must never be made opaque, so its call is not shown.
        return (loss.forward if isinstance(loss, nn.Module) else loss)(self.model, microbatch)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.modules()}
        for root in self.roots.values():
            root.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                if module.training != training:
                    module.train(training)


def _modules_in(
    held: Any, label: str, names: set[str], seen: set[int], home: str | None
) -> Iterator[tuple[str, nn.Module]]:
    """Follows what a function refers to. `names` are the attributes and globals that the code so
    far mentions, and `home` is the package whose functions are followed."""
    if id(held) in seen or isinstance(held, type | types.ModuleType):
        return
    seen.add(id(held))
    members: Mapping[Any, Any] = {}
    if isinstance(held, nn.Module):
        yield label, held
    elif isinstance(held, functools.partial):
        members = {"loss": held.func, **dict(enumerate(held.args)), **held.keywords}
    elif isinstance(held, types.MethodType):
        members = {"function": held.__func__, "loss": held.__self__}
    elif isinstance(held, types.FunctionType):
        package = (held.__module__ or "").partition(".")[0]
        if home is None or package == home or hasattr(held, "__wrapped__"):
            home = home or package
            members = _variables(held, names)
    elif isinstance(held, list | tuple | dict):
        if len(held) <= _MAX_MEMBERS:
            members = held if isinstance(held, dict) else dict(enumerate(held))
    elif hasattr(held, "__dict__"):
        own = {name: x for kind in type(held).__mro__[::-1] for name, x in vars(kind).items()}
        own |= vars(held)
        followed: set[str] = set()
        names.add("__call__")
        while new := sorted((names & own.keys()) - followed):  # a method may mention more
            followed.update(new)
            for name in new:
                yield from _modules_in(own[name], name, names, seen, None)
    for key, member in members.items():
        name = key if isinstance(key, str) and key.isidentifier() else label
        yield from _modules_in(member, name, names, seen, home)


def _variables(function: types.FunctionType, names: set[str]) -> dict[str, Any]:
    """Returns a function's closure, defaults and globals, and adds what it mentions to `names`."""
    code, mentioned = function.__code__, _names_in(function.__code__)
    names.update(mentioned)
    variables = {x: function.__globals__[x] for x in mentioned if x in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not yet assigned
            variables[name] = cell.cell_contents
    positional = reversed(code.co_varnames[: code.co_argcount])
    variables.update(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    return variables | (function.__kwdefaults__ or {})


def _names_in(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]
