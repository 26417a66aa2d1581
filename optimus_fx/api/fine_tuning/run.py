"""One rank of `optimus-fx train`, from its options to the exported folder."""

import argparse
import itertools
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from optimus_fx.api.fine_tuning.folder import RunFolder
from optimus_fx.api.fine_tuning.model import load_model, load_processor
from optimus_fx.api.fine_tuning.progress import Progress, plan_line
from optimus_fx.api.trainer.dealing import Deal, DealtIndices
from optimus_fx.api.trainer.trainer import Trainer
from optimus_fx.data.affinity import AffinitySampler, simulated_hit_rate
from optimus_fx.data.encoding import Encoder
from optimus_fx.errors import OptimusError, PlanError
from optimus_fx.plan import NO_PLAN, DefaultPlan, Plan, check_degrees
from optimus_fx.runtime.ranks.launch import join
from optimus_fx.runtime.ranks.world import World

_BATCH_SIZE = 32
_PREPARING_SECONDS = 7 * 24 * 3600  # a download or a large data set may keep a rank that long
_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adafactor": "adafactor", "sgd": "sgd"}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


class _FileTrainer(Trainer):
    """With the encoder cache, it takes the samples in an order that suits the cache."""

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if not self.plan.encoder_cache:
            return super()._get_train_sampler(train_dataset)
        sizes = self.get_total_train_batch_size(self.args), self._train_batch_size
        return AffinitySampler(_image_keys(self.train_dataset), *sizes, self.args.seed)


def fine_tune(options: argparse.Namespace) -> int:
    """Returns the exit status."""
    world = join()  # before accelerate does, whose start is not safe after a restart
    transformers.logging.disable_progress_bar()
    if world.rank:
        transformers.logging.set_verbosity_error()
    with world.collective("optimus-fx train", _PREPARING_SECONDS):
        try:
            folder = RunFolder(options, world)
            plan = _agreed(world, lambda: _plan(options, world, folder.checkpoint is not None))
            _settle_sizes(options, plan, world, folder.settings)
            processor = _agreed(world, lambda: load_processor(options))
            encoder = Encoder(processor, options.max_length, dict(options.processor))
            model = _agreed(world, lambda: load_model(options, plan.dtype or torch.float32))
            folder.begin(options.microbatch_size if plan.encoder_cache else None)
            samples = folder.samples(encoder)
        except (OptimusError, OSError) as error:  # all ranks have it, and one says it
            if world.rank == 0:
                print(f"optimus-fx: {error}", file=sys.stderr, flush=True)
            world.exchange(None, world.everyone)  # or the launcher could end that one first
            return 2
    trainer = _FileTrainer(
        model,
        _arguments(options, world),
        encoder,
        samples,
        processing_class=processor,
        plan=replace(plan, microbatch_size=None),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Progress)
    trainer.keep_global_batch(options.batch_size)
    _introduce(trainer, options, world, folder.checkpoint)
    trainer.train(folder.checkpoint)
    trainer.compiled.export(options.output, merge=options.merge)
    with world.collective("optimus-fx train"):
        folder.finish(processor)
    if plan.encoder_cache:
        _say(world, _cache_report(trainer))
    result = "adapter" if options.lora and not options.merge else "model"
    _say(world, f"The {result} is in {options.output}.")
    return 0


def _agreed(world: World, make: Any) -> Any:
    """Collective. Returns this rank's result, or raises any rank's error on all."""
    made = []
    world.agree(lambda: made.append(make()))
    return made[0]


def _say(world: World, text: str) -> None:
    if world.rank == 0:
        print(text, flush=True)


def _plan(options: argparse.Namespace, world: World, is_resumed: bool) -> Plan:
    plan = Plan.load(options.plan) if options.plan else NO_PLAN
    try:
        check_degrees(plan, world.size, "Change --ranks")
    except PlanError:
        if not is_resumed:
            raise
        _say(
            world, f"{options.plan} does not fit {world.size} ranks, so the layout is chosen again."
        )
        opened: Any = {"llm": None, "encoder": None, "chunks": None, "recompute": "auto"}
        plan = DefaultPlan(**vars(plan) | opened | {"schedule": "auto"})
    is_wide = world.device.type == "cpu"
    dtype = getattr(torch, options.dtype) if options.dtype else plan.dtype
    dtype = dtype or (torch.float32 if is_wide else torch.bfloat16)
    cache = options.encoder_cache or plan.encoder_cache
    return replace(plan, dtype=None if dtype == torch.float32 else dtype, encoder_cache=cache)


