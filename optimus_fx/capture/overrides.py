"""Traces a few torch functions in an equal form that serves the compiler better."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from optimus_fx.capture.shadow import ShadowMode
from optimus_fx.torch_private import FakeTensor, outside_tracing, tree_map_only, version_of

Tensor = torch.Tensor
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__


class Overrides(TorchFunctionMode):
    def __init__(self, shadows: ShadowMode) -> None:
        super().__init__()
        self._shadows = shadows
        self._masks: dict[object, tuple[Tensor, Tensor | None, bool]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            return _cross_entropy(func, args, kwargs)
        if func is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func in (F.layer_norm, F.group_norm) and _is_float32_in_autocast(args[0]):
            # Autocast does this on a GPU. A CPU refuses weights that are narrower than the input.
            args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        if func in (torch.tensor, torch.as_tensor) and args and _holds_tensors(args[0]):
            # torch.tensor([a, b]) would read memory behind the tracer's back.
            stacked = torch.stack([item.detach().reshape(()) for item in args[0]])
            return stacked.to(device=kwargs.get("device"), dtype=kwargs.get("dtype"))
        if func is Tensor.tolist and not isinstance(args[0], FakeTensor):
            return args[0].clone().tolist()  # the copy is traced, so reading it leaves guards
        if func is torch.lstm:
            # The fused kernels keep their state for backward only when autograd is running.
            with torch.backends.mkldnn.flags(False, None, None, None), torch.backends.cudnn.flags():
                return func(*args, **kwargs)
        if func == _SET_DATA:
            raise NotImplementedError(
                "assigning to `.data` goes behind the tracer's back. For a straight-through "
                "gradient, write `x + (f(x) - x).detach()`."
            )
        return func(*args, **kwargs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if attn_mask is not None and attn_mask.dtype == torch.bool and not is_causal:
            is_square = attn_mask.shape[-2:] == (query.shape[-2],) * 2 == (key.shape[-2],) * 2
            known = id(attn_mask), version_of(attn_mask), is_square
            if known not in self._masks:  # the original is kept, so that its id is not reused
                self._masks[known] = attn_mask, *self._simplified(attn_mask, is_square)
            _, attn_mask, is_causal = self._masks[known]
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )

    def _simplified(self, mask: Tensor, is_square: bool) -> tuple[Tensor | None, bool]:
        """The mask, and `is_causal`. A dense mask rules out faster kernels. Libraries drop one that
        hides nothing, or only the future, in eager mode, but not when they notice a tracer."""
        if self._holds(mask, torch.all):
            return None, False
        if is_square and self._holds(mask, lambda own: (own == _causal(own)).all()):
            return None, True
        if mask.dim() < 2 or mask.shape[-2] == 1:
            return mask, False
        for form in (_padding, _causal_padding)[: 1 + is_square]:
            if self._holds(mask, lambda own: (own == form(own)).all()):  # noqa: B023
                return form(mask), False
        return mask, False

    def _holds(self, mask: Tensor, test: Callable[[Tensor], Tensor]) -> bool:
        """Only a yes needs a guard: keeping the mask is right for every batch."""
        shadow = self._shadows.shadow(mask)
        if shadow is None:
            return False
        with outside_tracing():
            if not test(shadow):
                return False
        self._shadows.guards.append(test(mask))
        return True


def _causal(mask: Tensor) -> Tensor:
    return torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()


def _padding(mask: Tensor) -> Tensor:
    """The keys that the last query sees."""
    return mask[..., -1:, :]


def _causal_padding(mask: Tensor) -> Tensor:
    """SDPA takes a mask or `is_causal`, not both. Lowering to Triton takes this form apart."""
    return _causal(mask) & _padding(mask)


def _is_float32_in_autocast(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and torch.is_autocast_enabled(tensor.device.type)


def _holds_tensors(data: object) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(map(torch.is_tensor, data))


def _cross_entropy(func: Any, args: Any, kwargs: Any) -> Tensor:
    """Spell a mean as sum / count, so that the count can be pooled over microbatches."""
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    named = bound.arguments
    target, class_weights = named["target"], named["weight"]
    is_mean = named["reduction"] == "mean" and named["size_average"] is named["reduce"] is None
    if not is_mean:
        return func(*args, **kwargs)
    losses = func(**{**named, "reduction": "none"})
    if target.is_floating_point():
        return losses.mean()
    counted = target != named["ignore_index"]
    if class_weights is not None:
        counted = class_weights[target * counted] * counted
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total / counted.sum()).to(losses.dtype)
