"""A step's transport. It tracks the step's progress, so that a failed step can be ended.

A rank that fails cannot just stop: the others would wait for it, and aborting NCCL would end the
run. So it makes the rest of its communications with zeros, and then all ranks discard the step.
"""

import functools
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from optimus_fx.compiler.step import CompiledStep
from optimus_fx.errors import RankError
from optimus_fx.ir.program import Task
from optimus_fx.passes.communication import Pending, Route
from optimus_fx.passes.interleave import node_name
from optimus_fx.runtime.ranks.world import World


class _Abandoned(Exception):
    """Another rank has failed."""


class _WaitNode(NamedTuple):
    """Formats a wait node's name lazily."""

    task: Task

    def __str__(self) -> str:
        return node_name("wait", self.task)


class StepTransport:
    def __init__(self, world: World, step: CompiledStep) -> None:
        self._world, self._step = world, step
        self._starts = step.starts(world.rank)
        self._started = 0
        self._open: dict[int, Pending] = {}
        self._routes: dict[int, Route] = {}  # the other ranks keep to these, so a drain must too
        self._repeats: list[int] | None = None  # while draining, the starts that were already made

    def __getattr__(self, name: str) -> Callable[..., Pending]:
        """Wraps the world's `Transport` method of this name in `_start`."""
        vars(self)[name] = functools.partial(self._start, getattr(self._world, name))
        return vars(self)[name]

    def run(self, step: Callable[[], Any], drain: Callable[[], object]) -> Any:
        """Collective. Returns `step()`. If that raises on any rank, all ranks raise."""
        failure, result = None, None
        try:
            result = step()
        except _Abandoned as error:
            self._drain(drain, error)
        except RankError:
            raise
        except Exception as error:
            failure = error, time.time()
            self._world.watchdog.raise_alarm()
            self._drain(drain, error)
        self._agree(failure)
        return result

    def _drain(self, drain: Callable[[], object], error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold the step's activations
        self._repeats = list(range(self._started))[::-1]
        with self._world.watchdog.waiting(self._world.everyone):
            drain()

    def _agree(self, failure: tuple[Exception, float] | None) -> None:
        world = self._world
        report = failure and (failure[1], world.rank, f"{type(failure[0]).__name__}: {failure[0]}")
        failures = sorted(filter(None, world.exchange(report, world.everyone)))
        world.failures_handled += len(failures)
        if not failures:
            return
        _, first, cause = failures[0]
        outcome = "Every rank has discarded the step. No weight or gradient has changed."
        if failure and first == world.rank:
            failure[0].add_note(outcome)
            raise failure[0]
        message = f"Rank {first} failed in mid-step, with {cause}\n{outcome}"
        raise RankError(message) from (failure[0] if failure else None)

    def _start(self, method: Callable[..., Pending], *args: Any) -> Pending:
        if self._repeats:
            return functools.partial(self._wait, self._repeats.pop())
        if self._repeats is None and self._world.watchdog.failures > self._world.failures_handled:
            raise _Abandoned
        self._open[self._started] = method(*args)
        self._started += 1
        return functools.partial(self._wait, self._started - 1)

    def _wait(self, index: int) -> Any:
        if (pending := self._open.pop(index, None)) is None:
            return self._routes.get(index)  # it ended before the failure
        world, (task, ranks) = self._world, self._starts[index]
        with world.watchdog.waiting(ranks, _WaitNode(task)):
            result = pending()
        if type(result) is Route:
            self._routes[index] = result
        if world.device.type == "cuda":
            event = torch.cuda.current_stream().record_event()
            world.watchdog.wait_on_device(ranks, _WaitNode(task), event)
        return result
