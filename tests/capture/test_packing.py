"""Work that the loss does not read is skipped where the graph proves it, and exactly."""

import copy
import re

import decoders
import families
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import varied
from decoders import IGNORED, Decoder, shifted
from models import llava, steps_of
from parity import assert_step_matches, check_plan
from threads import ThreadWorld
from torch.utils._python_dispatch import TorchDispatchMode

import optimus_fx
from benchmarks.harness.peak_memory import peak_bytes
from optimus_fx import Parallel, Plan
from optimus_fx.capture import ranged
from optimus_fx.capture.batch import split
from optimus_fx.ir.graphs import shape
from optimus_fx.runtime.records import Mode

EXACT = {"rtol": 1e-9, "atol": 1e-11}


class Products(TorchDispatchMode):
    """Notes the shape of each matrix product's result, and each attention mask's."""

    def __init__(self):
        super().__init__()
        self.shapes, self.masks, self.flops = [], [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ("mm", "addmm") and not result.is_meta:
            self.shapes.append(tuple(result.shape))
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.flops += 2 * result.numel() * len(args[-1])
        self.masks += [x.shape for name, x in (kwargs or {}).items() if name == "attn_mask"]
        return result

    def rows(self, columns):
        return [rows for rows, width in self.shapes if width == columns]


def run(model, *batches):
    """Compares each step with eager. Returns the table, and what the last graph computed."""
    eager, compiled = copy.deepcopy(model), optimus_fx.compile(model, Plan())
    for batch in batches:
        assert_step_matches(compiled, eager, batch, **EXACT)
    engine = compiled._engine
    prepared = engine.prepare(lambda: split([batch], 1), Mode(backward=True))
    with Products() as products:
        engine.dry_run(prepared)
    return compiled.table(), products


def skipped(table, part="llm"):
    return [float(x) / 100 for x in re.search(rf"{part} +([\d.]+)% +([\d.]+)%", table).groups()]


@pytest.mark.parametrize(
    "mask, side",
    [(mask, "right") for mask in decoders.MASKS if mask != "every other"]
    + [("causal", "left"), ("sliding", "left")],
)
def test_layers_run_on_the_tokens_that_the_loss_depends_on(mask, side):
    batches = [decoders.microbatch(seed, mask, side) for seed in range(3)]
    table, products = run(Decoder(), *batches)

    # A token is needed exactly if its embedding gets a gradient.
    model, embedded = Decoder(), []
    model.words.register_forward_hook(lambda _, args, output: embedded.append(output))
    (gradient,) = torch.autograd.grad(model(**batches[-1]), embedded)
    needed, labels = gradient.any(2), int((batches[-1]["labels"][:, 1:] != IGNORED).sum())
    first, second, last = products.rows(24)[:3]
    # A sliding window's reach grows with each layer, and all layers take its whole reach.
    assert first == second and (first == needed.sum() or mask == "sliding")
    assert first < needed.numel() and last == products.rows(20)[0] == labels
    assert not products.masks
    assert skipped(table)[0] == pytest.approx(1 - first / needed.numel(), abs=1e-3)


def test_the_table_has_the_share_of_flops_that_a_counter_sees():
    """The counter sees no attention, which is little at this length."""
    table, products = run(Decoder(vocabulary=60), batch := decoders.microbatch(0, length=6))
    with Products() as eager:
        Decoder(vocabulary=60)(**batch).backward()
    assert skipped(table)[1] == pytest.approx(1 - products.flops / eager.flops, abs=0.04)


def test_odd_batches_match_eager():
    """One sample, one label, labels on padding, and no label: the gradients are then zeros."""
    batches = [decoders.microbatch(1, samples=1), *(decoders.microbatch(2) for _ in range(3))]
    batches[1]["labels"].fill_(IGNORED)[0, 1] = 3
    batches[2]["labels"] = batches[2]["text"].clone()
    batches[3]["labels"].fill_(IGNORED)
    run(Decoder(lambda *args: shifted(*args, reduction="sum")), *batches)


class Pushed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient + 0.01


def hooked(x):
    x = x * 2
    x.register_hook(lambda gradient: gradient + 0.01)
    return x


TWISTS = {
    "cumsum": lambda x: x.flip(1).cumsum(1),
    "mean may mix": lambda x: x - x.mean(1, keepdim=True),
    "sum may mix": lambda x: x - x.sum(0),
    "not samples of any|reshape may mix": lambda x: x.transpose(0, 1).reshape(x.shape),
    "bmm may mix": lambda x: x @ x.mT @ x / 100,
    "number of tokens": lambda x: x / x.shape[1],
    "arange reads the number": lambda x: x + torch.arange(x.shape[1])[:, None],
    "backward of its own": lambda x: Pushed.apply(x),
    "backward of its": hooked,
}


@pytest.mark.parametrize("reason", TWISTS)
def test_a_layer_that_is_not_token_wise_keeps_its_tokens_and_the_table_says_why(reason):
    table, products = run(Decoder(twist=TWISTS[reason]), batch := decoders.microbatch(0))
    assert products.rows(24)[:2] == [batch["text"].numel()] * 2
    assert re.search(rf"layers\.1: tokens that the loss does not read .*({reason}|flip)", table)


def test_a_function_that_is_called_by_an_alias_keeps_its_backward():
    run(Decoder(twist=Pushed.apply), decoders.microbatch(0))


def test_a_mask_with_gaps_is_kept():
    table, _ = run(Decoder(), decoders.microbatch(0, "every other"))
    assert "several ranges of keys" in table


def _z_loss(logits, labels):
    is_label = labels != IGNORED
    return shifted(logits, labels) + 0.1 * (logits.logsumexp(-1) ** 2 * is_label).sum() / 100


def _gathered(logits, labels):
    picked = logits.log_softmax(-1).gather(2, labels.clamp(min=0)[..., None]).squeeze(2)
    return -torch.where(labels != IGNORED, picked, 0).sum() / (labels != IGNORED).sum()


LOSSES = {
    "mean": shifted,
    "capped and smoothed": lambda x, y: shifted((x / 3).tanh() * 3, y, label_smoothing=0.1),
    "z-loss": _z_loss,
    "z-loss of all tokens": lambda x, y: shifted(x, y) + x.logsumexp(2).square().mean(),
    "sum": lambda x, y: shifted(x, y, reduction="sum", weight=torch.arange(160.0).double()),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "selected": lambda x, y: F.nll_loss(x[y != IGNORED].log_softmax(1), y[y != IGNORED]),
    "gathered": _gathered,
    "perplexity": lambda x, y: shifted(x, y).exp(),
}


def wide_microbatch(seed):
    return decoders.microbatch(seed, samples=4, length=180, labelled=0.85, words=160)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_wide_head_runs_in_chunks_of_labelled_tokens(loss):
    _, products = run(Decoder(LOSSES[loss], vocabulary=160), batch := wide_microbatch(0))
    shift = loss not in ("transposed", "selected", "gathered")
    labels = int((batch["labels"][:, shift:] != IGNORED).sum())
    rows = products.rows(160)
    assert len(rows) == (8 if loss == "perplexity" else 4)  # its gradient needs the whole loss
    if "z-loss" not in loss:
        assert set(rows) == {-(-labels // 4)}


@pytest.mark.parametrize("loss", ["mean", "perplexity"])
def test_no_rank_holds_all_of_its_logits(loss):
    model, batch = Decoder(LOSSES[loss], vocabulary=4000), wide_microbatch(0)
    batch = {name: x.repeat(3, *[1] * (x.dim() - 1)) for name, x in batch.items()}
    compiled = optimus_fx.compile(model, Plan())
    compiled.step(batch)
    logits = int((batch["labels"] != IGNORED).sum()) * 4000 * 8
    assert peak_bytes(compiled, torch.optim.SGD(model.parameters()), batch) < 0.7 * logits


def _with_z_loss(logits, labels):
    capped, is_label = (logits / 3).tanh() * 3, labels[:, 1:] != IGNORED
    z_loss = capped[:, :-1].logsumexp(2)[is_label].square().mean()
    return shifted(capped, labels, label_smoothing=0.1) + 0.1 * z_loss


def test_chunks_run_on_shards_of_the_vocabulary():
    plan = Plan(llm=Parallel(tp=2), sequence_parallel=True)
    model = Decoder(_with_z_loss, vocabulary=160).float()
    compiled = check_plan(model, plan, steps_of(wide_microbatch, 2, steps=1))[-1]
    assert compiled._engine.layout.parameters["head.weight"].shard is not None
    calls = compiled.explanation._step.lowered[0].calls
    gathered = [shape(x.segment.inputs[0]) for x in calls if x.segment.collective]
    assert gathered and not any(sizes[-1:] in ((80,), (160,)) for sizes in gathered)


@pytest.mark.parametrize("llm", [Parallel(pp=2), Parallel(tp=2)])
def test_messages_carry_only_live_tokens(llm, monkeypatch):
    sent = []
    for method in (ThreadWorld.send, ThreadWorld.all_reduce):

        def noting(world, tensor, *args, method=method):
            sent.append(tensor.numel())
            return method(world, tensor, *args)

        monkeypatch.setattr(ThreadWorld, method.__name__, noting)
    batch = varied.llava_microbatch(0)
    padded = {name: F.pad(batch[name], (0, 50), value=x) for name, x in PADDING.items()}
    check_plan(llava(layers=2), Plan(llm=llm, encoder=Parallel()), [[batch | padded]])
    # The embedding's sum over the vocabulary's shards is the one message of all tokens.
    assert sorted(sent)[-1 - 2 * (llm.tp > 1)] <= 32 * batch["attention_mask"].sum()


PADDING = {"input_ids": 0, "labels": IGNORED, "attention_mask": 0}


def test_padded_audio_frames_are_skipped():
    batch = families.qwen_audio_microbatch(0)
    (compiled,) = check_plan(families.qwen_audio(), Plan(), [[batch]])
    assert skipped(compiled.table(), "audio_tower")[0] == pytest.approx(4 / 24, abs=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_ranged_attention_is_sdpa_with_the_ranges_as_its_mask(seed, monkeypatch):
    monkeypatch.setattr(ranged, "_TILE", 5)
    rng = np.random.default_rng(seed)
    end = np.sort(rng.integers(0, 30, 20))
    first = [np.zeros_like(end), np.maximum(end - 4, 0), end // 10 * 10, end * (end % 2)][seed % 4]
    torch.manual_seed(seed)
    inputs = [torch.randn(1, *x, 8).double().requires_grad_() for x in ((4, 20), (2, 30), (2, 30))]
    ranges = torch.tensor(np.stack([first, end]))
    mask = (ranges[0, :, None] <= torch.arange(30)) & (torch.arange(30) < ranges[1, :, None])
    expected = F.scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True)
    gradient, windows = torch.randn_like(expected), torch.tensor(ranged.cut_windows(first, end))
    with torch.no_grad():
        given = *inputs, windows.flatten(), ranges
        saved = ranged.RANGED_ATTENTION(*given, 0.3, 0)
        gradients = ranged.RANGED_ATTENTION_BACKWARD(gradient, *given, *saved, 0.3, 0)
    torch.testing.assert_close(saved[0], expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, gradient))


class Tiles(Decoder):
    """An encoder runs on every tile, and a mask then drops the blank ones."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Linear(6, decoders.WIDTH).double()
        self.encoder = torch.nn.ModuleList([decoders.Layer(), decoders.Layer()]).double()

    def forward(self, text, labels, tiles, is_tile):
        seen = self.embed(tiles)
        for layer in self.encoder:
            seen = layer(seen, None, torch.ones(1, dtype=seen.dtype))
        return shifted(self.head(self.words(text) + seen[is_tile].mean((0, 1))), labels)


def test_padded_tiles_are_skipped():
    batch = decoders.microbatch(0, "none") | {"tiles": torch.randn(5, 7, 6).double()}
    _, products = run(Tiles(), batch | {"is_tile": torch.tensor([1, 0, 1, 0, 0]).bool()})
    assert products.rows(24)[:2] == [2 * 7] * 2


def test_stochastic_depth_still_draws_for_each_sample():
    def dropped(x):
        return x * torch.empty([len(x), 1, 1], dtype=x.dtype).bernoulli_(0.5)

    compiled = optimus_fx.compile(Decoder(twist=dropped), Plan())
    compiled.step(decoders.microbatch(0))
    assert "draws once for several tokens" in compiled.table()


class WithoutGradient(decoders.Layer):
    """Its input's gradient is its result's, unchanged."""

    def forward(self, x, mask, table):
        with torch.no_grad():
            mixed = super().forward(x, mask, table)
        return x + self.out(mixed)


def test_a_last_layer_may_pass_its_gradient_straight_on():
    model = Decoder()
    model.layers[2] = WithoutGradient().double()
    run(model, decoders.microbatch(0))


def test_as_many_samples_as_tokens():
    batches = [decoders.microbatch(0, "none", samples=n, length=12) for n in (8, 6)]
    run(Decoder(), *({k: x[:, : len(x)] for k, x in batch.items()} for batch in batches))
