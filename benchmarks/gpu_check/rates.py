"""Measures the rates that the simulator takes, and writes them as a profile."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_check.timings import SIZES, SMOKE_SIZES, maker, seconds
from optimus_fx.clock import time_runs
from optimus_fx.cost import formulas
from optimus_fx.cost.hardware import GPUS
from optimus_fx.files.tables import FORMAT_VERSION

_LAUNCHES = 100
_SUSTAINED_SECONDS = 1.0


def _sustained(kernel: Callable[[], object], device: torch.device) -> float:
    """Returns its seconds under load. A GPU's power limit soon lowers its clock."""
    (once,) = seconds(device, kernel)
    runs = math.ceil(_SUSTAINED_SECONDS / once) if device.type == "cuda" else 1
    return [time_runs(kernel, device, runs) for _ in range(2)][-1]


def of_device(device: torch.device) -> dict[str, object]:
    """Of ATen's kernels, which run the LLM, and which `kernels="auto"` replaces only by faster."""
    is_gpu, make = device.type == "cuda", maker(device)
    width, heads, samples, tokens = SIZES["ViT-22B"] if is_gpu else SMOKE_SIZES["tiny"]
    width, tokens = max(width, 256), max(tokens, 256)
    left, right = make(samples * tokens, width), make(4 * width, width).T
    qkv = [make(samples, heads, tokens, width // heads) for _ in range(3)]
    large, small = make(2**28 if is_gpu else 2**20), make(1)
    product = _sustained(lambda: left @ right, device)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # as for packed tokens
        attention = _sustained(lambda: F.scaled_dot_product_attention(*qkv), device)
    scaling, launches = seconds(
        device, large.neg_, lambda: [small.neg_() for _ in range(_LAUNCHES)]
    )
    product_rate = formulas.PRODUCT_FLOPS(outputs=len(left) * 4 * width, inner=width) / product
    sizes = {"heads": samples * heads, "queries": tokens, "keys": tokens, "width": width // heads}
    attention_rate = formulas.ATTENTION_FLOPS(**sizes, visible=1) / attention

    rates: dict[str, object] = {"gpu": "a CPU"}
    known = []
    if is_gpu:
        own = torch.cuda.get_device_properties(device)
        rates = {"gpu": own.name, "memory": own.total_memory}
        rates["multiprocessors"] = own.multi_processor_count
        known = [gpu.peak_flops for name, gpu in GPUS.items() if name[:4] in own.name.lower()]
    # With no data sheet, MFU is a share of the best rate measured.
    peak = max(*known, product_rate, attention_rate, 1e9)
    return rates | {
        "peak_flops": peak,
        "matmul_efficiency": max(product_rate / peak, 0.01),
        "attention_efficiency": max(attention_rate / peak, 0.01),
        "memory_bandwidth": 2 * large.nbytes / scaling,
        "launch_seconds": launches / _LAUNCHES,
    }


def write(path: Path, rates: dict[str, object]) -> None:
    path.write_text(f"version = {FORMAT_VERSION}\n\n[cluster]\n", encoding="utf-8")
    append(path, rates)


def append(path: Path, rates: dict[str, object]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(f"{key} = {json.dumps(rate)}\n" for key, rate in rates.items())
