"""However a mean cross-entropy is written, microbatches add up to one batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import Plain, concatenated, plain_microbatch, steps_of
from parity import assert_step_matches, check_plan
from torch.utils.checkpoint import checkpoint

import optimus_fx
from optimus_fx import CaptureError, Parallel, Plan


@pytest.mark.parametrize(
    ("loss", "found"),
    [
        (lambda logits, _: logits, r"shape \(2, 6, 20\)"),
        (lambda logits, _: {"logits": logits}, "dict with no loss"),
        (lambda *_: None, "NoneType with no loss"),
    ],
)
def test_a_model_with_no_loss_is_refused(loss, found):
    model = Plain(())
    model.loss = loss
    with pytest.raises(CaptureError, match=f"{found}.*`labels`"):
        optimus_fx.compile(model, example=plain_microbatch(0, ()))


def each(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def by_hand(logits, labels):
    losses = logits.logsumexp(-1) - logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return (losses * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=1)


mean = F.cross_entropy
SPELLINGS = {
    "smoothed": lambda z, y: mean(z, y, label_smoothing=0.1),
    "class weights": lambda z, y: mean(z, y, torch.linspace(1, 2, 20)),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(-1), y),
    "with another term": lambda z, y: mean(z, y) / 2 + z.square().mean(),
    "no cross-entropy": lambda z, y: z.square().mean(),
    "tensor factor": lambda z, y: torch.tensor(0.5) * mean(z, y),
    "two terms": lambda z, y: mean(z, y) + 0.3 * mean(z, y.masked_fill(y > 12, -100)),
    "stacked": lambda z, y: torch.stack([mean(z, y), mean(2 * z, y)]).mean(),
    "mean of a mean": lambda z, y: mean(z, y).mean(),
    "guarded": lambda z, y: torch.where((y >= 0).any(), mean(z, y).nan_to_num(), 0.0),
    "selected": lambda z, y: each(z, y)[y >= 0].mean(),
    "divided first": lambda z, y: (each(z, y) / (y >= 0).sum()).sum(),
    "reciprocal": lambda z, y: each(z, y).sum() * (1 / (y >= 0).sum()),
    "count read": lambda z, y: each(z, y).sum() / (y >= 0).sum().item(),
    "soft labels": lambda z, y: mean(z[y >= 0], F.one_hot(y[y >= 0], 20).float()),
    "by hand": by_hand,
    "checkpointed": lambda z, y: checkpoint(mean, z, y, use_reentrant=False),
}


def with_loss(loss):
    model = Plain(())
    model.blocks = torch.nn.ModuleList()
    model.loss = lambda logits, labels: loss(logits.flatten(0, 1), labels.flatten())
    return model


@pytest.mark.parametrize("name", SPELLINGS)
def test_microbatches_with_unequal_labels_equal_one_batch(name):
    model = with_loss(SPELLINGS[name])
    microbatches = steps_of(plain_microbatch, senses=())[0]
    microbatches.append({**microbatches[0], "labels": torch.full((2, 6), -100)})
    compiled = optimus_fx.compile(copy.deepcopy(model), Plan(microbatches=4))
    assert_step_matches(compiled, model, concatenated(microbatches))


class Captioning(Plain):
    def forward(self, text, labels, captions=None):
        logits = self.logits(text, {}).mT
        first = 0 if captions is None else mean(logits[: len(captions)], captions)
        return first + mean(logits, labels)


def test_a_term_that_only_some_microbatches_have_is_pooled_with_its_own_kind():
    model, microbatches = Captioning(()), steps_of(plain_microbatch, 2, senses=())[0]
    captions = {"captions": microbatches[1]["text"]}
    expected = model(**concatenated(microbatches), **captions)
    loss = optimus_fx.compile(model).step([microbatches[0] | captions, microbatches[1]])
    torch.testing.assert_close(loss, expected.detach())


def test_terms_that_cannot_be_paired_across_microbatches_are_refused():
    class Either(Plain):
        def forward(self, text, **targets):
            logits = self.logits(text, {}).mT
            return sum(mean(logits, target) for target in targets.values())

    batch = plain_microbatch(0, ())
    microbatches = [batch | {name: batch["text"]} for name in ("captions", "transcripts")]
    with pytest.raises(CaptureError, match=r"different sets of cross-entropies from head\.weight"):
        optimus_fx.compile(Either(())).step(microbatches)


def test_a_head_is_the_same_term_whatever_the_strides_of_its_input():
    check_plan(Plain(), Plan(), [[plain_microbatch(0), plain_microbatch(1, senses=())]])


class GivenCount(Plain):
    def forward(self, text, labels, items):
        return each(self.logits(text, {}).mT, labels).sum() / items


@pytest.mark.parametrize("items", [10, torch.tensor(10)])
def test_a_count_from_the_caller_serves_one_microbatch_only(items):
    model, batch = GivenCount(()), plain_microbatch(0, ()) | {"items": items}
    compiled = optimus_fx.compile(copy.deepcopy(model))
    assert_step_matches(compiled, model, batch)
    with pytest.raises(CaptureError, match="by items, which may count one microbatch or all"):
        compiled.step([batch, batch])


def test_labels_drawn_from_the_logits_are_refused():
    model = with_loss(lambda z, y: mean(z, y.masked_fill(torch.rand_like(z[:, 0]) < 0.5, -100)))
    with pytest.raises(CaptureError, match="Choose the labels in the collator"):
        optimus_fx.compile(model).step(steps_of(plain_microbatch, senses=())[0])


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(context, logits, labels):
        counted = (labels >= 0)[:, None]
        slope = logits.softmax(-1) - F.one_hot(labels.clamp(min=0), 20)
        context.save_for_backward(slope * counted / counted.sum())
        return mean(logits, labels)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


def test_a_mean_with_a_hand_written_backward_serves_one_microbatch_only():
    model, batch = with_loss(Fused.apply), plain_microbatch(0, ())
    compiled = optimus_fx.compile(copy.deepcopy(model))
    assert_step_matches(compiled, model, batch)
    with pytest.raises(CaptureError, match="return the sum"):
        compiled.step([batch, batch])


def test_any_other_loss_is_averaged_over_microbatches():
    model = Plain()
    model.loss = lambda logits, labels: F.cross_entropy(logits.mT, labels).sqrt()
    plan = Plan(llm=Parallel(dp=2))
    check_plan(model, plan, steps_of(plain_microbatch), weight=lambda microbatch: 1)
