"""Blocks are found in the graph, cost Megatron's collectives, and give eager's gradients."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Block, Plain, decoder_settings, microbatch, plain_microbatch, steps_of
from parity import check_plan, on_ranks
from torch import nn

from optimus_fx import CaptureError, Parallel, Plan, PlanError, explain
from optimus_fx.ir.graphs import is_view, shape
from optimus_fx.ir.sizes import is_tensor
from optimus_fx.partitioner import partition
from optimus_fx.partitioner.blocks import Blocks
from optimus_fx.partitioner.sharding import Shard, Unshardable, reshaped

TP2 = Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2))


def collectives(compiled):
    """Of the first microbatch: each one's task and call."""
    step = compiled.explanation._step
    tasks = (task for task, _ in step.starts(0) if task.microbatch == 0 and task.kind != "send")
    return [(task, step.call(task)) for task in tasks]


def all_reduces(compiled, kind="all-reduce"):
    """Those inside layers, by whether they are the LLM's, and by phase."""
    return Counter(
        (task.is_llm, task.phase)
        for task, call in collectives(compiled)
        if task.kind == kind and call.site.layer
    )


def causal_lm(config, attention="sdpa", **settings):
    torch.manual_seed(0)
    config = config(**{**decoder_settings(layers=2), **settings})
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


@pytest.mark.parametrize("style", ["unbind", "split", "interleaved", "softmax", "post-norm"])
def test_fused_qkv_needs_two_all_reduces_a_layer_each_way(style):
    compiled = check_plan(Plain(style=style), TP2, steps_of(plain_microbatch, 2))
    assert all_reduces(compiled[0]) == {(llm, phase): 4 for llm in (True, False) for phase in "FB"}


@pytest.mark.parametrize(
    ("config", "attention", "padded"),
    [
        (hf.LlamaConfig, "sdpa", False),  # attention itself groups the heads
        (hf.LlamaConfig, "sdpa", True),  # with a mask, keys are repeated first
        (hf.LlamaConfig, "eager", True),
        (hf.Qwen3Config, "sdpa", False),  # whole q_norm and k_norm inside the block
        (hf.Phi3Config, "sdpa", False),  # grouped heads in a fused qkv, and a fused gate
    ],
)
def test_a_plain_llm_with_grouped_heads_needs_megatrons_collectives(config, attention, padded):
    steps = steps_of(microbatch, 2, images=False, padded=padded)
    compiled = check_plan(causal_lm(config, attention), Plan(llm=Parallel(tp=2)), steps)
    assert all_reduces(compiled[0]) == {(True, "F"): 4, (True, "B"): 4}


@pytest.mark.parametrize("samples", [1, 2])  # tokens are divided by position, then by sample
def test_sequence_parallelism_has_megatrons_collectives_and_keeps_less(samples, all_tokens):
    steps = steps_of(microbatch, 2, images=False, samples=samples, length=32)
    model, plan = causal_lm(hf.LlamaConfig), Plan(llm=Parallel(tp=2), fill="none")
    compiled = check_plan(model, replace(plan, sequence_parallel=True), steps)[0]
    assert not all_reduces(compiled)
    assert all_reduces(compiled, "tp-reduce-scatter") == {(True, "F"): 4, (True, "B"): 4}
    assert all_reduces(compiled, "tp-all-gather") == {(True, "F"): 4, (True, "B"): 8}
    assert compiled.explanation.peak_memory_bytes < explain(model, plan, steps[0]).peak_memory_bytes


def test_a_layer_norm_of_a_whole_input_gets_a_scattered_gradient():
    plan = Plan(llm=Parallel(tp=4), encoder=Parallel(), sequence_parallel=True)
    check_plan(Plain(), plan, steps_of(plain_microbatch, 1, length=9))


def test_tokens_that_do_not_divide_are_all_reduced(all_tokens):
    steps = steps_of(microbatch, 1, images=False, samples=1, length=11)
    plan = Plan(llm=Parallel(tp=2), sequence_parallel=True)
    assert all_reduces(check_plan(causal_lm(hf.LlamaConfig), plan, steps)[0])[True, "F"] == 4


