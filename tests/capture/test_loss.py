"""However a sum or a mean is written, microbatches add up to one batch."""

import copy
import logging
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from models import Block, Plain, concatenated, llava, microbatch, plain_microbatch, steps_of
from parity import assert_step_matches, check_plan, on_ranks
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


def in_place(logits, labels):
    loss = each(logits, labels).sum().view(())
    loss /= (labels >= 0).sum()
    loss += logits.square().mean()
    loss *= 0.5
    return loss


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
    "masked": lambda z, y: mean(z, y) + (z**2 * (y >= 0)[:, None]).sum() / (y >= 0).sum(),
    "summed": lambda z, y: mean(z, y, reduction="sum"),
    "summed and scaled": lambda z, y: each(z, y).sum() / 12 + 0.1 * z.abs().sum(),
    "by length": lambda z, y: mean(z, y, reduction="sum") / len(z),
    "by inverse length": lambda z, y: each(z, y).sum() * (0.5 / z.numel()),
    "by a tensor of the length": lambda z, y: each(z, y).sum() / torch.tensor(len(z)),
    "count with epsilon": lambda z, y: each(z, y).sum() / ((y >= 0).sum().item() + 1e-3),
    "count at least 1": lambda z, y: each(z, y).sum() / max(int((y >= 0).sum()), 1),
    "function of a count": lambda z, y: each(z, y).sum() / ((y >= 0).sum() + 5).sqrt(),
    "ratio of means": lambda z, y: each(z, y).mean() / (y >= 0).float().mean().clamp(min=1e-3),
    "weights from the host": lambda z, y: (
        each(z, y) * ((y >= 0) / (y >= 0).sum().clamp(min=1))
    ).sum(),
    "dot": lambda z, y: each(z, y) @ (y % 3).float() / (y % 3).sum(),
    "squared error": lambda z, y: F.mse_loss(z[y >= 0], F.one_hot(y[y >= 0], 20).float()),
    "divergence": lambda z, y: F.kl_div(
        z.log_softmax(1), z.detach().square().softmax(1), reduction="batchmean"
    ),
    "binary": lambda z, y: F.binary_cross_entropy_with_logits(z[:, 0], (y > 9).float()),
    "mean of rows": lambda z, y: z.square().mean(0).sum(),
    "in place": in_place,
    "all but the ignored": lambda z, y: each(z, y).sum() / (y.numel() - (y < 0).sum()),
    "count clamped in place": lambda z, y: each(z, y).sum() / (y >= 0).sum().clamp_(min=1),
    "count plus one": lambda z, y: each(z, y).sum() / ((y >= 0).sum().item() + 1),
    "weighted stack": lambda z, y: (
        torch.stack([mean(z, y), z.square().mean()]) @ torch.tensor([1, 0.5])
    ),
    "scaled stack": lambda z, y: (
        torch.hstack([mean(z, y), z.square().mean()]) * torch.ones(2) + 1
    ).sum(),
    "columns": lambda z, y: sum(z[:, :3].square().sum(0)),
    "squared norm": lambda z, y: z.norm() ** 2 / len(z),
    "counts alone": lambda z, y: (len(z) - z.tanh().sum()) / len(z) + torch.ones(()) / len(z),
    "loop": lambda z, y: (
        sum(each(*own).sum() for own in zip(z.split(6), y.split(6), strict=True)) / len(z)
    ),
    "checkpointed": lambda z, y: checkpoint(mean, z, y, use_reentrant=False),
}


ROWS = slice(1), slice(1, 6), slice(6, 8)  # the last have no labels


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
    whole = concatenated(microbatches)
    compiled = optimus_fx.compile(copy.deepcopy(model), Plan(microbatches=4))
    unequal = [{key: item[rows] for key, item in whole.items()} for rows in ROWS]
    assert_step_matches(compiled, model, whole, unequal, rtol=1e-4, atol=1e-5)
    assert_step_matches(compiled, model, whole, rtol=1e-4, atol=1e-5)
    assert len(compiled._traced().microbatches) == 4


def test_evaluate_pools_a_loss_that_is_built_in_place():
    model, parts = with_loss(in_place), steps_of(plain_microbatch, 2, senses=())[0]
    expected = model(**concatenated(parts)).detach()
    torch.testing.assert_close(optimus_fx.compile(model).evaluate(parts), expected)


