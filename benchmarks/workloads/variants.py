"""The workloads that are compared, each for a given number of microbatches."""

import itertools
import random

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from benchmarks.workloads.llava import (
    DEVICE,
    DTYPE,
    IMAGE_TOKENS,
    SAMPLES,
    SIZE,
    Batch,
    Workload,
    llava,
    make_batch,
    microbatches_of,
)
from benchmarks.workloads.mixed_data import SKEWED, llava_microbatch

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MEL_BINS = 80


def _placed(microbatch: Batch) -> Batch:
    return {
        name: tensor.to(DEVICE, DTYPE if tensor.is_floating_point() else None)
        for name, tensor in microbatch.items()
    }


def plain(count: int) -> Workload:
    return Workload(llava, microbatches_of(make_batch(count)))


def frozen(count: int) -> Workload:
    def model() -> nn.Module:
        whole = llava()
        whole.model.vision_tower.requires_grad_(False)
        return whole

    return plain(count)._replace(model=model)


def skewed(count: int) -> Workload:
    images = enumerate(itertools.islice(itertools.cycle(SKEWED), count))
    return Workload(llava, [_placed(llava_microbatch(random.Random(i), n)) for i, n in images])


class TwoEncoders(nn.Module):
    """LLaVA, with a Whisper encoder of half its vision tower's depth before the text."""

    def __init__(self) -> None:
        super().__init__()
        self.llava = llava()
        vision = self.llava.config.vision_config
        config = hf.WhisperConfig(
            num_mel_bins=MEL_BINS,
            d_model=vision.hidden_size,
            encoder_ffn_dim=vision.intermediate_size,
            encoder_layers=vision.num_hidden_layers // 2,
            encoder_attention_heads=vision.num_attention_heads,
            max_source_positions=IMAGE_TOKENS,
            attn_implementation="sdpa",
        )
        self.sound = WhisperEncoder(config)
        self.from_sound = nn.Linear(vision.hidden_size, self.llava.config.text_config.hidden_size)

    def forward(
        self,
        input_ids: torch.Tensor,
        labels: torch.Tensor,
        pixel_values: torch.Tensor,
        audio: torch.Tensor,
    ) -> CausalLMOutputWithPast:
        heard = self.from_sound(self.sound(audio).last_hidden_state.unflatten(1, (-1, 4)).mean(2))
        seen = torch.stack(self.llava.model.get_image_features(pixel_values).pooler_output)
        is_image = (input_ids == self.llava.config.image_token_id)[..., None]
        words = self.llava.get_input_embeddings()(input_ids).masked_scatter(is_image, seen)
        return self.llava(
            inputs_embeds=torch.cat([heard, words], 1),
            labels=F.pad(labels, (heard.shape[1], 0), value=-100),
        )


def two_encoders(count: int) -> Workload:
    generator = torch.Generator().manual_seed(1)
    audio = torch.randn(SAMPLES * count, MEL_BINS, 2 * IMAGE_TOKENS, generator=generator)
    batch = make_batch(count) | _placed({"audio": audio})
    return Workload(lambda: TwoEncoders().to(DEVICE, DTYPE).train(), microbatches_of(batch))


def _pretrained() -> nn.Module:
    config = hf.AutoConfig.from_pretrained(SMOLVLM)
    config.use_cache = config.text_config.use_cache = False
    if SIZE == "smoke":
        hf.logging.set_verbosity_error()  # it would list each weight that is left out
        config.vision_config.num_hidden_layers, config.text_config.num_hidden_layers = 1, 2
    model = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, config=config, dtype=DTYPE)
    return model.to(DEVICE).train()


def smolvlm(count: int) -> Workload:
    """A microbatch is one image of one colour, in a single tile, with its caption."""
    from PIL import Image  # only this case needs it

    hf.logging.disable_progress_bar()
    processor, rng = hf.AutoProcessor.from_pretrained(SMOLVLM), random.Random(0)
    question = [{"type": "image"}, {"type": "text", "text": "Which colour is this?"}]
    chat = [{"role": "user", "content": question}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)

    def microbatch() -> Batch:
        colour = tuple(rng.randint(100, 255) for _ in range(3))  # three digits, for equal lengths
        batch = processor(
            text=f"{prompt} In red, green and blue it is {colour}.<end_of_utterance>",
            images=[Image.new("RGB", (64, 64), colour)],
            do_image_splitting=False,
            return_tensors="pt",
        )
        tokens = batch["input_ids"]
        labels = tokens.masked_fill(tokens == processor.image_token_id, -100)
        return _placed({**batch, "labels": labels})

    return Workload(_pretrained, [microbatch() for _ in range(count)], learning_rate=1e-5)
