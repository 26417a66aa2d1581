"""Runs each kind of parallelism with one device's kernels. The ranks are threads that share it."""

import copy
from unittest import mock

import torch
import transformers as hf
from threads import run_ranks

from benchmarks.gpu_check.training import (
    check_accuracy,
    eager_gradients,
    gradients,
    llava,
    microbatch,
)
from optimus_fx import CompiledModel, Parallel, Plan
from optimus_fx.runtime import engine
from optimus_fx.runtime.ranks.world import World

# Every token takes every expert, so that rounding cannot change a choice.
_MIXTURE = {"text_config": hf.MixtralConfig, "num_local_experts": 4, "num_experts_per_tok": 4}
PLANS = {
    "fsdp-cp": Parallel(dp=2, cp=2, fsdp=True),
    "pp-tp": Parallel(dp=1, pp=2, tp=2),
    "ep": Parallel(ep=2),
}


def as_threads(llm: Parallel, device: torch.device) -> None:
    """A microbatch of one sample is cut under CP, and one of two is dealt out."""
    model = llava(**_MIXTURE) if llm.ep > 1 else llava()
    batches = [microbatch(n, samples=1 + n // 2, length=90 + n, padded=n == 3) for n in range(4)]
    plan = Plan(llm=llm, encoder=Parallel(fsdp=llm.fsdp), chunks=1)

    def run(world: World) -> torch.Tensor:
        compiled = CompiledModel(copy.deepcopy(model), plan, world, None)
        compiled.step(batches[compiled.dp_rank :: compiled.dp_size])
        return gradients(compiled)

    with mock.patch.object(engine, "measure_links", lambda world, layout, links: links):
        actual = run_ranks(llm.least_ranks, run, device)[0]
    print(check_accuracy(llm.degrees, actual, *eager_gradients(model, batches, device)))
