"""A LLaVA of any depth whose tensors are so small that a step's time is all the host's."""

import torch
import transformers as hf

VOCABULARY = 64


def narrow_llava(layers: int, vision_layers: int, side: int = 2, width: int = 8) -> torch.nn.Module:
    """An image has `side` squared patches."""
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(
            **sizes, num_hidden_layers=vision_layers, image_size=14 * side, patch_size=14
        ),
        text_config=hf.LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=VOCABULARY),
        image_token_id=0,
        image_seq_length=side**2,
    )
    return hf.LlavaForConditionalGeneration(config).train()


def narrow_microbatch(tokens: int = 8, side: int = 2) -> dict[str, torch.Tensor]:
    text = torch.randint(1, VOCABULARY, (1, tokens))
    text[:, : side**2] = 0
    pixels = torch.randn(1, 3, 14 * side, 14 * side)
    mask, labels = torch.ones_like(text), text.masked_fill(text == 0, -100)
    return {"input_ids": text, "labels": labels, "attention_mask": mask, "pixel_values": pixels}
