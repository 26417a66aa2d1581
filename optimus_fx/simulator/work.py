"""Turns a job into work for the scheduler, as the compiler does a model."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from optimus_fx.cost.hardware import Hardware
from optimus_fx.ir.grid import LLM, MAX_BUCKETS, Grid, Phase
from optimus_fx.partitioner.balance import cuts, sparing_last_pp_rank
from optimus_fx.planner.loads import Load
from optimus_fx.schedule.work import Input, Operation, Sync, Work
from optimus_fx.simulator.job import Job
from optimus_fx.simulator.layers import Kernel, Layer, Settings, layers_of

Stages = list[Sequence[Layer]]


@dataclass(frozen=True)
class ParameterBytes:
    """bf16 weights and fp32 gradients. Adam's two moments and the master weight are sharded."""

    weight: int = 2
    gradient: int = 4
    optimizer: int = 12
    update: int = 38  # moved by the update: all of those both ways, and the gradient's norm


BYTES = ParameterBytes()


def part_layers(job: Job, part: str, tp: int) -> tuple[Layer, ...]:
    plan = job.plan
    settings = Settings(job.cluster, tp, job.microbatch, plan.sequence_parallel, plan.recompute)
    return layers_of(job.parts[part], settings, job.llm.hidden)


def optimus_work(job: Job, grids: Mapping[str, Grid]) -> Work:
    llm, stages = grids[LLM], {}
    layers = {part: part_layers(job, part, grids[part].tp) for part in job.parts}
    costs = {part: [layer.seconds for layer in own] for part, own in layers.items()}
    for part, grid in ((part, grids[part]) for part in job.parts):
        own = (
            costs[LLM] if part == LLM else sparing_last_pp_rank(costs[part], grid, costs[LLM], llm)
        )
        stages[part] = _cut(layers[part], grid, own)
    return _work(job, grids, stages, cuts_llm_kernels=job.plan.sequence_parallel)


def megatron_work(job: Job, llm: Grid, balanced: bool) -> Work:
    """One chain: the encoders are added to the first stage, or else cut along with the LLM."""
    encoders = [layer for name in job.encoders for layer in part_layers(job, name, llm.tp)]
    layers = part_layers(job, LLM, llm.tp)
    if balanced:
        stages = _cut((*encoders, *layers), llm)
    else:
        first, *others = _cut(layers, llm)
        stages = [(*encoders, *first), *others]
    return _work(job, {LLM: llm}, {LLM: stages}, cuts_llm_kernels=False)


@functools.lru_cache(maxsize=4096)
def layer_load(layer: Layer) -> Load:
    bucket = _Bucket(LLM, 0, [layer], Grid(), holders=1)
    chain = _Chain({LLM: Grid()}, is_scattered=False, cuts_llm_kernels=False)
    chain.add_microbatch([bucket])
    return Load.of(
        enumerate(chain.operations),
        output=layer.output_bytes,
        gathered=BYTES.weight * bucket.trained,
        reduced=BYTES.gradient * bucket.trained,
        resident=BYTES.weight * layer.parameters + BYTES.gradient * bucket.trained,
        optimizer=BYTES.optimizer * bucket.trained,
    )


def _cut(layers: Sequence[Layer], grid: Grid, costs: Sequence[float] = ()) -> Stages:
    edges = cuts(costs or [layer.seconds for layer in layers], grid.pp, grid.chunks)
    return [layers[start:end] for start, end in itertools.pairwise(edges)]


