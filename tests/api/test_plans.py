"""Many plans, with all their ranks in this process, against eager training."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from models import Plain, llava, microbatch, plain_microbatch, steps_of
from parity import assert_same_training, check_plan, on_ranks, train_compiled, train_eager

from optimus_fx import Parallel, Plan
from optimus_fx.cost.hardware import Hardware, Slicing
from optimus_fx.partitioner import buckets
from optimus_fx.plan import divisors
from optimus_fx.schedule import dispatch, search

NO_SHRINKING = [Phase.generate]  # it would take minutes


@st.composite
def plans(draw, stages, widths, encoders, layers):
    pp, tp = draw(st.sampled_from(stages)), draw(st.sampled_from(widths))
    cp = draw(st.sampled_from([cp for cp in (1, 2) if cp * pp * tp <= 8]))
    dp = draw(st.sampled_from([dp for dp in (2, 1, 3) if dp * cp * pp * tp <= 8]))
    own = st.builds(
        Parallel,
        pp=st.sampled_from([size for size in divisors(pp) if size <= 2]),
        tp=st.sampled_from(divisors(tp)),
        fsdp=st.booleans(),
    )
    chunks = draw(st.sampled_from([None, *range(layers // pp, 0, -1)]))
    schedules = ["auto", "zero-bubble", "interleaved", *["1f1b"] * (chunks in (None, 1))]
    return Plan(
        llm=Parallel(dp, pp, tp, cp=cp, fsdp=draw(st.booleans())),
        schedule=draw(st.sampled_from(schedules)),
        chunks=chunks,
        sequence_parallel=draw(st.booleans()),
        recompute=draw(st.sampled_from(["none", "full", "selective"])),
        encoder=draw(st.fixed_dictionaries(dict.fromkeys(encoders, own)) | own | st.none()),
        fill=draw(st.sampled_from(["fine", "full", "coarse", "none"])),
    )


@settings(max_examples=16, phases=NO_SHRINKING)
@given(plans((2, 1, 3, 4), (2, 1), ["model.vision_tower"], 4), st.integers(0, 6), st.booleans())
def test_llava_matches_eager(plan, extra_microbatches, tied):
    steps = steps_of(microbatch, plan.llm.dp + extra_microbatches)
    check_plan(llava(tie_word_embeddings=tied), plan, steps)


@settings(max_examples=20, phases=NO_SHRINKING)
@given(plans((2, 1), (2, 4, 1), ["senses.sight", "senses.sound"], 2), st.data())
def test_two_encoders_match_eager_whichever_microbatches_use_them(plan, data):
    senses = st.sampled_from([("sight", "sound"), ("sound",), ()])
    step = st.lists(senses, min_size=plan.llm.dp, max_size=plan.llm.dp + 3)
    steps = [
        [plain_microbatch(seed, own) for seed, own in enumerate(data.draw(step))] for _ in range(2)
    ]
    check_plan(Plain(("sight", "sound")), plan, steps)


@pytest.mark.parametrize("llm", [Parallel(dp=3), Parallel(dp=2, pp=2, tp=2)])
def test_weights_cut_into_several_buckets_match_eager(llm, monkeypatch):
    monkeypatch.setattr(buckets, "_MIN_BYTES", 2048)
    model, plan = llava(tie_word_embeddings=True), Plan(llm=llm, encoder=Parallel())
    compiled = check_plan(model, plan, steps_of(microbatch, 4))[0]
    assert compiled.table(part="encoder").count("start all-gather") > 3


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_sliced_kernels_match_eager(kernels, monkeypatch):
    monkeypatch.setattr(Hardware, "slicing", lambda self, seconds, rows, _: Slicing(min(rows, 4)))
    monkeypatch.setattr(dispatch.Dispatcher, "_fitting_units", lambda self, cursor, gap: 1)
    monkeypatch.setattr(search._Search, "best", search._Search._start)
    plan = Plan(llm=Parallel(tp=2), encoder=Parallel(), kernels=kernels)
    compiled = check_plan(Plain(), plan, steps_of(plain_microbatch, 6, steps=1))[0]
    actions = (node.meta.get("action") for node in compiled.graph_module.graph.nodes)
    sliced = {(a.task.is_llm, a.task.phase) for a in actions if a and a.task.is_slice}
    assert sliced == {(is_llm, phase) for is_llm in (False, True) for phase in "FBW"}
    assert "(1/4)" in compiled.table(part="encoder")
    cut = {name for name, _ in compiled.graph_module.named_children()}
    by_heads = {"slice_of_triton_attention", "slice_of_triton_attention_backward"}
    assert kernels == "aten" or by_heads <= cut


def test_calibrating_changes_the_prediction_and_nothing_else():
    steps = steps_of(plain_microbatch)

    def train(compiled):
        compiled.calibrate(steps[0])
        assert "a measured profile" in compiled.table()
        return train_compiled(compiled, steps)

    actual = on_ranks(Plain(), Plan(llm=Parallel(pp=2, tp=2)), train)[0]
    assert_same_training(actual, train_eager(Plain(), steps))
