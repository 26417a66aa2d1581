"""The exchanges among ranks that share experts, on top of one all-to-all of rows."""

import functools

import torch

from optimus_fx.passes.communication import Pending, PendingRoute, Ranks, Route

Tensor = torch.Tensor


class ExpertExchanges:
    def swap_rows(
        self, rows: Tensor, sends: list[int], out: Tensor, receives: list[int], ranks: Ranks
    ) -> Pending:
        """Sends each rank its run of `rows`, and fills `out` with theirs."""
        raise NotImplementedError

    def exchange_counts(self, counts: Tensor, is_padding: bool, ranks: Ranks) -> PendingRoute:
        """On a GPU, the counts reach the host on a stream of their own. So the host waits for them
        alone, and the kernels that it has launched since then keep the GPU busy."""
        own, ones = counts.view(len(ranks), -1), [1] * len(ranks)
        offered = torch.zeros_like(own) if is_padding else own
        arrive = self.swap_rows(offered, ones, received := torch.empty_like(own), ones, ranks)

        def route(totals: Tensor) -> Route:
            sends, receives = totals.tolist()
            return Route(received, [0] * len(ranks) if is_padding else sends, receives, sum(sends))

        if not counts.is_cuda:
            return lambda: route(torch.stack([own, arrive()]).sum(2))
        stream = _side_stream(counts.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            on_host = torch.stack([own, arrive()]).sum(2).to("cpu", non_blocking=True)
            copied = stream.record_event()

        def wait(_: object = (own, arrive)) -> Route:  # the side stream may still read these
            copied.synchronize()
            return route(on_host)

        return wait

    def dispatch(self, rows: Tensor, route: Route, ranks: Ranks) -> Pending:
        out = rows.new_empty(sum(route.receives), rows.shape[1])
        return self.swap_rows(rows[: sum(route.sends)], route.sends, out, route.receives, ranks)

    def combine(self, rows: Tensor, route: Route, ranks: Ranks) -> Pending:
        """A padding microbatch gets zeros for the rows that it did not send."""
        out = rows.new_empty(route.rows, rows.shape[1])
        out[(sent := sum(route.sends)) :] = 0
        arrive = self.swap_rows(rows, route.receives, out[:sent], route.sends, ranks)
        return lambda: (arrive(), out)[1]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
