"""Knows what this rank waits for, and tells the others when they ask.

It talks through the ranks' key-value store from a thread of its own, so it can answer while the
main thread is stuck, and when no process group works.
"""

import contextlib
import json
import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from optimus_fx.errors import RankError
from optimus_fx.runtime.ranks.stacks import stack_of
from optimus_fx.words import named_ranks

logger = logging.getLogger("optimus_fx")

WARNING_SECONDS = 60.0
_TICK_SECONDS = 1.0
_ANSWER_TICKS = 3
_MOST_NAMED = 6
_FEW = 16
_NEWS, _FAILURES = "news", "failures"  # counters in the store
_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))
_SILENT = "no answer, so dead or frozen"


class Wait(NamedTuple):
    node: object  # as text, the graph's node; empty outside a graph
    ranks: Sequence[int]
    since: float


class Watchdog:
    def __init__(self, rank: int, store: dist.Store) -> None:
        self.call = ""  # the collective call that this rank is in
        self.failures = 0  # how many mid-step failures it has heard of
        self._rank, self._store = rank, store
        self.gpu: torch.device | None = None  # whose events it queries
        self.on_tick: Callable[[], None] = lambda: None
        self._wait: Wait | None = None
        self._on_device: deque[tuple[Wait, Any]] = deque()
        self._device_moved = time.monotonic()
        self._main = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="optimus_fx", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_TICK_SECONDS * (_ANSWER_TICKS + 1))

    @contextlib.contextmanager
    def waiting(self, ranks: Sequence[int], node: object = "") -> Iterator[None]:
        """Turns a timeout or a lost connection into an error that says where each rank is."""
        self._main, self._wait = threading.get_ident(), Wait(node, ranks, time.monotonic())
        try:
            yield
        except RankError:
            raise
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise RankError(f"{self._report(self._wait, is_final=True)} ({cause})") from error
        finally:
            self._wait = None

    def wait_on_device(self, ranks: Sequence[int], node: object, event: Any) -> None:
        """Notes a wait that blocks the GPU's stream until `event`, while the host goes on."""
        self._on_device.append((Wait(node, ranks, time.monotonic()), event))

    def raise_alarm(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.add(_FAILURES, 1)
            self._store.add(_NEWS, 1)

    def _watch(self) -> None:
        if self.gpu is not None:  # a new thread's first CUDA call would make a context on GPU 0
            torch.cuda.set_device(self.gpu)
        heard, warned = 0, None
        while not self._stopped.wait(_TICK_SECONDS):
            try:
                if (news := self._store.add(_NEWS, 0)) != heard:
                    heard, self.failures = news, self._store.add(_FAILURES, 0)
                    self._answer(news)
                self.on_tick()
                self._drop_finished()
                wait = self._oldest_wait()
                if wait and wait != warned and time.monotonic() - wait.since > WARNING_SECONDS:
                    warned = wait
                    logger.warning("%s", self._report(wait, is_final=False))
            except RuntimeError:  # the store has gone with the process that held it
                return

    def _drop_finished(self) -> None:
        while self._on_device and self._on_device[0][1].query():
            self._on_device.popleft()
            self._device_moved = time.monotonic()

    def _oldest_wait(self) -> Wait | None:
        try:
            wait = self._on_device[0][0]
        except IndexError:
            return self._wait
        return wait._replace(since=max(wait.since, self._device_moved))

    def _answer(self, news: float) -> None:
        wait = self._oldest_wait()
        if wait and wait.node:
            where = f"waits in {wait.node} for {self._others(wait.ranks)}"
        elif wait:
            where = f"waits in {self.call}"
        else:
            stack = stack_of(self._main)
            frames = [f for f in stack if not f.filename.startswith((*_LIBRARIES, "<"))] or stack
            place = frames[-1] if frames else "an unknown place"
            where = f"busy in {self.call} at {place}" if self.call else f"not in a call, at {place}"
        self._store.set(f"where {self._rank}", json.dumps([news, self.call, where]))

    def _report(self, wait: Wait, is_final: bool) -> str:
        text = (
            f"Rank {self._rank} {'gave up after' if is_final else 'has waited'} "
            f"{time.monotonic() - wait.since:.0f} s in {wait.node or self.call}, "
            f"for {self._others(wait.ranks)}."
        )
        try:
            answers = self._roll_call([rank for rank in wait.ranks if rank != self._rank], is_final)
        except RuntimeError:
            return f"{text} The process that holds the ranks' store has ended."
        absent = [rank for rank, (call, _) in answers.items() if call != self.call]
        if absent and not wait.node:
            text += (
                f" It called {self.call}, which is collective, and {self._others(absent)} did not: "
                "call it on every rank."
            )
        alike = defaultdict(list)
        for rank, (_, where) in answers.items():
            alike[where].append(rank)
        rarest = sorted(alike.items(), key=lambda item: len(item[1]))[:_MOST_NAMED]
        return text + "".join(f" {self._others(who).capitalize()}: {at}." for at, who in rarest)

    def _roll_call(self, ranks: list[int], is_final: bool) -> dict[int, tuple[str | None, str]]:
        """Asks `ranks` where they are. If `is_final`, this rank's answer outlives it."""
        news = self._store.add(_NEWS, 1)
        self._answer(math.inf if is_final else news)
        if is_final:
            self._stopped.set()
        minute = f"roll calls {time.time() // 60}"
        if len(ranks) > _FEW and self._store.add(minute, 1) > _FEW:
            return {}  # if each rank of a large job asked all the others, the store would choke
        answers: dict[int, tuple[str | None, str]] = {}
        deadline = time.monotonic() + _ANSWER_TICKS * _TICK_SECONDS
        while len(answers) < len(ranks) and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 2)
            for rank in ranks:
                if rank not in answers and self._store.check([f"where {rank}"]):
                    answered, call, where = json.loads(self._store.get(f"where {rank}"))
                    answers.update({rank: (call, where)} if answered >= news else {})
        return {rank: answers.get(rank, (None, _SILENT)) for rank in ranks}

    def _others(self, ranks: Sequence[int]) -> str:
        return named_ranks([rank for rank in ranks if rank != self._rank])
