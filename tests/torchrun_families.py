"""Each named family under two real ranks, on batches that never repeat, against eager.

The ranks have different hash seeds, since a model may loop over a set.
"""

import os
import sys

import torch
import varied
from parity import assert_as_accurate, float64_copy, label_count, loss_of, widened

import optimus_fx
from optimus_fx import Parallel, Plan

RANK = int(os.environ.get("RANK", 0))
PLANS = {
    "DP": Plan(),
    "PP": Plan(llm=Parallel(pp=2)),
    "TP": Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2)),
}
STEPS, SETTLED = 5, 3  # no step after the latter may make a template
MOST_RECORDS = 8
# Its batches fall on both sides of packing's threshold in both parts, and each mix is a record.
MORE_RECORDS = {"Qwen2-Audio": 10}


def plans_of(name):
    """TP changes a model's graphs, and DP and PP do not, so the families take turns at those."""
    return ["DP", "TP"] if list(varied.FAMILIES).index(name) % 4 < 2 else ["PP", "TP"]


def eager_gradients(model, steps):
    for step in steps:
        total = sum(map(label_count, step))
        for batch in step:
            (loss_of(model(**batch)) * label_count(batch) / total).backward()
    items = model.named_parameters()
    return {name: parameter.grad for name, parameter in items if parameter.grad is not None}


def compiled_gradients(model, plan, steps, most_records):
    """On rank 0. They take the weights' place, to be gathered."""
    compiled, traces = optimus_fx.compile(model, plan), []
    for step in steps:
        compiled.step(step[compiled.dp_rank :: compiled.dp_size])
        traces.append([own.traced for own in compiled.explanation._step.history])
    assert set(traces[-1][len(traces[SETTLED - 1]) :]) <= {"the record"}, traces
    assert traces[-1].count("the record") <= most_records, compiled.table(view="traces")
    summary = compiled.table()
    assert "No template" not in summary, summary
    parts = compiled._engine.layout.parts.values()
    assert plan.llm.tp == 1 or all(part.sharded_blocks >= 4 for part in parts), summary
    for parameter in compiled.parameters():
        parameter.data[...] = torch.nan if parameter.grad is None else parameter.grad
    state, names = compiled.full_state_dict(), dict(compiled.named_parameters())
    return {name: own for name, own in state.items() if name in names and not own.isnan().all()}


def main():
    for name in sys.argv[1:]:
        build, make = varied.FAMILIES[name]
        steps = [[make(4 * step + index) for index in range(4)] for step in range(STEPS)]
        eager = eager_gradients(build(), steps) if RANK else None
        if not RANK:
            with float64_copy(build()) as model:
                exact = eager_gradients(model, [list(map(widened, step)) for step in steps])
        most_records = MORE_RECORDS.get(name, MOST_RECORDS)
        for label in plans_of(name):
            actual = compiled_gradients(build(), PLANS[label], steps, most_records)
            shared = [eager]
            torch.distributed.broadcast_object_list(shared, 1)
            if not RANK:
                assert_as_accurate(actual, shared[0], exact)
                print(f"{name} under {label}", flush=True)


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != str(RANK):
        os.execve(
            sys.executable, [sys.executable, *sys.argv], os.environ | {"PYTHONHASHSEED": str(RANK)}
        )
    main()
