"""Records which module, and which autograd node, each traced node came from."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from optimus_fx.graphs import Origin
from optimus_fx.torch_private import newest_autograd_number, running_autograd_number


def label_new_nodes(origin: Origin) -> None:
    """Give `origin` to the nodes that the running trace has added since the last call."""
    mode = get_proxy_mode()
    assert mode is not None
    for node in reversed(mode.tracer.graph.nodes):
        if node.op == "placeholder" or "origin" in node.meta:
            break
        node.meta["origin"] = origin


class OriginTracker:
    def __init__(self) -> None:
        self.in_backward = False
        self._stack = [""]
        self._module_of_autograd: dict[int, str] = {}

    @property
    def location(self) -> str:
        """The running module, for a message. After an exception, the one that raised it."""
        return f"module {self._stack[-1]!r}" if self._stack[-1] else "the model's forward"

    def current(self, has_gradient: bool) -> Origin:
        if self.in_backward:
            running = running_autograd_number()
            module = "" if running is None else self._module_of_autograd.get(running, "")
            return Origin(module, True, running)
        # Later operations without a gradient see the same number, so only the first may claim it.
        module, newest = self._stack[-1], newest_autograd_number()
        if not has_gradient or newest in self._module_of_autograd:
            return Origin(module)
        self._module_of_autograd[newest] = module
        return Origin(module, False, newest)

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda *_, path=path: self._stack.append(path))
                )
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def _leave(self, *_: object) -> None:
        self._stack.pop()
