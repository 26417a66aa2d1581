"""Times the host pass of Qwen3-VL-8B, on the meta device, for microbatches that never repeat.

As in a step, the model is prepared once for every eight microbatches, and each bears an eighth
of that time. Making a microbatch is a data loader's work, and is not counted.
"""

import argparse
import math
import random
import statistics
import time

import torch
import transformers as hf
from tabulate import tabulate
from torch.nn.utils.rnn import pad_sequence

from benchmarks.peers.chain import IGNORED
from benchmarks.workloads.llava import Batch
from benchmarks.workloads.varied_images import (
    FIRST_WORD,
    IMAGE,
    MERGE,
    PADDING,
    TOKEN_IDS,
    VISION_END,
    VISION_START,
    random_grid,
)
from optimus_fx import Plan
from optimus_fx.capture.batch import Microbatch
from optimus_fx.capture.host_pass import HostPass
from optimus_fx.compiler.lowering import packing_of

MICROBATCHES = 8  # of a step
TOKENS = 2500  # of a microbatch, on average
ANSWER_TOKENS = 60
VOCABULARY = 151936
PATCH = 16  # pixels along its side
# A microbatch's samples, and the least and the most patches of an image.
CASES = {"one sample": (1, (1000, 2800)), "two padded samples": (2, (600, 1400))}


def qwen3_vl_8b() -> hf.Qwen3VLForConditionalGeneration:
    config = hf.Qwen3VLConfig(
        vision_config={
            "depth": 27,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_heads": 16,
            "patch_size": PATCH,
            "out_hidden_size": 4096,
            "deepstack_visual_indexes": [8, 16, 24],
        },
        text_config={
            "vocab_size": VOCABULARY,
            "num_hidden_layers": 36,
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rope_parameters": {
                "rope_type": "default",
                "mrope_section": [24, 20, 20],
                "mrope_interleaved": True,
                "rope_theta": 5e6,
            },
            "pad_token_id": PADDING,
        },
        **TOKEN_IDS,
    )
    with torch.device("meta"):
        return hf.Qwen3VLForConditionalGeneration(config).bfloat16().train()


def microbatch(samples: int, patches: tuple[int, int], rng: random.Random) -> Batch:
    """Each sample has one to three images, and text up to its share of the tokens, within 10%."""
    grids, texts, labels = [], [], []
    for _ in range(samples):
        text = []
        for _ in range(rng.randint(1, 3)):
            grids.append(random_grid(patches, rng))
            text += [VISION_START, *[IMAGE] * (math.prod(grids[-1]) // MERGE**2), VISION_END]
        length = round(TOKENS / samples * rng.uniform(0.9, 1.1))
        text += rng.choices(range(FIRST_WORD, VOCABULARY), k=length - len(text))
        texts.append(torch.tensor(text))
        labels.append(torch.tensor([IGNORED] * (length - ANSWER_TOKENS) + text[-ANSWER_TOKENS:]))

    input_ids = pad_sequence(texts, batch_first=True, padding_value=PADDING)
    # A patch has three colours and two frames, as the processor repeats a still image.
    pixels = torch.rand(sum(map(math.prod, grids)), 3 * 2 * PATCH**2, dtype=torch.bfloat16)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != PADDING).long(),
        "mm_token_type_ids": (input_ids == IMAGE).int(),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        "pixel_values": pixels,
        "image_grid_thw": torch.tensor(grids),
    }


def time_step(host: HostPass, batch: list[Batch], may_trace: bool) -> tuple[list[float], float]:
    """Each microbatch's milliseconds with its share of the set-up, and that share."""
    seconds, started = [], time.perf_counter()
    with host.recording(True) as record:
        for seed, arguments in enumerate(batch):
            start = time.perf_counter()
            # As in a replica of several ranks, a pass that meets something new is made again.
            if record(Microbatch.of(arguments), seed, may_trace) is None:
                record(Microbatch.of(arguments), seed, True)
            seconds.append(time.perf_counter() - start)
    share = (time.perf_counter() - started - sum(seconds)) / len(batch)
    return [1e3 * (own + share) for own in seconds], 1e3 * share


def traces_made(host: HostPass) -> int:
    return host.library.history[-1].number if host.library.history else 0


def measure(case: str, options: argparse.Namespace) -> tuple[str, ...]:
    host, rng = (
        HostPass(qwen3_vl_8b(), torch.device("cpu"), None, packing_of(Plan(), torch.device("cpu"))),
        random.Random(0),
    )

    def step(may_trace: bool) -> tuple[list[float], float]:
        batch = [microbatch(*CASES[case], rng) for _ in range(MICROBATCHES)]
        return time_step(host, batch, may_trace)

    for _ in range(options.warm_up):
        step(True)
    early_traces = traces_made(host)
    steps, shares = zip(*(step(not options.shared) for _ in range(options.steps)), strict=True)
    milliseconds = [own for of_step in steps for own in of_step]
    low, median, high = statistics.quantiles(milliseconds)
    return (
        f"{median:.1f} ({low:.1f}-{high:.1f})",
        f"{statistics.median(shares):.1f}",
        f"{max(milliseconds):.0f}",
        f"{early_traces}, {traces_made(host) - early_traces}",
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--steps", type=int, default=8, help="timed ones")
    add("--warm-up", type=int, default=2, help="steps")
    add("--shared", action="store_true", help="as on a rank that shares a replica's host passes")
    options = parser.parse_args()
    if min(options.steps, options.warm_up) < 1:
        parser.error("--steps and --warm-up must be 1 or more")
    return options


def main() -> None:
    options = parse()
    torch.set_num_threads(1)
    rows = [(case, *measure(case, options)) for case in CASES]
    headers = "", "ms (quartiles)", "set-up in that", "slowest", "traces in warm-up, later"
    print(f"Qwen3-VL-8B's host pass, for a microbatch of about {TOKENS:,} tokens.\n")
    print(tabulate(rows, headers, disable_numparse=True))


if __name__ == "__main__":
    main()
