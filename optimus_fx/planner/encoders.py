"""An encoder's part in the estimate of a step, for a batch of candidates."""

import torch

from optimus_fx.ir.grid import MAX_BUCKETS
from optimus_fx.planner.loads import Columns

Tensor = torch.Tensor


class Encoder:
    """The `index`th of each candidate. Times are a gang's, and its stages are taken to be alike."""

    def __init__(self, columns: Columns, index: int) -> None:
        each, own = columns.each, [one.encoders[index] for one in columns.sketches]
        tables = [layers.stages(grid.pp) for grid, layers in own]
        whole = columns.loads([table.sum(0) for table in tables])
        largest = columns.loads([table.amax(0) for table in tables])
        stages = each(lambda one: one.encoders[index][0].pp)
        self.copies = each(lambda one: one.encoders[index][0].copies_per_tp_group(one.llm))
        self.pipelines = each(lambda one: one.llm.pp) / stages
        self.stage_of_pp_rank = columns.count_to(columns.sketches[0].llm.pp) % stages

        holders = each(lambda one: one.replicas) * self.copies * self.pipelines
        self.fixed_bytes, self.kept = largest.resident + largest.optimizer / holders, largest.kept
        self.gather = largest.gathered * columns.ring_seconds(holders)
        self.reduction = largest.reduced * columns.ring_seconds(holders)

        hops = (stages - 1) * columns.send_seconds(lambda one: one.encoders[index][1].output_bytes)
        features = columns.send_seconds(lambda one: one.encoders[index][1].feature_bytes)
        self.handover = features * self.copies  # each lane sends to all the LLM's ranks
        backward = whole.backward + whole.weight_gradients
        self.forward = whole.forward + whole.forward_link + hops
        self.backward = (backward + whole.backward_waits + hops) * (backward > 0)
        self.stage_forward, self.stage_backward = self.forward / stages, self.backward / stages
        # On each of its rows, with its collectives hidden.
        self.forward_work = (whole.forward + columns.price * whole.forward_link) / stages
        self.backward_work = (backward + columns.price * whole.backward_link) / stages
        self.link = (whole.forward_link + whole.backward_link) / stages

    def turns(self, microbatches: Tensor) -> Tensor:
        """The gangs that the busiest pipeline takes of so many."""
        return (microbatches / self.copies / self.pipelines).ceil()

    def share(self, microbatches: Tensor) -> Tensor:
        """Those that the mean pipeline takes."""
        return (microbatches / self.copies).ceil() / self.pipelines

    def first_start(self) -> Tensor:
        """On each row."""
        return self.gather / MAX_BUCKETS + self.stage_of_pp_rank * self.stage_forward

    def features(self, count: int) -> Tensor:
        """When each microbatch's have reached the LLM, if the encoder runs ahead unhindered."""
        taken = torch.arange(1, count + 1, device=self.copies.device)[:, None]
        first = past_overlap(self.gather, self.stage_forward, MAX_BUCKETS) + self.forward
        handover = self.handover * self.copies.clamp(max=count)
        return first + (self.turns(taken) - 1) * self.stage_forward + handover


def past_overlap(sync: Tensor, compute: Tensor, buckets: Tensor | int) -> Tensor:
    """What a stage's compute leaves of its gather or reduction: one bucket at least."""
    return torch.maximum(sync / buckets, sync - compute)
