"""Simulates thousands of candidates at once, as tensor operations on any device.

It works on whole passes. Candidates whose pipelines have one shape share a dependency graph, so a
wave of passes is timed for all of them in a few operations. Batching whole simulations like this is
the idea of Multiverse (NSDI 2025). Tensors here have a column for each candidate.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from optimus_fx.ir.grid import MAX_BUCKETS
from optimus_fx.planner import waves
from optimus_fx.planner.encoders import Encoder, exposed_seconds
from optimus_fx.planner.loads import Columns, Sketch
from optimus_fx.planner.sharding import FRUGAL_SHARE, Sharding
from optimus_fx.schedule.pipeline import Pipeline
from optimus_fx.schedule.search import USUAL_BUDGET, Request

Tensor = torch.Tensor

# A pipeline is steady after two rounds, so a third gives the time of every further one.
_ROUNDS = 3

# What whole passes cannot show, as shares of a pass's TP bubbles. Both are fitted to the scheduler.
_FILLED_BY_WHOLE_KERNELS = 0.6
_OVERSHOOT = 0.05


class Estimate(NamedTuple):
    seconds: float
    least_bytes: float  # on the fullest rank, with no memory spent on filling


def estimate(
    sketches: Sequence[Sketch],
    request: Request,
    device: torch.device | None = None,
    advance: Callable[[int], object] = bool,
) -> list[Estimate]:
    """Returns each sketch's estimate, and calls `advance` with the size of each finished batch."""
    alike = defaultdict(list)
    for index, sketch in enumerate(sketches):
        llm = sketch.llm
        alike[llm.pp, llm.chunks, min(sketch.microbatches, _ROUNDS * llm.pp)].append(index)
    estimates: dict[int, Estimate] = {}
    for (pp, chunks, simulated), indices in sorted(alike.items()):
        warms_up_longer = chunks > 1 or request.defers_weight_gradients
        pipeline = Pipeline(pp, chunks, simulated, extra_warm_up=(pp - 1) * warms_up_longer)
        batch = _Batch(Columns([sketches[index] for index in indices], device), pipeline, request)
        results = torch.stack([batch.seconds(), batch.least_bytes], 1).tolist()
        estimates.update(zip(indices, map(Estimate._make, results), strict=True))
        advance(len(indices))
    return [estimates[index] for index in range(len(sketches))]


