"""Adds up the rounds of an evaluation, as `transformers.Trainer` presents them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer, nested_concat
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize


class Part(NamedTuple):
    """One replica's share of a round, in host memory. `scalars` has the loss and its metrics."""

    samples: int
    scalars: dict[str, float]
    predictions: Any = None
    label_ids: Any = None
    inputs: Any = None


class Evaluation:
    """Each round's scalars weigh as much as its samples."""

    def __init__(self, args: Any, compute_metrics: Callable[..., Any] | None, keeps: bool) -> None:
        """With `batch_eval_metrics`, the predictions are stored only if it `keeps` them."""
        self._args, self._compute = args, compute_metrics
        self._keeps = keeps or not args.batch_eval_metrics
        self._samples = 0
        self._totals: dict[str, tuple[float, int]] = {}
        self._metrics: dict[str, Any] = {}
        self._arrays = {
            name: EvalLoopContainer(args.eval_do_concat_batches)
            for name in ("predictions", "label_ids", "inputs", "losses")
        }

    def add(self, parts: Sequence[Part], is_last: bool) -> None:
        joined: dict[str, Any] = dict.fromkeys(self._arrays)
        for part in parts:
            self._samples += part.samples
            for name, scalar in part.scalars.items():
                if math.isfinite(scalar) or not self._args.logging_nan_inf_filter:
                    total, count = self._totals.get(name, (0.0, 0))
                    self._totals[name] = total + scalar * part.samples, count + part.samples
            loss = part.scalars.get("loss")
            losses = None if loss is None else torch.full([part.samples], loss)
            for name, before in joined.items():
                own = losses if name == "losses" else getattr(part, name)
                joined[name] = own if before is None else nested_concat(before, own)
        for name, tensors in joined.items():
            if tensors is not None and self._keeps:
                self._arrays[name].add(tensors)
        if self._args.batch_eval_metrics:
            self._metrics = self._computed(joined, compute_result=is_last)

    def _computed(self, arrays: dict[str, Any], **options: bool) -> dict[str, Any]:
        if self._compute is None or arrays["predictions"] is None or arrays["label_ids"] is None:
            return {}
        has_losses = "loss" in self._args.include_for_metrics
        given: Any = arrays | {"losses": arrays["losses"] if has_losses else None}
        return self._compute(EvalPrediction(**given), **options)

    def result(self, prefix: str) -> EvalLoopOutput:
        arrays = {name: container.get_arrays() for name, container in self._arrays.items()}
        metrics = self._metrics if self._args.batch_eval_metrics else self._computed(arrays)
        means = {name: total / count for name, (total, count) in self._totals.items()}
        named = {
            name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": metric
            for name, metric in (means | denumpify_detensorize(metrics or {})).items()
        }
        return EvalLoopOutput(arrays["predictions"], arrays["label_ids"], named, self._samples)
