"""The state of one row of ranks while a step is simulated."""

import heapq
from collections import deque

from optimus_fx.schedule.filling import Cursor


class LinkClocks:
    """When each of a row's links is free, and how much they slow its kernels until then."""

    __slots__ = ("data", "data_slowdown", "sends", "tensor", "tensor_slowdown")

    def __init__(self, tensor_slowdown: float, data_slowdown: float) -> None:
        self.tensor = self.data = 0.0
        self.sends = [0.0, 0.0]  # the encoders' channel, and the LLM's
        self.tensor_slowdown, self.data_slowdown = tensor_slowdown, data_slowdown

    def kernel_end(self, start: float, seconds: float) -> float:
        end = start + seconds
        if self.tensor > start:
            end += self.tensor_slowdown * min(self.tensor - start, seconds)
        if self.data > start:
            end += self.data_slowdown * min(self.data - start, seconds)
        return end

    def send_end(self, is_llm: bool, now: float, seconds: float) -> float:
        if not seconds:  # the value stays on its ranks
            return now
        self.sends[is_llm] = max(now, self.sends[is_llm]) + seconds
        return self.sends[is_llm]


class RankState:
    def __init__(
        self, llm_order: list[Cursor], links: LinkClocks, free_bytes: float, needed: int
    ) -> None:
        self.llm_order = deque(llm_order)
        # The streams that have their inputs, by deadline.
        self.passes: list[Cursor] = []
        self.encoders: list[Cursor] = []
        self.weights: deque[Cursor] = deque()  # gradients that were put off
        self.issuing: list[Cursor] = []  # their next step is a communication
        self.feeding: list[Cursor] = []  # their next step is short, and starts a collective
        self.links = links
        self.free = self.wake = 0.0
        self.free_bytes = free_bytes  # the bytes that are left for the LLM's activations
        self._free_ahead = free_bytes - needed
        self._taken_ahead: list[tuple[float, int]] = []  # deadlines and bytes

    def may_run_ahead(self, cursor: Cursor) -> bool:
        while self._taken_ahead and self._taken_ahead[0][0] <= self.llm_order[0].deadline:
            self._free_ahead += heapq.heappop(self._taken_ahead)[1]
        return cursor.kept <= max(min(self._free_ahead, self.free_bytes), 0)

    def run_ahead(self, cursor: Cursor) -> None:
        """A forward's bytes count against the room until its turn would have come."""
        if cursor.kept > 0:
            heapq.heappush(self._taken_ahead, (cursor.deadline, cursor.kept))
            self._free_ahead, cursor.kept = self._free_ahead - cursor.kept, 0
