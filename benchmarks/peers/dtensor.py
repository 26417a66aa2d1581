"""PyTorch's own tensor parallelism, `parallelize_module` on DTensors."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from benchmarks.harness.contender import Contender, accumulate
from benchmarks.harness.timing import Tuning, fastest
from benchmarks.workloads.llava import DEVICE, Workload, make_optimizer

_QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
# A layer's column and row products.
LLAMA = (*_QKV, "mlp.gate_proj", "mlp.up_proj"), ("self_attn.o_proj", "mlp.down_proj")
CLIP = (*_QKV, "mlp.fc1"), ("self_attn.out_proj", "mlp.fc2")


def _styles(columns: tuple[str, ...], rows: tuple[str, ...]) -> dict[str, ParallelStyle]:
    """A block's input becomes a DTensor once, so that its columns share one backward all-reduce."""
    whole = {"hidden_states": Replicate()}
    return {
        "self_attn": PrepareModuleInput(
            input_kwarg_layouts=whole, desired_input_kwarg_layouts=whole
        ),
        "mlp": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
        **{path: ColwiseParallel() for path in columns},
        **{path: RowwiseParallel() for path in rows},
    }


def dtensor(workload: Workload, shard_encoder: bool) -> Contender:
    model, count = workload.model(), len(workload.microbatches)
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for layer in model.model.language_model.layers:
        parallelize_module(layer, mesh, _styles(*LLAMA))
    for layer in model.model.vision_tower.encoder.layers if shard_encoder else ():
        parallelize_module(layer, mesh, _styles(*CLIP))
    # A fused optimizer takes no mix of DTensors and plain ones.
    groups = [
        {"params": [own for own in model.parameters() if isinstance(own, DTensor) == is_sharded]}
        for is_sharded in (True, False)
    ]
    return Contender(
        "DTensor TP of layers" + (", encoder" if shard_encoder else ""),
        lambda: accumulate(model(**one).loss / count for one in workload.microbatches),
        make_optimizer(groups, workload.learning_rate),
        model.parameters,
    )


def best_dtensor(workload: Workload, tuning: Tuning) -> Contender:
    """Microbatches run one after another, so one is enough to tune on."""
    short = workload._replace(microbatches=workload.microbatches[:1])
    best = fastest(lambda shard: dtensor(short, shard), [False, True], 2 * tuning.rounds)
    return dtensor(workload, best)
