"""Tiny models and seeded batches, built alike in every process."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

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


def with_lora(model):
    import peft  # the checks of a GPU use this file, and do not need peft

    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(model, config)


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


def with_images(seed, counts, words):
    """`counts` are each sample's images. The last sample is padded."""
    batch = microbatch(seed, length=max(counts) * IMAGE_TOKENS + words, images=False)
    for row, count in enumerate(counts):
        batch["input_ids"][row, 1 : 1 + count * IMAGE_TOKENS] = IMAGE_TOKEN
    batch["attention_mask"][-1, -1 - seed % 2 :] = 0
    is_label = (batch["input_ids"] != IMAGE_TOKEN) & (batch["attention_mask"] == 1)
    batch["labels"] = torch.where(is_label, batch["input_ids"], -100)
    pixels = torch.randn(sum(counts), 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return batch | ({"pixel_values": pixels} if any(counts) else {})


def concatenated(microbatches):
    return {key: torch.cat([item[key] for item in microbatches]) for key in microbatches[0]}


class Block(nn.Module):
    """Fused qkv and a hard-coded head count. `style` picks one of the usual ways to write it."""

    def __init__(self, style="unbind", dropout=0.0):
        super().__init__()
        self.style = style
        self.norm1, self.norm2 = nn.LayerNorm(16), nn.LayerNorm(16)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(
            nn.Linear(16, 24), nn.GELU(), nn.Dropout(dropout), nn.Linear(24, 16)
        )
        self.dropout = nn.Dropout(dropout)

    def attend(self, x):
        samples, length, _ = x.shape
        fused = self.qkv(x)
        if self.style == "interleaved":
            query, key, value = fused.view(samples, length, 4, 12).transpose(1, 2).chunk(3, -1)
        elif self.style == "split":
            pieces = fused.split(16, -1)
            query, key, value = (p.view(samples, length, 4, 4).transpose(1, 2) for p in pieces)
        else:
            query, key, value = fused.view(samples, length, 3, 4, 4).permute(2, 0, 3, 1, 4)
        if self.style == "softmax":
            mixed = (query @ key.mT / 2).softmax(-1) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value)
        return self.out(mixed.transpose(1, 2).reshape(samples, length, 16))

    def forward(self, x):
        if self.style == "post-norm":
            x = self.norm1(x + self.attend(x))
            return self.norm2(x + self.mlp(x))
        x = x + self.dropout(self.attend(self.norm1(x)))
        return x + self.mlp(self.norm2(x))


class Plain(nn.Module):
    """No Hugging Face, its own argument names, and an encoder for each of `senses`."""

    def __init__(self, senses=("sight",), block=Block, **options):
        super().__init__()
        torch.manual_seed(0)
        self.senses = nn.ModuleDict(
            {
                name: nn.Sequential(nn.Linear(6, 16), block(**options), block(**options))
                for name in senses
            }
        )
        self.words = nn.Embedding(20, 16)
        self.blocks = nn.ModuleList([block(**options), block(**options)])
        self.head = nn.Linear(16, 20)

    def logits(self, text, media):
        features = [self.senses[name](signal) for name, signal in media.items()]
        x = self.words(text)
        if features:
            x = torch.cat([torch.cat(features, 1), x], 1)
        for block in self.blocks:
            x = block(x)
        return self.head(x[:, -text.shape[1] :])

    def loss(self, logits, labels):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    def forward(self, text, labels, **media):
        return self.loss(self.logits(text, media), labels)


def plain_microbatch(seed, senses=("sight",), length=6):
    generator = torch.Generator().manual_seed(seed)
    text = torch.randint(0, 20, (2, length), generator=generator)
    labels = text.clone()
    labels[:, : 1 + seed % 3] = -100
    media = {name: torch.randn(2, 3, 6, generator=generator) for name in senses}
    return {"text": text, "labels": labels, **media}


def steps_of(make, microbatches=3, steps=2, **options):
    return [
        [make(step * microbatches + index, **options) for index in range(microbatches)]
        for step in range(steps)
    ]
