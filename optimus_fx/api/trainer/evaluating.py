"""The `Trainer`'s evaluation loop. Each round has one microbatch for each replica."""

import contextlib
import functools
import inspect
import itertools
from typing import Any

import torch
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import EvalLoopOutput

from optimus_fx.api.trainer.base import CompilingTrainer
from optimus_fx.api.trainer.evaluation import Evaluation, Part
from optimus_fx.capture.interception import patched
from optimus_fx.torch_private import tree_leaves, tree_map_only

Share = tuple[dict[str, float], Any, Any]  # a round's scalars, and a replica's outputs and labels


class EvaluatingTrainer(CompilingTrainer):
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
        compiled, handler = self.compiled, self.callback_handler
        handler.eval_dataloader = dataloader
        self.model.eval()
        getattr(self.optimizer, "eval", lambda: None)()
        evaluation = Evaluation(self.args, self.compute_metrics, description == "Prediction")
        is_eager = self._overrides("prediction_step")
        share = self._eager_share if is_eager else self._compiled_share
        with compiled.gathered() if is_eager else contextlib.nullcontext():
            for inputs, following in itertools.pairwise(itertools.chain(dataloader, [None])):
                part = self._part(inputs, *share(inputs, only_loss, ignore_keys))
                evaluation.add([x for x in self._of_replicas(part) if x.samples], following is None)
                self.control = handler.on_prediction_step(self.args, self.state, self.control)
        return evaluation.result(metric_key_prefix)

    def _compiled_share(self, given: Any, only_loss: bool, ignored: list[str] | None) -> Share:
        """Collective."""
        inputs = self._prepared(given)
        labels = tuple(map(inputs.get, self.label_names))
        is_labelled = bool(inputs) and all(label is not None for label in labels)
        is_labelled &= bool(labels or inputs.get("return_loss", self.can_return_loss))
        scalars, count = {}, None
        if has_loss := any(self._of_replicas(is_labelled)):
            count = self._get_num_items_in_batch([inputs], self.args.device)
            loss = self.compiled.evaluate(self._with_count([inputs], count))
            scalars = {"loss": loss.item(), **self.compiled.metrics}
        if only_loss:
            return scalars, None, None
        if ignored is None:
            config = getattr(self.model, "config", None)
            ignored = getattr(config, "keys_to_ignore_at_inference", [])
        ignored = ["loss", *ignored, *["0"] * has_loss]  # a tuple's items are named by position
        outputs_of = functools.partial(self._outputs, has_loss)
        with patched(self.compiled._engine.objective, "outputs_of", outputs_of):
            predictions = self.compiled.predict(self._with_count([inputs], count))
        outputs = tuple(
            output
            for named in predictions
            for name, output in named.items()
            if name not in ignored and all(leaf is not None for leaf in tree_leaves(output))
        )
        return scalars, _sole(outputs), _sole(labels) if has_loss else None

    def _outputs(self, has_loss: bool, microbatch: dict[str, Any]) -> Any:
        """As the stock loop, it takes them from `compute_loss` if there are labels."""
        if has_loss and "return_outputs" in inspect.signature(self.compute_loss).parameters:
            result = self._loss(self.model, microbatch, return_outputs=True)
            if isinstance(result, tuple):
                return result[1]
        if has_loss:
            raise TypeError("compute_loss must return (loss, outputs) if return_outputs is true.")
        return self.model(**microbatch)

    def _eager_share(self, inputs: Any, only_loss: bool, ignored: list[str] | None) -> Share:
        """Collective. A replica with no samples borrows some, as the method may be collective."""
        if not all(self._of_replicas(bool(inputs))):
            offered = tree_map_only(torch.Tensor, _on_host, dict(inputs))
            lent = self._of_replicas(None if self.compiled.dp_rank else offered)[0]
            inputs = inputs or lent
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
        samples = getattr(inputs, "samples", 0) or find_batch_size(inputs) or 1
        tensors = tree_map_only(torch.Tensor, _on_host, (outputs, labels, given))
        return Part(samples, scalars, *tensors)


def _sole(items: tuple[Any, ...]) -> Any:
    return items[0] if len(items) == 1 else items or None


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copies, since a view would be pickled with its whole storage."""
    return tensor.detach().to("cpu", copy=True)
