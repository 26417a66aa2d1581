"""Traces SDPA with a mask as a direct call of a fused kernel, where one can take it.

SDPA refuses a mask together with `is_causal`, though its kernels take both and then skip the
future's half of the scores. On CUDA it also pads the mask's rows, by an amount that depends on the
length. Here the mask stays as small as it was given, and `strides.py` aligns it at run time.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F

from optimus_fx.capture import masks
from optimus_fx.capture.overrides import plain_kernels
from optimus_fx.capture.strides import ALIGNED_BYTES, with_dense_rows
from optimus_fx.ir.graphs import aten

Tensor = torch.Tensor
Given = dict[str, Any]  # SDPA's arguments, by name
_INPUTS = "query", "key", "value"
_EFFICIENT_TYPES = torch.float16, torch.bfloat16, torch.float32
_AMPERE = 8  # earlier GPUs have other rules, and no bfloat16


def attend(given: Given) -> Tensor:
    """Runs SDPA, with any mask or none."""
    if given["attn_mask"] is not None and _suits_efficient(cast := _after_autocast(given)):
        return _efficient(cast)
    return _by_sdpa(given)


def attend_to_keys(given: Given, keys: Tensor, form: masks.Form) -> Tensor:
    """Runs SDPA whose mask has this `form`, and this row of `keys`."""
    if form.is_causal and form.is_padded and given["query"].shape[-2] == keys.shape[3]:
        causal = {**given, "attn_mask": keys, "is_causal": True}
        if _suits_cpu_flash(causal):
            return _cpu_flash(causal)
        if _suits_efficient(cast := _after_autocast(causal)):
            return _efficient(cast)
    return attend(masks.with_least_mask(given, keys, form))


def _by_sdpa(given: Given) -> Tensor:
    with plain_kernels(F.scaled_dot_product_attention):
        return F.scaled_dot_product_attention(**given)


def _as_bias(mask: Tensor, query: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    shown, hidden = (
        torch.scalar_tensor(fill, dtype=query.dtype, device=query.device) for fill in (0, -math.inf)
    )
    return torch.where(mask, shown, hidden)


def _suits_cpu_flash(given: Given) -> bool:
    query, key, value = (given[name] for name in _INPUTS)
    if not query.is_cpu or not torch.backends.cuda.flash_sdp_enabled():
        return False
    if given.get("dropout_p") or torch.is_autocast_enabled("cpu") or query.dim() != 4:
        return False
    return all(other.dtype == query.dtype and other.shape == query.shape for other in (key, value))


def _cpu_flash(given: Given) -> Tensor:
    kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
    inputs = (with_dense_rows(given[name]) for name in _INPUTS)
    bias = _as_bias(given["attn_mask"], given["query"])
    return kernel(*inputs, 0.0, given["is_causal"], attn_mask=bias, scale=given.get("scale"))[0]


def _after_autocast(given: Given) -> Given:
    """Casts as CUDA's autocast does for SDPA, since it leaves the kernels' own operators alone."""
    if not given["query"].is_cuda or not torch.is_autocast_enabled("cuda"):
        return given
    dtype = torch.get_autocast_dtype("cuda")
    names = (name for name in (*_INPUTS, "attn_mask") if given[name].dtype in _EFFICIENT_TYPES)
    return given | {name: given[name].to(dtype) for name in names}


def _suits_efficient(given: Given) -> bool:
    """Whether CUDA's memory-efficient kernel takes the call. No rule here depends on a length."""
    tensors = query, key, value = [given[name] for name in _INPUTS]
    mask = given["attn_mask"]
    if not query.is_cuda or torch.version.hip:
        return False
    is_recent = torch.cuda.get_device_properties(query.device).major >= _AMPERE
    if not is_recent or not torch.backends.cuda.mem_efficient_sdp_enabled():
        return False
    if query.dtype not in _EFFICIENT_TYPES or mask.dtype not in (torch.bool, query.dtype):
        return False
    if mask.dim() > 4 or any(
        x.dim() != 4 or x.dtype != query.dtype or 0 in x.shape for x in tensors
    ):
        return False
    heads, key_heads = query.shape[1], key.shape[1]
    return bool(
        (heads % key_heads == 0 if given.get("enable_gqa") else heads == key_heads)
        and query.shape[::3] == key.shape[::3]
        and key.shape[:3] == value.shape[:3]
        and all(x.shape[3] * x.element_size() % ALIGNED_BYTES == 0 for x in (query, value))
    )


def _efficient(given: Given) -> Tensor:
    masks.check_sizes(given)
    query, key, value = (with_dense_rows(given[name]) for name in _INPUTS)
    if (group := query.shape[1] // key.shape[1]) != 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    mask = given["attn_mask"]
    bias = _as_bias(mask[(None,) * (4 - mask.dim())] if mask.dim() < 4 else mask, query)
    if bias.requires_grad:  # the kernel gives a gradient for every score, which autograd must sum
        bias = bias.expand(*query.shape[:3], key.shape[2])
    inputs = query, key, value, bias
    saves = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    options = saves, given.get("dropout_p", 0.0), given["is_causal"]
    kernel = aten._scaled_dot_product_efficient_attention.default
    return kernel(*inputs, *options, scale=given.get("scale"))[0]
