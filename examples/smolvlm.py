"""Fine-tunes SmolVLM-256M-Instruct to name scikit-learn's handwritten digits, in float32.

torchrun --nproc-per-node 2 examples/smolvlm.py --pp 2
torchrun --nproc-per-node 3 examples/smolvlm.py --tp 3
python examples/smolvlm.py --eager    # plain PyTorch, for the same losses

Each rank reads only its share of the weights. It ends by exporting a Hugging Face folder, and
generating from it. With --checkpoint it resumes by itself, as under `torchrun --max-restarts 3`.
"""

import argparse
import os
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, GenerationConfig

import optimus_fx
from optimus_fx import Parallel, Plan

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
QUESTION = [{"type": "image"}, {"type": "text", "text": "Which digit is this?"}]
OPTIONS = {"return_tensors": "pt", "do_image_splitting": False}
IS_FIRST = os.environ.get("RANK", "0") == "0"


def as_image(pixels):
    return Image.fromarray((255 - 15 * pixels).astype("uint8")).convert("RGB")


def prompt_of(processor):
    question = [{"role": "user", "content": QUESTION}]
    return processor.apply_chat_template(question, add_generation_prompt=True)


def collate(processor, pixels, digits):
    images, prompt = [[as_image(own)] for own in pixels], prompt_of(processor)
    texts = [f"{prompt} A handwritten {NAMES[digit]}.<end_of_utterance>" for digit in digits]
    batch = processor(text=texts, images=images, padding=True, padding_side="right", **OPTIONS)
    prompt_length = processor(text=prompt, images=images[0], **OPTIONS)["input_ids"].shape[1]
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"][:, :prompt_length] = -100  # only the answer is learned
    return batch


def batch_at(step, processor, data, size, replica=0, replicas=1):
    rows = [row % len(data.target) for row in range(step * size, (step + 1) * size)]
    return collate(
        processor, data.images[rows[replica::replicas]], data.target[rows[replica::replicas]]
    )


def train_eager(options, processor, data):
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for step in range(options.steps):
        loss = model(**batch_at(step, processor, data, options.batch_size)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.7f}", flush=True)


def train(options, processor, data):
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(MODEL)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.generation_config = GenerationConfig.from_pretrained(MODEL)
    plan = Plan(llm=Parallel(pp=options.pp, tp=options.tp), microbatches=options.microbatches)
    compiled = optimus_fx.compile(model.train(), plan, weights=MODEL)
    optimizer = torch.optim.AdamW(compiled.parameters(), lr=1e-5, fused=True)

    resumes = options.checkpoint and (options.checkpoint / "current").exists()
    done = compiled.load(options.checkpoint, optimizer) if resumes else 0
    for step in range(done, options.steps):
        shard = compiled.dp_rank, compiled.dp_size
        loss = compiled.step(batch_at(step, processor, data, options.batch_size, *shard))
        compiled.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if IS_FIRST:
            print(f"step {step + 1}: loss {loss.item():.7f}", flush=True)
        if options.checkpoint and (step + 1) % options.save_every == 0:
            compiled.save(options.checkpoint, optimizer, extra=step + 1, background=True)
    compiled.wait_for_save()
    if IS_FIRST and done < options.steps:
        print(compiled.table())
    compiled.export(options.output)


def generate(folder, pixels):
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    inputs = processor(text=prompt_of(processor), images=[as_image(pixels)], **OPTIONS)
    answer = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(answer, skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    counts = {"pp": 1, "tp": 1, "steps": 5, "batch-size": 2, "microbatches": 2, "save-every": 100}
    for flag, default in counts.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--checkpoint", type=Path, help="a folder")
    parser.add_argument("--output", type=Path, default=Path("smolvlm-digits"))
    parser.add_argument("--eager", action="store_true")
    options = parser.parse_args()

    processor, data = AutoProcessor.from_pretrained(MODEL), load_digits()
    (train_eager if options.eager else train)(options, processor, data)
    if IS_FIRST and not options.eager:
        processor.save_pretrained(options.output)
        print(f"{options.output} is shown {NAMES[data.target[-1]]}, and answers:")
        print(generate(options.output, data.images[-1]))


if __name__ == "__main__":
    main()
