"""Trains a small LLaVA to name scikit-learn's handwritten digits, with no download.

torchrun --nproc-per-node 2 examples/digits.py

With --checkpoint, it saves as it goes and resumes by itself, as under `torchrun --max-restarts 3`.
"""

import argparse
import os
from pathlib import Path

import torch
import transformers as hf
from sklearn.datasets import load_digits
from tqdm import trange

import optimus_fx
from optimus_fx import Parallel, Plan

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDS = [*NAMES, "<image>", "which", "digit", "?"]
PATCHES = 4
PROMPT = [WORDS.index(word) for word in ["<image>"] * PATCHES + ["which", "digit", "?"]]
HELD_OUT = 360
BATCH_SIZE = 64


def small_llava() -> hf.LlavaForConditionalGeneration:
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4}
    vision = hf.CLIPVisionConfig(
        **sizes, num_hidden_layers=2, image_size=8, patch_size=4, num_channels=1
    )
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=hf.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=len(WORDS)),
        image_token_id=WORDS.index("<image>"),
        image_seq_length=PATCHES,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config)


def collate(images: torch.Tensor, digits: torch.Tensor) -> dict[str, torch.Tensor]:
    input_ids = torch.cat([torch.tensor(PROMPT).expand(len(digits), -1), digits[:, None]], dim=1)
    labels = input_ids.clone()
    labels[:, :-1] = -100  # only the answer is learned
    return {"input_ids": input_ids, "labels": labels, "pixel_values": images}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, help="a folder")
    parser.add_argument("--save-every", type=int, default=50, help="steps")
    options = parser.parse_args()
    steps, checkpoint = options.steps, options.checkpoint
    ranks, is_first = int(os.environ.get("WORLD_SIZE", 1)), os.environ.get("RANK", "0") == "0"

    torch.manual_seed(0)  # every rank draws the same batches
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    digits = torch.tensor(data.target)
    held_out, training = torch.randperm(len(digits)).tensor_split([HELD_OUT])

    plan = Plan(llm=Parallel(pp=2 if ranks % 2 == 0 else 1), microbatches=4)
    compiled = optimus_fx.compile(small_llava(), plan)
    optimizer = torch.optim.AdamW(compiled.parameters(), lr=3e-3, fused=True)
    decay = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    done = 0
    if checkpoint and (checkpoint / "current").exists():
        saved = compiled.load(checkpoint, optimizer)  # and the generator that draws the batches
        done = saved["steps"]
        decay.load_state_dict(saved["decay"])
    progress = trange(done, steps, desc="training", disable=not is_first)
    for step in progress:
        rows = training[torch.randperm(len(training))[:BATCH_SIZE]]
        rows = rows[compiled.dp_rank :: compiled.dp_size]
        loss = compiled.step(collate(images[rows], digits[rows]))
        compiled.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
        if checkpoint and (step + 1) % options.save_every == 0:
            extra = {"steps": step + 1, "decay": decay.state_dict()}
            compiled.save(checkpoint, optimizer, extra, background=True)
    compiled.wait_for_save()

    weights = compiled.full_state_dict()
    if is_first:
        model = small_llava().eval()
        model.load_state_dict(weights)
        with torch.no_grad():
            prompts = torch.tensor(PROMPT).expand(HELD_OUT, -1)
            answers = model(prompts, images[held_out]).logits[:, -1].argmax(-1)
        print(f"\n{compiled.table()}\n")
        print("Shown: ", *(WORDS[digit] for digit in digits[held_out][:8]))
        print("Named: ", *(WORDS[answer] for answer in answers[:8]))
        accuracy = (answers == digits[held_out]).float().mean()
        print(f"Held-out accuracy: {accuracy:.1%} of {HELD_OUT} images")


if __name__ == "__main__":
    main()
