"""`transformers.Trainer`, with each optimizer step's microbatches run as one compiled step."""

import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import EvalLoopOutput

from optimus_fx.api.trainer.evaluation import Evaluation, Part
from optimus_fx.api.trainer.saving import SavingTrainer
from optimus_fx.capture.interception import patched
from optimus_fx.torch_private import tree_leaves, tree_map_only


class Trainer(SavingTrainer):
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
        self._pending.append(inputs)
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

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """A subclass's own `prediction_step`, which may generate, gets the whole model."""
        only_loss = self.args.prediction_loss_only
        only_loss = only_loss if prediction_loss_only is None else prediction_loss_only
        compiled, self.callback_handler.eval_dataloader = self.compiled, dataloader
        self.model.eval()
        getattr(self.optimizer, "eval", lambda: None)()
        evaluation = Evaluation(self.args, self.compute_metrics, description == "Prediction")

        def run(share: Any) -> None:
            for inputs, following in itertools.pairwise(itertools.chain(dataloader, [None])):
                parts = self._of_replicas(
                    self._part(inputs, *share(inputs, only_loss, ignore_keys))
                )
                evaluation.add([part for part in parts if part.samples], following is None)
                handler = self.callback_handler
                self.control = handler.on_prediction_step(self.args, self.state, self.control)

        if type(self).prediction_step is transformers.Trainer.prediction_step:
            run(self._compiled_share)
        else:
            with compiled.gathered():
                run(self._eager_share)
        return evaluation.result(metric_key_prefix)

    def _compiled_share(
        self, inputs: Any, only_loss: bool, ignored: list[str] | None
    ) -> tuple[dict[str, float], Any, Any]:
        """Collective. Returns a round's scalars, and this replica's predictions and labels."""
        labels = tuple(map(inputs.get, self.label_names))
        has_loss = bool(inputs) and all(label is not None for label in labels)
        has_loss &= bool(labels or inputs.get("return_loss", self.can_return_loss))
        scalars = {}
        if any(self._of_replicas(has_loss)):
            count = self._get_num_items_in_batch([inputs], self.args.device)
            loss = self.compiled.evaluate(self._with_count([inputs], count))
            scalars = {"loss": loss.item(), **self.compiled.metrics}
        if only_loss:
            return scalars, None, None
        if ignored is None:
            ignored = getattr(
                getattr(self.model, "config", None), "keys_to_ignore_at_inference", []
            )
        outputs = tuple(
            output
            for named in self.compiled.predict(list(self._model_inputs(inputs)))
            for name, output in named.items()
            if name not in ("loss", *ignored) and all(x is not None for x in tree_leaves(output))
        )
        return scalars, _sole(outputs), _sole(labels) if has_loss else None

    def _model_inputs(self, inputs: Any) -> Iterator[dict[str, Any]]:
        """Leaves out the fields that are there only for the loss."""
        accepted = inspect.signature(self.model.forward).parameters
        takes_any = any(field.kind is field.VAR_KEYWORD for field in accepted.values())
        own_loss = self.compute_loss_func is not None or self.label_smoother is not None
        names = [name for name in inputs if takes_any or name in accepted]
        if inputs:
            yield {name: inputs[name] for name in names if not (own_loss and name == "labels")}

    def _eager_share(
        self, inputs: Any, only_loss: bool, ignored: list[str] | None
    ) -> tuple[dict[str, float], Any, Any]:
        if not inputs:
            return {}, None, None
        with (
            patched(self.args, "average_tokens_across_devices", False),
            patched(self, "_get_num_items_in_batch", lambda batch, _: self._count_labels(batch)),
        ):
            loss, *rest = self.prediction_step(self.model, dict(inputs), only_loss, ignored)
        return {} if loss is None else {"loss": loss.item()}, rest[0], rest[1]

    def _part(self, inputs: Any, scalars: dict[str, float], outputs: Any, labels: Any) -> Part:
        if not inputs:
            return Part(0, {})
        if outputs is not None and self.preprocess_logits_for_metrics is not None:
            on_device = tree_map_only(torch.Tensor, lambda x: x.to(self._world.device), labels)
            outputs = self.preprocess_logits_for_metrics(outputs, on_device)
        main = getattr(self.model, "main_input_name", "input_ids")
        given = inputs[main] if "inputs" in self.args.include_for_metrics else None
        tensors = tree_map_only(torch.Tensor, _on_host, (outputs, labels, given))
        return Part(
            getattr(inputs, "samples", 0) or find_batch_size(inputs) or 1, scalars, *tensors
        )


def _sole(items: tuple[Any, ...]) -> Any:
    return items[0] if len(items) == 1 else items or None


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copies, since a view would be pickled with its whole storage."""
    return tensor.detach().to("cpu", copy=True)
