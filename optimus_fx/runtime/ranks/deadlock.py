"""Breaks a deadlock: some ranks are in one of our calls, and others in a collective of the user's.

As after `if rank == 0: compiled.save(...)` and `dist.barrier()`, each side would wait for the other
until the timeout. So a rank that waits in an exchange says so in the store. A rank stuck in a
torch.distributed collective that the waiter has not begun joins the exchange from its
watchdog's thread. The calls then differ, and the ranks that wait raise an error that names both.
"""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from optimus_fx.runtime.ranks.stacks import stack_of
from optimus_fx.torch_private import launched_collectives

_WAITER = "waiter"  # a key in the store
_TORCH = str(Path(torch.__file__).parent)
_DISTRIBUTED = str(Path(dist.__file__).parent)
_PATIENCE = 2  # ticks of the watchdog


class DeadlockBreaker:
    """`join` enters the next exchange of all ranks, under the name of a call."""

    def __init__(
        self, store: dist.Store, our_groups: set[str], join: Callable[[str], object]
    ) -> None:
        self._our_groups = our_groups  # whose counts may differ between ranks
        self._store, self._join = store, join
        self._lock = threading.Lock()  # held during an exchange
        self._exchanges, self._main = 0, threading.get_ident()
        self._state: object = None
        self._ticks = 0

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        with self._lock:
            self._main = threading.get_ident()
            try:
                yield
            finally:
                self._exchanges += 1

    def tick(self, is_in_a_call: bool) -> None:
        stuck = None if is_in_a_call else self._stuck_in()
        if not stuck and not self._lock.locked():
            self._state = None
            return
        launched = {k: n for k, n in launched_collectives().items() if k not in self._our_groups}
        state = self._exchanges, stuck, launched
        self._state, self._ticks = state, self._ticks + 1 if state == self._state else 1
        if not stuck and self._ticks == _PATIENCE:
            self._store.set(_WAITER, json.dumps([self._exchanges, launched]))
        if stuck and self._ticks >= _PATIENCE and self._store.check([_WAITER]):
            number, theirs = json.loads(self._store.get(_WAITER))
            is_ahead = any(count > theirs.get(name, count) for name, count in launched.items())
            if is_ahead and self._lock.acquire(blocking=False):
                try:
                    if number == self._exchanges:
                        self._exchanges += 1
                        self._join(stuck)
                finally:
                    self._lock.release()

    def _stuck_in(self) -> str | None:
        """The collective that the main thread is in, and where it was called."""
        stack = stack_of(self._main)
        inside = [f for f in stack if f.filename.startswith(_DISTRIBUTED)]
        calls = [f.name for f in inside if f.name != "wrapper"]
        if not calls or not stack[-1].filename.startswith(_DISTRIBUTED):
            return None
        if calls[0].startswith(("send", "recv")):
            return None
        caller = next((x for x in reversed(stack) if not x.filename.startswith(_TORCH)), stack[0])
        return f"torch.distributed.{calls[0]} at {caller}"