class _Batch:
    """Candidates whose pipelines have the same shape, estimated together."""

    def __init__(self, columns: Columns, pipeline: Pipeline, request: Request) -> None:
        self._columns, self._pipeline, self._request = columns, pipeline, request
        each, stages = columns.each, pipeline.pp * pipeline.chunks
        tables = [s.layers.stages(pipeline.pp, pipeline.chunks) for s in columns.sketches]
        self._stage = columns.loads(tables)
        self._gradient_bytes = self._by_pp_rank(self._stage.reduced).amax(0)
        self._count = each(lambda s: s.microbatches)
        self._buckets = each(lambda s: min(max(s.layers.count // stages, 1), MAX_BUCKETS))
        self._send = columns.send_seconds(lambda s: s.layers.output_bytes) * (pipeline.pp > 1)
        replicas = each(lambda s: s.replicas)
        sharding = Sharding(columns, lambda sketch: (sketch.llm, sketch.layers))
        self._encoders = self._encoders_at(torch.ones_like(replicas))
        self._is_apart = request.fill in ("none", "coarse")
        self._overlaps_nothing = request.fill == "none" and bool(self._encoders)

        lean = self._held_bytes(replace(pipeline, extra_warm_up=0))
        resident = self._stage.resident - sharding.saved_bytes(self._stage)
        fixed = self._by_pp_rank(resident + self._stage.optimizer / replicas) + sharding.layer_bytes
        in_flight = self._count if self._is_apart else self._count.clamp(max=pipeline.depth)
        encoders = self._total(lambda e: e.fixed_bytes + e.most_groups(in_flight) * e.kept)
        self.least_bytes = (fixed + lean).amax(0) + encoders
        self._held = self._held_bytes(pipeline)
        spare_bytes = (request.memory_limit or torch.inf) - self.least_bytes
        self._budget = torch.minimum(lean.amax(0) + spare_bytes, USUAL_BUDGET * self._held.amax(0))

        keepable = self._by_pp_rank(self._stage.resident).amax(0) * sharding.is_used
        keepable = keepable + self._total(lambda e: e.keepable_bytes)
        if keepable.any():
            frugal = torch.minimum(spare_bytes, FRUGAL_SHARE * self._budget)
            spent = torch.where(each(lambda s: s.is_frugal) > 0, frugal, spare_bytes)
            streamed = 1 - (spent / keepable.clamp(min=1)).clamp(0, 1)
            self._encoders = self._encoders_at(streamed)
            self._stage = sharding.slowed(self._stage, streamed)
        self._gather = self._stage.gathered * columns.ring_seconds(replicas)
        self._reduction = self._stage.reduced * columns.ring_seconds(replicas)

    def _encoders_at(self, streamed: Tensor) -> list[Encoder]:
        count = len(self._columns.sketches[0].encoders)
        return [Encoder(self._columns, index, streamed) for index in range(count)]

    def seconds(self) -> Tensor:
        """Returns each candidate's step time. Rounds after the first `_ROUNDS` are extrapolated."""
        pipeline, pp = self._pipeline, self._pipeline.pp
        seconds = self._step_seconds(pipeline)
        further = self._count - pipeline.microbatches
        if further.any():
            shorter = replace(pipeline, microbatches=(_ROUNDS - 1) * pp)
            per_round = seconds - self._step_seconds(shorter)
            seconds = seconds + further * torch.maximum(per_round / pp, self._least_pace())
        data_link = self._by_pp_rank(self._gather + self._reduction).amax(0)
        data_link = data_link + self._total(lambda e: e.gather + e.reduction)
        each = self._columns.each
        seconds = seconds + each(lambda s: s.update_pace) * self._gradient_bytes
        return seconds + each(lambda s: s.links.data.slowdown) * data_link

    def _by_chunk(self, by_stage: Tensor) -> Tensor:
        return by_stage.unflatten(0, (self._pipeline.chunks, self._pipeline.pp))

    def _by_pp_rank(self, by_stage: Tensor) -> Tensor:
        return self._by_chunk(by_stage).sum(0)

    def _total(self, read: Callable[[Encoder], Tensor]) -> Tensor:
        """Sums a quantity over the encoders."""
        return sum(map(read, self._encoders), torch.zeros_like(self._count))

    def _held_bytes(self, pipeline: Pipeline) -> Tensor:
        """Returns the peak of each pipeline rank's LLM activations."""
        passes = self._count.new_tensor([pipeline.warm_up(i) + 1 for i in range(pipeline.pp)])
        microbatches = torch.minimum(passes[:, None] / pipeline.chunks, self._count)
        growth = self._columns.each(lambda s: s.layers.growth)
        return microbatches * self._by_pp_rank(self._stage.kept) + growth

    def _least_pace(self) -> Tensor:
        """Returns the least seconds per microbatch that the busiest rank or link allows."""
        stage = self._stage
        link = self._by_pp_rank(stage.forward_link + stage.backward_link)
        llm = self._by_pp_rank(stage.forward + stage.backward + stage.weight_gradients)
        llm = llm + self._columns.price * link
        work = self._total(lambda e: (e.forward_work + e.backward_work) / e.copies / e.pipelines)
        links = link.amax(0) + self._total(lambda e: e.link / e.copies / e.pipelines)
        return torch.stack([llm.amax(0), llm.mean(0) + work, links]).amax(0)

    def _step_seconds(self, pipeline: Pipeline) -> Tensor:
        """Returns the time of a step that has the microbatches of `pipeline`."""
        # The first round's encoder forwards come first, and the last round's backwards last.
        # The rest of the encoders' work comes due pass by pass.
        count = torch.full_like(self._count, pipeline.microbatches)
        ends = count if self._is_apart else count.clamp(max=pipeline.pp)
        opening = self._total(lambda e: e.mean_groups(ends) * e.forward_work)
        closing = self._total(lambda e: e.mean_groups(ends) * e.backward_work)
        between = self._total(lambda e: e.mean_groups(count) * (e.forward_work + e.backward_work))
        between = between - opening - closing

        features = self._total(lambda e: e.features(pipeline.microbatches))
        features = features.expand(pipeline.microbatches, -1)
        if self._overlaps_nothing:
            gathers = self._total(lambda e: e.gather) + self._by_pp_rank(self._gather).amax(0)
            features = features[-1].expand_as(features) + gathers
        allowance = between * pipeline.pp / count + opening / 2
        if self._is_apart:
            opening = self._total(lambda e: e.mean_groups(count) * e.stage_forward)
            allowance = torch.zeros_like(opening)
        if self._request.defers_weight_gradients:
            owed = self._by_pp_rank(self._stage.owed).clamp(min=1)
            pace = self._by_pp_rank(self._stage.weight_gradients) / owed
            allowance = allowance + (self._budget - self._held).clamp(min=0) * pace
        backlog = opening + self._total(Encoder.first_start)
        times = self._pass_times(between / (2 * pipeline.chunks * count))
        by_pp_rank = (tensor.expand(pipeline.pp, -1) for tensor in (backlog, allowance))
        return self._end(waves.run(pipeline, times, features, *by_pp_rank), closing)

    def _pass_times(self, filler: Tensor) -> waves.PassTimes:
        """Returns the LLM's pass times, given the encoder seconds that come due with each pass."""
        stage, price, fill = self._stage, self._columns.price, self._request.fill
        compute = torch.cat([stage.forward, stage.backward])
        link = torch.cat([stage.forward_link, stage.backward_link])
        weights = torch.cat([torch.zeros_like(stage.forward), stage.weight_gradients])
        if self._request.defers_weight_gradients:
            waits = torch.cat([stage.forward_link, stage.backward_blocks])
            length = compute + waits + price * (link - waits)
            # Where memory allows, a second pass fills the bubbles. Else the backlog does.
            ahead = (self._budget / self._held.amax(0).clamp(min=1) - 1).clamp(0, 1)
            ahead, bubbles = ahead * (fill == "full"), (1 - price) * waits
            busy = torch.maximum(length - ahead * bubbles, link)
            length, backlog = length + _OVERSHOOT * waits, weights - (1 - ahead) * bubbles
        else:
            waits = torch.cat([stage.forward_link, stage.backward_waits])
            busy = length = compute + weights + waits + price * (link - waits)
            backlog = -_FILLED_BY_WHOLE_KERNELS * waits * (fill == "fine")

        queued = self._by_chunk(self._gather).cumsum(0).flatten(0, 1) - self._gather
        exposed = exposed_seconds(self._gather, length[: len(queued)], self._buckets)
        gathered = self._total(lambda e: e.gather) + queued + exposed
        not_before = torch.cat([gathered, torch.zeros_like(gathered)])
        return waves.PassTimes(busy, length + self._send, not_before, backlog + filler)

    def _end(self, outcome: waves.Outcome, closing: Tensor) -> Tensor:
        """Returns when the encoders' backwards and all the reductions have ended."""
        stage, overlaps = self._stage, not self._overlaps_nothing
        ends = outcome.first_stage_ends - self._send
        ends = ends if overlaps else ends[-1].expand_as(ends)
        left = len(ends) - self._columns.count_to(len(ends))
        queue = self._total(lambda e: (e.most_groups(left) - 1) * e.stage_backward)
        encoders = (ends + queue).amax(0) + self._total(lambda e: e.backward + e.handback)
        encoders = torch.maximum(encoders, (outcome.clocks + outcome.backlogs + closing).amax(0))
        reduction = self._total(lambda e: e.reduction)
        if not overlaps:
            return encoders + reduction + self._by_pp_rank(self._reduction).amax(0)
        last_backward = self._total(lambda e: e.stage_backward)
        encoders = encoders + exposed_seconds(reduction, last_backward, MAX_BUCKETS)

        last = stage.weight_gradients
        if not self._request.defers_weight_gradients:
            last = last + stage.backward + stage.backward_waits
        exposed = exposed_seconds(self._reduction, last, self._buckets)
        first = self._by_chunk(outcome.last_ends - self._send + exposed - self._reduction)
        reduced = first + outcome.backlogs + self._by_chunk(self._reduction).cumsum(0)
        after_llm = reduced[:, 0].amax(0) + reduction
        return torch.stack([encoders, reduced.amax((0, 1)), after_llm]).amax(0)
