"""Peers that give each rank whole microbatches, and so take any model: eager, DDP and FSDP2."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import ranks
from benchmarks.harness.contender import Contender, accumulate
from benchmarks.peers.chain import IGNORED
from benchmarks.workloads.llava import DEVICE, Batch, Workload, make_optimizer

warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 needs it
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is changed


def own_share(microbatches: list[Batch]) -> list[Batch]:
    """Deals them back and forth from the largest, so that the ranks' work is even."""
    by_size = sorted(microbatches, key=lambda one: -sum(own.numel() for own in one.values()))
    turns = ranks.rank(), 2 * ranks.size() - 1 - ranks.rank()
    return [one for index, one in enumerate(by_size) if index % (2 * ranks.size()) in turns]


def _weighted_share(microbatches: list[Batch]) -> list[tuple[Batch, float]]:
    """With these weights, the mean of the ranks' losses is the mean over all label tokens."""

    def labels(microbatch: Batch) -> int:
        return int((microbatch["labels"][:, 1:] != IGNORED).sum())

    mean = sum(map(labels, microbatches)) / ranks.size()
    return [(one, labels(one) / mean) for one in own_share(microbatches)]


def eager(workload: Workload) -> Contender:
    """The ranks exchange nothing, so on several this is a floor, and no way to train."""
    model, share = workload.model(), _weighted_share(workload.microbatches)
    return Contender(
        "Eager" if ranks.size() == 1 else "Floor: eager, no communication",
        lambda: accumulate(model(**one).loss * weight for one, weight in share),
        make_optimizer(model.parameters(), workload.learning_rate),
        model.parameters,
    )


def ddp(workload: Workload) -> Contender:
    """Gradients accumulate in the buckets, which are reduced during the last backward."""
    model, share = workload.model(), _weighted_share(workload.microbatches)
    # Freezing the weights that the loss does not use spares DDP a search for them at every step.
    model(**share[0][0]).loss.backward()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.grad is not None)
    model.zero_grad()
    wrapped = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def losses() -> Iterator[torch.Tensor]:
        for index, (one, weight) in enumerate(share, 1):
            with contextlib.nullcontext() if index == len(share) else wrapped.no_sync():
                yield wrapped(**one).loss * weight

    def kept() -> list[torch.Tensor]:
        buckets = [own.grad for own in model.parameters() if own.grad is not None]
        return [*model.parameters(), *buckets]

    optimizer = make_optimizer(model.parameters(), workload.learning_rate)
    return Contender("DDP", lambda: accumulate(losses()), optimizer, kept, keeps_gradients=True)


def shard_layers(model: nn.Module, reshard: bool) -> None:
    mesh = init_device_mesh(DEVICE.type, (ranks.size(),))
    layers = [layer for own in model.modules() if isinstance(own, nn.ModuleList) for layer in own]
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)


def keep_gathered(model: FSDPModule, is_last: bool) -> None:
    """Only a step's last microbatch then reduces the gradients and frees the weights."""
    model.set_requires_gradient_sync(is_last)
    model.set_reshard_after_backward(is_last)
    model.set_is_last_backward(is_last)


def fsdp(workload: Workload, reshard: bool) -> Contender:
    """With `reshard`, its defaults: the least memory. Without, one gather and one sum a step."""
    model, share = workload.model(), _weighted_share(workload.microbatches)
    shard_layers(model, reshard)

    def losses() -> Iterator[torch.Tensor]:
        for index, (one, weight) in enumerate(share, 1):
            if not reshard:
                keep_gathered(model, index == len(share))
            yield model(**one).loss * weight

    return Contender(
        "FSDP2, resharding" if reshard else "FSDP2, gathering once a step",
        lambda: accumulate(losses()),
        make_optimizer(model.parameters(), workload.learning_rate),
        model.parameters,
    )
