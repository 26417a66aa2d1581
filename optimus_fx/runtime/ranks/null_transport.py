"""A transport that communicates nothing.

On a GPU, a kernel's first launch loads it, and that load can block behind a receive that is still
waiting for its send. So a new graph first runs once on this transport.
"""

from collections.abc import Sequence

import torch

from optimus_fx.passes.communication import Pending, Ranks
from optimus_fx.runtime.ranks.experts import ExpertExchanges


class NullTransport(ExpertExchanges):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def all_reduce(self, tensor: torch.Tensor, ranks: Ranks) -> Pending:
        return lambda: tensor

    all_gather = reduce_scatter = all_reduce

    def unshard(self, shard: torch.Tensor, sharers: Ranks, copies: Ranks) -> Pending:
        return lambda: shard.repeat(len(sharers))

    def reshard(self, flat: torch.Tensor, sharers: Ranks, copies: Ranks) -> Pending:
        return lambda: flat.chunk(len(sharers))[0]

    def gather_shards(self, shard: torch.Tensor, ranks: Ranks) -> Pending:
        return lambda: torch.stack([shard] * len(ranks))

    def scatter_sum(self, stacked: torch.Tensor, ranks: Ranks) -> Pending:
        return lambda: stacked[0]

    def swap_rows(
        self,
        rows: torch.Tensor,
        sends: list[int],
        out: torch.Tensor,
        receives: list[int],
        ranks: Ranks,
    ) -> Pending:
        return lambda: out.copy_(rows)

    def send(self, tensor: torch.Tensor, to: int, channel: str) -> Pending:
        return lambda: tensor

    def receive(
        self, sizes: Sequence[int], dtype: torch.dtype, sender: int, channel: str
    ) -> Pending:
        return lambda: torch.zeros(sizes, dtype=dtype, device=self._device)
