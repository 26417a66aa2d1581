"""Builds a job's model from its shapes on the meta device, and traces it as `compile` would."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from optimus_fx.capture.batch import Microbatch
from optimus_fx.capture.cache import TraceCache
from optimus_fx.capture.context import GATHER_RANKS
from optimus_fx.capture.host_pass import HostPass
from optimus_fx.capture.packing.rewrite import head_chunks, is_wide
from optimus_fx.capture.record import Line, Record
from optimus_fx.clock import collector_paused
from optimus_fx.compiler.analysis import Analysis, TracedMicrobatch, analyse
from optimus_fx.compiler.lowering import GPU_CHUNK_ROWS
from optimus_fx.ir.sizes import Sizes
from optimus_fx.plan import Plan
from optimus_fx.simulator.job import Transformer
from optimus_fx.simulator.layers import Stack

Tensor = torch.Tensor
TRACED_SAMPLES = 2, 3


class JobModel(nn.Module):
    """What one of `cp` ranks runs. The head's tokens are cut into `chunks`, each a checkpoint."""

    def __init__(
        self,
        llm: Transformer,
        encoders: Sequence[Transformer],
        checkpoints_scores: bool,
        cp: int = 1,
        chunks: int = 1,
    ) -> None:
        super().__init__()
        stacks = (Stack(x, llm.hidden, checkpoints_scores, x.share(cp)[2]) for x in encoders)
        self.encoders: Any = nn.ModuleList(stacks)
        self.llm = Stack(llm, llm.vocab, checkpoints_scores, cp)
        self.cp, self.chunks = cp, chunks

    def forward(self, tokens: Tensor, media: Sequence[Tensor], is_brief: bool) -> Tensor:
        features = []
        for encoder, frames in zip(self.encoders, media, strict=True):
            own = encoder.head(encoder(frames, (), is_brief))
            own = own.reshape(-1, tokens.shape[1], own.shape[2])
            # A rank's features belong to other ranks' tokens too, so its share of those travels.
            features.append(GATHER_RANKS(own[: len(tokens)], self.cp)[0] if self.cp > 1 else own)
        rows = self.llm(tokens, features, is_brief)
        if self.chunks == 1:
            return self._loss(rows, tokens) / tokens.numel()
        pairs = zip(
            *(x.unflatten(0, (self.chunks, -1)).unbind() for x in (rows, tokens)), strict=True
        )
        losses = [checkpoint(self._loss, *pair, use_reentrant=False) for pair in pairs]
        return torch.stack(losses).sum() / tokens.numel()

    def _loss(self, rows: Tensor, labels: Tensor) -> Tensor:
        logits = self.llm.head(rows.flatten(0, 1))
        return F.cross_entropy(logits, labels.flatten(), reduction="sum")


def chunks_of(llm: Transformer, samples: int, cp: int) -> int:
    """Returns how many chunks `compile` would cut the head into, as far as they are equal."""
    tokens = llm.share(cp)[0]
    chunks = head_chunks(samples * tokens, GPU_CHUNK_ROWS) if is_wide(llm.hidden, llm.vocab) else 1
    return math.gcd(chunks, tokens)


def _as_chunks(record: Record) -> Record:
    """Numbers the head's checkpoints below zero, as packing does, so that none is recomputed."""

    def renumbered(line: Line) -> Line:
        return line._replace(context=line.context._replace(checkpoint=-line.context.checkpoint))

    lines = tuple(map(renumbered, record.structure.lines))
    return replace(record, structure=record.structure._replace(lines=lines))


class TracedJob:
    """A job's trace, in which the number of samples is a symbol. `checkpoints_scores` is
    Megatron-LM's selective recomputation."""

    def __init__(
        self,
        llm: Transformer,
        encoders: tuple[tuple[str, Transformer], ...],
        checkpoints_scores: bool,
        cp: int,
        chunks: int,
    ) -> None:
        self._cp = cp
        self._llm, self._encoders, cpu = llm, dict(encoders), torch.device("cpu")
        with torch.device("meta"):
            model = JobModel(
                llm, list(self._encoders.values()), checkpoints_scores, cp, chunks
            ).bfloat16()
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
        records = list(map(_as_chunks, records))
        names = {f"encoders.{index}": name for index, name in enumerate(self._encoders)}
        analysis = analyse(self._traces.find(records)[0], Plan(encoder_modules=list(names)))
        parts = {node: names.get(part, part) for node, part in analysis.part_of.items()}
        return Analysis(analysis.flow, parts), records[0].sizes, records[1].sizes

    def _inputs(self, samples: int, is_brief: bool) -> Microbatch:
        # NumPy's zeros take no memory until they are written, however long the sequences are.
        shares = (encoder.share(self._cp) for encoder in self._encoders.values())
        shapes = ((tokens, frames * samples, 1) for tokens, frames, _ in shares)
        media = [torch.from_numpy(np.zeros(shape, np.float32)) for shape in shapes]
        tokens = torch.from_numpy(np.zeros((self._llm.share(self._cp)[0], samples), np.int64))
        return Microbatch.of({"tokens": tokens, "media": media, "is_brief": is_brief})


traced_job = functools.lru_cache(maxsize=8)(TracedJob)
