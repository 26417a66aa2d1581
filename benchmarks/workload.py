"""The LLaVA and the batch that every benchmark trains."""

import time

import torch
import transformers as hf

SAMPLES = 2  # a microbatch
TOKENS = 512
VOCABULARY = 1024
IMAGE_TOKEN = VOCABULARY - 1
IMAGE_TOKENS = 256

Batch = dict[str, torch.Tensor]


def llava() -> hf.LlavaForConditionalGeneration:
    """It takes the last vision layer's output, so there is no dead code for a compiler to drop."""
    torch.manual_seed(0)
    vision = hf.CLIPVisionConfig(
        hidden_size=192,
        intermediate_size=768,
        num_hidden_layers=12,
        num_attention_heads=4,
        image_size=224,
        patch_size=14,
    )
    text = hf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=8,
        num_attention_heads=4,
        use_cache=False,
    )
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_id=IMAGE_TOKEN,
        image_seq_length=IMAGE_TOKENS,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config).train()


def make_batch(microbatches: int) -> Batch:
    """Label counts are equal, since the peers average microbatches without weighting them."""
    generator = torch.Generator().manual_seed(0)
    samples = SAMPLES * microbatches
    input_ids = torch.randint(0, IMAGE_TOKEN, (samples, TOKENS), generator=generator)
    input_ids[:, 1 : 1 + IMAGE_TOKENS] = IMAGE_TOKEN
    return {
        "input_ids": input_ids,
        "labels": input_ids.masked_fill(input_ids == IMAGE_TOKEN, -100),
        "pixel_values": torch.randn(samples, 3, 224, 224, generator=generator),
    }


def microbatches_of(batch: Batch) -> list[Batch]:
    columns = (tensor.split(SAMPLES) for tensor in batch.values())
    return [dict(zip(batch, pieces, strict=True)) for pieces in zip(*columns, strict=True)]


def make_optimizer(parameters) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4, fused=True)


def encoder_share() -> float:
    """Of an eager microbatch's forward and backward time."""
    model, batch = llava(), make_batch(1)

    def encoder() -> torch.Tensor:
        features = model.model.get_image_features(batch["pixel_values"]).pooler_output
        return torch.cat(list(features)).sum()

    def seconds(forward) -> float:
        start = time.perf_counter()
        forward().backward()
        return time.perf_counter() - start

    rounds = [(seconds(encoder), seconds(lambda: model(**batch).loss)) for _ in range(4)]
    return min(own for own, _ in rounds) / min(whole for _, whole in rounds)
