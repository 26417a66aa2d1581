"""SmolVLM-256M, and microbatches from its own processor, with images of mixed sizes and counts."""

import random

import torch
import transformers as hf
from PIL import Image

from benchmarks.peers.chain import IGNORED
from benchmarks.workloads.llava import DEVICE, DTYPE, Batch
from benchmarks.workloads.varied_images import SAMPLES

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MOST_IMAGES = 2  # in a sample
TILE, TILES_A_SIDE = 128, 2
TOKEN_SIDE = 64  # the pixels along each side of what becomes one token
COLOURS = "red", "green", "blue", "yellow", "white", "black", "orange", "purple"


def pretrained() -> torch.nn.Module:
    hf.logging.disable_progress_bar()
    return hf.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=DTYPE).to(DEVICE).train()


def load_processor() -> hf.ProcessorMixin:
    """By default an image is four tiles of 512 pixels a side, which takes minutes on a CPU."""
    processor = hf.AutoProcessor.from_pretrained(MODEL)
    processor.image_processor.size = {"longest_edge": TILE * TILES_A_SIDE}
    processor.image_processor.max_image_size = {"longest_edge": TILE}
    processor.image_seq_len = (TILE // TOKEN_SIDE) ** 2
    return processor


def picture(colour: str, rng: random.Random) -> Image.Image:
    """From tall to wide, so that its tiles differ in number and in arrangement."""
    side, aspect = rng.randint(200, 800), 2 ** rng.uniform(-2, 2)
    size = round(side * aspect**0.5), round(side / aspect**0.5)
    noise = Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))
    return Image.blend(Image.new("RGB", size, colour), noise, 0.3)


def microbatch(processor: hf.ProcessorMixin, rng: random.Random) -> Batch:
    texts, images, answers = [], [], []
    for _ in range(SAMPLES):
        colours = rng.choices(COLOURS, k=rng.randint(1, MOST_IMAGES))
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
