"""Joins pretrained SigLIP, Whisper and SmolLM2, and teaches them to name a digit and a tone.

The encoders are frozen and cached, so only the first epoch runs them.

torchrun --nproc-per-node 2 examples/see_and_hear.py --pp 2
python examples/see_and_hear.py --eager    # plain PyTorch, for the same losses
"""

import argparse
import os

import torch
import torch.nn.functional as F
import transformers as hf
from sklearn.datasets import load_digits
from torch import nn

import optimus_fx
from optimus_fx import Parallel, Plan

SIGHT, SOUND = "google/siglip-base-patch16-224", "openai/whisper-tiny"
LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
HERTZ = {"low": 220, "high": 1760}
SAMPLE_RATE = 16_000


class SeeAndHear(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"dtype": torch.float32}
        self.sight = hf.SiglipVisionModel.from_pretrained(SIGHT, **options).requires_grad_(False)
        self.sound = hf.WhisperModel.from_pretrained(SOUND, **options).encoder.requires_grad_(False)
        self.llm = hf.AutoModelForCausalLM.from_pretrained(LLM, **options)
        self.from_sight = nn.Linear(self.sight.config.hidden_size, self.llm.config.hidden_size)
        self.from_sound = nn.Linear(self.sound.config.d_model, self.llm.config.hidden_size)

    def forward(self, image, audio, input_ids, labels):
        """Each sense gives four tokens, which come before the text."""
        seen = self.sight(image).last_hidden_state.unflatten(1, (4, -1)).mean(2)
        heard = self.sound(audio).last_hidden_state[:, :48].unflatten(1, (4, -1)).mean(2)
        words = self.llm.get_input_embeddings()(input_ids)
        tokens = torch.cat([self.from_sight(seen), self.from_sound(heard), words], 1)
        return self.llm(inputs_embeds=tokens, labels=F.pad(labels, (8, 0), value=-100)).loss


def collate(tokenizer, extractor, data, rows):
    pixels = torch.tensor(data.images[rows], dtype=torch.float32)[:, None] / 8 - 1
    tones = [list(HERTZ)[row % 2] for row in rows]
    time = torch.arange(SAMPLE_RATE) / SAMPLE_RATE
    waves = [torch.sin(2 * torch.pi * HERTZ[tone] * time).numpy() for tone in tones]
    texts = [
        f"A handwritten {NAMES[digit]} and a {tone} tone."
        for digit, tone in zip(data.target[rows], tones, strict=True)
    ]
    text = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    return {
        "image": F.interpolate(pixels, size=224, mode="bilinear").repeat(1, 3, 1, 1),
        "audio": extractor(waves, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features,
        "input_ids": text.input_ids,
        "labels": text.input_ids.masked_fill(text.attention_mask == 0, -100),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"pp": 1, "tp": 1, "epochs": 3, "samples": 8, "batch-size": 4}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--eager", action="store_true")
    options = parser.parse_args()
    is_first = os.environ.get("RANK", "0") == "0"

    torch.manual_seed(0)
    model, data = SeeAndHear().train(), load_digits()
    readers = hf.AutoTokenizer.from_pretrained(LLM), hf.AutoFeatureExtractor.from_pretrained(SOUND)
    plan = Plan(llm=Parallel(pp=options.pp, tp=options.tp), microbatches=2, encoder_cache=2**30)
    compiled = None if options.eager else optimus_fx.compile(model, plan)
    optimizer = torch.optim.AdamW((compiled or model).parameters(), lr=2e-5, fused=True)

    for epoch in range(options.epochs):
        for rows in torch.randperm(options.samples).split(options.batch_size):
            rows = rows[compiled.dp_rank :: compiled.dp_size] if compiled else rows
            batch = collate(*readers, data, rows.tolist())
            if compiled:
                loss = compiled.step(batch)
            else:
                loss = model(**batch)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if is_first:
                print(f"epoch {epoch + 1}: loss {loss.item():.7f}", flush=True)
    if compiled and is_first:
        print(compiled.table())


if __name__ == "__main__":
    main()