def rows(z, y):
    return zip(z.view(-1, 6, 20), y.view(-1, 6), strict=True)


LOOPS = {
    "of means": lambda z, y: torch.stack([mean(*own) for own in rows(z, y)]).mean(),
    "divided inside": lambda z, y: sum(mean(*own) / len(z) for own in rows(z, y)),
    "of counts": lambda z, y: each(z, y).sum() / sum((own >= 0).sum() for _, own in rows(z, y)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_over_samples_is_pooled(name):
    model, whole = with_loss(LOOPS[name]), concatenated(steps_of(plain_microbatch, senses=())[0])
    parts = [{key: item[own] for key, item in whole.items()} for own in ROWS[:2]]
    assert_step_matches(optimus_fx.compile(copy.deepcopy(model)), model, whole, parts)


def balancing(logits, labels):
    """As for a mixture of experts, which counts its choices in place."""
    ones = (labels >= 0).float()
    shares = torch.zeros(20).scatter_add_(0, logits.argmax(1), ones) / ones.sum()
    return (shares * (logits.softmax(1) * ones[:, None]).sum(0) / ones.sum()).sum()


def similarities(logits):
    pooled = logits.view(-1, 6, 20).mean(1)
    return pooled[:, :10] @ pooled[:, 10:].T


MIXING = {
    "contrastive": lambda z, y: mean(similarities(z), torch.arange(len(z) // 6)),
    "pairwise": lambda z, y: mean(z, y) + similarities(z).square().sum() / len(z),
    "root": lambda z, y: mean(z, y).sqrt(),
    "centred": lambda z, y: (z - z.mean(0)).square().mean(),
    "balancing": balancing,
    "class weights of the batch": lambda z, y: mean(
        z, y, 1 + y[y >= 0].bincount(minlength=20).float()
    ),
    "branching": lambda z, y: sum(z[y == n].mean() for n in range(20) if (y == n).any()),
    "count at least 10": lambda z, y: each(z, y).sum() / max((y >= 0).sum().item(), 10),
    "negatives": lambda z, y: (z * z.roll(6, 0)).mean(),
    "preference": lambda z, y: F.softplus(torch.sub(*each(z, y).chunk(2))).mean(),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_dict_is_not_cut_where_samples_meet(name, monkeypatch):
    monkeypatch.setattr(logging.getLogger("optimus_fx"), "warning", warn := Mock())
    model = with_loss(MIXING[name])
    compiled = optimus_fx.compile(copy.deepcopy(model), Plan(microbatches=4))
    assert_step_matches(compiled, model, concatenated(steps_of(plain_microbatch, 2, senses=())[0]))
    assert "It runs as one microbatch" in warn.call_args.args[0]


def test_a_contrastive_term_is_averaged_over_the_users_microbatches_beside_a_pooled_one():
    whole = concatenated(steps_of(plain_microbatch, 4, senses=())[0])
    parts = [{key: item[rows] for key, item in whole.items()} for rows in (slice(3), slice(3, 8))]
    model, other = with_loss(mean), with_loss(MIXING["contrastive"])
    other.words, other.head = model.words, model.head
    (expected := model(**whole) + sum(other(**own) for own in parts) / 2).backward()
    both = with_loss(lambda z, y: mean(z, y) + MIXING["contrastive"](z, y))
    torch.testing.assert_close(optimus_fx.compile(both).step(parts), expected.detach())
    torch.testing.assert_close(both.head.weight.grad, model.head.weight.grad)


def test_a_dict_is_not_cut_where_a_layer_takes_statistics_of_the_batch():
    class Centred(Block):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    model = Plain((), Centred)
    compiled = optimus_fx.compile(copy.deepcopy(model), Plan(microbatches=2))
    assert_step_matches(compiled, model, concatenated(steps_of(plain_microbatch, 2, senses=())[0]))


def test_a_hugging_face_models_dict_is_cut():
    compiled = optimus_fx.compile(llava(layers=1), Plan(microbatches=2))
    compiled.step(microbatch(0, padded=True))
    assert len(compiled._traced().microbatches) == 2


def test_a_frozen_transformer_encoder_gives_zeros_at_padding_as_in_eager():
    class Padded(Plain):
        def forward(self, text, labels):
            x = self.encoder(
                self.words(text), src_key_padding_mask=torch.arange(6) > text[:, :1] % 6
            )
            return self.loss(self.head(x), labels)

    model, layer = Padded(()), torch.nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    model.encoder = torch.nn.TransformerEncoder(layer, 2, torch.nn.LayerNorm(16))
    model.requires_grad_(False).eval().head.requires_grad_(True)
    assert_step_matches(optimus_fx.compile(copy.deepcopy(model)), model, plain_microbatch(0, ()))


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
    with pytest.raises(CaptureError, match=r"different sets of means from head"):
        optimus_fx.compile(Either(())).step(microbatches)


def test_a_head_is_the_same_term_whatever_the_strides_of_its_input():
    check_plan(Plain(), Plan(), [[plain_microbatch(0), plain_microbatch(1, senses=())]])


class GivenCount(Plain):
    def forward(self, text, labels, items):
        return each(self.logits(text, {}).mT, labels).sum() / items


@pytest.mark.parametrize("items", [10, torch.tensor(10)])
def test_a_count_from_the_caller_is_the_whole_steps(items):
    model, parts = GivenCount(()), steps_of(plain_microbatch, 2, senses=())[0]
    compiled, given = optimus_fx.compile(copy.deepcopy(model)), {"items": items}
    assert_step_matches(
        compiled, model, concatenated(parts) | given, [own | given for own in parts]
    )
    with pytest.raises(CaptureError, match="10 in one microbatch and 11 in another"):
        compiled.step([parts[0] | given, parts[1] | {"items": items + 1}])


def test_num_items_in_batch_gives_eagers_result_over_replicas():
    model, parts = llava(layers=1), [microbatch(n) | {"num_items_in_batch": 40} for n in (0, 1)]
    expected = sum(model(**own).loss for own in parts).detach()
    actual = on_ranks(model, Plan(), lambda c: c.step(parts[c.dp_rank]), size=2)
    torch.testing.assert_close(actual, [expected] * 2)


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
    model, batch = with_loss(lambda *args: Fused.apply(*args)), plain_microbatch(0, ())
    compiled = optimus_fx.compile(copy.deepcopy(model))
    assert_step_matches(compiled, model, batch)
    with pytest.raises(CaptureError, match="return the sum"):
        compiled.step([batch, batch])


def test_a_count_with_a_floor_is_refused_even_if_it_was_above_that_at_first():
    model = with_loss(lambda z, y: each(z, y).sum() / max((y >= 0).sum().item(), 7))
    with pytest.raises(CaptureError, match="is no count"):
        optimus_fx.compile(model).step(steps_of(plain_microbatch, senses=())[0])


def test_a_mean_that_a_count_scales_inside_a_branch_is_refused():
    def loss(z, y):
        chosen = y > 15
        return mean(z, y) + (
            z[chosen].square().mean() * chosen.float().mean() if chosen.any() else 0
        )

    with pytest.raises(CaptureError, match="inside a branch"):
        optimus_fx.compile(with_loss(loss)).step(steps_of(plain_microbatch, senses=())[0])


def test_ctc_is_pooled_once_a_module_returns_its_sum():
    def loss(z, y):
        steps, targets = z.view(-1, 6, 20).log_softmax(-1).transpose(0, 1), y.view(-1, 6)[:, -2:]
        lengths = torch.ones(len(targets), dtype=torch.int64)
        return ctc[0](steps, targets.clamp(min=1), 6 * lengths, 2 * lengths) / len(targets)

    model, parts = with_loss(loss), steps_of(plain_microbatch, senses=())[0]
    model.ctc = torch.nn.CTCLoss(reduction="sum")
    ctc = [model.ctc]
    expected = model(**concatenated(parts)).detach()
    torch.testing.assert_close(optimus_fx.compile(model).step(parts), expected)


def test_any_other_loss_is_averaged_over_microbatches():
    model = Plain()
    model.loss = lambda logits, labels: F.cross_entropy(logits.mT, labels).sqrt()
    plan = Plan(llm=Parallel(dp=2))
    check_plan(model, plan, steps_of(plain_microbatch), weight=lambda microbatch: 1)
