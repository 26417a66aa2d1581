"""The modules that stand for a job's shapes. Tensors are [tokens, samples, hidden].

A gated LLM has Llama's layer, with rotary positions and no dropout. Any other part has
Megatron-LM's. Under CP a rank has its share of the tokens, and `ranks` gather their keys.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from optimus_fx.capture.context import GATHER_RANKS
from optimus_fx.capture.grouped import run_experts
from optimus_fx.simulator.job import Transformer

Tensor = torch.Tensor
_Linear = functools.partial(nn.Linear, bias=False)


def _dropout(x: Tensor) -> Tensor:
    """The kernel that a GPU runs. On a CPU, `F.dropout` would be traced as several."""
    return torch.native_dropout(x, 0.1, True)[0]


class _Adapted(nn.Linear):
    """A frozen linear layer with a LoRA adapter."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.lora_down = nn.Parameter(torch.empty(rank, inputs))
        self.lora_up = nn.Parameter(torch.empty(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + 2 * F.linear(F.linear(x, self.lora_down), self.lora_up)


class _Mlp(nn.Module):
    def __init__(self, shape: Transformer, width: int, linear: Any) -> None:
        super().__init__()
        self.gate = linear(shape.hidden, width) if shape.gated else None
        self.up, self.down = linear(shape.hidden, width), linear(width, shape.hidden)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.up(x)
        return self.down(F.gelu(inner) if self.gate is None else F.silu(self.gate(x)) * inner)


class _Experts(nn.Module):
    def __init__(self, shape: Transformer, linear: Any) -> None:
        super().__init__()
        self.choices, self.is_gated = shape.experts_per_token, shape.gated
        self.router, width = _Linear(shape.hidden, shape.experts), (1 + shape.gated) * shape.mlp
        self.up = nn.Parameter(torch.empty(shape.experts, shape.hidden, width))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.mlp, shape.hidden))
        self.shared = _Mlp(shape, shape.shared_mlp, linear) if shape.shared_mlp else None

    def activate(self, inner: Tensor) -> Tensor:
        if not self.is_gated:
            return F.gelu(inner)
        gate, up = inner.chunk(2, -1)
        return F.silu(gate) * up

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        weights, choices = self.router(rows).softmax(-1).topk(self.choices)
        out = run_experts(rows, choices, weights, (self.up, None), self.activate, (self.down, None))
        return out.view_as(x) if self.shared is None else out.view_as(x) + self.shared(x)


class _Layer(nn.Module):
    def __init__(self, shape: Transformer, checkpoints_scores: bool, ranks: int) -> None:
        super().__init__()
        self.is_llama, self.ranks = shape.is_llama, ranks
        self.is_causal, self.is_fused = bool(shape.vocab), shape.attention == "flash"
        self.width, self.checkpoints_scores = shape.query_width // shape.heads, checkpoints_scores
        self.norm1, self.norm2 = _norm(shape), _norm(shape)
        linear: Any = functools.partial(_Adapted, rank=shape.lora) if shape.lora else _Linear
        # TP does not divide key-value heads that ranks share, so they have their own projections.
        self.splits = [shape.query_width, shape.kv_width, shape.kv_width]
        fused = self.splits if shape.may_share_heads else [sum(self.splits)]
        self.projections = [f"projection_{index}" for index in range(len(fused))]
        for name, width in zip(self.projections, fused, strict=True):
            self.add_module(name, linear(shape.hidden, width))  # in a list they would be layers
        self.out = linear(shape.query_width, shape.hidden)
        self.mlp = _Experts(shape, linear) if shape.experts else _Mlp(shape, shape.mlp, linear)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        normed = self.norm1(x)
        qkv = [getattr(self, name)(normed) for name in self.projections]
        qkv = qkv[0].split(self.splits, -1) if len(qkv) == 1 else qkv
        query, key, value = (t.unflatten(-1, (-1, self.width)) for t in qkv)
        if self.is_llama:
            query, key = _rotated(query, angles), _rotated(key, angles)
        if self.ranks > 1:
            key, value = (GATHER_RANKS(t, self.ranks).flatten(0, 1) for t in (key, value))
        query, key, value = (t.permute(1, 2, 0, 3) for t in (query, key, value))
        if self.is_fused:
            attended = F.scaled_dot_product_attention(
                query, key, value, is_causal=self.is_causal, enable_gqa=True
            )
        elif self.checkpoints_scores:
            attended = checkpoint(_unfused_attention, query, key, value, use_reentrant=False)
        else:
            attended = _unfused_attention(query, key, value)
        dropout = (lambda t: t) if self.is_llama else _dropout
        x = x + dropout(self.out(attended.permute(2, 0, 1, 3).flatten(2)))
        return x + dropout(self.mlp(self.norm2(x)))


def _norm(shape: Transformer) -> nn.Module:
    """A LayerNorm is one kernel on any device, and moves as many bytes as a fused RMSNorm."""
    return nn.LayerNorm(shape.hidden, bias=not shape.is_llama)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    """One pass over memory each way, as in a fused kernel for rotary positions."""
    return heads * angles


def _unfused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """It has no scale or mask, which Megatron-LM fuses into the softmax."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (t[:, :, None].expand(-1, -1, repeats, -1, -1) for t in (key, value))
        key, value = key.flatten(1, 2), value.flatten(1, 2)
    return _dropout((query @ key.mT).softmax(-1)) @ value


class Stack(nn.Module):
    """An embedding, layers, a norm, and the LLM's head or an encoder's projector, which
    `forward` leaves to the caller."""

    def __init__(
        self, shape: Transformer, outputs: int, checkpoints_scores: bool, ranks: int
    ) -> None:
        super().__init__()
        self.embedding = (nn.Embedding if shape.vocab else _Linear)(shape.vocab or 1, shape.hidden)
        layers = (_Layer(shape, checkpoints_scores, ranks) for _ in range(shape.layers))
        self.layers, self.width = nn.ModuleList(layers), shape.query_width // shape.heads
        self.norm, self.head = _norm(shape), _Linear(shape.hidden, outputs)
        for name, weight in self.named_parameters():
            is_kept = "lora" in name or (shape.trains_head and name.startswith("head."))
            weight.requires_grad = is_kept or not (shape.frozen or shape.lora)

    def forward(self, inputs: Tensor, features: Sequence[Tensor], is_brief: bool) -> Tensor:
        x = self.embedding(inputs)
        if features:  # the LLM's sequence already counts the encoders' tokens
            x = torch.cat([x, *features])[-len(x) :]
        angles = torch.ones(self.width, dtype=x.dtype)
        for index, layer in enumerate(self.layers):
            x = x if is_brief and 1 < index < len(self.layers) - 1 else layer(x, angles)
        return self.norm(x)
