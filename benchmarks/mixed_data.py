"""Models of the benchmark's size, and microbatches of random lengths with 0 to 4 images."""

import random

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence
from workload import IMAGE_TOKEN, IMAGE_TOKENS, PATCH, SAMPLES, SIDE, Batch, llava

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


def _settings() -> tuple[dict, dict]:
    config = llava().config
    shared = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    vision = {key: getattr(config.vision_config, key) for key in (*shared, "patch_size")}
    text = {key: getattr(config.text_config, key) for key in (*shared, "vocab_size", "use_cache")}
    return vision, text | {"num_key_value_heads": text["num_attention_heads"]}


def smolvlm() -> hf.Idefics3ForConditionalGeneration:
    vision, text = _settings()
    config = hf.Idefics3Config(
        vision_config=vision | {"image_size": PIXELS},
        text_config=text | {"model_type": "llama"},
        image_token_id=IMAGE_TOKEN,
        pad_token_id=0,
        use_cache=False,
    )
    return hf.Idefics3ForConditionalGeneration(config).train()


def smolvlm_microbatch(rng: random.Random, images: int | None = None) -> Batch:
    """A sample with fewer images is filled up with blank ones, as by SmolVLM's processor."""
    counts = _counts(rng, images)
    batch = _text(rng, [[IMAGE_TOKENS // 4] * count for count in counts], 2 * IMAGE_TOKENS)
    if not any(counts):
        return batch
    pixels = pad_sequence([_noise(rng, n, 3, PIXELS, PIXELS) for n in counts], batch_first=True)
    return batch | {"pixel_values": pixels, "pixel_attention_mask": pixels[:, :, 0] != 0}


def qwen_vl() -> hf.Qwen2_5_VLForConditionalGeneration:
    vision, text = _settings()
    depth, heads = vision.pop("num_hidden_layers"), vision.pop("num_attention_heads")
    vision |= {"depth": depth, "num_heads": heads, "out_hidden_size": text["hidden_size"]}
    eighth = text["hidden_size"] // heads // 8
    rope = {
        "rope_type": "default",
        "mrope_section": [2 * eighth, eighth, eighth],
        "rope_theta": 1e4,
    }
    config = hf.Qwen2_5_VLConfig(
        vision_config=vision | {"fullatt_block_indexes": [depth // 2 - 1, depth - 1]},
        text_config=text | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        image_token_id=IMAGE_TOKEN,
        video_token_id=IMAGE_TOKEN - 1,
        vision_start_token_id=IMAGE_TOKEN - 2,
        vision_end_token_id=IMAGE_TOKEN - 3,
    )
    return hf.Qwen2_5_VLForConditionalGeneration(config).train()


def qwen_vl_microbatch(rng: random.Random, images: int | None = None) -> Batch:
    def side() -> int:
        return 2 * rng.randint(max(SIDE // 4, 1), SIDE * 3 // 4)

    grids = [[(1, side(), side()) for _ in range(count)] for count in _counts(rng, images)]
    batch = _text(rng, [[h * w // 4 for _, h, w in own] for own in grids], 2 * IMAGE_TOKENS)
    if not any(grids):
        return batch
    all_grids = torch.tensor([grid for own in grids for grid in own])
    return batch | {
        "pixel_values": _noise(rng, int(all_grids.prod(1).sum()), 3 * 2 * PATCH**2),
        "image_grid_thw": all_grids,
        "mm_token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).int(),
    }


MODELS = {
    "llava": (llava, llava_microbatch),
    "smolvlm": (smolvlm, smolvlm_microbatch),
    "qwen-vl": (qwen_vl, qwen_vl_microbatch),
}
