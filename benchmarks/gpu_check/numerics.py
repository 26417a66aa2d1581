"""Steps whose results depend on kernels that only a GPU has."""

import copy

import attention_cases
import torch
from parity import adamw, train_compiled, train_eager
from torch import nn

import optimus_fx
from benchmarks.gpu_check.training import (
    Batch,
    cast,
    check_accuracy,
    distance,
    eager_gradients,
    gradients,
    joined,
    llava,
    microbatch,
)
from benchmarks.harness import ranks
from optimus_fx import Parallel, Plan

Tensor = torch.Tensor


def whole_step(device: torch.device) -> None:
    """Forward, backward, clipping and AdamW, with the default plan and kernels, in bfloat16."""
    steps = [[microbatch(seed, length=32) for seed in seeds] for seeds in ((0, 1), (2, 3))]
    before, runs = joined(llava().state_dict().values()), []
    for dtype in (torch.bfloat16, torch.float32):
        batches = [[cast(batch, dtype, device) for batch in step] for step in steps]
        runs.append(train_eager(llava().to(device, dtype), batches, optimize=adamw))
    runs.insert(0, train_compiled(optimus_fx.compile(llava()), steps, adamw))
    ours, eager, _ = (joined(number for pair in history for number in pair) for history, _ in runs)
    print(f"Losses {ours[::2].tolist()}, and eager's {eager[::2].tolist()}.")
    torch.testing.assert_close(ours, eager, rtol=5e-2, atol=0)  # the gradients' norms too
    changes = (joined(weights.values()) - before for _, weights in runs)
    print(check_accuracy("The change of the weights", *changes))


def _padded(length: int, side: str) -> Batch:
    batch = microbatch(length, length=length, padded=True)
    for key in ("input_ids", "labels", "attention_mask") if side == "left" else ():
        batch[key][0] = batch[key][0].roll(2)
    return batch


def padding(device: torch.device, tp: int = 1) -> None:
    """Attention kernels want a mask's rows aligned, and left padding leaves queries with no key."""
    model, plan = llava(), Plan(llm=Parallel(tp=tp))
    compiled = optimus_fx.compile(copy.deepcopy(model), plan)
    cases = (13, "right"), (13, "left"), (21, "right"), (21, "left")
    for length, side in cases if device.type == "cuda" else cases[:2]:
        batch = _padded(length, side)
        compiled.step(batch)
        results = gradients(compiled), *eager_gradients(model, [batch], device)
        ranks.say(check_accuracy(f"{length} tokens, padded on the {side}", *results))
        for parameter in compiled.parameters():
            parameter.grad = None


def windows(device: torch.device) -> None:
    """Packed tokens attend through CUDA's flash and memory-efficient kernels, called directly."""
    for dtype in attention_cases.TOLERANCES:
        for is_causal in (False, True):
            attention_cases.check_windows(is_causal, device, dtype)
        for name in attention_cases.RANGES:
            attention_cases.check_ranges(name, device, dtype)


def attention_dropout(device: torch.device) -> None:
    """A recomputed attention must draw the mask that its forward drew."""
    batch, results = microbatch(0, length=32), []
    for recompute in ("none", "full"):
        compiled = optimus_fx.compile(llava(attention_dropout=0.3), Plan(recompute=recompute))
        compiled.step(batch)
        results.append(gradients(compiled))
    effect = distance(results[0], eager_gradients(llava(), [batch], device)[1])
    error = distance(*results)
    print(f"Dropout moves the gradients by {effect:.1e}, and recomputation by {error:.1e}.")
    assert all(result.isfinite().all() for result in results), "a gradient is not finite"
    assert error < 0.02 and effect > 0.1


def master_weights(device: torch.device) -> None:
    """With `Plan.dtype`, a GPU adds bfloat16 products straight into float32 gradients."""
    model, batches = llava(torch.float32), [microbatch(seed, length=32) for seed in range(2)]
    compiled = optimus_fx.compile(copy.deepcopy(model), Plan(dtype=torch.bfloat16))
    compiled.step(batches)
    results = gradients(compiled), *eager_gradients(model, batches, device)
    print(check_accuracy("The gradients", *results))
    uses_kernel = "addmm_wide_" in compiled.table(view="after")
    assert uses_kernel == (device.type == "cuda"), "no gradient uses addmm with out_dtype"


class _Repeating(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 4), nn.Linear(6, 4)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        x = self.first(x).repeat_interleave(counts, 0).repeat_interleave(2, 0)
        # The host resolves the counts above. These follow from weights, so a kernel reads them.
        columns = torch.repeat_interleave(x.sum(0).argsort(), output_size=6)
        return self.last(x[:, columns]).square().mean()


def repeat_interleave(device: torch.device) -> None:
    """Start-up times kernels on made-up inputs. Counts with a wrong sum fail a device assert."""
    batch = {"x": torch.linspace(-1, 1, 12).view(3, 4), "counts": torch.tensor([1, 0, 3])}
    compiled, eager = optimus_fx.compile(_Repeating()), _Repeating().to(device)
    compiled.step(batch)
    eager(**cast(batch, torch.float32, device)).backward()
    torch.testing.assert_close(gradients(compiled), gradients(eager))
