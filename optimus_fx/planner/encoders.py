"""An encoder's part in the estimate of a step, for a batch of candidates."""

import torch

from optimus_fx.ir.grid import MAX_BUCKETS
from optimus_fx.planner.loads import Columns
from optimus_fx.planner.sharding import Sharding

Tensor = torch.Tensor


class Encoder:
    """Each candidate's `index`th encoder. Times are per microbatch group, with equal stages.
    Under FSDP each pass gathers the share `streamed` of its weights."""

    def __init__(self, columns: Columns, index: int, streamed: Tensor) -> None:
        each, encoders = columns.each, [sketch.encoders[index] for sketch in columns.sketches]
        tables = [layers.stages(grid.pp) for grid, layers in encoders]
        sharding = Sharding(columns, lambda sketch: sketch.encoders[index])
        whole = sharding.slowed(columns.loads([table.sum(0) for table in tables]), streamed)
        largest = sharding.slowed(columns.loads([table.amax(0) for table in tables]), streamed)
        stages = each(lambda s: s.encoders[index][0].pp)
        self.copies = each(lambda s: s.encoders[index][0].copies_per_tp_group(s.llm))
        self.pipelines = each(lambda s: s.llm.pp) / stages
        self.stage_of_pp_rank = columns.count_to(columns.sketches[0].llm.pp) % stages

        holders = each(lambda s: s.replicas) * self.copies * self.pipelines
        self.fixed_bytes, self.kept = largest.resident + largest.optimizer / holders, largest.kept
        self.fixed_bytes += sharding.layer_bytes - sharding.saved_bytes(largest)
        self.keepable_bytes = largest.resident * sharding.is_used
        self.gather = largest.gathered * columns.ring_seconds(holders)
        self.reduction = largest.reduced * columns.ring_seconds(holders)

        hops = (stages - 1) * columns.send_seconds(lambda s: s.encoders[index][1].output_bytes)
        features = columns.send_seconds(lambda s: s.encoders[index][1].feature_bytes)
        self.handover = features * self.copies  # each copy sends to all the LLM's ranks
        backward = whole.backward + whole.weight_gradients
        self.forward = whole.forward + whole.forward_link + hops
        self.backward = (backward + whole.backward_waits + hops) * (backward > 0)
        self.handback = features * (backward > 0)  # the features' gradient
        self.stage_forward, self.stage_backward = self.forward / stages, self.backward / stages
        # The seconds on each of its pipeline ranks, if its collectives are hidden.
        self.forward_work = (whole.forward + columns.price * whole.forward_link) / stages
        self.backward_work = (backward + columns.price * whole.backward_link) / stages
        self.link = (whole.forward_link + whole.backward_link) / stages

    def most_groups(self, microbatches: Tensor) -> Tensor:
        """Returns how many groups the encoder's busiest pipeline takes of `microbatches`."""
        return (microbatches / self.copies / self.pipelines).ceil()

    def mean_groups(self, microbatches: Tensor) -> Tensor:
        """Returns how many groups a pipeline takes of `microbatches`, on average."""
        return (microbatches / self.copies).ceil() / self.pipelines

    def first_start(self) -> Tensor:
        """Returns when the encoder's first forward can start on each pipeline rank."""
        return self.gather / MAX_BUCKETS + self.stage_of_pp_rank * self.stage_forward

    def features(self, count: int) -> Tensor:
        """Returns when each microbatch's features reach the LLM, if the encoder never waits."""
        taken = torch.arange(1, count + 1, device=self.copies.device)[:, None]
        first = exposed_seconds(self.gather, self.stage_forward, MAX_BUCKETS) + self.forward
        handover = self.handover * self.copies.clamp(max=count)
        return first + (self.most_groups(taken) - 1) * self.stage_forward + handover


def exposed_seconds(sync: Tensor, compute: Tensor, buckets: Tensor | int) -> Tensor:
    """Returns the seconds of a gather or reduction that compute cannot hide: a bucket at least."""
    return torch.maximum(sync / buckets, sync - compute)
