"""The communication nodes of a rank's graph, and what they need from the runtime.

Ranks are world ranks. A `start` returns at once; `wait` returns the result.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch.fx.node import has_side_effect

from optimus_fx.capture.context import GATHER_RANKS, SCATTER_RANKS
from optimus_fx.ir.grid import Collective

Tensor = torch.Tensor
Ranks = tuple[int, ...]
Pending = Callable[[], Tensor]


class Route(NamedTuple):
    """Where the rows of one call of the experts go. All but `counts` is on the host."""

    counts: Tensor  # the rows that each rank sends to each expert here
    sends: list[int]  # by rank
    receives: list[int]
    rows: int  # that this rank has; it sends all or, for a padding microbatch, none


PendingRoute = Callable[[], Route]


class Transport(Protocol):
    def all_reduce(self, tensor: Tensor, ranks: Ranks) -> Pending:
        """Sums in place."""

    def gather_shards(self, shard: Tensor, ranks: Ranks) -> Pending:
        """Stacks the shards of the `ranks` of a TP or CP group."""

    def scatter_sum(self, stacked: Tensor, ranks: Ranks) -> Pending:
        """Gives the i-th of those `ranks` the sum of `stacked[i]`."""

    def all_gather(self, flat: Tensor, ranks: Ranks) -> Pending:
        """Fills `flat` in place, from the equal piece that each rank holds."""

    def reduce_scatter(self, flat: Tensor, ranks: Ranks) -> Pending:
        """Gives each rank its piece of the sum."""

    def unshard(self, shard: Tensor, sharers: Ranks, copies: Ranks) -> Pending:
        """Joins the `sharers`' shards in a new tensor. First, the `copies` of this one fill it."""

    def reshard(self, flat: Tensor, sharers: Ranks, copies: Ranks) -> Pending:
        """Gives this rank its shard of the `sharers`' sum, reduced in turn among any `copies`."""

    def exchange_counts(self, counts: Tensor, is_padding: bool, ranks: Ranks) -> PendingRoute:
        """Tells the `ranks` that share experts how many rows each of theirs will get."""

    def dispatch(self, rows: Tensor, route: Route, ranks: Ranks) -> Pending:
        """Sends rows that are sorted by expert. Those that arrive are sorted by sender."""

    def combine(self, rows: Tensor, route: Route, ranks: Ranks) -> Pending:
        """Sends rows back the way that `dispatch` brought them."""

    def send(self, tensor: Tensor, to: int, channel: str) -> Pending: ...

    def receive(
        self, sizes: Sequence[int], dtype: torch.dtype, sender: int, channel: str
    ) -> Pending: ...


def all_reduce(partial: Tensor) -> Tensor:
    """Marks a sum over tensor-parallel ranks. Interleaving makes it a start and a wait."""
    raise TypeError("all_reduce marks a place in a graph, and cannot be called")


def all_gather(shard: Tensor) -> Tensor:
    """Marks a `Transport.gather_shards`."""
    raise TypeError("all_gather marks a place in a graph, and cannot be called")


def reduce_scatter(stacked: Tensor) -> Tensor:
    """Marks a `Transport.scatter_sum`."""
    raise TypeError("reduce_scatter marks a place in a graph, and cannot be called")


def exchange_counts(counts: Tensor) -> Route:
    """Marks a `Transport.exchange_counts`."""
    raise TypeError("exchange_counts marks a place in a graph, and cannot be called")


def dispatch(rows: Tensor, route: Route) -> Tensor:
    """Marks a `Transport.dispatch`."""
    raise TypeError("dispatch marks a place in a graph, and cannot be called")


def combine(rows: Tensor, route: Route) -> Tensor:
    """Marks a `Transport.combine`."""
    raise TypeError("combine marks a place in a graph, and cannot be called")


COLLECTIVES: dict[object, Collective] = {
    all_reduce: "all-reduce",
    all_gather: "tp-all-gather",
    reduce_scatter: "tp-reduce-scatter",
    GATHER_RANKS: "cp-all-gather",
    SCATTER_RANKS: "cp-reduce-scatter",
    exchange_counts: "ep-counts",
    dispatch: "ep-dispatch",
    combine: "ep-combine",
}


@has_side_effect
def start_all_reduce(transport: Transport, tensor: Tensor, ranks: Ranks) -> Pending:
    return transport.all_reduce(tensor.contiguous(), ranks)


@has_side_effect
def start_gather_shards(transport: Transport, shard: Tensor, ranks: Ranks) -> Pending:
    return transport.gather_shards(shard.contiguous(), ranks)


@has_side_effect
def start_scatter_sum(transport: Transport, stacked: Tensor, ranks: Ranks) -> Pending:
    return transport.scatter_sum(stacked.contiguous(), ranks)


@has_side_effect
def start_counts(
    transport: Transport, counts: Tensor, is_padding: bool, ranks: Ranks
) -> PendingRoute:
    return transport.exchange_counts(counts, is_padding, ranks)


@has_side_effect
def start_dispatch(transport: Transport, rows: Tensor, route: Route, ranks: Ranks) -> Pending:
    return transport.dispatch(rows, route, ranks)


@has_side_effect
def start_combine(transport: Transport, rows: Tensor, route: Route, ranks: Ranks) -> Pending:
    return transport.combine(rows, route, ranks)


@has_side_effect
def start_all_gather(transport: Transport, flat: Tensor, ranks: Ranks) -> Pending:
    return transport.all_gather(flat, ranks)


@has_side_effect
def start_reduce_scatter(transport: Transport, flat: Tensor, ranks: Ranks) -> Pending:
    return transport.reduce_scatter(flat, ranks)


@has_side_effect
def start_unshard(transport: Transport, shard: Tensor, sharers: Ranks, copies: Ranks) -> Pending:
    return transport.unshard(shard, sharers, copies)


@has_side_effect
def start_reshard(transport: Transport, flat: Tensor, sharers: Ranks, copies: Ranks) -> Pending:
    return transport.reshard(flat, sharers, copies)


@has_side_effect
def start_send(transport: Transport, tensor: Tensor, to: int, channel: str) -> Pending:
    return transport.send(tensor.contiguous(), to, channel)


@has_side_effect
def start_receive(
    transport: Transport, sizes: Sequence[int], dtype: torch.dtype, sender: int, channel: str
) -> Pending:
    return transport.receive(sizes, dtype, sender, channel)


@has_side_effect
def wait(pending: Pending) -> Tensor:
    return pending()
