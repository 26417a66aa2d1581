"""Recognises an attention mask that hides only padding, or the future, or both.

Such a mask travels as one row of keys, and lets attention use its quicker kernels.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

Tensor = torch.Tensor


class Form(NamedTuple):
    is_causal: bool
    is_padded: bool


def find_form(mask: Tensor) -> Form | None:
    """Returns the mask's form, if it has one. Its keys are then the last query's row."""
    if mask.dtype != torch.bool or mask.dim() != 4 or min(mask.shape[2:]) < 2 or not mask.numel():
        return None
    whole, (queries, count) = mask.numpy(), mask.shape[2:]
    keys = whole[:, :, -1:]
    is_padded = not keys.all()
    if not mask.stride(2) or (np.array_equal(whole[:, :, :1], keys) and (whole == keys).all()):
        return Form(False, is_padded)
    steps = np.arange(2 * count - 1) < count
    causal = np.lib.stride_tricks.sliding_window_view(steps, count)[::-1]
    is_causal = queries == count and all(
        np.array_equal(sample, causal & row) for sample, row in zip(whole, keys, strict=True)
    )
    return Form(True, is_padded) if is_causal else None


def keys_of(mask: Tensor) -> Tensor:
    return mask[:, :, -1:].clone()


def whole_mask(keys: Tensor, queries: Any, form: Form) -> Tensor:
    """Builds the mask, as SDPA takes a mask or `is_causal`, not both. Lowering splits it again."""
    if not form.is_causal:
        return keys.expand(-1, -1, queries, -1)
    count = keys.shape[-1]
    # In a host pass `new_ones` is deferred as `keys` is, where `ones` would run on the device.
    return keys.new_ones(count, count).tril() & keys


def attention_arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
    return {"attn_mask": None, "is_causal": False, **dict(zip(names, args, strict=False)), **kwargs}


def check_sizes(given: dict[str, Any]) -> None:
    """Gives the mask and the scores the same symbols, since fake SDPA never compares them."""
    if given["attn_mask"] is not None:
        scores = *given["query"].shape[:-1], given["key"].shape[-2]
        torch.broadcast_shapes(given["attn_mask"].shape, scores)


def with_least_mask(given: dict[str, Any], keys: Tensor, form: Form) -> dict[str, Any]:
    """Returns SDPA's arguments, with as little of a mask as it needs."""
    if not form.is_padded:
        return {**given, "attn_mask": None, "is_causal": form.is_causal}
    return {**given, "attn_mask": whole_mask(keys, None, form) if form.is_causal else keys}
