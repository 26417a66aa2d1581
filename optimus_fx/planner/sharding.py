"""FSDP's part in the estimate of a step, for a batch of candidates."""

from collections.abc import Callable
from typing import Any

import torch

from optimus_fx.ir.grid import Grid
from optimus_fx.planner.loads import Columns, Layers, Sketch

Tensor = torch.Tensor
# Whoever asks for FSDP and sets no limit wants the memory. So weights are then kept gathered only
# within this share of what the activations take.
FRUGAL_SHARE = 0.25
_LAYERS_HELD = 2  # whole, with their gradients
_FORWARD_SHARE = 1 / 3  # of the bytes that a microbatch moves


class Sharding:
    """Of the part whose grid and layers `part_of` gives. `Load`s have a row for each stage."""

    def __init__(self, columns: Columns, part_of: Callable[[Sketch], tuple[Grid, Layers]]) -> None:
        def bandwidth(sketch: Sketch) -> float:
            fsdp, llm = part_of(sketch)[0].fsdp, sketch.llm
            span = fsdp * llm.replica_size if fsdp > 1 else llm.tp * llm.cp
            return sketch.links.within(span).bandwidth

        each = columns.each
        self._shards = each(lambda s: part_of(s)[0].shards(s.llm))
        self._expert_shards = each(lambda s: part_of(s)[0].shards(s.llm, s.llm.ep))
        self._bandwidth, self._slowdown = each(bandwidth), each(lambda s: s.links.data.slowdown)
        self._has_copies = each(lambda s: part_of(s)[0].fsdp * s.llm.cp < s.replicas)
        self.is_used = self._shards > 1
        self.layer_bytes = _LAYERS_HELD * each(lambda s: part_of(s)[1].largest_bytes) * self.is_used

    def saved_bytes(self, load: Any) -> Tensor:
        """Returns what the other ranks' shards hold of `load.resident`."""
        dense = (load.resident - load.experts) * (1 - 1 / self._shards)
        return dense + load.experts * (1 - 1 / self._expert_shards)

    def slowed(self, load: Any, streamed: Tensor) -> Any:
        """Returns `load` if each pass gathers this share of the weights, behind its own compute."""
        streamed = streamed * self.is_used
        sent = load.swept * self.saved_bytes(load) / load.resident.clamp(min=1)
        seconds = streamed * sent / self._bandwidth
        forward, backward = _FORWARD_SHARE * seconds, (1 - _FORWARD_SHARE) * seconds
        waits = torch.maximum(backward - load.weight_gradients, load.backward)
        once = torch.maximum(1 - streamed, self._has_copies)
        return load._replace(
            forward=torch.maximum(forward, load.forward) + self._slowdown * forward,
            backward=(waits + self._slowdown * backward) * (load.backward > 0),
            gathered=once * load.gathered,
            reduced=once * load.reduced,
        )
