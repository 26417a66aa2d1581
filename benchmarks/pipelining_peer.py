"""`torch.distributed.pipelining`'s 1F1B on two stages, with the encoder on stage 0."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from workload import DEVICE, IMAGE_TOKEN, SAMPLES, Batch, llava, make_optimizer


class Layers(nn.Module):
    def __init__(self, model: nn.Module, span: slice) -> None:
        super().__init__()
        self.layers = model.model.language_model.layers[span]
        self.rotary = model.model.language_model.rotary_emb

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        tables = self.rotary(hidden, torch.arange(hidden.shape[1], device=DEVICE)[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=tables)  # no mask: the causal fast path
        return hidden


class FirstStage(nn.Module):
    def __init__(self, model: nn.Module, layers: int) -> None:
        super().__init__()
        self.vision = model.model.vision_tower
        self.projector = model.model.multi_modal_projector
        self.embedding = model.get_input_embeddings()
        self.layers = Layers(model, slice(layers))

    def forward(self, input_ids: torch.Tensor, pixel_values: torch.Tensor) -> torch.Tensor:
        features = self.projector(self.vision(pixel_values).last_hidden_state[:, 1:])
        is_image = (input_ids == IMAGE_TOKEN)[..., None]
        return self.layers(self.embedding(input_ids).masked_scatter(is_image, features))


def causal_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    shifted = F.pad(labels[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(logits.flatten(0, 1).float(), shifted.flatten())


def pipelining_step(batch: Batch, first_layers: int) -> Callable[[], float]:
    """With `first_layers` LLM layers beside the encoder. The last rank returns the loss."""
    model, rank = llava(), dist.get_rank()
    if rank == 0:
        module = FirstStage(model, first_layers)
    else:
        rest = Layers(model, slice(first_layers, None))
        module = nn.Sequential(rest, model.model.language_model.norm, model.lm_head)
    stage = PipelineStage(module, rank, 2, DEVICE)
    schedule = Schedule1F1B(stage, len(batch["labels"]) // SAMPLES, causal_loss)
    optimizer = make_optimizer(module.parameters())

    def step() -> float:
        losses: list[torch.Tensor] = []
        if rank == 0:
            schedule.step(batch["input_ids"], batch["pixel_values"])
        else:
            schedule.step(target=batch["labels"], losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return sum(loss.item() for loss in losses) / max(len(losses), 1)

    return step
