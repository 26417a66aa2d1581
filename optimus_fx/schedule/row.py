"""The state of one row of ranks while a step is simulated."""

import heapq
from collections import deque

from optimus_fx.schedule.filling import Stream


class RowLinks:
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


class Row:
    def __init__(self, backbone: list[Stream], links: RowLinks, room: float, needed: int) -> None:
        self.backbone = deque(backbone)
        # The streams that have their inputs, by deadline.
        self.passes: list[Stream] = []
        self.encoders: list[Stream] = []
        self.weights: deque[Stream] = deque()  # gradients that were put off
        self.issuing: list[Stream] = []  # their next step is a communication
        self.feeding: list[Stream] = []  # their next step is short, and starts a collective
        self.links = links
        self.free = self.wake = 0.0
        self.room = room  # the bytes that are left for the LLM's activations
        self._room_ahead = room - needed
        self._taken_ahead: list[tuple[float, int]] = []  # deadlines and bytes

    def may_run_ahead(self, stream: Stream) -> bool:
        while self._taken_ahead and self._taken_ahead[0][0] <= self.backbone[0].due:
            self._room_ahead += heapq.heappop(self._taken_ahead)[1]
        return stream.kept <= max(min(self._room_ahead, self.room), 0)

    def run_ahead(self, stream: Stream) -> None:
        """A forward's bytes count against the room until its turn would have come."""
        if stream.kept > 0:
            heapq.heappush(self._taken_ahead, (stream.due, stream.kept))
            self._room_ahead, stream.kept = self._room_ahead - stream.kept, 0
