"""What `optimus-fx train` prints as it goes."""

import datetime
import time
from collections import deque
from typing import Any

import transformers

from optimus_fx.plan import Plan

_WINDOW = 20  # lines, over which the pace is taken


def plan_line(plan: Plan, replicas: int, microbatch: int, samples: int) -> str:
    assert plan.llm is not None
    dtype = str(plan.dtype or "float32").removeprefix("torch.")
    return (
        f"Plan: dp={replicas} {plan.llm.degrees}, recompute={plan.recompute}, "
        f"{dtype}. A step has {samples} samples, in microbatches of {microbatch}."
    )


class Progress(transformers.TrainerCallback):
    """Prints plain lines, which read as well in a log file as on a terminal."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._marks = deque([self._mark(state)], _WINDOW)
        self._has_stepped = False

    def _mark(self, state: Any) -> tuple[float, int, int]:
        return time.monotonic(), state.global_step, state.num_input_tokens_seen

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" not in logs or not state.is_world_process_zero:
            return
        now = self._mark(state)
        seconds, steps, tokens = (new - old for new, old in zip(now, self._marks[0], strict=True))
        if not self._has_stepped:  # the first steps also compile, so the pace starts after them
            self._marks.clear()
        self._marks.append(now)
        self._has_stepped = True
        left = datetime.timedelta(seconds=round(seconds / steps * (state.max_steps - now[1])))
        print(
            f"step {state.global_step}/{state.max_steps}  loss {logs['loss']:.4f}  "
            f"{tokens / seconds:,.0f} tokens/s  {left} left",
            flush=True,
        )
