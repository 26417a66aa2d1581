"""Records a step's microbatches, and has all ranks agree on what to run.

A steady step needs only polls. If any rank meets something unusual, all go through the same stages
again, exchanging full reports. No stage computes twice: each keeps its result or its error.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from optimus_fx.capture.batch import Home, Microbatch
from optimus_fx.capture.record import Record
from optimus_fx.compiler.analysis import TracedMicrobatch
from optimus_fx.compiler.compiler import Compiler
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.errors import PlanError
from optimus_fx.runtime.balance import Load, load_of, trade
from optimus_fx.runtime.execution import Prepared
from optimus_fx.runtime.features import FeatureCache, Lookup
from optimus_fx.runtime.padding import padding
from optimus_fx.runtime.ranks import agreement
from optimus_fx.runtime.ranks.agreement import Agreement, Report, Start
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.records import Mode, StepRecords
from optimus_fx.runtime.warm_up import LaunchedKernels
from optimus_fx.runtime.weights.parameters import ParameterStore


class Context(NamedTuple):
    """The parts of an engine that a step reads."""

    model: nn.Module
    world: World
    replica: tuple[int, ...]
    compiler: Compiler
    store: ParameterStore
    features: FeatureCache | None
    launched: LaunchedKernels
    steps_run: int

    def record(
        self, microbatches: list[Microbatch], mode: Mode, known: Sequence[Record] = ()
    ) -> StepRecords:
        self.store.relink()
        host, ranks = self.compiler.host, (self.world, self.replica)
        return StepRecords(host, microbatches, mode, self.steps_run, *ranks, known)

    def note_frozen_weights(self) -> bool:
        """Shows the cache the frozen weights. Returns whether its features are stale."""
        if self.features is None:
            return False
        frozen, others = self.store.frozen()
        return self.features.note_weights([*frozen, *self.model.buffers()], others)


def once(compute: Callable[[], Any]) -> Callable[[], Any]:
    """Later calls return the first one's result, or raise its error."""

    @functools.cache
    def outcome() -> tuple[Any, Exception | None]:
        try:
            return compute(), None
        except Exception as error:
            return None, error

    def replayed() -> Any:
        result, error = outcome()
        if error is not None:
            raise error
        return result

    return replayed


