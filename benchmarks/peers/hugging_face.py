"""Peers for fine-tuning a Hugging Face model on batches that never repeat."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
import transformers as hf
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import ranks
from benchmarks.harness.contender import Contender, accumulate
from benchmarks.peers.chain import IGNORED
from benchmarks.workloads.llava import DEVICE, Batch, make_optimizer

warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 needs it


def label_count(microbatch: Batch) -> int:
    labels = microbatch.get("shift_labels", microbatch["labels"][:, 1:])
    return int((labels != IGNORED).sum())


def _losses(model: nn.Module, share: Sequence[Batch], labels: float) -> Iterator[torch.Tensor]:
    """Each is weighted by its part of `labels`. DDP reduces only in the last one's backward."""
    for index, microbatch in enumerate(share, 1):
        inputs = {name: tensor.to(DEVICE) for name, tensor in microbatch.items()}
        is_early = index < len(share) and isinstance(model, DistributedDataParallel)
        with model.no_sync() if is_early else contextlib.nullcontext():
            yield model(**inputs, use_cache=False).loss * (label_count(microbatch) / labels)


def ddp(label: str, model: nn.Module, shares: list[list[Batch]], rate: float) -> Contender:
    """`shares` has each rank's microbatches, and is refilled for each step."""
    wrapped = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def run() -> torch.Tensor:
        # With this divisor, the mean of the ranks' losses is the mean over all label tokens.
        mean = sum(label_count(x) for share in shares for x in share) / len(shares)
        return accumulate(_losses(wrapped, shares[ranks.rank()], mean))

    def kept() -> list[torch.Tensor]:
        return [*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)]

    optimizer = make_optimizer(model.parameters(), rate)
    return Contender(label, run, optimizer, kept, keeps_gradients=True)


def dealt_by_hand(samples: Sequence[Batch]) -> list[list[Batch]]:
    """What a careful user does for DDP. Each sample runs alone, so with no padding, and has logits
    only where it has labels. The longest goes first, to the rank with the fewest tokens so far."""
    shares: list[list[Batch]] = [[] for _ in range(ranks.size())]
    for sample in sorted(samples, key=lambda sample: -sample["input_ids"].numel()):
        kept = (sample["labels"][0, 1:] != IGNORED).nonzero()[:, 0]
        tuned = {"logits_to_keep": kept, "shift_labels": sample["labels"][:, kept + 1]}
        share = min(shares, key=lambda share: sum(x["input_ids"].numel() for x in share))
        share.append(sample | tuned)
    return shares


def tensor_parallel(
    label: str, build: Callable[[], hf.PreTrainedModel], batch: list[Batch], rate: float
) -> Contender:
    """transformers' own, with the model's `tp_plan`, which it applies only as it loads weights."""
    from transformers.distributed import DistributedConfig

    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        folder, whole = ranks.gather(folder)[0], build()
        whole.save_pretrained(folder)
        ranks.barrier()
        config = DistributedConfig(tp_size=ranks.size())
        model = type(whole).from_pretrained(folder, distributed_config=config).train()
        ranks.barrier()
    # A fused step cannot mix DTensors with plain tensors.
    groups = [
        {"params": [p for p in model.parameters() if isinstance(p, DTensor) == is_sharded]}
        for is_sharded in (True, False)
    ]
    return Contender(
        label,
        lambda: accumulate(_losses(model, batch, sum(map(label_count, batch)))),
        make_optimizer([group for group in groups if group["params"]], rate),
        model.parameters,
    )
