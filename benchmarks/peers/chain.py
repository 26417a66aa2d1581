"""LLaVA as one chain of units, which a pipeline may cut anywhere."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads.llava import DEVICE, DTYPE, IMAGE_TOKEN

IGNORED = -100


class Unit(nn.Module):
    """Its `forward` takes the previous unit's output and the microbatch's token ids."""

    letter: str  # in a split's description


class VisionLayer(Unit):
    letter = "V"

    def __init__(self, layer: nn.Module, *stem: nn.Module) -> None:
        super().__init__()
        self.stem, self.layer = nn.Sequential(*stem), layer

    def forward(self, hidden: torch.Tensor, input_ids: torch.Tensor) -> torch.Tensor:
        return self.layer(self.stem(hidden), None)


class Projector(Unit):
    """It also embeds the text, and puts the images' features in their places."""

    letter = "P"

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.projector = model.model.multi_modal_projector
        self.embedding = model.get_input_embeddings()

    def forward(self, hidden: torch.Tensor, input_ids: torch.Tensor) -> torch.Tensor:
        is_image = (input_ids == IMAGE_TOKEN)[..., None]
        return self.embedding(input_ids).masked_scatter(is_image, self.projector(hidden[:, 1:]))


class LlmLayer(Unit):
    letter = "L"

    def __init__(self, layer: nn.Module, tables: tuple[torch.Tensor, torch.Tensor]) -> None:
        super().__init__()
        self.layer, self.tables = layer, tables

    def forward(self, hidden: torch.Tensor, input_ids: torch.Tensor) -> torch.Tensor:
        return self.layer(hidden, position_embeddings=self.tables)  # no mask: the causal fast path


class Head(Unit):
    letter = "H"

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.norm, self.head = model.model.language_model.norm, model.lm_head

    def forward(self, hidden: torch.Tensor, input_ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(hidden))


class Stage(nn.Module):
    def __init__(self, units: Sequence[Unit]) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)

    def forward(self, hidden: torch.Tensor, input_ids: torch.Tensor) -> torch.Tensor:
        for unit in self.units:
            hidden = unit(hidden, input_ids)
        return hidden


def units_of(model: nn.Module, tokens: int) -> list[Unit]:
    """The first takes pixels, and the last gives logits. Rotary tables are computed once."""
    vision, llm = model.model.vision_tower, model.model.language_model
    positions = torch.arange(tokens, device=DEVICE)[None]
    tables = llm.rotary_emb(torch.empty(0, device=DEVICE, dtype=DTYPE), positions)
    first, *rest = vision.encoder.layers
    return [
        VisionLayer(first, vision.embeddings, vision.pre_layrnorm),
        *(VisionLayer(layer) for layer in rest),
        Projector(model),
        *(LlmLayer(layer, tables) for layer in llm.layers),
        Head(model),
    ]


def describe(units: Sequence[Unit]) -> str:
    """Such as "4V+P+2L": four vision layers, the projector and two LLM layers."""
    letters = [unit.letter for unit in units]
    counts = {letter: letters.count(letter) for letter in letters}
    return "+".join(f"{n}{letter}" if letter in "VL" else letter for letter, n in counts.items())


def next_tokens(labels: torch.Tensor) -> torch.Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()


def causal_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), next_tokens(labels))