def test_encoder_kernels_run_inside_sequence_parallel_collectives():
    plan = Plan(llm=Parallel(tp=2), encoder=Parallel(), sequence_parallel=True, fill="fine")
    explanation = explain(Plain(), plan, [plain_microbatch(0, length=40)] * 8)
    open_ones, filled = set(), set()
    for verb, task in explanation._step.actions(0):
        if task.is_llm and verb != "run":
            open_ones ^= {task}
        filled |= {one.kind for one in open_ones if task.is_compute and not task.is_llm}
    assert filled >= {"tp-all-gather", "tp-reduce-scatter"}


class Smoothed(Plain):
    def loss(self, logits, labels):
        logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        z_loss = logits.logsumexp(-1).square().mean()
        return F.cross_entropy(logits, labels, label_smoothing=0.1) + 0.1 * z_loss


class ClassWeighted(Plain):
    def loss(self, logits, labels):
        weights = torch.linspace(0.5, 2, 20)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), weights, reduction="sum") / 9


@pytest.mark.parametrize(
    "build",
    [
        lambda: causal_lm(hf.LlamaConfig, vocab_size=70),
        lambda: causal_lm(hf.Gemma2Config, "eager", vocab_size=70, tie_word_embeddings=True),
        Smoothed,
        ClassWeighted,
    ],
)
def test_no_rank_holds_the_whole_vocabulary(build):
    is_plain = isinstance(model := build(), Plain)
    batch, words = (plain_microbatch(0), 20) if is_plain else (microbatch(0, images=False), 70)
    batch["text" if is_plain else "input_ids"][0, 2] = 0  # the padding token has no gradient
    step = check_plan(model, Plan(llm=Parallel(tp=2)), [[batch]] * 2)[0].explanation._step
    segments = (call.segment for call in step.lowered[0].calls)
    nodes = (node for segment in segments for node in (*segment.inputs, *segment.nodes))
    nodes = (node for node in nodes if not is_view(node))
    matrices = [shape(n) for n in nodes if is_tensor(n.meta["val"]) and len(shape(n)) > 1]
    assert any(words // 2 in sizes for sizes in matrices)
    assert not any(words in sizes for sizes in matrices)


class OnlyMlp(Block):
    def forward(self, x):
        return x + self.mlp(x)


@pytest.mark.parametrize("kind", [Smoothed, ClassWeighted])
def test_a_vocabulary_that_tp_does_not_divide_is_sharded_all_the_same(kind):
    model = kind((), block=OnlyMlp)
    plan, steps = Plan(llm=Parallel(tp=3)), [[plain_microbatch(seed, ())] for seed in range(2)]
    placed = check_plan(model, plan, steps)[0]._engine.layout.parameters.values()
    rows = [[x.shape_on(rank)[0] for rank in range(3)] for x in placed if x.shape[0] == 20]
    assert len(rows) >= 2 and all(own == [7, 7, 6] for own in rows)


def test_an_odd_tied_vocabulary_trains_and_predicts():
    model = causal_lm(hf.Gemma2Config, "eager", vocab_size=71, tie_word_embeddings=True)
    batches = [microbatch(seed, images=False, length=9 + seed) for seed in range(2)]
    for batch in batches:
        batch["input_ids"][0, -2:] = batch["labels"][0, -2:] = torch.tensor([70, 36])
    plan = Plan(llm=Parallel(dp=2, tp=2), sequence_parallel=True)
    check_plan(model, plan, [batches] * 2)
    for (predicted,) in on_ranks(model, plan, lambda c: c.predict(batches[:1], ["logits"])):
        torch.testing.assert_close(predicted["logits"], model(**batches[0]).logits)


@pytest.mark.parametrize("name", ["text", "labels"])
def test_an_id_outside_the_vocabulary_is_refused_before_the_step(name):
    def run(compiled):
        compiled.step(batch := plain_microbatch(0))
        batch[name][1, -1] = 20
        with pytest.raises(CaptureError, match="is not from 0 to 19"):
            compiled.step(batch)

    on_ranks(Plain(), Plan(llm=Parallel(tp=2)), run)


def test_a_single_key_head_is_shared():
    model = causal_lm(hf.LlamaConfig, num_key_value_heads=1)
    steps = [[microbatch(0, images=False), microbatch(1, images=False, padded=True)]]
    compiled = check_plan(model, Plan(llm=Parallel(tp=2)), steps)
    assert all_reduces(compiled[0])[True, "F"] == 4


def test_key_heads_that_do_not_divide_are_refused():
    model = causal_lm(hf.LlamaConfig, num_attention_heads=6, num_key_value_heads=3, hidden_size=48)
    with pytest.raises(PlanError, match=r"Plan.llm has tp=2.*self_attn.*Use tp in \[1, 3, 6\]"):
        explain(model, Plan(llm=Parallel(tp=2)), microbatch(0, images=False))


def test_more_ranks_than_key_heads_share_them():
    """A mask makes the model repeat its heads, and without one the kernel takes them grouped."""
    model = causal_lm(hf.Qwen3Config, num_attention_heads=8)
    batches = [microbatch(seed, images=False, length=40, padded=not seed) for seed in range(2)]
    batches.append(microbatch(2, images=False, length=6, padded=True))
    placed = check_plan(model, Plan(llm=Parallel(tp=4)), [batches] * 2)[0]._engine.layout.parameters
    sharded = {name.split(".")[-2] for name, x in placed.items() if x.shard and "attn" in name}
    assert sharded == {"q_proj", "o_proj"}


class NoResidual(Block):
    """The next layer is the first to need the sum, so its all-reduce belongs to that one."""

    def forward(self, x):
        return self.mlp(x.flatten(1).softmax(1).view_as(x))


def test_recomputing_never_reduces_a_kept_tensor_twice():
    check_plan(Plain(block=NoResidual), replace(TP2, recompute="full"), steps_of(plain_microbatch))


class MixedHeads(Block):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(self.qkv, nn.LayerNorm(48))


def test_a_block_that_mixes_its_heads_stays_whole_and_the_table_says_why():
    compiled = check_plan(Plain(block=MixedHeads), TP2, steps_of(plain_microbatch, 2))
    assert "TP leaves 2 attention blocks replicated" in compiled[0].table()
    assert "native_layer_norm needs all its features" in compiled[0].table()


@settings(max_examples=8)
@given(st.randoms(use_true_random=True))
def test_any_choice_of_weight_shards_is_exact(random):
    """The shard pass does not rely on the block finder being right."""
    model = Plain(style="split")
    blocks = Blocks()
    for name, parameter in model.named_parameters():
        dim, choice = random.randrange(parameter.dim()), random.random()
        owners = [0, 1] * (parameter.shape[dim] // 2)
        if choice < 0.6:
            blocks.shards[name] = Shard(dim, bytes(sorted(owners) if choice < 0.4 else owners))
        elif choice < 0.8:
            blocks.summed.add(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partition, "find_blocks", lambda *_: blocks)
        plan = replace(TP2, sequence_parallel=random.random() < 0.5)
        check_plan(model, plan, steps_of(plain_microbatch, 2))


@settings(max_examples=300)
@given(st.data())
def test_a_reshaped_shard_holds_the_same_elements(data):
    def draw_shape():
        factors = data.draw(st.permutations([2, 2, 2, 3, 2]))
        cuts = sorted(data.draw(st.sets(st.integers(1, 4))))
        return tuple(int(group.prod()) for group in torch.tensor(factors).tensor_split(cuts))

    def owners_of(shard, sizes):
        along = [-1 if dim == shard.dim else 1 for dim in range(len(sizes))]
        return torch.tensor(list(shard.owners)).view(along).expand(sizes)

    before, after = draw_shape(), draw_shape()
    dim = data.draw(st.sampled_from([dim for dim, size in enumerate(before) if size % 2 == 0]))
    run = data.draw(st.sampled_from([n for n in range(1, 25) if before[dim] % (2 * n) == 0]))
    shard = Shard(dim, bytes(index // run % 2 for index in range(before[dim])))
    expected = owners_of(shard, before).reshape(after)
    varying = [d for d in range(len(after)) if (expected != expected.narrow(d, 0, 1)).any()]
    if len(varying) == 1:
        assert torch.equal(owners_of(reshaped(shard, before, after), after), expected)
    else:
        with pytest.raises(Unshardable):
            reshaped(shard, before, after)
