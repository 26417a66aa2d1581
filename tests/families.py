"""Tiny Hugging Face models of other families than LLaVA, each with a seeded microbatch."""

import torch
import transformers as hf
from models import decoder_settings

MEDIA_TOKEN = 63


def text_microbatch(seed, media_tokens, length=8):
    """A row for each item of `media_tokens`, with that many placeholders."""
    generator = torch.Generator().manual_seed(seed)
    sizes = len(media_tokens), max(media_tokens) + length
    input_ids = torch.randint(3, 60, sizes, generator=generator)
    for row, count in enumerate(media_tokens):
        input_ids[row, 1 : 1 + count] = MEDIA_TOKEN
    labels = input_ids.masked_fill(input_ids == MEDIA_TOKEN, -100)
    batch = {"input_ids": input_ids, "labels": labels, "attention_mask": torch.ones_like(labels)}
    return batch, generator


def smolvlm():
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    config = hf.Idefics3Config(
        vision_config=vision,
        text_config={"model_type": "llama", **decoder_settings(2)},
        image_token_id=MEDIA_TOKEN,
        pad_token_id=0,
    )
    return hf.Idefics3ForConditionalGeneration(config).train()


def smolvlm_microbatch(seed):
    """The second image is padded."""
    batch, generator = text_microbatch(seed, [4, 4])
    mask = torch.ones(2, 1, 16, 16, dtype=torch.bool)
    mask[1, :, :, 12:] = False
    pixels = torch.randn(2, 1, 3, 16, 16, generator=generator)
    return {**batch, "pixel_values": pixels, "pixel_attention_mask": mask}


def qwen_vl():
    torch.manual_seed(0)
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"patch_size": 2, "window_size": 8, "out_hidden_size": 32}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    config = hf.Qwen2_5_VLConfig(
        vision_config={**vision, "fullatt_block_indexes": [1]},
        text_config={**decoder_settings(2), "rope_parameters": rope},
        image_token_id=MEDIA_TOKEN,
        video_token_id=62,
        vision_start_token_id=61,
        vision_end_token_id=60,
    )
    return hf.Qwen2_5_VLForConditionalGeneration(config).train()


def qwen_vl_microbatch(seed, grids=((1, 4, 6), (1, 2, 4))):
    """Two images of different sizes, packed into one sequence of windows."""
    grids = torch.tensor(grids)
    batch, generator = text_microbatch(seed, (grids.prod(1) // 4).tolist())
    pixels = torch.randn(int(grids.prod(1).sum()), 3 * 2 * 2 * 2, generator=generator)
    kinds = (batch["input_ids"] == MEDIA_TOKEN).int()
    return {**batch, "pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": kinds}


def qwen_audio():
    torch.manual_seed(0)
    audio = {"num_mel_bins": 6, "d_model": 16, "encoder_ffn_dim": 32, "encoder_layers": 2}
    audio |= {"encoder_attention_heads": 2, "max_source_positions": 12}
    config = hf.Qwen2AudioConfig(
        audio_config=audio,
        text_config={"model_type": "qwen2", **decoder_settings(2)},
        audio_token_index=MEDIA_TOKEN,
    )
    return hf.Qwen2AudioForConditionalGeneration(config).train()


def qwen_audio_microbatch(seed):
    """The second clip is padded."""
    batch, generator = text_microbatch(seed, [6, 4])
    mask = torch.ones(2, 24, dtype=torch.long)
    mask[1, 16:] = 0
    features = torch.randn(2, 6, 24, generator=generator)
    return {**batch, "input_features": features, "feature_attention_mask": mask}


def _siglip(**settings):
    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    return vision | {"num_attention_heads": 2, "image_size": 8, "patch_size": 2, **settings}


def llava_next():
    torch.manual_seed(0)
    config = hf.LlavaNextConfig(
        vision_config=hf.CLIPVisionConfig(**_siglip(patch_size=4, num_hidden_layers=3)),
        text_config=hf.LlamaConfig(**decoder_settings(2)),
        image_token_index=MEDIA_TOKEN,
        image_grid_pinpoints=[[8, 16], [16, 8], [16, 16]],
    )
    return hf.LlavaNextForConditionalGeneration(config).train()


def llava_next_microbatch(seed):
    """A wide image in two tiles, and a square one in four. Each has an overview too."""
    batch, generator = text_microbatch(seed, [4 + 2 * 5, 4 + 4 * 5])
    pixels = torch.randn(2, 5, 3, 8, 8, generator=generator)
    return {**batch, "pixel_values": pixels, "image_sizes": torch.tensor([[8, 16], [16, 16]])}


def qwen3_vl(config=hf.Qwen3VLConfig, model=hf.Qwen3VLForConditionalGeneration, **text):
    """Features of both vision layers enter the LLM's layers."""
    torch.manual_seed(0)
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    config = config(
        vision_config={**vision, "deepstack_visual_indexes": [0, 1]},
        text_config={**decoder_settings(3), "rope_parameters": rope, **text},
        image_token_id=MEDIA_TOKEN,
        video_token_id=62,
        vision_start_token_id=61,
        vision_end_token_id=60,
    )
    return model(config).train()


def qwen3_5(config=hf.Qwen3_5Config, model=hf.Qwen3_5ForConditionalGeneration, **text):
    """Layers of linear attention, which works in chunks of 64 tokens, between ordinary ones."""
    torch.manual_seed(0)
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 1], "rope_theta": 1e4}
    text |= {"layer_types": ["linear_attention", "full_attention"] * 2}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    text |= {"rope_parameters": {**rope, "partial_rotary_factor": 0.75}}
    config = config(
        vision_config=vision,
        text_config={**decoder_settings(4), **text},
        image_token_id=MEDIA_TOKEN,
        video_token_id=62,
        vision_start_token_id=61,
        vision_end_token_id=60,
    )
    return model(config).train()


def gemma3():
    """Tied embeddings, `q_norm`, a sliding window, and image tokens that see each other."""
    torch.manual_seed(0)
    kinds = ["sliding_attention", "full_attention"]
    config = hf.Gemma3Config(
        vision_config=_siglip(vision_use_head=False),
        text_config={**decoder_settings(2), "sliding_window": 6, "layer_types": kinds},
        mm_tokens_per_image=4,
        image_token_index=MEDIA_TOKEN,
    )
    model = hf.Gemma3ForConditionalGeneration(config).train()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return model


def gemma3_microbatch(seed):
    batch, generator = text_microbatch(seed, [4, 4])
    pixels = torch.randn(2, 3, 8, 8, generator=generator)
    kinds = (batch["input_ids"] == MEDIA_TOKEN).long()
    return {**batch, "pixel_values": pixels, "token_type_ids": kinds}


def vit_gpt2():
    """Cross-attention, and `Conv1D` in place of linear layers."""
    torch.manual_seed(0)
    decoder = {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
    decoder |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(**_siglip(patch_size=4)),
        hf.GPT2Config(**decoder, bos_token_id=1, eos_token_id=2),
    )
    config.decoder_start_token_id, config.pad_token_id = 1, 0
    return hf.VisionEncoderDecoderModel(config).train()


def vit_gpt2_microbatch(seed, length=8):
    """The model makes its own input from the labels, the first of which is so left out."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, 60, (2, length), generator=generator)
    labels[:, 0], labels[0, length - 1 - seed % 3 :] = -100, -100
    return {"pixel_values": torch.randn(2, 3, 8, 8, generator=generator), "labels": labels}
