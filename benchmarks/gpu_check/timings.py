"""Times the kernels beside cuBLAS, SDPA and Inductor, a whole block, and the cost of slicing."""

import copy
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn

from optimus_fx.api.backend.dynamo import optimus
from optimus_fx.clock import time_runs
from optimus_fx.cost.hardware import cluster_of
from optimus_fx.passes.slices import bounds
from optimus_fx.triton_kernels import devices, linear, norm
from optimus_fx.triton_kernels.attention import attention
from optimus_fx.triton_kernels.attention_backward import attention_backward


class Size(NamedTuple):
    width: int
    heads: int
    samples: int
    tokens: int


SIZES = {"ViT-L": Size(1024, 16, 16, 577), "ViT-22B": Size(6144, 48, 2, 2048)}
SMOKE_SIZES = {"tiny": Size(16, 2, 2, 9)}


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads, width = size.heads, size.width
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def seconds(device: torch.device, *calls: Callable[[], object]) -> list[float]:
    """Medians. The calls take turns, since a GPU's clock drifts with its heat."""
    runs, rounds = (10, 5) if device.type == "cuda" else (1, 1)
    times = [[time_runs(call, device, runs) for call in calls] for _ in range(1 + rounds)]
    return [statistics.median(own) for own in zip(*times[1:], strict=True)]


def maker(device: torch.device) -> Callable[..., torch.Tensor]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return lambda *sizes: torch.randn(sizes, device=device, dtype=dtype) / 4


def _inductor(function: Callable, device: torch.device) -> Callable:
    """The smoke run spares the C++ compiler."""
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return torch.compile(function, backend=backend, dynamic=False)


def _with_backward(function: Callable, gradient: torch.Tensor, *inputs: torch.Tensor) -> Callable:
    inputs = tuple(item.detach().requires_grad_() for item in inputs)
    return lambda: torch.autograd.grad(function(*inputs), inputs, gradient)


def _kernels(size: Size, device: torch.device) -> Iterator[tuple]:
    """A name, then Triton's call, ATen's and Inductor's."""
    make, rows, width = maker(device), size.samples * size.tokens, size.width
    x, hidden, scale = make(rows, width), make(rows, 4 * width), make(width)
    weight, bias, total = make(4 * width, width), make(4 * width), make(4 * width, width)

    def activated():
        before = F.linear(x, weight, bias)
        return before, F.gelu(before)

    products = {
        "linear, bias and GELU": (
            lambda: linear.linear_activation(x, weight.T, bias, None, "gelu"),
            activated,
        ),
        "input gradient": (lambda: linear.linear(hidden, weight, None), lambda: hidden @ weight),
        "weight gradient": (
            lambda: linear.add_product(total, hidden.T, x),
            lambda: total.addmm_(hidden.T, x),
        ),
    }
    for name, (own, aten) in products.items():
        yield name, own, aten, _inductor(aten, device)

    def own_norm():
        summed, _, means, rstds = norm.layer_norm(x, residual, scale, scale, 1e-5)
        return norm.layer_norm_backward(gradient, summed, means, rstds, scale, None, True)

    def aten_norm(x, residual, weight, bias):
        return F.layer_norm(x + residual, [width], weight, bias)

    def own_attention():
        args = *qkv, None, None, (width // size.heads) ** -0.5, False
        return attention_backward(*args, of_heads, *attention(*args))

    def aten_attention(*qkv):
        return F.scaled_dot_product_attention(*qkv)

    residual, gradient = make(rows, width), make(rows, width)
    *qkv, of_heads = (_heads(make, size) for _ in range(4))
    for name, own, aten, inputs in (
        ("add and LayerNorm", own_norm, aten_norm, (gradient, x, residual, scale, scale)),
        ("attention", own_attention, aten_attention, (of_heads, *qkv)),
    ):
        peers = (_with_backward(one, *inputs) for one in (aten, _inductor(aten, device)))
        yield f"{name}, both ways", own, *peers


def _heads(make: Callable[..., torch.Tensor], size: Size) -> torch.Tensor:
    return make(size.samples, size.tokens, size.heads, size.width // size.heads).transpose(1, 2)


def kernel_table(size: Size, device: torch.device) -> str:
    rows = []
    for name, *calls in _kernels(size, device):
        own, aten, inductor = seconds(device, *calls)
        rows.append((name, 1e3 * own, f"{aten / own:.2f}x", f"{inductor / own:.2f}x"))
    headers = "kernel", "Triton ms", "against cuBLAS, SDPA or ATen", "against Inductor"
    return tabulate(rows, headers, floatfmt=".3f")


def block_table(size: Size, device: torch.device) -> str:
    x, gradient = (maker(device)(size.samples, size.tokens, size.width) for _ in range(2))
    with device:
        block = Block(size).to(x.dtype)
    torch.compiler.reset()
    ours = functools.partial(torch.compile, backend=optimus, dynamic=False)
    contenders = {
        "eager": block,
        "Inductor": _inductor(copy.deepcopy(block), device),
        "kernels='triton'": ours(copy.deepcopy(block), options={"kernels": "triton"}),
        "the default": ours(copy.deepcopy(block)),
    }

    def step(model: nn.Module) -> None:
        torch.autograd.grad(model(x.requires_grad_()), [x, *model.parameters()], gradient)

    times = seconds(device, *(functools.partial(step, one) for one in contenders.values()))
    rows = [(n, 1e3 * t, f"{times[0] / t:.2f}x") for n, t in zip(contenders, times, strict=True)]
    return tabulate(rows, ("a block, both ways", "ms", "against eager"), floatfmt=".3f")


def _sliced(kernel: Callable, args: tuple, count: int, slices: int, free: int = 0) -> None:
    devices.leave_free(free)
    results = None
    for index in range(slices):
        results = kernel(*args, part=bounds(count, (index, index + 1, slices)), out=results)
    devices.leave_free(0)


def slicing_table(size: Size, device: torch.device) -> str:
    make, rows = maker(device), size.samples * size.tokens
    product = make(rows, size.width), make(4 * size.width, size.width).T, None
    heads = *(_heads(make, size) for _ in range(3)), None, None, 0.1, False
    hardware, lines = cluster_of(device, 1).hardware(), []
    cases = (linear.linear, product, rows, product[1].nbytes), (attention, heads, size.heads, 0)
    for kernel, args, count, repeated_bytes in cases:
        run = functools.partial(_sliced, kernel, args, count)
        (whole,) = seconds(device, functools.partial(run, 1))
        slices = min(max(hardware.slicing(whole, rows, repeated_bytes).units, 2), count)
        ways = [(1,), (2,), (slices,), (1, devices.NCCL_MULTIPROCESSORS)]
        whole, *others = seconds(device, *(functools.partial(run, *way) for way in ways))
        halves, finest, shared = (f"{own / whole - 1:+.0%}" for own in others)
        lines.append((kernel.__name__, 1e3 * whole, halves, f"{finest} in {slices}", shared))
    free = f"whole, with {devices.NCCL_MULTIPROCESSORS} SMs free"
    return tabulate(lines, ("kernel", "whole ms", "halved", "finest", free), floatfmt=".3f")


def report(device: torch.device, has_time: Callable[[], bool]) -> None:
    for table in (kernel_table, slicing_table, block_table):
        for name, size in (SIZES if device.type == "cuda" else SMOKE_SIZES).items():
            print(f"\n{name}, {size.samples} x {size.tokens} tokens; measured.")
            print(table(size, device) if has_time() else f"SKIPPED {table.__name__}: out of time.")
