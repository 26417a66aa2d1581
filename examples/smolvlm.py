"""Fine-tunes SmolVLM-256M-Instruct to name scikit-learn's handwritten digits, in float32.

torchrun --nproc-per-node 2 examples/smolvlm.py --pp 2
torchrun --nproc-per-node 3 examples/smolvlm.py --tp 3
python examples/smolvlm.py --eager    # plain PyTorch, for the same losses
"""

import argparse
import os

import torch
from PIL import Image
from sklearn.datasets import load_digits
from transformers import AutoModelForImageTextToText, AutoProcessor

import optimus_fx
from optimus_fx import Parallel, Plan

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
QUESTION = [{"type": "image"}, {"type": "text", "text": "Which digit is this?"}]


def collate(processor, pixels, digits):
    images = [[Image.fromarray((255 - 15 * p).astype("uint8")).convert("RGB")] for p in pixels]
    question = [{"role": "user", "content": QUESTION}]
    prompt = processor.apply_chat_template(question, add_generation_prompt=True)
    texts = [f"{prompt} A handwritten {NAMES[digit]}.<end_of_utterance>" for digit in digits]
    options = {"return_tensors": "pt", "do_image_splitting": False}
    batch = processor(text=texts, images=images, padding=True, padding_side="right", **options)
    prompt_length = processor(text=prompt, images=images[0], **options)["input_ids"].shape[1]
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"][:, :prompt_length] = -100  # only the answer is learned
    return batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"pp": 1, "tp": 1, "steps": 5, "batch-size": 2, "microbatches": 2}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--eager", action="store_true")
    options = parser.parse_args()
    is_first = os.environ.get("RANK", "0") == "0"

    processor, data = AutoProcessor.from_pretrained(MODEL), load_digits()
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).train()
    plan = Plan(llm=Parallel(pp=options.pp, tp=options.tp), microbatches=options.microbatches)
    compiled = None if options.eager else optimus_fx.compile(model, plan)
    optimizer = torch.optim.AdamW((compiled or model).parameters(), lr=1e-5, fused=True)

    for step in range(options.steps):
        rows = torch.arange(step * options.batch_size, (step + 1) * options.batch_size)
        rows = rows[compiled.dp_rank :: compiled.dp_size] if compiled else rows
        rows = (rows % len(data.target)).tolist()
        batch = collate(processor, data.images[rows], data.target[rows])
        if compiled:
            loss = compiled.step(batch)
            compiled.clip_grad_norm_(1.0)
        else:
            loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if is_first:
            print(f"step {step + 1}: loss {loss.item():.7f}", flush=True)
    if compiled and is_first:
        print(compiled.table())


if __name__ == "__main__":
    main()
