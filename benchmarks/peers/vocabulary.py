"""An embedding and a cross-entropy for a vocabulary that is cut among the ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from benchmarks.peers.chain import IGNORED, next_tokens


def _locate(tokens: torch.Tensor, share: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's row in this rank's share, or 0 if it has none, and whether it has one."""
    rows = tokens - dist.get_rank() * share
    is_own = (rows >= 0) & (rows < share)
    return rows * is_own, is_own


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context, part):
        context.mark_dirty(part)
        dist.all_reduce(part)
        return part

    @staticmethod
    def backward(context, gradient):
        return gradient


class ShardedEmbedding(nn.Module):
    def __init__(self, own_rows: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(own_rows)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        rows, is_own = _locate(tokens, len(self.weight))
        return _Sum.apply(F.embedding(rows, self.weight) * is_own[..., None])


class _CrossEntropy(torch.autograd.Function):
    """The ranks exchange three numbers a token, and never the logits."""

    @staticmethod
    def forward(context, logits, targets):
        largest = logits.amax(1, keepdim=True)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        shifted = logits - largest
        columns, is_own = _locate(targets[:, None], logits.shape[1])
        picked = shifted.gather(1, columns) * is_own
        powers = shifted.exp_()
        sums = torch.stack([picked, powers.sum(1, keepdim=True)])
        dist.all_reduce(sums)
        picked, total = sums
        counts = targets[:, None] != IGNORED
        weights = counts / counts.sum()
        context.save_for_backward(powers, total, columns, is_own, weights)
        return ((total.log() - picked) * weights).sum()

    @staticmethod
    def backward(context, gradient):
        powers, total, columns, is_own, weights = context.saved_tensors
        weights = weights * gradient
        return powers.mul_(weights / total).scatter_add_(1, columns, -weights * is_own), None


def sharded_causal_loss(own_logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return _CrossEntropy.apply(own_logits.flatten(0, 1).float(), next_tokens(labels))
