"""Every kernel in every type and tile size, and whole training steps. Compiling is most of the
time, so the checks share the host's cores."""

import copy
import logging
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import families
import mixtures
import models
import torch
from kernel_cases import CASES
from triton.runtime.errors import OutOfResources

import optimus_fx
from benchmarks.gpu_check.processes import context_for
from benchmarks.gpu_check.training import cast, check_accuracy, gradients
from optimus_fx import Plan
from optimus_fx.api.backend.dynamo import optimus
from optimus_fx.ir.graphs import is_attention, kernel_name, named
from optimus_fx.triton_kernels.launch import Kernel

FLOAT32, FLOAT16, BFLOAT16 = torch.float32, torch.float16, torch.bfloat16
MODELS = {
    "LLaVA": (models.llava, models.microbatch),
    "padded LLaVA": (models.llava, lambda seed: models.microbatch(seed, padded=True)),
    "Qwen2.5-VL": (families.qwen_vl, families.qwen_vl_microbatch),
    "Qwen2-Audio": (families.qwen_audio, families.qwen_audio_microbatch),
    # Every token takes every expert, so that rounding cannot change a choice.
    "Mixtral": (lambda: mixtures.mixtral(num_experts_per_tok=4), models.microbatch),
}
_MOST_CONFIGS = 3
_MOST_WORKERS = 12


def kernels(device: torch.device, names: list[str], dtypes: list, config: int) -> None:
    def launch(kernel, like, programs, *args, configs, problem, updates=None, **options):
        for own in configs[min(config, len(configs) - 1) :]:
            try:
                return kernel.launch(like, programs(own), *args, **options, **own)
            except OutOfResources:  # tuning skips it too
                if own is configs[-1]:
                    raise

    with mock.patch.object(Kernel, "launch_tuned", launch):
        for name in names:
            for dtype in dtypes:
                CASES[name](device, dtype)
                torch.cuda.empty_cache()


def training(device: torch.device, model: str, dtype: torch.dtype, choice: str) -> None:
    """The gradients may be three times as far from eager's in float32 as eager's own are."""
    build, make = MODELS[model]
    torch.backends.cudnn.allow_tf32 = False
    batch = cast(make(0), dtype)
    subject = build().to(dtype)

    def differentiated(own_dtype: torch.dtype, wrap=lambda own: own) -> torch.Tensor:
        own = copy.deepcopy(subject).to(device, own_dtype)
        wrap(own)(**cast(batch, own_dtype, device)).loss.backward()
        return gradients(own)

    exact, eager = differentiated(FLOAT32), differentiated(dtype)
    if choice == "torch.compile":
        actual = differentiated(dtype, lambda own: torch.compile(own, backend=optimus))
    else:
        compiled = optimus_fx.compile(subject, Plan(kernels=choice))
        compiled.step(batch)
        actual, table = gradients(compiled), compiled.table(view="kernels")
        assert "MISMATCH" not in table, table
        if model == "LLaVA" and (dtype != FLOAT32 or device.type == "cpu"):
            _check_flash(compiled.graph_module)
    check_accuracy("The gradients", actual, eager, exact)


def _check_flash(module: torch.fx.GraphModule) -> None:
    graphs = (own.graph for own in module.modules() if hasattr(own, "graph"))
    calls = [node for graph in graphs for node in graph.nodes if is_attention(node)]
    causal = [node for node in calls if named(node).get("is_causal")]
    assert causal, "the LLM's attention is not a fused causal kernel"
    for node in causal:
        assert "efficient" not in kernel_name(node), "the LLM's attention is not a flash kernel"
        assert not named(node).get("attn_mask") and not named(node).get("attn_bias")


def _checks(device: torch.device) -> list[tuple]:
    """The slowest come first. Those with 64-bit offsets take gigabytes each, so run in turn."""
    huge = [name for name in CASES if "far_apart" in name]
    small = [name for name in CASES if name not in huge]
    if device.type == "cpu":
        steps = [(training, "LLaVA", FLOAT32, choice) for choice in ("triton", "torch.compile")]
        return [*steps, (kernels, small[::6], [FLOAT16], 0)]
    tuned = [name for name in small if name.startswith(("products", "activations", "attends"))]
    dtypes = [BFLOAT16, FLOAT16, FLOAT32]
    return [
        *((training, "LLaVA", BFLOAT16, choice) for choice in ("auto", "torch.compile")),
        *((training, model, dtype, "triton") for model in MODELS for dtype in dtypes[::2]),
        (kernels, huge, dtypes, 0),
        *((kernels, [name], [dtype], 0) for name in small for dtype in dtypes),
        *((kernels, [name], [BFLOAT16], i) for name in tuned for i in range(1, _MOST_CONFIGS)),
    ]


def _run(device: torch.device, check: tuple) -> str:
    torch.set_num_threads(1)
    try:
        with mock.patch.object(logging.getLogger("optimus_fx"), "warning") as warning:
            check[0](device, *check[1:])
        assert not warning.called, warning.call_args  # such as that Inductor failed
    except Exception:
        return traceback.format_exc(limit=-8)
    return ""


def check_all(device: torch.device) -> None:
    checks, failures = _checks(device), []
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    with ProcessPoolExecutor(workers, context_for(device)) as pool:
        for check, fault in zip(
            checks, pool.map(_run, [device] * len(checks), checks), strict=True
        ):
            if fault:
                failures.append(f"{check[0].__name__}{check[1:]}")
                print(f"\nFAILED: {failures[-1]}\n{fault}")
    print(f"{len(checks) - len(failures)} of {len(checks)} checks of kernels and steps passed.")
    assert not failures, failures
