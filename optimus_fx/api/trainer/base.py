"""What all parts of the `Trainer` share: the compiled model, the loss and the data loaders."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import has_length, seed_worker

from optimus_fx.api.compiled import CompiledModel
from optimus_fx.api.trainer import dealing
from optimus_fx.api.trainer.arguments import plan_for
from optimus_fx.capture.interception import patched
from optimus_fx.plan import Plan
from optimus_fx.runtime.ranks.launch import join
from optimus_fx.storage.pretrained import Weights

_COUNT = "num_items_in_batch"


class CompilingTrainer(transformers.Trainer):
    args: Any
    model: Any
    lr_scheduler: Any

    def __init__(
        self, *args: Any, plan: Plan | None = None, weights: Weights | None = None, **kwargs: Any
    ) -> None:
        given = kwargs.get("args", args[1] if len(args) > 1 else None)
        if given is not None:  # before accelerate acts on what would be refused
            plan_for(given, plan)
        self._weights = weights
        self._compiled_from: object = None
        self._global_batch: int | None = None  # unless it follows from the arguments
        self._asked_batch = 0  # a replica's samples by the arguments, before that changed them
        self._first_round = 0  # the samples of a round when a resumed run began
        super().__init__(*args, **kwargs)
        self.plan = plan_for(self.args, plan)
        self._world = join(self.args.ddp_timeout)

    @property
    def compiled(self) -> CompiledModel:
        """Collective the first time, when it compiles the model."""
        if self._compiled_from is not self.model:
            example = self._example() if self.plan.llm is None else None
            options = example, self._weights, None, self.args.ddp_timeout, self._loss
            self._compiled = CompiledModel(self.model, self.plan, self._world, *options)
            self._compiled_from = self.model
        return self._compiled

    def _example(self) -> list[dict[str, Any]] | None:
        """The first samples, for the planner. The data cannot be dealt until it has chosen."""
        dataset = self.train_dataset
        may_run_out = isinstance(dataset, IterableDataset) and not hasattr(dataset, "take")
        if dataset is None or may_run_out:  # only a stream of `datasets` is sure to start again
            return None
        size, accumulated = self._train_batch_size, self.args.gradient_accumulation_steps
        deal = dealing.Deal(size * accumulated, size, 0, 1)
        with torch.random.fork_rng([]):
            loader = self._loader(dataset, "Training", deal, None, num_workers=0)
            microbatches = list(itertools.islice(loader, accumulated))
        self.model.train()
        count = self._count_labels(microbatches)
        return self._with_count(list(map(self._prepared, microbatches)), count)

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(transformers.Trainer, name)

    def _prepared(self, inputs: Any) -> dict[str, Any]:
        """Calls `_prepare_inputs`, which a subclass may extend, but leaves tensors on the host."""
        with patched(self, "_prepare_input", lambda data: data):
            return self._prepare_inputs(dict(inputs)) if inputs else {}

    def _loss(self, model: Any, microbatch: dict[str, Any], **options: bool) -> Any:
        """The step pools the loss over all replicas, so `compute_loss` must not scale it."""
        count = microbatch.pop(_COUNT, None)
        with (
            patched(self.args, "average_tokens_across_devices", False),
            self.compute_loss_context_manager(),
        ):
            return self.compute_loss(model, microbatch, num_items_in_batch=count, **options)

    def _count_labels(self, microbatches: Sequence[Any]) -> int | None:
        """This replica's share of the stock `num_items_in_batch`."""
        with patched(self.args, "average_tokens_across_devices", False):
            given = list(filter(None, microbatches))
            count = super()._get_num_items_in_batch(given, torch.device("cpu"))
        return None if count is None else int(count)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Collective."""
        counts = [x for x in self._of_replicas(self._count_labels(batch_samples)) if x is not None]
        return torch.tensor(sum(counts)) if counts else None

    @staticmethod
    def _with_count(microbatches: Sequence[Any], count: Any) -> list[dict[str, Any]]:
        """Drops the empty microbatches, and gives the others the step's count of labels."""
        added = {} if count is None else {_COUNT: torch.as_tensor(count)}
        return [{**microbatch, **added} for microbatch in microbatches if microbatch]

    def _of_replicas(self, item: Any) -> list[Any]:
        """Collective. Returns each replica's `item`."""
        world, size = self._world, self._world.size // self.compiled.dp_size
        with world.collective("Trainer"):
            return world.exchange(None if world.rank % size else item, world.everyone)[::size]

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """Each rank moves only its share, once the plan has said which."""

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._global_batch or self._per_replica() * self.compiled.dp_size

    def _per_replica(self) -> int:
        return self._asked_batch or self._train_batch_size * self.args.gradient_accumulation_steps

    def keep_global_batch(self, samples: int) -> None:
        """Gives each step this many samples, however many replicas there are."""
        self._asked_batch = self._per_replica()
        self._global_batch = samples
        in_a_round = self._train_batch_size * self.compiled.dp_size
        self.args.gradient_accumulation_steps = -(-samples // in_a_round)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[..., Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader[Any]:
        """accelerate's loaders would take every rank for a replica."""
        args, replica, replicas = self.args, self.compiled.dp_rank, self.compiled.dp_size
        step = self.get_total_train_batch_size(args) if is_training else batch_size * replicas
        fills = is_training and args.accelerator_config.even_batches
        unit = (is_training and self._first_round) or batch_size * replicas
        unit = unit if args.dataloader_drop_last else 1
        deal = dealing.Deal(step, batch_size, replica, replicas, unit, fills and unit == 1)
        workers = args.dataloader_num_workers
        return self._loader(
            dataset,
            description,
            deal,
            sampler_fn,
            num_workers=workers,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            worker_init_fn=functools.partial(seed_worker, num_workers=workers, rank=replica),
        )

    def _loader(
        self, dataset: Any, description: str, deal: dealing.Deal, sampler_fn: Any, **options: Any
    ) -> DataLoader[Any]:
        collate = self.data_collator
        if transformers.is_datasets_available() and _is_table(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        options["collate_fn"] = dealing.Collator(collate)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        if isinstance(dataset, IterableDataset):
            stream = dealing.DealtSizedStream if has_length(dataset) else dealing.DealtStream
            loader = DataLoader(stream(dataset, deal, seed), batch_size=None, **options)
        else:
            asked = self._per_replica() // self._train_batch_size  # `group_by_length` follows it
            with patched(self.args, "gradient_accumulation_steps", asked):
                sampler = sampler_fn(dataset) if sampler_fn else None
            order = range(len(dataset)) if sampler is None else sampler
            indices = dealing.DealtIndices(order, deal, seed)
            loader = DataLoader(dealing.Rows(dataset), batch_sampler=indices, **options)  # type: ignore[arg-type]
        return loader


def _is_table(dataset: Any) -> bool:
    import datasets

    return isinstance(dataset, datasets.Dataset)
