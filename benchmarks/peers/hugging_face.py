"""Peers for fine-tuning a Hugging Face model on batches that never repeat."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
import transformers as hf
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import ranks
from benchmarks.harness.contender import Contender, accumulate
from benchmarks.peers.chain import IGNORED
from benchmarks.peers.data_parallel import keep_gathered, shard_layers
from benchmarks.workloads.llava import DEVICE, Batch, make_optimizer


def label_count(microbatch: Batch) -> int:
    labels = microbatch.get("shift_labels", microbatch["labels"][:, 1:])
    return int((labels != IGNORED).sum())


def _losses(
    model: nn.Module, share: Sequence[Batch], labels: float, reshard: bool = False
) -> Iterator[torch.Tensor]:
    """Each is weighted by its part of `labels`. Unless FSDP is to `reshard` after each, only the
    last one's backward reduces gradients."""
    for index, microbatch in enumerate(share, 1):
        inputs = {name: tensor.to(DEVICE) for name, tensor in microbatch.items()}
        if isinstance(model, FSDPModule) and not reshard:
            keep_gathered(model, index == len(share))
        is_early = index < len(share) and isinstance(model, DistributedDataParallel)
        with model.no_sync() if is_early else contextlib.nullcontext():
            yield model(**inputs, use_cache=False).loss * (label_count(microbatch) / labels)


def _run_share(model: nn.Module, shares: list[list[Batch]], reshard: bool = False) -> torch.Tensor:
    # With this divisor, the mean of the ranks' losses is the mean over all label tokens.
    mean = sum(label_count(x) for share in shares for x in share) / len(shares)
    return accumulate(_losses(model, shares[ranks.rank()], mean, reshard))


def fsdp(
    label: str, model: nn.Module, shares: list[list[Batch]], rate: float, reshard: bool
) -> Contender:
    """With `reshard`, its defaults: the least memory. Without, one gather and one sum a step."""
    shard_layers(model, reshard)
    return _contender(label, model, lambda: _run_share(model, shares, reshard), rate)


def ddp(label: str, model: nn.Module, shares: list[list[Batch]], rate: float) -> Contender:
    """`shares` has each rank's microbatches, and is refilled for each step."""
    wrapped = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def kept() -> list[torch.Tensor]:
        return [*model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)]

    optimizer = make_optimizer(model.parameters(), rate)
    return Contender(
        label, lambda: _run_share(wrapped, shares), optimizer, kept, keeps_gradients=True
    )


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


def _distributed(build: Callable[[], hf.PreTrainedModel], **degrees: object) -> hf.PreTrainedModel:
    """transformers applies a model's parallel plans only as it loads weights."""
    from transformers.distributed import DistributedConfig

    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        folder, whole = ranks.gather(folder)[0], build()
        # Its EP reads Qwen3-VL's experts only as the hub's files have them, which is transposed.
        items = whole.state_dict().items()
        state = {name: x.mT.contiguous() if ".experts." in name else x for name, x in items}
        whole.save_pretrained(folder, state_dict=state, save_original_format=False)
        ranks.barrier()
        config = DistributedConfig(**degrees)
        model = type(whole).from_pretrained(folder, distributed_config=config).train()
        ranks.barrier()
    return model


def _contender(label: str, model: nn.Module, run: Callable[[], object], rate: float) -> Contender:
    """A fused step cannot mix plain tensors and the DTensors of several meshes."""
    groups = defaultdict(list)
    for parameter in model.parameters():
        groups[parameter.device_mesh if isinstance(parameter, DTensor) else None].append(parameter)
    optimizer = make_optimizer([{"params": group} for group in groups.values()], rate)
    return Contender(label, run, optimizer, model.parameters)


def on_one_batch(
    label: str,
    build: Callable[[], hf.PreTrainedModel],
    batch: list[Batch],
    rate: float,
    **degrees: object,
) -> Contender:
    """transformers' own TP, or its EP in which all ranks have the same tokens."""
    model = _distributed(build, tp_size=ranks.size(), **degrees)

    def run() -> torch.Tensor:
        return accumulate(_losses(model, batch, sum(map(label_count, batch))))

    return _contender(label, model, run, rate)


def expert_parallel(
    label: str, build: Callable[[], hf.PreTrainedModel], shares: list[list[Batch]], rate: float
) -> Contender:
    """transformers' own EP with all-to-alls, which comes with FSDP2 for the other weights. Those
    are gathered once a step, and their gradients are reduced once."""
    model = _distributed(build, fsdp_size=ranks.size(), ep_size=ranks.size())
    model.set_reshard_after_forward(False)
    return _contender(label, model, lambda: _run_share(model, shares), rate)
