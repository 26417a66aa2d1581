"""The `Trainer`'s checkpoints: the stock folders, with a sharded checkpoint inside each."""

import json
import logging
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import (
    OPTIMIZER_NAME,
    SCHEDULER_NAME,
    TRAINER_STATE_NAME,
    TRAINING_ARGS_NAME,
)

from optimus_fx.api.trainer.base import CompilingTrainer
from optimus_fx.checkpoint.loading import load_weights
from optimus_fx.checkpoint.randomness import random_state, set_random_state
from optimus_fx.errors import CheckpointError
from optimus_fx.storage.adapters import has_adapters
from optimus_fx.storage.folders import failing_as

logger = logging.getLogger("optimus_fx")

SHARDED, BATCH = "optimus", "optimus_batch.json"


def last_checkpoint(folder: str | Path) -> str | None:
    """Skips any that a kill has left unfinished. The trainer's state is written last."""
    paths = (
        x for x in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", x.name)
    )
    for path in sorted(paths, key=lambda path: -int(path.name.partition("-")[2])):
        try:
            json.loads((path / TRAINER_STATE_NAME).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            continue
        return str(path)
    return None


def _is_sharded(folder: Path) -> bool:
    """A stock optimizer's file shows that the stock Trainer has written here since."""
    return (folder / SHARDED).exists() and not (folder / OPTIMIZER_NAME).exists()


def _begin_checkpoint(folder: Path, batch: dict[str, int]) -> None:
    """An earlier run's checkpoint of the same step must not pass for part of this one."""
    with failing_as(f"Cannot save to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        for name in (TRAINER_STATE_NAME, OPTIMIZER_NAME):
            (folder / name).unlink(missing_ok=True)
        if (folder / SHARDED).exists():
            shutil.rmtree(folder / SHARDED)
        (folder / BATCH).write_text(json.dumps(batch))


class SavingTrainer(CompilingTrainer):
    """It also reads a checkpoint with no sharded part, such as the stock Trainer's."""

    _random_state: dict[str, Any] | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            folder = self.args.output_dir
            if (resume_from_checkpoint := self._on_first_rank(last_checkpoint, folder)) is None:
                raise CheckpointError(f"{folder} holds no whole checkpoint to resume from.")
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _on_first_rank(self, action: Any, *args: Any) -> Any:
        """Collective. All ranks wait for the result, or raise its error."""
        with self._world.collective("Trainer"):
            return self._world.agree(lambda: None if self._world.rank else action(*args))[0]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective."""
        folder = Path(output_dir or self.args.output_dir or ".")
        if self._overrides("_save"):  # it expects rank 0 to hold the model
            with self.compiled.gathered():
                self._on_first_rank(self._save, str(folder))
        else:
            self.compiled.export(folder)
            self._on_first_rank(self._save_companions, folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_companions(self, folder: Path) -> None:
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        with failing_as(f"Cannot save to {folder}"):
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        batch = {
            "samples": self.get_total_train_batch_size(self.args),
            "asked": self._per_replica(),
            "round": self._first_round or self._train_batch_size * self.compiled.dp_size,
        }
        self._on_first_rank(_begin_checkpoint, folder, batch)
        super()._save_checkpoint(model, trial)
        self._on_first_rank(lambda: None)  # it has still been finishing the folder

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict()}
        self.compiled.save(Path(output_dir, SHARDED), self.optimizer, extra)

    def _save_rng_state(self, output_dir: str) -> None:
        """The sharded checkpoint has it."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Runs before the data is dealt. The sharded part is read once there is an optimizer."""
        folder = Path(resume_from_checkpoint)
        if not self.args.ignore_data_skip:
            self._keep_place(folder, self._saved_batch(folder))
        if not _is_sharded(folder):
            self._load_weights(folder)

    def _saved_batch(self, folder: Path) -> dict[str, int]:
        """The stock Trainer leaves only the number of its ranks, as a file for each."""
        if (folder / BATCH).exists() and not (folder / OPTIMIZER_NAME).exists():
            with failing_as(f"Cannot read a checkpoint from {folder}"):
                return json.loads((folder / BATCH).read_bytes())
        ranks = len(list(folder.glob("rng_state*.pth"))) or self.compiled.dp_size
        asked, size = self._per_replica(), self._train_batch_size
        return {"samples": asked * ranks, "asked": asked, "round": size * ranks}

    def _keep_place(self, folder: Path, saved: dict[str, int]) -> None:
        samples, self._first_round = self.get_total_train_batch_size(self.args), saved["round"]
        if samples == saved["samples"]:
            return
        if self._per_replica() != saved["asked"]:
            raise CheckpointError(
                f"{folder} has steps of {saved['samples']} samples, and these arguments make "
                f"{samples}, so its place in the data would be lost. Restore "
                "per_device_train_batch_size and gradient_accumulation_steps, or set "
                "ignore_data_skip."
            )
        self.keep_global_batch(saved["samples"])
        logger.warning(
            "A step keeps the checkpoint's %d samples, so gradient_accumulation_steps is now %d.",
            saved["samples"],
            self.args.gradient_accumulation_steps,
        )

    def _load_weights(self, folder: Path) -> None:
        """The stock method would skip the weights that `save_pretrained` has renamed."""
        if has_adapters(self.model):
            super()._load_from_checkpoint(str(folder))
        else:
            load_weights(self.compiled._engine, folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        stock = {self.optimizer: OPTIMIZER_NAME, self.lr_scheduler: SCHEDULER_NAME}
        if _is_sharded(folder := Path(checkpoint)):
            extra = self.compiled.load(folder / SHARDED, self.optimizer)
            self.lr_scheduler.load_state_dict(extra["scheduler"])
            self._random_state = random_state(self._world.device)
        elif all((folder / name).is_file() for name in stock.values()):
            # The stock loader would put the whole state on each rank's device.
            for owner, name in stock.items():
                owner.load_state_dict(torch.load(folder / name, "cpu", weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The stock loop calls this once it has skipped the data that was used."""
        state, self._random_state = self._random_state, None
        if state is not None:
            set_random_state(state, self._world.device)
        elif self.compiled.dp_size == self._world.size:  # a replica's ranks must draw alike
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if _is_sharded(folder := Path(self.state.best_model_checkpoint or ".")):
            self.compiled.load(folder / SHARDED)
        else:
            self._load_weights(folder)
        self._on_first_rank(lambda: None)  # it goes on to delete checkpoints