def _work(
    job: Job, grids: Mapping[str, Grid], stages: Mapping[str, Stages], cuts_llm_kernels: bool
) -> Work:
    llm = grids[LLM]
    hardware, replicas = job.cluster.hardware(llm.pp, llm.tp), job.cluster.gpus // llm.size
    buckets = [
        _Bucket(part, stage, layers, grids[part], replicas * llm.size // grids[part].size, index)
        for part, own in stages.items()
        for stage, whole in enumerate(own)
        for index, layers in enumerate(_cut(whole, Grid(min(len(whole), MAX_BUCKETS))))
    ]
    resident: list[Counter[str]] = [Counter() for _ in range(llm.pp)]
    updated = [0.0] * llm.pp
    for bucket in buckets:
        for row in bucket.grid.pp_ranks(llm, bucket.stage):
            resident[row].update(bucket.resident())
            updated[row] += bucket.trained * (BYTES.gradient + BYTES.update / bucket.holders)
    chain = _Chain(grids, job.plan.sequence_parallel, cuts_llm_kernels)
    chain.add_microbatch(buckets)
    return Work(
        grids=grids,
        microbatches=(tuple(chain.operations),) * (job.batch // (replicas * job.microbatch)),
        links=hardware.links,
        gathers=tuple(_syncs(buckets, llm, hardware, BYTES.weight)),
        reductions=tuple(_syncs(buckets, llm, hardware, BYTES.gradient))[::-1],
        resident=tuple(map(dict, resident)),
        update_seconds=hardware.kernel_seconds(0, max(updated)),
        reorders_reductions=True,
    )


@dataclass(frozen=True, eq=False)
class _Bucket:
    part: str
    stage: int
    layers: Sequence[Layer]
    grid: Grid
    holders: int
    index: int = 0

    @property
    def names(self) -> frozenset[str]:
        return frozenset({f"{self.part} {self.stage} {self.index}"})

    @property
    def trained(self) -> int:
        return sum(layer.parameters for layer in self.layers if not layer.is_frozen)

    def resident(self) -> dict[str, int]:
        owner = "LLM" if self.part == LLM else "encoder"
        return {
            f"{owner} weights": BYTES.weight * sum(layer.parameters for layer in self.layers),
            f"{owner} gradients": BYTES.gradient * self.trained,
            "optimizer state": BYTES.optimizer * self.trained // self.holders,
        }


def _syncs(buckets: list[_Bucket], llm: Grid, hardware: Hardware, size: int) -> Iterator[Sync]:
    for index, bucket in enumerate(buckets):
        if bucket.holders > 1 and bucket.trained:
            seconds = hardware.links.data.gather_seconds(size * bucket.trained, bucket.holders)
            for ranks in zip(*bucket.grid.groups(llm, bucket.stage), strict=True):
                yield Sync(index, bucket.part, bucket.stage, ranks, bucket.names, seconds)


class _Chain:
    """One microbatch's operations. As in a compiled model, the LLM's segments reach from one
    collective to the next, and an encoder's hold one heavy kernel each. So do the LLM's where they
    fill the shorter bubbles of sequence parallelism."""

    def __init__(
        self, grids: Mapping[str, Grid], is_scattered: bool, cuts_llm_kernels: bool
    ) -> None:
        self.operations: list[Operation] = []
        self._grids, self._is_scattered = grids, is_scattered
        self._cuts_llm_kernels = cuts_llm_kernels
        self._inputs: tuple[Input, ...] = ()  # of the next segment
        self._latest_segment: tuple[Input, ...] = ()
        self._regathered: tuple[Input, ...] = ()

    def add_microbatch(self, buckets: list[_Bucket]) -> None:
        of_part = {part: [one for one in buckets if one.part == part] for part in self._grids}
        encoders = [part for part in self._grids if part != LLM]
        sizes = {part: of_part[part][-1].layers[-1].output_bytes for part in encoders}
        features, pieces = [], self._grids[LLM].tp if self._is_scattered else 1
        for part in encoders:
            self._inputs = ()
            self._add_pass(of_part[part], "F")
            features.append(self._resized(sizes[part] // pieces))
        self._inputs = tuple(features)
        self._add_pass(of_part[LLM], "F")
        self._add_pass(of_part[LLM], "B")
        gradient = self._inputs[0]
        for part in encoders:
            self._inputs = (Input(gradient.producer, part, sizes[part] // self._grids[part].tp),)
            self._add_pass(of_part[part], "B")

    def _resized(self, nbytes: int) -> Input:
        return replace(self._inputs[0], nbytes=nbytes)

    def _add_pass(self, buckets: list[_Bucket], phase: Phase) -> None:
        order = [(bucket, layer) for bucket in buckets for layer in bucket.layers]
        if phase == "F":
            for bucket, layer in order:
                self._add_layer(bucket, layer.forward, phase)
                self._inputs = (self._resized(layer.output_bytes),)
            return
        for at, (bucket, layer) in reversed(list(enumerate(order))):
            self._add_layer(bucket, layer.backward, phase)
            self._inputs = (self._resized(order[at - 1][1].output_bytes),) if at else self._inputs

    def _add_layer(self, bucket: _Bucket, kernels: Iterable[Kernel], phase: Phase) -> None:
        segment: list[Kernel] = []
        waiting: list[Kernel] = []  # weight gradients go after the next collective starts
        for kernel in kernels:
            if kernel.kind == "weights":
                waiting.append(kernel)
            elif kernel.kind in ("collective", "side"):
                self._close(bucket, segment, phase)
                self._add_collective(bucket, kernel, phase)
            else:
                if not segment:
                    self._add_weight_gradients(bucket, waiting)
                segment.append(kernel)
                if kernel.kind == "heavy" and (bucket.part != LLM or self._cuts_llm_kernels):
                    self._close(bucket, segment, phase)
        self._close(bucket, segment, phase)
        self._add_weight_gradients(bucket, waiting)

    def _close(self, bucket: _Bucket, segment: list[Kernel], phase: Phase) -> None:
        if segment:
            self._inputs = (self._add(bucket, phase, segment, self._inputs),)
            self._latest_segment = self._inputs
            segment.clear()

    def _add_collective(self, bucket: _Bucket, kernel: Kernel, phase: Phase) -> None:
        result = self._add(bucket, phase, [kernel], self._inputs)
        if kernel.kind == "side":
            self._regathered = (result,)
        else:
            self._inputs = (result,)

    def _add_weight_gradients(self, bucket: _Bucket, waiting: list[Kernel]) -> None:
        for kernel in waiting:
            gathered = self._regathered if kernel.gathers_again else ()
            self._add(bucket, "W", [kernel], (*self._latest_segment, *gathered))
        waiting.clear()

    def _add(
        self, bucket: _Bucket, phase: Phase, kernels: list[Kernel], inputs: tuple[Input, ...]
    ) -> Input:
        growth = list(itertools.accumulate(kernel.kept for kernel in kernels))
        is_filler = bucket.part != LLM or phase == "W"
        operation = Operation(
            bucket.part,
            bucket.stage,
            phase,
            sum(kernel.seconds for kernel in kernels),
            inputs,
            is_collective=kernels[0].kind in ("collective", "side"),
            weights=bucket.names if phase == "F" else frozenset(),
            gradients=bucket.names if phase == "W" else frozenset(),
            kept=growth[-1],
            scratch=max(0, *growth),
            label=", ".join(kernel.label for kernel in kernels),
        )
        if is_filler:
            operation = replace(operation, slicing=kernels[-1].slicing)
        self.operations.append(operation)
        return Input(len(self.operations) - 1, f"value {len(self.operations)}", 0)
