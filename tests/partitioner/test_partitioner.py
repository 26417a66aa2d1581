"""Encoders are found by dataflow, stages are cut by cost, and misfits are refused."""

import itertools

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from models import (
    IMAGE_TOKEN,
    Block,
    Plain,
    decoder_settings,
    llava,
    microbatch,
    plain_microbatch,
    steps_of,
)
from parity import check_plan
from torch import nn

from optimus_fx import Parallel, Plan, PlanError, explain
from optimus_fx.partitioner.balance import balance


def layout_of(model, plan, example):
    return explain(model, plan, example)._step.layout


def parts_holding(layout, prefix):
    held = (place for name, place in layout.parameters.items() if name.startswith(prefix))
    return {part for placement in held for part, _ in placement.homes}


def test_an_encoder_takes_its_projector_and_leaves_dead_layers():
    layout = layout_of(llava(), Plan(), microbatch(0))
    assert parts_holding(layout, "model.vision_tower") == {"model.vision_tower"}
    assert parts_holding(layout, "model.multi_modal_projector") == {"model.vision_tower"}
    assert parts_holding(layout, "model.language_model") == {"llm"}
    assert parts_holding(layout, "model.vision_tower.encoder.layers.2") == set()


def test_encoder_modules_override_dataflow():
    plan = Plan(llm=Parallel(pp=2), encoder_modules=["model.vision_tower"])
    assert parts_holding(layout_of(llava(), plan, microbatch(0)), "model.multi_modal") == {"llm"}
    check_plan(llava(), plan, steps_of(microbatch, 2))
    plan = Plan(llm=Parallel(pp=2), encoder_modules=[])
    assert layout_of(llava(), plan, microbatch(0)).encoders == []
    check_plan(llava(), plan, steps_of(microbatch, 2))


def test_a_planned_module_that_dataflow_misses_becomes_an_encoder():
    model = Plain(("codes",))
    model.senses["codes"][0] = nn.Embedding(5, 16)
    steps = steps_of(plain_microbatch, senses=())
    for index, batch in enumerate(itertools.chain(*steps)):
        batch["codes"] = torch.full((2, 3), index % 5)
    assert layout_of(model, Plan(), steps[0][0]).encoders == []
    plan = Plan(llm=Parallel(pp=2), encoder={"senses.codes": Parallel(pp=2)})
    assert layout_of(model, plan, steps[0][0]).encoders == ["senses.codes"]
    check_plan(model, plan, steps)


def test_each_encoder_gets_its_own_plan():
    senses = ("sight", "sound")
    encoder = {"senses.sight": Parallel(pp=2), "senses.sound": Parallel(tp=2)}
    plan = Plan(llm=Parallel(pp=2, tp=2), encoder=encoder)
    parts = layout_of(Plain(senses), plan, plain_microbatch(0, senses)).parts
    grids = {name: (part.grid.pp, part.grid.tp) for name, part in parts.items()}
    assert grids == {"senses.sight": (2, 1), "senses.sound": (1, 2), "llm": (2, 2)}


def test_the_search_finds_the_fastest_encoder_plan():
    def predicted(encoder):
        plan = Plan(llm=Parallel(pp=2, tp=2), encoder=encoder, fill="none")
        return explain(model, plan, example).step_seconds

    # With one long microbatch, only an encoder that is spread over ranks can be fast.
    model, example = Plain(), {**plain_microbatch(0), "sight": torch.ones(2, 4096, 6)}
    each = {(pp, tp): predicted(Parallel(pp=pp, tp=tp)) for pp in (1, 2) for tp in (1, 2)}
    # It may give up a little time for less memory.
    assert predicted(None) == pytest.approx(min(each.values()), rel=0.01)
    assert min(each.values()) < 0.7 * each[1, 1]


def test_stage_cuts_follow_cost():
    model = Plain(())
    model.blocks.extend([Block(), Block()])
    model.blocks[0].mlp[0], model.blocks[0].mlp[3] = nn.Linear(16, 8192), nn.Linear(8192, 16)
    layout = layout_of(model, Plan(llm=Parallel(pp=2)), plain_microbatch(0, (), length=64))
    assert list(layout.parts["llm"].layers.values()) == [0, 1, 1, 1]


@given(st.lists(st.integers(0, 50), min_size=4, max_size=8), st.integers(1, 4))
def test_the_slowest_stage_is_as_fast_as_it_can_be(costs, stages):
    def slowest(cuts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))

    found = balance(costs, stages)
    best = min(map(slowest, itertools.combinations(range(1, len(costs)), stages - 1)))
    assert slowest([found.index(stage) for stage in range(1, stages)]) == best


@pytest.mark.parametrize(
    ("layers", "pp", "chunks"), [(80, 4, 6), (30, 2, 4), (105, 5, 8), (50, 8, 3)]
)
def test_layers_that_do_not_divide_into_the_stages_still_leave_the_rows_even(layers, pp, chunks):
    rows = [stage % pp for stage in balance([1.0] * layers, pp, chunks)]
    counts = [rows.count(row) for row in range(pp)]
    assert max(counts) - min(counts) <= 1


def test_a_weight_shared_by_encoder_and_llm_stays_one_weight():
    model = Plain()
    model.senses["sight"][0].bias = model.blocks[1].out.bias
    plan = Plan(llm=Parallel(pp=2, tp=2), encoder=Parallel(tp=2))
    check_plan(model, plan, steps_of(plain_microbatch))


