"""Recognises an attention mask that hides only padding, or the future, or both.

Such a mask travels as one row of keys, and lets attention use its quicker kernels.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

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
    return torch.ones(count, count, dtype=torch.bool, device=keys.device).tril() & keys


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


def attend(given: dict[str, Any], keys: Tensor, form: Form) -> Tensor:
    """Runs SDPA with a mask of this form. The CPU kernel can take padding and `is_causal` at once,
    and then skips the future's half of the scores."""
    tensors = [given[name] for name in ("query", "key", "value")]
    query, key, value = tensors
    is_plain = not given.get("dropout_p") and not torch.is_autocast_enabled("cpu")
    is_plain &= query.is_cpu and torch.backends.cuda.flash_sdp_enabled()
    is_plain &= all(x.dim() == 4 and x.dtype == query.dtype for x in tensors)
    if not (is_plain and form.is_causal and form.is_padded) or not (
        query.shape == key.shape == value.shape and query.shape[2] == keys.shape[3]
    ):
        return F.scaled_dot_product_attention(**with_least_mask(given, keys, form))
    shown, hidden = (torch.scalar_tensor(fill, dtype=query.dtype) for fill in (0, -math.inf))
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    dense = (x if x.stride(3) == 1 else x.contiguous() for x in tensors)
    mask = torch.where(keys, shown, hidden)
    return kernel(*dense, 0.0, True, attn_mask=mask, scale=given.get("scale"))[0]
