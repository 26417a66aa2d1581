"""The output folder: which run it holds, and that run's checked samples."""

import argparse
import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
from tqdm import tqdm

from optimus_fx.api.trainer.saving import last_checkpoint
from optimus_fx.data.encoding import Encoder
from optimus_fx.data.table import Problems, open_table, report, try_samples, write_table
from optimus_fx.errors import CheckpointError, DataError
from optimus_fx.files.tables import write_file
from optimus_fx.runtime.ranks.world import World

SETTINGS, _SAMPLES = "optimus_run.json", ".samples"
# The options that a resumed run must share with its checkpoint.
_LASTING = (
    *("model", "lora", "lora_alpha", "lora_dropout", "lora_targets", "freeze", "batch_size"),
    *("learning_rate", "optimizer", "weight_decay", "seed", "max_length", "processor"),
    *("schedule", "warmup", "max_grad_norm"),
)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class RunFolder:
    """Its methods are collective. `checkpoint` is the one to resume from, if there is any."""

    def __init__(self, options: argparse.Namespace, world: World) -> None:
        self._options, self._world, self._path = options, world, options.output
        self._table = self._path / _SAMPLES / "samples.arrow"
        self.checkpoint, self.settings = self._on_first_rank(self._find_run)

    def _on_first_rank(self, action: Any) -> Any:
        return self._world.agree(lambda: None if self._world.rank else action())[0]

    def _find_run(self) -> tuple[str | None, dict[str, Any]]:
        is_ours = (self._path / SETTINGS).exists()
        if is_ours and (checkpoint := last_checkpoint(self._path)):
            return checkpoint, json.loads((self._path / SETTINGS).read_bytes())
        patterns = ["config.json", "adapter_config.json", *["checkpoint-*"] * (not is_ours)]
        for file in (file for pattern in patterns for file in self._path.glob(pattern)):
            raise CheckpointError(
                f"{self._path} holds {file.name}, and no run to resume. Name another --output."
            )
        return None, {}

    def begin(self, cached_microbatch: int | None) -> None:
        """Notes the run's settings, or refuses those that are not its checkpoint's. With the
        encoder cache, the order of the samples follows from the `cached_microbatch` size."""
        self._on_first_rank(lambda: self._begin(cached_microbatch))

    def _begin(self, cached_microbatch: int | None) -> None:
        options = self._options
        # Beside whole weights, an adapter would be applied to them a second time.
        other = "config.json" if options.lora and not options.merge else "adapter_config.json"
        if (self._path / other).exists():
            raise CheckpointError(
                f"This run has ended {'without' if options.merge else 'with'} --merge before. Do "
                f"so again, or first move {self._path / other} and the weights beside it away."
            )
        lasting = {f"--{name.replace('_', '-')}": getattr(options, name) for name in _LASTING}
        lasting["MODEL"] = lasting.pop("--model")
        lasting |= {
            "The data's SHA-256": _digest(options.data),
            "--chat-template's SHA-256": options.chat_template and _digest(options.chat_template),
            "The encoder cache's microbatch": cached_microbatch,
        }
        text = json.dumps(lasting, indent=2)
        for name, value in json.loads(text).items() if self.checkpoint else ():
            if value != self.settings.get(name):
                raise CheckpointError(
                    f"{self._path} holds another run: {name} is {self.settings.get(name)} there, "
                    f"and {value} here. Restore it, or name another --output."
                )
        self._table.parent.mkdir(parents=True, exist_ok=True)
        write_file(self._path / SETTINGS, text)

    def samples(self, encoder: Encoder) -> datasets.Dataset:
        """Reads and tries every sample, unless the run that is resumed has done so."""
        options, world, done = self._options, self._world, self._table.with_suffix(".checked")
        images = (options.images or options.data.parent).absolute()

        def write() -> Problems | None:
            if self.checkpoint and done.exists() and done.read_bytes() == bytes(images):
                return None
            done.unlink(missing_ok=True)
            return write_table(options.data, self._table, images, options.fetch_urls)

        def try_share() -> Problems:
            share: Iterable[int] = range(world.rank, len(table), world.size)
            if world.rank == 0:
                share = tqdm(
                    share, "Checking samples", unit_scale=world.size, delay=2, mininterval=1
                )
            return try_samples(table, share, encoder, options.workers)

        def open_it() -> None:
            if not self._table.exists():
                raise DataError(f"Ranks see different folders at {self._path}. Use a shared one.")

        of_reading = self._on_first_rank(write)
        world.agree(open_it)
        table = open_table(self._table)
        if of_reading is not None:
            report([of_reading, *world.agree(try_share)])
            self._on_first_rank(lambda: done.write_bytes(bytes(images)) and None)
        return table

    def finish(self, processor: Any) -> None:
        def tidy() -> None:
            processor.save_pretrained(self._path)
            shutil.rmtree(self._table.parent, ignore_errors=True)

        self._on_first_rank(tidy)
