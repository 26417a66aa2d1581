"""Compares the operators for windows and ranges of keys with float64, on any device."""

import numpy as np
import torch
import torch.nn.functional as F

from optimus_fx.capture.ranged import RANGED_ATTENTION, RANGED_ATTENTION_BACKWARD, cut_windows
from optimus_fx.capture.varlen import VARLEN_ATTENTION, VARLEN_ATTENTION_BACKWARD

SCALE, KEYS = 0.2, 700
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
_ALL = np.arange(KEYS)
_ZIGZAG = np.r_[100:200, 500:600]
_IMAGES = np.where((_ALL >= 50) & (_ALL < 306), 306, _ALL + 1)
# Each query's first key, and the one after its last.
RANGES = {
    "the end of a causal sample": (0 * _ALL[600:], _ALL[600:] + 1),
    "two runs of a causal sample": (0 * _ZIGZAG, _ZIGZAG + 1),
    "a sliding window": (np.maximum(_ALL - 90, 0), _ALL + 1),
    "an image whose tokens see each other": (0 * _ALL, _IMAGES),
    "scattered queries, and a blind one": (
        np.array([0, 0, 9, 5]),
        np.array([3, 8, 9, 7]),
    ),
}


def _compare(forward, backward, given, last, first, end, device, dtype):
    generator = torch.Generator().manual_seed(0)
    sizes = (len(first), 4), (KEYS, 2), (KEYS, 2), (len(first), 4)
    drawn = (torch.randn(1, *size, 64, generator=generator).transpose(1, 2) for size in sizes)
    *inputs, gradient = (x.to(device, dtype) for x in drawn)
    given = [torch.as_tensor(x).to(device) for x in given]
    saved = forward(*inputs, *given, SCALE, last)
    actual = saved[0], *backward(gradient, *inputs, *given, *saved, SCALE, last)

    wide = [x.double().cpu().requires_grad_() for x in inputs]
    mask = torch.from_numpy((first[:, None] <= _ALL) & (end[:, None] > _ALL))
    out = F.scaled_dot_product_attention(*wide, mask, scale=SCALE, enable_gqa=True)
    expected = out, *torch.autograd.grad(out, wide, gradient.double().cpu())
    for own, exact in zip(actual, expected, strict=True):
        assert own.transpose(1, 2).is_contiguous()
        assert (own.double().cpu() - exact).norm() < TOLERANCES[dtype] * exact.norm()


def check_ranges(name, device, dtype):
    first, end = RANGES[name]
    given = np.array(cut_windows(first, end)).ravel(), np.stack([first, end])
    _compare(RANGED_ATTENTION, RANGED_ATTENTION_BACKWARD, given, 2, first, end, device, dtype)


def check_windows(is_causal, device, dtype):
    bounds = np.array([0, 1, 130, 130, 194, 258, KEYS])
    window = np.searchsorted(bounds, _ALL, "right")
    ranges = bounds[window - 1], _ALL + 1 if is_causal else bounds[window]
    kernels = VARLEN_ATTENTION, VARLEN_ATTENTION_BACKWARD
    _compare(*kernels, [bounds], is_causal, *ranges, device, dtype)
