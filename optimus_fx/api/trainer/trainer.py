"""`transformers.Trainer`, with each optimizer step's microbatches run as one compiled step."""

import math
from collections import defaultdict
from typing import Any

import torch

from optimus_fx.api.trainer.evaluating import EvaluatingTrainer
from optimus_fx.api.trainer.saving import SavingTrainer
from optimus_fx.capture.interception import patched


class Trainer(SavingTrainer, EvaluatingTrainer):
    """Takes the arguments of `transformers.Trainer`, and `plan` and `weights` as `compile` does.
    A device's batch is a replica's microbatch. `compiled` is the `CompiledModel`."""

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> tuple[Any, Any]:
        """As the stock method, but accelerate wraps neither the model nor the optimizer."""
        if self._created_lr_scheduler:
            self.lr_scheduler, self._created_lr_scheduler = None, False
        _ = self.compiled
        self.create_optimizer()
        self.create_scheduler(num_training_steps=max_steps)
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        self.callback_handler.train_dataloader = train_dataloader
        self._unlogged: dict[str, list[float]] = defaultdict(list)
        return self.model, train_dataloader

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **others: Any) -> None:  # type: ignore[override]
        if self.state.global_step >= self.state.max_steps:  # it has resumed a finished run
            self.control.should_training_stop = True
            return
        for name in ("batch_sampler", "dataset"):
            if hasattr(source := getattr(train_dataloader, name, None), "set_epoch"):
                source.set_epoch(epoch)  # type: ignore[union-attr]
        super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **others)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._pending: list[Any] = []
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Only collects a microbatch, until the step has all of its own."""
        self._pending.append(self._prepared(inputs))
        if len(self._pending) < self.current_gradient_accumulation_steps:
            return torch.zeros((), device=self.args.device)
        microbatches, self._pending = self._with_count(self._pending, num_items_in_batch), []
        model.train()
        getattr(self.optimizer, "train", lambda: None)()  # a schedule-free one has modes
        loss = self.compiled.step(microbatches)
        for name, metric in self.compiled.metrics.items():
            self._unlogged[name].append(metric)
        if self.args.include_num_input_tokens_seen != "no":
            own = sum(map(self._count_tokens, microbatches))
            self.state.num_input_tokens_seen += sum(self._of_replicas(own))
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        return loss.to(self.args.device, torch.float32)

    def _count_tokens(self, microbatch: dict[str, Any]) -> int:
        tokens = microbatch.get(getattr(self.model, "main_input_name", "input_ids"))
        padding = getattr(self.processing_class, "pad_token_id", None)
        if self.args.include_num_input_tokens_seen == "non_padding":
            if "attention_mask" in microbatch:
                return int(microbatch["attention_mask"].sum())
            if tokens is not None and padding is not None:
                return int((tokens != padding).sum())
        return 0 if tokens is None else tokens.numel()

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """`training_step` counts them, once for each replica."""

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) * self.compiled.dp_size // self._world.size

    def _clip_grad_norm(self, model: Any) -> torch.Tensor:
        return self.compiled.clip_grad_norm_(self.args.max_grad_norm)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return self.compiled.clip_grad_norm_(math.inf) if grad_norm is None else grad_norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds the means of the metrics that came with the loss since it was last logged."""
        if "loss" in logs and (unlogged := getattr(self, "_unlogged", None)):
            logs.update({name: sum(steps) / len(steps) for name, steps in unlogged.items()})
            unlogged.clear()
        super().log(logs, start_time)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """A logger that uploads the model saves it from rank 0 alone, so it must be whole."""
        handler, end = self.callback_handler, self.callback_handler.on_train_end
        settings = (getattr(callback, "_log_model", None) for callback in handler.callbacks)
        uploads = any(getattr(setting, "is_enabled", setting) for setting in settings)
        uploads = self._on_first_rank(lambda: uploads)

        def end_whole(*given: Any) -> Any:
            with self.compiled.gathered():
                return end(*given)

        with patched(handler, "on_train_end", end_whole if uploads else end):
            return super()._finalize_training(*args, **kwargs)