class Preparation:
    def __init__(self, context: Context, cut: Callable[[], list[Microbatch]], mode: Mode) -> None:
        self._context, self._mode, self._changes = context, mode, context.store.take_changes()
        self._cut, self._start, self._report = map(once, (cut, self._new_start, self._new_report))
        self._microbatches: list[Microbatch] = []
        self._kept: list[Record] = []  # from before microbatches were traded or added
        self._loads: list[Load] = []
        self.records: list[Record] = []
        self._order: list[int] = []  # in which the microbatches run
        self.traced: list[TracedMicrobatch] = []  # in that order
        self.lookups: list[Lookup] = []
        self.step: CompiledStep | None = None  # if an earlier step's order serves

    def agree(self) -> Agreement | None:
        """Collective. Returns None if a dict has been cut, and that would change the loss."""
        try:
            agreed = self._agree_by_polls() or self._agree_in_full()
            if agreed and (agreed.is_uneven or agreed.needs_padding):
                self._pad() if agreed.needs_padding else self._balance()
                agreed = self._agree_by_polls() or self._agree_in_full()
            if agreed and agreed.needs_padding:
                raise PlanError(
                    "Replicas that share experts call them differently, even on one microbatch. "
                    "Make the model's forward the same on every rank, or use ep=1."
                )
            return agreed
        finally:
            del self._start, self._report  # they refer back here, and would keep the batch alive

    def _balance(self) -> None:
        """Collective. Trades microbatches with other replicas. The rest keep their records."""
        world, size, given = self._context.world, len(self._context.replica), self._microbatches
        stay, arrived = trade(world, size, given, self._loads, [x.seed for x in self.records])
        self._go_on_with(stay, arrived)

    def _pad(self) -> None:
        """Collective."""
        signatures = self._context.compiler.signatures(self.traced)
        signed = list(zip(signatures, map(self._with_home, self._order), strict=True))
        self._go_on_with(range(len(self.records)), padding(self._context.world, signed))

    def _with_home(self, index: int) -> Microbatch:
        replica = self._context.world.rank // len(self._context.replica)
        return replace(
            self._microbatches[index], home=Home(replica, index, self.records[index].seed)
        )

    def _go_on_with(self, stay: Sequence[int], added: list[Microbatch]) -> None:
        if added or len(stay) < len(self._microbatches):
            kept = list(map(self._with_home, stay))
            self._cut, self._kept = lambda: kept + added, [self.records[index] for index in stay]
            self._start, self._report = map(once, (self._new_start, self._new_report))
            self.records = []

    def prepared(self, step: CompiledStep, agreed: Agreement, waited: float) -> Prepared:
        """Returns what the step needs of each microbatch, in the order in which they run."""
        own = self._context.world.rank // len(self._context.replica)
        places = [x.home[:2] if x.home else (own, at) for at, x in enumerate(self._microbatches)]

        def ordered(items: list[Any]) -> list[Any]:
            return [items[index] for index in self._order if items]

        given = ordered(self.records), ordered(self.lookups), ordered(places)
        ones = [[1.0] * len(x.pooling.counts) for x in self.records[len(agreed.pooled) :]]
        agreed = agreed._replace(pooled=ordered(agreed.pooled + ones))  # padding comes last
        is_padding = ordered([microbatch.is_padding for microbatch in self._microbatches])
        return Prepared(step, *given, agreed, is_padding, self._mode.backward, waited)

    def _agree_by_polls(self) -> Agreement | None:
        world, replica = self._context.world, self._context.replica
        start = report = None
        with contextlib.suppress(Exception):  # `_agree_in_full` raises it on every rank
            self._microbatches = self._cut()
            start = self._start() if self._microbatches else None
        if len(replica) > 1:
            # Each replica's checksums add up to zero if all its ranks have the same batch.
            checksum = zlib.crc32(repr((replica[0], start and start.checksums)).encode())
            checksum *= len(replica) - 1 if world.rank == replica[0] else -1
            if any(world.poll(b"", [start is None or bool(start.unknown), checksum]) or [True]):
                return None
        if start is not None:
            self.records = self._shares.gathered()
            with contextlib.suppress(Exception):
                report = self._report()
        return agreement.by_poll(world, report, self._changes, replica)

    def _agree_in_full(self) -> Agreement | None:
        world, replica, features = (
            self._context.world,
            self._context.replica,
            self._context.features,
        )
        self._microbatches = agreement.begin_step(world, self._cut, self._changes)
        starts = world.agree(self._start)
        agreement.check_starts(starts, len(replica))
        if any(start.unknown for start in starts):
            unknown = sorted(set().union(*(starts[rank].unknown for rank in replica)))
            seeds = [starts[rank].seed for rank in replica]
            # A replica that added no padding has its records, and must not count them again.
            world.agree(lambda: None if self.records else self._shares.trace(unknown, seeds))
        self.records = self.records or self._shares.gathered()
        reports = world.agree(self._report)
        if any(report.must_not_cut for report in reports):
            return None
        if features and any(report.has_stale_features for report in reports):
            features.clear()
            reports = world.agree(self._new_report)
        return agreement.of_reports(reports, replica)

    def _new_start(self) -> Start:
        context, mode = self._context, self._mode
        self._shares = context.record(self._microbatches, mode, self._kept)
        if len(context.replica) == 1:
            return Start([])
        checksums = [microbatch.checksums() for microbatch in self._microbatches]
        return Start(checksums, self._shares.unknown, torch.initial_seed())

    def _new_report(self) -> Report:
        model, _, _, compiler, store, _, launched, _ = self._context
        traced, mode = compiler.trace(self.records), self._mode
        self.lookups = list(map(self._look_up, traced, self.records))
        traced = [x._replace(cached=y.hits) for x, y in zip(traced, self.lookups, strict=True)]
        self._order = compiler.running_order(traced)
        self.traced = [traced[index] for index in self._order]
        store.update_synced(compiler.layout)
        self.step = compiler.known_step(self.traced, mode.backward, store.synced, mode.is_timed)
        traces = [microbatch.analysis.trace for microbatch in traced]
        reached = frozenset().union(*(trace.certain_gradients for trace in traces))
        poolings = [record.pooling for record in self.records]
        outputs = [record.outputs for record in self.records]
        return Report(
            trainable=bytes(parameter.requires_grad for parameter in store.parameters.values()),
            training=bytes(module.training for module in model.modules()),
            counts=[
                x.counts
                for x, y in zip(poolings, self._microbatches, strict=True)
                if not y.is_padding
            ],
            single_only=next(filter(None, (pooling.obstacle for pooling in poolings)), None),
            must_not_cut=any(
                x.is_cut and not y.may_cut
                for x, y in zip(self._microbatches, poolings, strict=True)
            ),
            gradients=bytes(name in reached for name in store.parameters),
            may_reach_more=any(not reached >= trace.gradients for trace in traces),
            loss_dtype=outputs[0].dtype,
            metrics=tuple(sorted({name for x in outputs for name in x.metrics}, key=str)),
            unpooled=dict(reason for x in outputs for reason in x.unpooled),
            predicted=mode.predicted,
            seed=torch.initial_seed(),
            is_compiled=self.step is not None and launched.are_all_in(self.step),
            has_stale_features=self._context.note_frozen_weights(),
            is_profiled=mode.profile,
            milliseconds=self._weigh(traced),
            signatures=compiler.signatures(self.traced),
        )

    def _weigh(self, microbatches: list[TracedMicrobatch]) -> int | None:
        """Notes each microbatch's load. Returns their sum, or None if they must stay here: a cache
        or a counter in `forward` belongs to its replica, and replicas that share experts or
        weights run in lockstep."""
        _, world, replica, compiler, _, features, _, _ = self._context
        must_stay = self._mode.is_dry or compiler.host.is_stateful or compiler.plan.is_lockstep
        must_stay |= any(microbatch.is_padding for microbatch in self._microbatches)
        if must_stay or self._mode.predicted or features is not None or len(replica) == world.size:
            return None
        seconds = (compiler.seconds(traced) / len(replica) for traced in microbatches)
        self._loads = list(map(load_of, self._microbatches, seconds))
        return round(1e3 * sum(load.seconds for load in self._loads))

    def _look_up(self, traced: TracedMicrobatch, record: Record) -> Lookup:
        if (features := self._context.features) is None:
            return Lookup()
        inputs = traced.analysis.trace.inputs(record)
        return features.look_up(traced.analysis.frozen, inputs, record.sizes)
