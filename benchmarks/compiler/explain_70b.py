"""Times `explain` on a 70B LLaVA on the meta device at 512 ranks, and reports its peak memory."""

import resource
import time

import torch
import transformers as hf

import optimus_fx
from optimus_fx import Parallel, Plan

IMAGE_TOKEN, IMAGE_TOKENS = 32000, 576


def main() -> None:
    started = time.perf_counter()
    text = hf.LlamaConfig(
        vocab_size=32064,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with torch.device("meta"):  # the default tower is CLIP ViT-L/14 at 336 pixels
        model = hf.LlavaForConditionalGeneration(hf.LlavaConfig(text_config=text))
    input_ids = torch.randint(0, IMAGE_TOKEN, (1, 2048))
    input_ids[:, 1 : 1 + IMAGE_TOKENS] = IMAGE_TOKEN
    pixels = torch.zeros(1, 3, 336, 336, dtype=torch.bfloat16)
    example = {"input_ids": input_ids, "labels": input_ids, "pixel_values": pixels}
    plan = Plan(llm=Parallel(pp=8, tp=8), microbatches=32, memory_limit=80 << 30)
    explanation = optimus_fx.explain(model.bfloat16().train(), plan, example, world_size=512)
    print(explanation.table())
    report("the summary", started)
    explanation.graph_module_of(511)
    report("a rank's verified graph as well", started)


def report(what: str, started: float) -> None:
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"\nMeasured, for {what}: {time.perf_counter() - started:.0f} s, {gigabytes:.1f} GB.")


if __name__ == "__main__":
    main()
