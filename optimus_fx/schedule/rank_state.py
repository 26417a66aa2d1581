"""The state of one pipeline rank while a step is simulated."""

import heapq
from collections import deque

from optimus_fx.cost.hardware import Links
from optimus_fx.schedule.filling import Cursor


class LinkClocks:
    """When each of a pipeline rank's links is free, and how much it slows kernels until then."""

    __slots__ = ("data", "data_slowdown", "sends", "tensor", "tensor_slowdown")

    def __init__(self, links: Links) -> None:
        self.tensor = self.data = 0.0
        self.sends = [0.0, 0.0]  # the encoders' channel, and the LLM's
        self.tensor_slowdown, self.data_slowdown = links.tensor.slowdown, links.data.slowdown

    def kernel_end(self, start: float, seconds: float) -> float:
        end = start + seconds
        if self.tensor > start:
            end += self.tensor_slowdown * min(self.tensor - start, seconds)
        if self.data > start:
            end += self.data_slowdown * min(self.data - start, seconds)
        return end

    def send(self, is_llm: bool, now: float, seconds: float) -> float:
        """Queues a send on its channel, and returns when it ends."""
        if not seconds:  # the value stays on its ranks
            return now
        self.sends[is_llm] = max(now, self.sends[is_llm]) + seconds
        return self.sends[is_llm]


class RankState:
    def __init__(self, llm_order: list[Cursor], links: Links, budget: float, needed: int) -> None:
        self.llm_order = deque(llm_order)  # the LLM's unfinished passes, in pipeline order
        # The passes that have their inputs, by deadline.
        self.llm_passes: list[Cursor] = []
        self.encoder_passes: list[Cursor] = []
        self.deferred: deque[Cursor] = deque()  # weight gradients
        self.issuing: list[Cursor] = []  # whose next instruction is a communication
        self.feeding: list[Cursor] = []  # whose next is a short kernel before a collective
        self.links = LinkClocks(links)
        self.free_at = self.wake_at = 0.0
        self.free_bytes = budget  # for the LLM's activations
        self._free_ahead = budget - needed  # for passes that run before their turn
        self._taken_ahead: list[tuple[float, int]] = []  # deadlines and bytes

    def may_run_ahead(self, cursor: Cursor) -> bool:
        """Frees the bytes of passes whose turn has come, and says whether this one now fits."""
        while self._taken_ahead and self._taken_ahead[0][0] <= self.llm_order[0].deadline:
            self._free_ahead += heapq.heappop(self._taken_ahead)[1]
        return cursor.kept <= max(min(self._free_ahead, self.free_bytes), 0)

    def run_ahead(self, cursor: Cursor) -> None:
        """Counts a forward's bytes against the budget until its turn would have come."""
        if cursor.kept > 0:
            heapq.heappush(self._taken_ahead, (cursor.deadline, cursor.kept))
            self._free_ahead, cursor.kept = self._free_ahead - cursor.kept, 0
