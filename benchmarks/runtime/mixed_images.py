"""SmolVLM-256M through its own processor, on images of mixed sizes and counts.

It prints the seconds of compiling and of each step, with the rows of the table of traces, so that
a later pause shows with its cause. Run it on two ranks, or on one with `--pp 1`.
"""

import argparse
import random
import time

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, ProcessorMixin

import optimus_fx
from benchmarks.harness import ranks
from benchmarks.peers.chain import IGNORED
from benchmarks.workloads.llava import Batch, make_optimizer
from optimus_fx import Parallel, Plan

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SAMPLES = 2
TOKEN_SIDE = 64  # the pixels along each side of what becomes one token
COLOURS = "red", "green", "blue", "yellow", "white", "black", "orange", "purple"


def load_processor(tile: int, tiles_a_side: int) -> ProcessorMixin:
    """By default it scales each image to four tiles a side, which takes minutes on a CPU."""
    processor = AutoProcessor.from_pretrained(MODEL)
    processor.image_processor.size = {"longest_edge": tile * tiles_a_side}
    processor.image_processor.max_image_size = {"longest_edge": tile}
    processor.image_seq_len = (tile // TOKEN_SIDE) ** 2
    return processor


def picture(colour: str, rng: random.Random) -> Image.Image:
    """From tall to wide, so that its tiles differ in number and in arrangement."""
    side, aspect = rng.randint(200, 800), 2 ** rng.uniform(-2, 2)
    size = round(side * aspect**0.5), round(side / aspect**0.5)
    noise = Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))
    return Image.blend(Image.new("RGB", size, colour), noise, 0.3)


def microbatch(processor: ProcessorMixin, most_images: int, rng: random.Random) -> Batch:
    texts, images, answers = [], [], []
    for _ in range(SAMPLES):
        colours = rng.choices(COLOURS, k=rng.randint(1, most_images))
        question = [
            *({"type": "image"} for _ in colours),
            {"type": "text", "text": "Which colours?"},
        ]
        turns = [{"role": "user", "content": question}]
        answers.append(f" It is {'very ' * rng.randrange(8)}{' and '.join(colours)}.")
        texts.append(processor.apply_chat_template(turns, add_generation_prompt=True) + answers[-1])
        images.append([picture(colour, rng) for colour in colours])

    options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
    batch = dict(processor(text=texts, images=images, **options))
    batch["labels"] = torch.full_like(batch["input_ids"], IGNORED)
    for row, (answer, end) in enumerate(zip(answers, batch["attention_mask"].sum(1), strict=True)):
        start = end - len(processor.tokenizer.tokenize(answer))
        batch["labels"][row, start:end] = batch["input_ids"][row, start:end]
    return batch


def tile_count(one: Batch) -> int:
    """Blank tiles are padding, which the model drops."""
    return int(one["pixel_values"].flatten(2).any(2).sum())


def trace_count(compiled: optimus_fx.CompiledModel) -> int:
    """The number of the table's last row, since it keeps only the latest rows."""
    return int(compiled.table(view="traces").splitlines()[-1].split()[0])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--pp", type=int, default=2)
    add("--tp", type=int, default=1)
    add("--steps", type=int, default=6)
    add("--microbatches", type=int, default=2, help="of each replica")
    add("--images", type=int, default=2, help="the most in a sample")
    add("--tiles-a-side", type=int, default=2, help="along an image's longer side")
    add("--tile", type=int, choices=(128, 256, 512), default=512, help="pixels; fewer are quicker")
    return parser.parse_args()


def main() -> None:
    options = parse()
    torch.set_num_threads(1)
    processor = load_processor(options.tile, options.tiles_a_side)
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(MODEL)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).train()
    plan = Plan(llm=Parallel(pp=options.pp, tp=options.tp), microbatches=options.microbatches)
    example = microbatch(processor, options.images, random.Random("example"))

    start = time.perf_counter()
    compiled = optimus_fx.compile(model, plan, weights=MODEL, example=example)
    seconds = time.perf_counter() - start
    ranks.say(f"\nCompiling and reading weights: {seconds:.1f} s, {trace_count(compiled)} traces.")

    optimizer, rng = make_optimizer(compiled.parameters(), 1e-5), random.Random(compiled.dp_rank)
    for step in range(1, options.steps + 1):
        batch = [microbatch(processor, options.images, rng) for _ in range(options.microbatches)]
        ranks.barrier()
        start = time.perf_counter()
        loss = compiled.step(batch).item()
        optimizer.step()
        optimizer.zero_grad()
        ranks.barrier()
        seconds, tiles = time.perf_counter() - start, sum(map(tile_count, batch))
        ranks.say(
            f"Step {step}: {seconds:.1f} s for {tiles} tiles ({seconds / tiles:.2f} s each), "
            f"loss {loss:.4f}, {trace_count(compiled)} traces."
        )
    ranks.say(compiled.table(view="traces"))


if __name__ == "__main__":
    main()
