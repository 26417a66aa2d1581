"""Spells a few torch functions in an equal form that serves the compiler better."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from optimus_fx.torch_private import tree_map_only

Tensor = torch.Tensor
SET_DATA = inspect.getattr_static(Tensor, "data").__set__
SET_DATA_ADVICE = (
    "assigning to `.data` goes behind the tracer's back. For a straight-through gradient, write "
    "`x + (f(x) - x).detach()`."
)
_SIGNATURES = {loss: inspect.signature(loss) for loss in (F.cross_entropy, F.nll_loss)}


def with_wide_norms(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Casts a norm's weights to float32, as GPU autocast does. A CPU refuses narrower ones."""
    is_wide = (func is F.layer_norm or func is F.group_norm) and args[0].dtype == torch.float32
    if is_wide and torch.is_autocast_enabled(args[0].device.type):
        return tree_map_only(Tensor, Tensor.float, (args, kwargs))
    return args, kwargs


def plain_kernels(func: Any) -> contextlib.AbstractContextManager[None]:
    """Disables, for one call, the kernels that a graph for all sizes is better without."""
    if "lstm" in func.__name__:
        return _without_fused_lstm()
    return _without_cudnn_attention() if "attention" in func.__name__ else contextlib.nullcontext()


@contextlib.contextmanager
def _without_fused_lstm() -> Iterator[None]:
    """Those kernels save state for backward only under autograd."""
    with torch.backends.mkldnn.flags(False, None, None, None), torch.backends.cudnn.flags():
        yield


@contextlib.contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each new length. It stays if it is the only fused kernel allowed."""
    flags = torch.backends.cuda
    has_others = flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled()
    if not (has_others and flags.cudnn_sdp_enabled()):
        yield
        return
    flags.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        flags.enable_cudnn_sdp(True)


def holds_tensors(func: Any, args: Any) -> bool:
    """Whether the call is `torch.tensor([a, b])`, which reads memory behind a tracer's back."""
    if (func is not torch.tensor and func is not torch.as_tensor) or not args:
        return False
    return (
        isinstance(args[0], list | tuple) and bool(args[0]) and all(map(torch.is_tensor, args[0]))
    )


def stacked(tensors: Any, kwargs: Any) -> Tensor:
    joined = torch.stack([tensor.detach().reshape(()) for tensor in tensors])
    return joined.to(dtype=kwargs.get("dtype"))


def mean_of_labels(func: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """Returns the named arguments of a mean cross-entropy, or None for any other call."""
    if func is not F.cross_entropy and func is not F.nll_loss:
        return None
    bound = _SIGNATURES[func].bind(*args, **kwargs)
    bound.apply_defaults()
    named = bound.arguments
    is_mean = named["reduction"] == "mean" and named["size_average"] is named["reduce"] is None
    return named if is_mean else None


def sum_over_count(func: Any, named: dict[str, Any]) -> Tensor:
    """Computes a mean loss as a sum over a count, which can be pooled over microbatches."""
    target, class_weights = named["target"], named["weight"]
    losses = func(**{**named, "reduction": "none"})
    if target.is_floating_point():
        return losses.mean()
    counted = target != named["ignore_index"]
    if class_weights is not None:
        counted = class_weights[target * counted] * counted
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total / counted.sum()).to(losses.dtype)
