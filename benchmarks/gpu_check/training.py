"""What the checks share: a small model, its steps, and how far from eager a result may be."""

import copy
from collections.abc import Iterable, Sequence

import models
import torch
from parity import eager_step
from torch import nn

from optimus_fx import CompiledModel
from optimus_fx.runtime.weights.standins import whole

Tensor = torch.Tensor
Batch = dict[str, Tensor]


def llava(dtype: torch.dtype = torch.bfloat16, **text: object) -> nn.Module:
    """Its LLM's heads are as wide as a real one's, so a GPU picks the same attention kernels."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    settings = sizes | {"initializer_range": 0.05} | text
    return models.llava(layers=2, vision_layers=2, **settings).to(dtype)


def cast(batch: Batch, dtype: torch.dtype, device: torch.device | str = "cpu") -> Batch:
    return {k: v.to(device, dtype if v.is_floating_point() else v.dtype) for k, v in batch.items()}


def microbatch(seed: int, **options: object) -> Batch:
    return cast(models.microbatch(seed, **options), torch.bfloat16)


def train(compiled: CompiledModel, optimizer: torch.optim.Optimizer, batch: object) -> Tensor:
    """Makes one whole step, and returns its loss."""
    loss = compiled.step(batch)
    compiled.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def joined(tensors: Iterable[Tensor]) -> Tensor:
    """Returns all their elements in float32 on the CPU. Collective if they are sharded."""
    return torch.cat([whole(tensor).flatten().float().cpu() for tensor in tensors])


def gradients(model: nn.Module | CompiledModel) -> Tensor:
    """`torch.compile` gives zeros to an unused layer, where eager gives None."""
    return joined(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())


def eager_gradients(
    model: nn.Module, microbatches: Sequence[Batch], device: torch.device
) -> list[Tensor]:
    """Returns eager's gradients in bfloat16, and in float32."""
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        twin = copy.deepcopy(model).to(device, dtype)
        eager_step(twin, [cast(batch, dtype, device) for batch in microbatches])
        results.append(gradients(twin))
    return results


def distance(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def check_accuracy(what: str, actual: Tensor, eager: Tensor, exact: Tensor) -> str:
    """It may be three times as far from `exact`, eager's result in float32, as `eager` is."""
    error, eager_error = distance(actual, exact), distance(eager, exact)
    text = f"{what}: {error:.1e} from float32, where eager is {eager_error:.1e} from it."
    assert error <= 3 * eager_error + 1e-4, text
    return text
