"""Builds a job's model from its shapes on the meta device, and traces it as `compile` would."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from optimus_fx.capture.batch import Microbatch
from optimus_fx.capture.cache import TraceCache
from optimus_fx.capture.grouped import run_experts
from optimus_fx.capture.host_pass import HostPass
from optimus_fx.clock import collector_paused
from optimus_fx.compiler.analysis import Analysis, TracedMicrobatch, analyse
from optimus_fx.ir.sizes import Sizes
from optimus_fx.plan import Plan
from optimus_fx.simulator.job import Transformer

Tensor = torch.Tensor
TRACED_SAMPLES = 2, 3
_Linear = functools.partial(nn.Linear, bias=False)


def _dropout(x: Tensor) -> Tensor:
    """The kernel that a GPU runs. On a CPU, `F.dropout` would be traced as several."""
    return torch.native_dropout(x, 0.1, True)[0]


class _Adapted(nn.Module):
    """A frozen linear layer with a LoRA adapter."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.base = _Linear(inputs, outputs)
        self.lora_down, self.lora_up = _Linear(inputs, rank), _Linear(rank, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.lora_up(self.lora_down(x))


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
    """Megatron-LM's transformer layer, on tensors of [tokens, samples, hidden]."""

    def __init__(self, shape: Transformer, checkpoints_scores: bool) -> None:
        super().__init__()
        self.is_causal, self.is_fused = bool(shape.vocab), shape.attention == "flash"
        self.width, self.checkpoints_scores = shape.query_width // shape.heads, checkpoints_scores
        self.norm1, self.norm2 = nn.LayerNorm(shape.hidden), nn.LayerNorm(shape.hidden)
        linear: Any = functools.partial(_Adapted, rank=shape.lora) if shape.lora else _Linear
        # TP does not divide key-value heads that ranks share, so they have their own projections.
        self.splits = [shape.query_width, shape.kv_width, shape.kv_width]
        fused = self.splits if shape.may_share_heads else [sum(self.splits)]
        self.qkv = nn.ModuleList(linear(shape.hidden, width) for width in fused)
        self.out = linear(shape.query_width, shape.hidden)
        self.mlp = _Experts(shape, linear) if shape.experts else _Mlp(shape, shape.mlp, linear)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        qkv = [projection(normed) for projection in self.qkv]
        qkv = qkv[0].split(self.splits, -1) if len(qkv) == 1 else qkv
        query, key, value = (t.unflatten(-1, (-1, self.width)).permute(1, 2, 0, 3) for t in qkv)
        if self.is_fused:
            attended = F.scaled_dot_product_attention(
                query, key, value, is_causal=self.is_causal, enable_gqa=True
            )
        elif self.checkpoints_scores:
            attended = checkpoint(_unfused_attention, query, key, value, use_reentrant=False)
        else:
            attended = _unfused_attention(query, key, value)
        x = x + _dropout(self.out(attended.permute(2, 0, 1, 3).flatten(2)))
        return x + _dropout(self.mlp(self.norm2(x)))


def _unfused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """It has no scale or mask, which Megatron-LM fuses into the softmax."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (t[:, :, None].expand(-1, -1, repeats, -1, -1) for t in (key, value))
        key, value = key.flatten(1, 2), value.flatten(1, 2)
    return _dropout((query @ key.mT).softmax(-1)) @ value


class _Stack(nn.Module):
    """An embedding, layers, a norm, and the LLM's head or an encoder's projector."""

    def __init__(self, shape: Transformer, outputs: int, checkpoints_scores: bool) -> None:
        super().__init__()
        self.embedding = (nn.Embedding if shape.vocab else _Linear)(shape.vocab or 1, shape.hidden)
        self.layers = nn.ModuleList(_Layer(shape, checkpoints_scores) for _ in range(shape.layers))
        self.norm, self.head = nn.LayerNorm(shape.hidden), _Linear(shape.hidden, outputs)
        for name, weight in self.named_parameters():
            is_kept = "lora" in name or (shape.trains_head and name.startswith("head."))
            weight.requires_grad = is_kept or not (shape.frozen or shape.lora)

    def forward(self, inputs: Tensor, features: Sequence[Tensor], is_brief: bool) -> Tensor:
        x = self.embedding(inputs)
        if features:  # the LLM's sequence already counts the encoders' tokens
            x = torch.cat([*features, x])[: len(x)]
        for index, layer in enumerate(self.layers):
            x = x if is_brief and 1 < index < len(self.layers) - 1 else layer(x)
        return self.head(self.norm(x))


class JobModel(nn.Module):
    def __init__(
        self, llm: Transformer, encoders: Sequence[Transformer], checkpoints_scores: bool
    ) -> None:
        super().__init__()
        stacks = (_Stack(shape, llm.hidden, checkpoints_scores) for shape in encoders)
        self.encoders = nn.ModuleList(stacks)
        self.llm = _Stack(llm, llm.vocab, checkpoints_scores)

    def forward(self, tokens: Tensor, media: Sequence[Tensor], is_brief: bool) -> Tensor:
        pairs = zip(self.encoders, media, strict=True)
        logits = self.llm(tokens, [encoder(x, (), is_brief) for encoder, x in pairs], is_brief)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


class TracedJob:
    """A job's trace, in which the number of samples is a symbol. `checkpoints_scores` is
    Megatron-LM's selective recomputation."""

    def __init__(
        self,
        llm: Transformer,
        encoders: tuple[tuple[str, Transformer], ...],
        checkpoints_scores: bool,
    ) -> None:
        self._llm, self._encoders, cpu = llm, dict(encoders), torch.device("cpu")
        with torch.device("meta"):
            model = JobModel(llm, list(self._encoders.values()), checkpoints_scores).bfloat16()
        self._host = HostPass(model, cpu, torch.bfloat16, packing=None)
        self._traces = TraceCache(self._host, cpu)
        self._trace = functools.cache(self._new_trace)

    def microbatch(self, samples: int, is_brief: bool = False) -> TracedMicrobatch:
        """One that `is_brief` runs only each part's first two layers and its last."""
        analysis, of_two, of_three = self._trace(is_brief)
        # Each size is fixed or grows with the samples, so two records give it for any number.
        pairs = zip(of_two, of_three, strict=True)
        return TracedMicrobatch(
            analysis, tuple(a + (b - a) * (samples - TRACED_SAMPLES[0]) for a, b in pairs)
        )

    def _new_trace(self, is_brief: bool) -> tuple[Analysis, Sizes, Sizes]:
        with self._host.recording(backward=True, is_dry=True) as record, collector_paused():
            records: Any = [
                record(self._inputs(samples, is_brief), 0, True) for samples in TRACED_SAMPLES
            ]
        names = {f"encoders.{index}": name for index, name in enumerate(self._encoders)}
        analysis = analyse(self._traces.find(records)[0], Plan(encoder_modules=list(names)))
        parts = {node: names.get(part, part) for node, part in analysis.part_of.items()}
        return Analysis(analysis.flow, parts), records[0].sizes, records[1].sizes

    def _inputs(self, samples: int, is_brief: bool) -> Microbatch:
        # NumPy's zeros take no memory until they are written, however long the sequences are.
        encoders = self._encoders.values()
        media = [torch.from_numpy(np.zeros((x.tokens, samples, 1), np.float32)) for x in encoders]
        tokens = torch.from_numpy(np.zeros((self._llm.tokens, samples), np.int64))
        return Microbatch.of({"tokens": tokens, "media": media, "is_brief": is_brief})


traced_job = functools.lru_cache(maxsize=4)(TracedJob)
