"""Each rank's memory as Linux counts it, while a model is loaded, trained, saved and exported.

Run it through `make bench-memory`. With no torchrun, and `--prepare`, it writes the weights.
"""

import argparse
import os
import re
from pathlib import Path

import torch
import transformers as hf
from tabulate import tabulate

import optimus_fx
from benchmarks.harness import ranks
from optimus_fx import Parallel, Plan

# The LLM's width. The large one's weights are most of its memory; the small one is quick to train.
WIDTHS = {"large": 1024, "small": 128}
LAYOUTS = {1: Parallel(), 2: Parallel(pp=2), 4: Parallel(pp=2, tp=2)}
VOCABULARY, IMAGE_TOKENS, TOKENS = 8192, 4, 16


def llava(width: int) -> hf.LlavaForConditionalGeneration:
    def sizes(own: int) -> dict[str, int]:
        return {"hidden_size": own, "intermediate_size": 3 * own, "num_attention_heads": 8}

    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**sizes(width // 2), num_hidden_layers=2, image_size=64),
        text_config=hf.LlamaConfig(**sizes(width), num_hidden_layers=8, vocab_size=VOCABULARY),
        image_token_id=0,
        image_seq_length=IMAGE_TOKENS,
    )
    return hf.LlavaForConditionalGeneration(config).train()


def microbatch() -> dict[str, torch.Tensor]:
    text = torch.randint(1, VOCABULARY, (1, TOKENS))
    text[:, :IMAGE_TOKENS] = 0
    return {"input_ids": text, "labels": text, "pixel_values": torch.randn(1, 3, 64, 64)}


def peak_mib() -> float:
    """The most that was resident since the last call."""
    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    Path("/proc/self/clear_refs").write_text("5")
    return int(peak) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=WIDTHS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--prepare", action="store_true")
    options = parser.parse_args()
    weights, width = options.folder / options.size, WIDTHS[options.size]
    torch.manual_seed(0)
    if options.prepare:
        llava(width).save_pretrained(weights)
        return

    with torch.device("meta"):
        model = llava(width)
    model_mib = model.num_parameters() * 4 / 2**20
    size = int(os.environ.get("WORLD_SIZE", 1))
    baseline, peaks = peak_mib(), {}
    plan = Plan(llm=LAYOUTS[size], microbatches=2)
    compiled = optimus_fx.compile(model, plan, weights=weights, example=microbatch())
    peaks["load and trace"] = peak_mib()
    optimizer = torch.optim.AdamW(compiled.parameters(), lr=1e-4, fused=True)
    for step in range(1, options.steps + 1):
        compiled.step([microbatch(), microbatch()])
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0 or step == options.steps:
            peaks[f"to step {step}"] = peak_mib()
    compiled.save(options.folder / "checkpoint", optimizer)
    peaks["save"] = peak_mib()
    compiled.load(options.folder / "checkpoint", optimizer)
    peaks["resume"] = peak_mib()
    compiled.export(options.folder / "export")
    peaks["export"] = peak_mib()

    rows = ranks.gather([peak - baseline for peak in peaks.values()])
    ranks.say(
        f"\n{model_mib:.0f} MiB of weights. Peak MiB above the {baseline:.0f} of the imports:"
    )
    ranks.say(tabulate(rows, ("rank", *peaks), floatfmt=".0f", showindex=True))


if __name__ == "__main__":
    main()
