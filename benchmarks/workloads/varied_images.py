"""A small Qwen3-VL, and microbatches for it that never repeat, as in fine-tuning on real images."""

import math
import random
from typing import NamedTuple

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from benchmarks.peers.chain import IGNORED
from benchmarks.workloads.llava import DEVICE, DTYPE, Batch

PADDING, IMAGE, VIDEO, VISION_START, VISION_END, FIRST_WORD = range(6)
TOKEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}
SAMPLES = 2
HEADS = 4
EXPERTS, CHOICES = 16, 4
MERGE = 2  # a token stands for this many patches along each side


class Sizes(NamedTuple):
    layers: int
    width: int
    vision_layers: int
    vision_width: int
    vocabulary: int
    patch: int  # pixels along its side
    # The least and the most of each.
    patches: tuple[int, int]
    prompt_tokens: tuple[int, int]
    answer_tokens: tuple[int, int]


FINE_TUNING = Sizes(8, 256, 6, 128, 6000, 16, (150, 1000), (10, 30), (40, 80))
TINY = Sizes(2, 64, 2, 32, 256, 4, (16, 120), (3, 12), (4, 24))


def qwen3_vl(sizes: Sizes, experts: int = 0) -> hf.PreTrainedModel:
    """Every second vision layer also feeds one of the LLM's first layers. With `experts`, those
    that a token chooses are together as wide as the dense MLP, as in Qwen3-VL-30B-A3B."""
    torch.manual_seed(0)
    head = sizes.width // HEADS
    sections = [head // 4, head // 8, head // 8]
    mixture = {"num_experts": experts, "num_experts_per_tok": CHOICES}
    mixture |= {"moe_intermediate_size": 3 * sizes.width // CHOICES}
    config = (hf.Qwen3VLMoeConfig if experts else hf.Qwen3VLConfig)(
        vision_config={
            "depth": sizes.vision_layers,
            "hidden_size": sizes.vision_width,
            "intermediate_size": 4 * sizes.vision_width,
            "num_heads": HEADS,
            "patch_size": sizes.patch,
            "out_hidden_size": sizes.width,
            "deepstack_visual_indexes": list(range(0, sizes.vision_layers, 2)),
        },
        text_config={
            "vocab_size": sizes.vocabulary,
            "num_hidden_layers": sizes.layers,
            "hidden_size": sizes.width,
            "intermediate_size": 3 * sizes.width,
            "num_attention_heads": HEADS,
            "num_key_value_heads": HEADS // 2,
            "head_dim": head,
            "rope_parameters": {
                "rope_type": "default",
                "mrope_section": sections,
                "rope_theta": 5e6,
            },
            "pad_token_id": PADDING,
            **(mixture if experts else {}),
        },
        **TOKEN_IDS,
    )
    return hf.AutoModelForImageTextToText.from_config(config).to(DEVICE, DTYPE).train()


def random_grid(patch_range: tuple[int, int], rng: random.Random) -> tuple[int, int, int]:
    """An image's frames, rows and columns of patches. One side is at most twice the other."""
    least, most = patch_range
    while True:
        patches, aspect = rng.uniform(least, most), 2 ** rng.uniform(-1, 1)
        rows, columns = (
            MERGE * round(math.sqrt(patches * ratio) / MERGE) for ratio in (aspect, 1 / aspect)
        )
        if least <= rows * columns <= most:
            return 1, rows, columns


def microbatch(sizes: Sizes, rng: random.Random) -> Batch:
    """Samples of one to three images, a prompt and a labelled answer, padded on the right."""

    def words(count: tuple[int, int]) -> list[int]:
        return rng.choices(range(FIRST_WORD, sizes.vocabulary), k=rng.randint(*count))

    grids, texts, labels = [], [], []
    for _ in range(SAMPLES):
        prompt = []
        for _ in range(rng.randint(1, 3)):
            grids.append(random_grid(sizes.patches, rng))
            prompt += [VISION_START, *[IMAGE] * (math.prod(grids[-1]) // MERGE**2), VISION_END]
        prompt += words(sizes.prompt_tokens)
        answer = words(sizes.answer_tokens)
        texts.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([IGNORED] * len(prompt) + answer))

    input_ids = pad_sequence(texts, batch_first=True, padding_value=PADDING)
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    # A patch has three colours and two frames, as the processor repeats a still image.
    pixels = torch.randn(sum(map(math.prod, grids)), 3 * 2 * sizes.patch**2, generator=generator)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != PADDING).long(),
        "mm_token_type_ids": (input_ids == IMAGE).int(),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        "pixel_values": pixels.to(DTYPE),
        "image_grid_thw": torch.tensor(grids),
    }


def video(sizes: Sizes, frames: int, rng: random.Random) -> Batch:
    """One sample. A word for its time stands before each frame, and a labelled answer follows."""
    grid = frames, *random_grid(sizes.patches, rng)[1:]
    frame = [FIRST_WORD, VISION_START, *[VIDEO] * (math.prod(grid[1:]) // MERGE**2), VISION_END]
    answer = rng.choices(range(FIRST_WORD, sizes.vocabulary), k=sizes.answer_tokens[1])
    input_ids = torch.tensor([frame * frames + answer])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    pixels = torch.randn(math.prod(grid), 3 * 2 * sizes.patch**2, generator=generator)
    return {
        "input_ids": input_ids,
        "mm_token_type_ids": 2 * (input_ids == VIDEO).int(),
        "labels": torch.tensor([[IGNORED] * len(frame) * frames + answer]),
        "pixel_values_videos": pixels.to(DTYPE),
        "video_grid_thw": torch.tensor([grid]),
    }


def samples_of(batch: Batch) -> list[Batch]:
    """Takes a microbatch apart, into samples without padding."""
    counts = (batch["input_ids"] == VISION_START).sum(1).tolist()
    grids = batch["image_grid_thw"].split(counts)
    pixels = batch["pixel_values"].split([int(own.prod(1).sum()) for own in grids])
    texts = "input_ids", "mm_token_type_ids", "labels"
    return [
        {name: batch[name][row : row + 1, :length] for name in texts}
        | {"pixel_values": pixels[row], "image_grid_thw": grids[row]}
        for row, length in enumerate(batch["attention_mask"].sum(1).tolist())
    ]
