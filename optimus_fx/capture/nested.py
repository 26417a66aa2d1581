"""Mimics `nn.TransformerEncoder`'s fast path, which eager takes and a host pass cannot.

That path leaves padded positions out, and so gives zeros there.
"""

import inspect
from typing import Any

import torch
from torch import nn

from optimus_fx.capture.interception import call_module

_SIGNATURE = inspect.signature(nn.TransformerEncoder.forward)


class NestedEncoders:
    def __init__(self) -> None:
        self._paddings: dict[nn.Module, torch.Tensor] = {}  # by a running encoder's last layer

    def call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if type(module).forward is nn.TransformerEncoder.forward:
            given = _SIGNATURE.bind(module, *args, **kwargs).arguments
            if (padding := _skipped(given)) is not None:
                self._paddings[given["self"].layers[-1]] = padding
        result = call_module(module, *args, **kwargs)
        if self._paddings and module in self._paddings:
            return result.masked_fill(self._paddings.pop(module)[..., None], 0)
        return result


def _skipped(given: dict[str, Any]) -> torch.Tensor | None:
    """Returns the padding mask if PyTorch would take the fast path, or else None."""
    encoder, source, mask = given["self"], given["src"], given.get("src_key_padding_mask")
    first = encoder.layers[0]
    is_allowed = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    if not (is_allowed and encoder.use_nested_tensor) or first.training or source.dim() != 3:
        return None
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (source, *first.parameters()))
    if trains or mask is None or given.get("mask") is not None:
        return None
    padding = mask.bool()
    is_at_the_end = not encoder.mask_check or (padding[:, 1:] >= padding[:, :-1]).all()
    return padding if is_at_the_end else None
