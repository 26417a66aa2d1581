"""Runs one microbatch's forward and backward pass on fake weights, and records its operators."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.func import functional_call
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from optimus_fx.batch import Dimension, Microbatch
from optimus_fx.capture.functional import functionalize
from optimus_fx.capture.origins import OriginTracker
from optimus_fx.capture.overrides import Overrides
from optimus_fx.capture.shadow import ShadowMode
from optimus_fx.capture.state import refusing_python_randomness
from optimus_fx.errors import CaptureError
from optimus_fx.graphs import (
    Source,
    Weight,
)
from optimus_fx.torch_private import (
    FakeTensorMode,
    Symbol,
    has_gradient_hooks,
)

Tensor = torch.Tensor
_LOSS_SCALE = Source("scalar", "loss_scale")


@dataclass(frozen=True)
class Recording:
    """A trace before any pass has seen it. Its sizes may be symbolic."""

    module: GraphModule
    sources: list[Source]
    weights: Mapping[str, Weight]
    differentiated: list[str]


def record(
    model: nn.Module,
    weights: Mapping[str, Weight],
    microbatch: Microbatch,
    device: torch.device,
    backward: bool,
    length: tuple[Symbol, frozenset[Dimension]] | None = None,
) -> Recording:
    parameters = dict(model.named_parameters())
    trainable = [name for name, weight in weights.items() if weight.trains]
    for name in trainable:
        if has_gradient_hooks(parameters[name]):
            raise CaptureError(
                f"{name} has a gradient hook, which a compiled step would not call. Remove it, "
                "and change .grad after step."
            )
    real = {Source("buffer", name): buffer for name, buffer in model.named_buffers()}
    real |= {Source("batch", name): tensor for name, tensor in microbatch.tensors.items()}
    kinds = {Source("parameter", n): ([*w.shape], w.dtype) for n, w in weights.items()}
    kinds |= {item: ([*tensor.shape], tensor.dtype) for item, tensor in real.items()}
    kinds[_LOSS_SCALE] = ([], torch.float64)
    if length:
        for name, dim in length[1]:
            kinds[Source("batch", name)][0][dim] = length[0].size
    with length[0].mode if length else FakeTensorMode(allow_non_fake_inputs=True):
        fakes = {
            item: torch.empty(sizes, dtype=dtype, device=device)
            for item, (sizes, dtype) in kinds.items()
        }
    differentiated = trainable if backward else []
    for name in differentiated:
        fakes[Source("parameter", name)].requires_grad_()

    mode = "symbolic" if length else "fake"
    with refusing_python_randomness():
        traced = _Step(model, microbatch, differentiated).trace(fakes, real, mode)
    return Recording(functionalize(traced, mode), list(fakes), weights, differentiated)


class _Step(nn.Module):
    """Forward and backward in one call, so that both see the fake weights."""

    def __init__(self, model: nn.Module, microbatch: Microbatch, trainable: list[str]) -> None:
        super().__init__()
        self.model = model
        self._microbatch = microbatch
        self._trainable = trainable
        self._origins = OriginTracker()

    def trace(
        self, fakes: dict[Source, Tensor], real: dict[Source, Tensor], mode: Any
    ) -> GraphModule:
        def run(*tensors: Tensor) -> Any:
            inputs = dict(zip(fakes, tensors, strict=True))
            state = {
                item.name: tensor
                for item, tensor in inputs.items()
                if item.kind in ("parameter", "buffer")
            }
            shadows = ShadowMode(self._origins, state)
            for item, tensor in real.items():
                shadows.remember(inputs[item], tensor, is_batch=item.kind == "batch")
            swapped = {f"model.{slot}": state[name] for slot, name in _slots(self.model).items()}
            with shadows, self._origins.watching(self.model), _naming_routers(shadows):
                return functional_call(self, swapped, (inputs, shadows), tie_weights=False)

        try:
            with torch.inference_mode(False), torch.set_grad_enabled(bool(self._trainable)):
                tracer = make_fx(run, tracing_mode=mode, _allow_non_fake_inputs=True)
                return tracer(*fakes.values())
        except CaptureError:
            raise
        except Exception as error:
            raise CaptureError(
                f"Cannot trace {self._origins.location}: {type(error).__name__}: {error}\n"
                "Try model(**microbatch) on a model that is not compiled. If that fails too, mend "
                "the batch. If not, this module must use only torch operations on its tensors (no "
                ".numpy() or .data_ptr())."
            ) from error
        finally:
            torch.clear_autocast_cache()

    def forward(self, inputs: dict[Source, Tensor], shadows: ShadowMode) -> Any:
        batch = {item.name: tensor for item, tensor in inputs.items() if item.kind == "batch"}
        buffers = dict(self.model.named_buffers())
        with Overrides(shadows):
            loss = _loss_of(self.model(**self._microbatch.arguments(batch)))
        for name, buffer in self.model.named_buffers():
            if name in buffers and buffer is not buffers[name]:
                raise CaptureError(
                    f"The model's forward assigns a new value to the buffer {name}, which a "
                    "compiled step would lose. Make the update outside forward."
                )
        if not self._trainable or not loss.requires_grad:
            return loss, [None] * len(self._trainable), shadows.guards
        self._origins.in_backward = True
        # Checkpointed code runs again in backward, and must meet the same overrides. Given tensors
        # and not their edges, `grad` would itself be overridable, and would switch them off.
        weights = [get_gradient_edge(inputs[Source("parameter", n)]) for n in self._trainable]
        root, scale = get_gradient_edge(loss), inputs[_LOSS_SCALE].to(loss.dtype)
        # Eager's backward runs outside autocast, on the types that forward chose.
        with Overrides(shadows), torch.autocast(loss.device.type, enabled=False):
            gradients = torch.autograd.grad([root], weights, [scale], allow_unused=True)
        for name, gradient in zip(self._trainable, gradients, strict=True):
            if gradient is not None and gradient.layout != torch.strided:
                raise CaptureError(f"{name} has a sparse gradient. Build it with sparse=False.")
        return loss, list(gradients), shadows.guards


@contextlib.contextmanager
def _naming_routers(shadows: ShadowMode) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not shadows.router:
            raise
        raise CaptureError(
            f"Cannot trace the model: {shadows.router} routes tokens by its weights, as in a "
            "mixture of experts. That works only if every shape is fixed: run each expert on all "
            f"tokens and select with torch.where. Tracing stopped at: {error}"
        ) from error


def _slots(model: nn.Module) -> dict[str, str]:
    """Each place that holds a parameter or buffer, and that tensor's name. A module with two paths
    counts once: swapping its tensors twice would leave fake ones in it."""
    names = {id(item): name for name, item in (*model.named_parameters(), *model.named_buffers())}
    return {
        slot: names[id(item)]
        for path, module in model.named_modules()
        for members in (module.named_parameters, module.named_buffers)
        for slot, item in members(path, recurse=False, remove_duplicate=False)
    }


def _loss_of(output: Any) -> Tensor:
    loss = output
    if not isinstance(output, Tensor):
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        return loss.reshape(())
    if isinstance(loss, Tensor):
        found = f"a {loss.dtype} tensor of shape {tuple(loss.shape)}"
    else:
        found = f"a {type(output).__name__} with no loss"
    raise CaptureError(
        f"The model's forward returned {found}. It must return a scalar loss, or an object or "
        "dict with `loss`. A Hugging Face model does so when the batch has `labels`."
    )
