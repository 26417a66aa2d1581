"""The LLaVA and the batch that every benchmark trains."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf

from optimus_fx.clock import time_runs

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32

# The LLM's width, the heads, the samples of a microbatch, and the patches along an image's side.
SIZES = {"cpu": (256, 4, 2, 16), "gpu": (2048, 16, 8, 16), "smoke": (32, 2, 2, 2)}
SIZE = os.environ.get("BENCHMARK_SIZE", "gpu" if ON_GPU else "cpu")
WIDTH, HEADS, SAMPLES, SIDE = SIZES[SIZE]
VOCABULARY = 1024
IMAGE_TOKEN = VOCABULARY - 1
IMAGE_TOKENS = SIDE**2
TOKENS = 2 * IMAGE_TOKENS
PATCH = 14
LEARNING_RATE = 1e-4

Batch = dict[str, torch.Tensor]


class Workload(NamedTuple):
    model: Callable[[], torch.nn.Module]  # a new one at each call, with the same weights
    microbatches: list[Batch]
    learning_rate: float = LEARNING_RATE


def llava() -> hf.LlavaForConditionalGeneration:
    """It takes the last vision layer's output, so there is no dead code for a compiler to drop."""
    torch.manual_seed(0)
    vision = hf.CLIPVisionConfig(
        hidden_size=WIDTH * 3 // 4,
        intermediate_size=WIDTH * 3,
        num_hidden_layers=12,
        num_attention_heads=HEADS,
        image_size=SIDE * PATCH,
        patch_size=PATCH,
    )
    text = hf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 11 // 4,
        num_hidden_layers=8,
        num_attention_heads=HEADS,
        use_cache=False,
    )
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_id=IMAGE_TOKEN,
        image_seq_length=IMAGE_TOKENS,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config).to(DEVICE, DTYPE).train()


def make_batch(microbatches: int) -> Batch:
    """Label counts are equal, since the peers average microbatches without weighting them."""
    generator = torch.Generator().manual_seed(0)
    samples = SAMPLES * microbatches
    input_ids = torch.randint(0, IMAGE_TOKEN, (samples, TOKENS), generator=generator)
    input_ids[:, 1 : 1 + IMAGE_TOKENS] = IMAGE_TOKEN
    pixels = torch.randn(samples, 3, SIDE * PATCH, SIDE * PATCH, generator=generator)
    batch = {
        "input_ids": input_ids,
        "labels": input_ids.masked_fill(input_ids == IMAGE_TOKEN, -100),
        "pixel_values": pixels.to(DTYPE),
    }
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def microbatches_of(batch: Batch) -> list[Batch]:
    columns = (tensor.split(SAMPLES) for tensor in batch.values())
    return [dict(zip(batch, pieces, strict=True)) for pieces in zip(*columns, strict=True)]


def make_optimizer(parameters, learning_rate: float = LEARNING_RATE) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=learning_rate, fused=True)


def encoder_share() -> float:
    """Of an eager microbatch's forward and backward time."""
    model, batch = llava(), make_batch(1)

    def encoder() -> torch.Tensor:
        features = model.model.get_image_features(batch["pixel_values"]).pooler_output
        return torch.cat(list(features)).sum()

    def seconds(forward) -> float:
        return time_runs(lambda: forward().backward(), DEVICE, 1)

    rounds = [(seconds(encoder), seconds(lambda: model(**batch).loss)) for _ in range(4)]
    return min(own for own, _ in rounds) / min(whole for _, whole in rounds)
