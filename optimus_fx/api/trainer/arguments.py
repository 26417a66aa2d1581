"""What `TrainingArguments` mean for a plan, and which of them cannot be honoured."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from optimus_fx.errors import PlanError
from optimus_fx.plan import NO_PLAN, Plan

_SHARDS = "The plan shards the model: pass plan=Plan(llm=Parallel(fsdp=True))."
_COMPILES = "The model is compiled already; Plan.inductor and Plan.kernels choose its kernels."
_SWITCHES = {
    "fp16": "Use bf16, which needs no loss scaling.",
    "fp16_full_eval": "Use bf16, which applies to evaluation too.",
    "bf16_full_eval": "Use bf16, which applies to evaluation too.",
    "deepspeed": _SHARDS,
    "fsdp": _SHARDS,
    "parallelism_config": _SHARDS,
    "torch_compile": _COMPILES,
    "use_liger_kernel": _COMPILES,
    "auto_find_batch_size": 'Set the batch size, and Plan(recompute="auto") if memory is short.',
    "save_on_each_node": "Each rank writes its own share, so use a folder that all hosts share.",
    "enable_jit_checkpoint": "All ranks must save at the same step, so use save_steps.",
}


def plan_for(args: Any, plan: Plan | None) -> Plan:
    """Returns the plan with the type that `args` ask for. Refuses by name what it cannot do."""
    if not isinstance(plan, Plan | None):
        raise PlanError(f"plan must be a Plan, such as Plan(llm=Parallel(pp=2)), not {plan!r}.")
    plan = plan or NO_PLAN
    if refusals := [f"{name}. {remedy}" for name, remedy in _refusals(args, plan)]:
        raise PlanError("\n".join(f"optimus_fx.Trainer cannot honour {why}" for why in refusals))
    return replace(plan, dtype=torch.bfloat16) if args.bf16 else plan


def _refusals(args: Any, plan: Plan) -> Iterator[tuple[str, str]]:
    yield from ((name, remedy) for name, remedy in _SWITCHES.items() if getattr(args, name, None))
    optimizer = getattr(args.optim, "value", args.optim)
    if "lomo" in optimizer or "layerwise" in optimizer:
        yield f"optim={optimizer!r}", "It updates weights during backward. Use another optimizer."
    if "underflow_overflow" in (args.debug or ()):
        yield "debug='underflow_overflow'", "Its hooks read activations. Use the stock Trainer."
    if args.train_sampling_strategy == "batch_rebalance":
        yield "train_sampling_strategy='batch_rebalance'", "Replicas even out their work already."
    if not getattr(args, "dataloader_in_order", True):
        yield "dataloader_in_order=False", "The ranks of a replica must get the same batches."
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            yield f"accelerator_config.{name}", "Each replica loads its own microbatches."
    for name in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
        if (vars(args).get(name) or {}).get("offload"):
            yield f"{name}['offload']", "Activations are recomputed, and never offloaded."
    if args.use_cpu and torch.cuda.is_available():
        yield "use_cpu", "Hide the GPUs with CUDA_VISIBLE_DEVICES= instead."
    if args.n_gpu > 1:
        yield f"n_gpu={args.n_gpu}", f"Launch with `torchrun --nproc-per-node {args.n_gpu}`."
    if args.bf16 and plan.dtype not in (None, torch.bfloat16):
        yield "bf16", f"The plan has dtype={plan.dtype}. Leave one of them out."
    if plan.microbatch_size not in (None, args.per_device_train_batch_size):
        yield (
            f"per_device_train_batch_size={args.per_device_train_batch_size}",
            f"The plan is for microbatch_size={plan.microbatch_size}. Make them equal.",
        )
