"""Tiny models and seeded batches, built alike in every process."""

import torch
import transformers as hf

IMAGE_TOKEN = 63
IMAGE_TOKENS = 4


def llava(text_config=hf.LlamaConfig, *, layers=4, vision_layers=3, attention="sdpa", **text):
    """Grouped-query heads. The last vision layer is dead code, as in the real LLaVA."""
    torch.manual_seed(0)
    vision = hf.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=vision_layers,
        num_attention_heads=4,
        image_size=8,
        patch_size=4,
    )
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=text_config(**{**decoder_settings(layers), **text}),
        image_token_id=IMAGE_TOKEN,
        image_seq_length=IMAGE_TOKENS,
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        attn_implementation=attention,
    )
    return hf.LlavaForConditionalGeneration(config).train()


def decoder_settings(layers):
    return {
        "vocab_size": 64,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def microbatch(seed, *, samples=2, length=10, images=True, padded=False):
    """Each has a different number of labels."""
    generator = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(0, IMAGE_TOKEN, (samples, length), generator=generator)
    labels = input_ids.clone()
    labels[:, : 1 + IMAGE_TOKENS + seed % 4] = -100
    batch = {"input_ids": input_ids, "labels": labels, "attention_mask": torch.ones_like(labels)}
    if padded:
        batch["attention_mask"][0, -2:] = 0
        labels[0, -2:] = -100
    if images:
        input_ids[:, 1 : 1 + IMAGE_TOKENS] = IMAGE_TOKEN
        batch["pixel_values"] = torch.randn(samples, 3, 8, 8, generator=generator)
    return batch


def concatenated(microbatches):
    return {key: torch.cat([item[key] for item in microbatches]) for key in microbatches[0]}
