"""Microbatches for the benchmark's LLaVA, of random lengths and with 0 to 4 images."""

import random

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workloads.llava import IMAGE_TOKEN, IMAGE_TOKENS, PATCH, SAMPLES, SIDE, Batch

PIXELS = SIDE * PATCH
SKEWED = 4, 1, 4, 1, 1, 1  # images in each microbatch
_CONTROL_TOKENS = 4  # at the vocabulary's end, so that random text has none


def _text(rng: random.Random, image_tokens: list[list[int]], most_words: int) -> Batch:
    """Takes each sample's images' numbers of tokens. It pads to the longest, as collators do."""
    rows, most_words = [], max(most_words, 32)  # the smoke size asks for too few
    for counts in image_tokens:
        words = rng.choices(range(3, IMAGE_TOKEN - _CONTROL_TOKENS), k=rng.randint(16, most_words))
        images = [token for count in counts for token in (*[IMAGE_TOKEN] * count, 2)]
        rows.append(torch.tensor([1, *images, *words]))
    input_ids = pad_sequence(rows, batch_first=True)
    labels = input_ids.masked_fill((input_ids == IMAGE_TOKEN) | (input_ids == 0), -100)
    return {"input_ids": input_ids, "labels": labels, "attention_mask": (input_ids > 0).long()}


def _counts(rng: random.Random, images: int | None) -> list[int]:
    """Each image goes to a random sample."""
    owners = rng.choices(range(SAMPLES), k=rng.randint(0, 4) if images is None else images)
    return [owners.count(sample) for sample in range(SAMPLES)]


def _noise(rng: random.Random, *sizes: int) -> torch.Tensor:
    return torch.randn(sizes, generator=torch.Generator().manual_seed(rng.getrandbits(32)))


def llava_microbatch(rng: random.Random, images: int | None = None) -> Batch:
    counts = _counts(rng, images)
    batch = _text(rng, [[IMAGE_TOKENS] * count for count in counts], IMAGE_TOKENS)
    return batch | (
        {"pixel_values": _noise(rng, sum(counts), 3, PIXELS, PIXELS)} if any(counts) else {}
    )
