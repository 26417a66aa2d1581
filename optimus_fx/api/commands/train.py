"""`optimus-fx train`: its options, and the start of its ranks."""

import argparse
import contextlib
import importlib.util
import json
import logging
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from optimus_fx.api.commands.options import real, whole
from optimus_fx.errors import DataError, PlanError
from optimus_fx.files.values import size_in_bytes
from optimus_fx.runtime.ranks.launch import is_launched

HELP = "fine-tune a Hugging Face model on a file of conversations"
_NEEDED = "accelerate", "datasets", "peft", "PIL", "transformers"
_LAUNCHER = "OPTIMUS_FX_LAUNCHER"  # the id of the process that has started the ranks
_POLL_SECONDS = 0.2
_SCHEDULES = "cosine", "linear", "constant"
_OPTIMIZERS = "adamw", "adafactor", "sgd"


def add_options(parser: argparse.ArgumentParser) -> None:
    def group(title: str) -> Any:
        def add(*flags: str, help: str, **details: Any) -> None:
            has_default = details.get("default") not in (None, [])
            help += " (default: %(default)s)" * has_default
            arguments.add_argument(*flags, help=help, **details)

        arguments = parser.add_argument_group(title)
        return add

    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("data", type=Path, metavar="DATA", help="a JSON, JSONL or Parquet file")
    output = "for checkpoints and the trained model; a run that it holds is resumed"
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER", help=output)

    add = group("what trains")
    add("--lora", type=whole(), metavar="RANK", help="only adapters, in the LLM's linear layers")
    add(
        "--lora-alpha", type=whole(), metavar="N", help="their scale times the rank; twice the rank"
    )
    add("--lora-dropout", type=real(below=1), default=0.0, metavar="SHARE", help="their dropout")
    add("--lora-targets", nargs="+", default=[], metavar="MODULE", help="other layers to adapt")
    add("--merge", action="store_true", help="end with a whole model, in place of the adapter")
    add("--freeze", nargs="+", default=[], metavar="PART", help="encoder, llm, or a module's path")

    add = group("how it trains")
    add("--epochs", type=real(), default=1.0, metavar="N", help="passes over the data")
    add("--steps", type=whole(), metavar="N", help="in place of --epochs")
    add("--batch-size", type=whole(), metavar="N", help="samples a step, over all ranks; 32")
    add("--microbatch-size", type=whole(), metavar="N", help="samples a microbatch; 1")
    add("--learning-rate", "--lr", type=real(), metavar="RATE", help="2e-5, or 2e-4 with --lora")
    add("--schedule", type=str.lower, choices=_SCHEDULES, default="cosine", help="of that rate")
    add("--warmup", type=real(), default=0.03, metavar="N", help="steps, or below 1 their share")
    add("--optimizer", type=str.lower, choices=_OPTIMIZERS, default="adamw", help="its kind")
    add("--weight-decay", type=real(), default=0.0, metavar="RATE", help="of the matrices")
    add("--max-grad-norm", type=real(), default=1.0, metavar="NORM", help="0 turns clipping off")
    add("--seed", type=whole(0, 2**32 - 1), default=42, metavar="N", help="of order and adapters")

    add = group("data")
    add("--max-length", type=whole(), default=4096, metavar="N", help="tokens a sample")
    add("--images", type=Path, metavar="FOLDER", help="where paths start; the data file's folder")
    add("--fetch-urls", action="store_true", help="download images that are given by URL")
    add("--chat-template", type=Path, metavar="FILE", help="in place of the model's own")
    setting = "settings of the processor, such as do_image_splitting=false"
    add("--processor", type=_setting, nargs="+", default=[], metavar="KEY=VALUE", help=setting)
    add("--workers", type=whole(0, 64), default=2, metavar="N", help="loading processes a rank")

    add = group("the run")
    add("--plan", type=Path, metavar="FILE", help="a plan file; without one it chooses")
    add("--ranks", type=whole(most=1024), metavar="N", help="to start here; one for each GPU")
    dtypes = "bfloat16", "float32"
    add("--dtype", type=str.lower, choices=dtypes, help="bfloat16 on a GPU, and else float32")
    add("--encoder-cache", type=_size, metavar="SIZE", help="for a frozen encoder, such as 8GiB")
    add("--log-steps", type=whole(), default=1, metavar="N", help="between lines of progress")
    add("--save-steps", type=whole(), default=100, metavar="N", help="between checkpoints")
    add("--keep", type=whole(), default=2, metavar="N", help="checkpoints")


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE, not {text}")
    with contextlib.suppress(ValueError):
        return key, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return key, value


def _size(text: str) -> int:
    try:
        return size_in_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(options: argparse.Namespace) -> int:
    _check(options)
    ranks = options.ranks or torch.cuda.device_count()
    if ranks > 1 and not is_launched():
        return _launch(ranks, options.words)
    if launcher := os.environ.get(_LAUNCHER):
        threading.Thread(target=_end_with, args=[int(launcher)], daemon=True).start()
    from optimus_fx.api.fine_tuning.run import fine_tune

    return fine_tune(options)


def _check(options: argparse.Namespace) -> None:
    """Refuses what needs no rank to be started."""
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise PlanError(f"train needs {', '.join(missing)}. Install optimus-fx with [train].")
    if not options.data.is_file():
        raise DataError(f"{options.data} is no file.")
    if options.images and not options.images.is_dir():
        raise DataError(f"--images names {options.images}, which is no folder.")
    for name in ("lora_alpha", "lora_dropout", "lora_targets", "merge"):
        if getattr(options, name) and not options.lora:
            raise PlanError(f"--{name.replace('_', '-')} needs --lora RANK.")
    if not options.epochs:
        raise PlanError("--epochs must be above 0.")


def _launch(ranks: int, words: list[str]) -> int:
    """Runs the same command on each rank, with torchrun's launcher, on loopback alone."""
    os.environ[_LAUNCHER] = str(os.getpid())
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // ranks, 1)))
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    where: Any = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, ranks, run_id="optimus-fx", max_restarts=0, **where)
    try:
        elastic_launch(config, sys.executable)("-u", "-m", "optimus_fx", *words)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:  # otherwise it has said why
            print(f"optimus-fx: rank {rank} was ended by {failure.signal_name()}.", file=sys.stderr)
        return max(max(own.exitcode for own in error.failures.values()), 1)
    except SignalException as error:
        return 128 + error.sigval
    return 0


def _end_with(launcher: int) -> None:
    """A rank that outlived its killed launcher would go on writing beside the resumed run."""
    while os.getppid() == launcher:
        time.sleep(_POLL_SECONDS)
    os._exit(1)
