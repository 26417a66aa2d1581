"""Blocks are found in the graph, cost Megatron's collectives, and give eager's gradients."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Block, Plain, decoder_settings, microbatch, plain_microbatch, steps_of
from parity import check_plan
from torch import nn

from optimus_fx import Parallel, Plan, PlanError, explain
from optimus_fx.partitioner import partition
from optimus_fx.partitioner.blocks import Blocks
from optimus_fx.partitioner.sharding import Shard, Unshardable, reshaped

pytestmark = pytest.mark.usefixtures("shared_traces")
TP2 = Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2))


def all_reduces(compiled):
    """Of the first microbatch, by whether they are the LLM's, and by phase."""
    actions = (node.meta.get("action") for node in compiled.graph_module.graph.nodes)
    tasks = [action.task for action in actions if action and action.verb == "start"]
    return Counter(
        (t.is_llm, t.phase) for t in tasks if t.kind == "all-reduce" and not t.microbatch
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


def test_a_single_key_head_is_shared():
    model = causal_lm(hf.LlamaConfig, num_key_value_heads=1)
    steps = [[microbatch(0, images=False), microbatch(1, images=False, padded=True)]]
    compiled = check_plan(model, Plan(llm=Parallel(tp=2)), steps)
    assert all_reduces(compiled[0])[True, "F"] == 4


def test_key_heads_that_do_not_divide_are_refused():
    with pytest.raises(PlanError, match=r"Plan.llm has tp=4.*self_attn.*Use tp in \[1, 2\]"):
        explain(causal_lm(hf.LlamaConfig), Plan(llm=Parallel(tp=4)), microbatch(0, images=False))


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
        check_plan(model, TP2, steps_of(plain_microbatch, 2))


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