def _settle_sizes(
    options: argparse.Namespace, plan: Plan, world: World, saved: dict[str, Any]
) -> None:
    """Fills in the options that default to the resumed run's values, or to the plan's."""
    options.microbatch_size = options.microbatch_size or plan.microbatch_size or 1
    planned = 0
    if plan.llm and plan.microbatch_size:
        replicas = world.size // plan.llm.replica_size
        planned = replicas * plan.microbatches * plan.microbatch_size
    options.batch_size = options.batch_size or saved.get("--batch-size") or planned or _BATCH_SIZE
    if options.learning_rate is None:
        options.learning_rate = 2e-4 if options.lora else 2e-5
    if options.batch_size % options.microbatch_size:
        raise PlanError(
            f"--batch-size is {options.batch_size}, which is not a multiple of --microbatch-size, "
            f"{options.microbatch_size}."
        )


def _arguments(options: argparse.Namespace, world: World) -> Any:
    microbatches, workers = options.batch_size // options.microbatch_size, options.workers
    accumulated = -(-microbatches // world.size)
    arguments = transformers.TrainingArguments(
        str(options.output),
        per_device_train_batch_size=options.microbatch_size,
        gradient_accumulation_steps=accumulated,
        num_train_epochs=options.epochs,
        max_steps=options.steps or -1,
        learning_rate=options.learning_rate,
        lr_scheduler_type=_SCHEDULES[options.schedule],
        warmup_steps=options.warmup,
        optim=_OPTIMIZERS[options.optimizer],
        weight_decay=options.weight_decay,
        max_grad_norm=options.max_grad_norm,
        seed=options.seed,
        logging_steps=options.log_steps,
        logging_nan_inf_filter=False,
        include_num_input_tokens_seen="non_padding",
        save_steps=options.save_steps,
        save_total_limit=options.keep,
        dataloader_num_workers=workers,
        dataloader_pin_memory=False,
        accelerator_config={"even_batches": False},
        remove_unused_columns=False,
        use_cpu=world.device.type == "cpu",
        disable_tqdm=True,
        log_level_replica="error",
        report_to="none",
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # `--ranks 1` takes one of several GPUs
    return arguments


def _introduce(trainer: Any, options: Any, world: World, checkpoint: str | None) -> None:
    compiled, arguments = trainer.compiled, trainer.args
    if options.workers:  # the workers load a whole step while the one before it runs
        ahead = -(-arguments.gradient_accumulation_steps // options.workers)
        arguments.dataloader_prefetch_factor = ahead + 1
    plan = trainer.plan if trainer.plan.llm else compiled.explanation.plan
    _say(world, plan_line(plan, compiled.dp_size, options.microbatch_size, options.batch_size))
    trained = sum(weight.numel() for weight in compiled.parameters() if weight.requires_grad)
    _say(world, f"Training {trained:,} parameters on {len(trainer.train_dataset):,} samples.")
    if checkpoint:
        _say(world, f"Resuming from {checkpoint}.")


def _image_keys(samples: Any) -> np.ndarray:
    return samples.data.column("image_key").to_numpy()


def _cache_report(trainer: Any) -> str:
    """Replays the steps of this process on the first replica, in a plain shuffle's order."""
    cache, state, arguments = trainer.compiled._engine.features, trainer.state, trainer.args
    if not cache.items_asked or not cache.capacity_in_entries:
        return str(cache)
    keys, accumulated = _image_keys(trainer.train_dataset), arguments.gradient_accumulation_steps
    sizes = trainer.get_total_train_batch_size(arguments), arguments.per_device_train_batch_size
    shuffle = torch.utils.data.RandomSampler(range(len(keys)))
    indices = DealtIndices(shuffle, Deal(*sizes, 0, trainer.compiled.dp_size), arguments.seed)

    def steps() -> Any:
        for epoch in itertools.count():
            indices.set_epoch(epoch)
            microbatches = iter(indices)
            while step := list(itertools.islice(microbatches, accumulated)):
                yield [keys[rows].tolist() for rows in step]

    run = itertools.islice(steps(), state.global_step - cache.steps, state.global_step)
    rate = simulated_hit_rate(run, cache.capacity_in_entries, cache.is_by_image)
    return f"{cache} With a plain shuffle, {rate:.0%} would be (simulated)."