def test_smolvlms_architecture_with_a_padding_image():
    torch.manual_seed(0)
    vision = {"hidden_size": 12, "intermediate_size": 24, "num_hidden_layers": 2, "patch_size": 2}
    text = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 4}
    config = hf.Idefics3Config(
        vision_config={**vision, "num_attention_heads": 3, "image_size": 8},
        text_config={**decoder_settings(2), **text, "model_type": "llama"},
        image_token_id=IMAGE_TOKEN,
        scale_factor=2,
    )
    steps = steps_of(microbatch, 2, padded=True)
    for batch in itertools.chain(*steps):
        batch["pixel_values"] = torch.stack([batch["pixel_values"], torch.zeros(2, 3, 8, 8)], 1)
    plan = Plan(llm=Parallel(pp=2, tp=3), encoder=Parallel(tp=3))
    compiled = check_plan(hf.Idefics3ForConditionalGeneration(config).train(), plan, steps)
    assert "model.vision_model" in compiled[0].table()


@pytest.mark.parametrize(
    ("plan", "ranks", "message"),
    [
        (Plan(llm=Parallel(pp=2, tp=2)), 6, r"Plan.llm.*world size is 6.*\[1, 2, 3, 6\]"),
        (Plan(llm=Parallel(dp=3, pp=2)), 4, r"Plan.llm has dp=3.*Use dp=2"),
        (Plan(llm=Parallel(pp=2), encoder=Parallel(dp=1)), 2, r"Plan.encoder has dp=1.*Use dp=2"),
        (Plan(llm=Parallel(pp=2), encoder=Parallel(tp=2)), 2, r"divide the LLM's tp=1.*\[1\]"),
        (Plan(llm=Parallel(pp=5)), 5, r"Plan.llm has pp=5.*4 layers.*Use pp=4 or less"),
        (Plan(llm=Parallel(pp=4), encoder=Parallel(pp=4)), 4, r"Plan.encoder.*vision_tower.*pp=2"),
        (Plan(llm=Parallel(tp=3)), 3, r"4 heads.*self_attn.*Use tp in \[1, 2, 4\]"),
        (Plan(encoder={"vision_tower": Parallel()}), 1, "Did you mean 'model.vision_tower'"),
        (Plan(encoder_modules=["model"]), 1, "holds the LLM's token embedding"),
    ],
)
def test_a_plan_that_does_not_fit_says_what_would(plan, ranks, message):
    with pytest.raises(PlanError, match=message):
        explain(llava(), plan, microbatch(0), world_size=ranks)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Parallel(pp=0), "Parallel.pp"),
        (lambda: Parallel(tp=2.0), "Parallel.tp"),
        (lambda: Plan(microbatches=True), "Plan.microbatches"),
        (lambda: Plan(llm={"pp": 2}), "must be a Parallel"),
        (lambda: Plan(fill="Fine"), "Did you mean 'fine'"),
        (lambda: Plan(encoder_modules="vision"), "list of paths"),
        (lambda: Plan(schedule="1f1b", chunks=2), "needs schedule='interleaved'"),
        (lambda: Plan(memory_limit="80GB"), "Plan.memory_limit must be a whole number"),
        (lambda: explain(Plain(), Plan(sequence_parallel="no"), {}), "True or False"),
        (lambda: explain(Plain(), Plan(dtype="bf16"), {}), "Plan.dtype must be one of"),
    ],
)
def test_a_malformed_plan_is_refused_at_once(make, message):
    with pytest.raises(PlanError, match=message):
        make()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_activation_checkpointing_survives_partitioning():
    model = llava(layers=2)
    model.gradient_checkpointing_enable()
    check_plan(model, Plan(llm=Parallel(pp=2, tp=2), encoder=Parallel()), steps_of(microbatch, 2))


class CrossAttending(Plain):
    def __init__(self):
        super().__init__()
        self.looks = nn.ModuleList(nn.MultiheadAttention(16, 4, batch_first=True) for _ in range(2))

    def logits(self, text, media):
        x, seen = self.words(text[:1]), self.senses["sight"](media["sight"][:1])
        for look, block in zip(self.looks, self.blocks, strict=True):
            x = block(x + look(x, seen, seen, need_weights=False)[0])
        return self.head(x).expand(len(text), -1, -1)


def test_the_llms_backward_stays_out_of_a_frozen_encoder():
    model = CrossAttending()
    model.senses.requires_grad_(False)
    compiled = check_plan(model, Plan(llm=Parallel(pp=2)), steps_of(plain_microbatch))[0]
    assert " B " not in compiled.table(view="before", part="encoder")


class WithDummyInput(Plain):
    def logits(self, text, media):
        return super().logits(text, media or {"sight": torch.zeros(len(text), 3, 6)})


def test_an_encoder_that_runs_on_a_dummy_input_must_be_named():
    steps = [[plain_microbatch(0), plain_microbatch(1, ())]]
    with pytest.raises(PlanError, match=r"Name the encoders in Plan\.encoder_modules"):
        check_plan(WithDummyInput(), Plan(), steps)
    check_plan(WithDummyInput(), Plan(llm=Parallel(pp=2), encoder_modules=["senses.sight"]), steps)
