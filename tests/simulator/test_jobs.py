"""The simulator and the planner on jobs, against published figures and each other."""

import itertools
import json
import random
import statistics
from dataclasses import replace

import pytest
import torch
import transformers as hf
from matplotlib.image import imread
from models import llava, microbatch

from benchmarks.simulator.paper import automodel_runs, example, korthikanti_runs
from optimus_fx import Parallel, Plan, PlanError, explain
from optimus_fx.api.cli import main
from optimus_fx.cost.hardware import GPUS
from optimus_fx.ir.grid import Grid
from optimus_fx.planner.estimate import estimate
from optimus_fx.planner.ranking import TOO_LARGE, Ranker
from optimus_fx.schedule.bubbles import find_bubbles
from optimus_fx.schedule.project import project
from optimus_fx.schedule.replay import seconds_with_noise
from optimus_fx.schedule.search import Request, schedule
from optimus_fx.schedule.verify import verify
from optimus_fx.simulator.baselines import MegatronSubject
from optimus_fx.simulator.job import Job, Transformer
from optimus_fx.simulator.model import JobModel, TracedJob
from optimus_fx.simulator.planning import JobSubject, open_space, plan_job, space_of
from optimus_fx.simulator.simulation import SYSTEMS, simulate

TOWER = Transformer(6, 1024, 16, 16, 4096, 1024)
SMALL = Job(
    replace(GPUS["h100-80gb"], gpus=16),
    Transformer(8, 4096, 32, 32, 16384, 2048, 32000),
    {"tower": TOWER},
    batch=32,
    microbatch=2,
    plan=Plan(llm=Parallel(pp=2, tp=4), chunks=2, sequence_parallel=True),
)
SMALL_FILE = """
[cluster]
gpu = "h100-80gb"
gpus = 8
[llm]
layers = 4
hidden = 4096
heads = 32
[[encoders]]
layers = 4
hidden = 1024
heads = 16
tokens = 1024
[batch]
global = 8
[plan]
llm = { pp = 2, tp = 2 }
"""


def test_the_korthikanti_runs_are_within_5_percent_on_average():
    errors = [abs(own / published - 1) for _, published, own in korthikanti_runs()]
    assert len(errors) == 8 and statistics.fmean(errors) < 0.05


@pytest.mark.parametrize(
    ("scattered", "recompute", "expected"),
    [
        (False, "none", 10 + 24 / 8 + 5 * 96 * 2048 / (12288 * 8)),
        (True, "none", 34 / 8 + 5 * 96 * 2048 / (12288 * 8)),
        (True, "selective", 34 / 8),
        (False, "full", 2),
    ],
)
def test_a_layer_keeps_the_bytes_of_korthikantis_table_2(scattered, recompute, expected):
    def kept(layers):
        job = example("strong-3072").with_plan(llm=Parallel(tp=8), chunks=1, recompute=recompute)
        llm = replace(job.llm, layers=layers, attention="unfused")
        job = replace(job, llm=llm, encoders={}).with_plan(sequence_parallel=scattered)
        operations = MegatronSubject(job, True).work(*space_of(job)).microbatches[0]
        assert sum(operation.kept for operation in operations) == 0
        return sum(operation.kept for operation in operations if operation.phase == "F")

    assert kept(4) - kept(3) == pytest.approx(expected * 2048 * 2 * 12288, rel=0.002)


@pytest.mark.parametrize(
    ("gpus", "hidden", "over_the_bound"), [(1536, 0.9, 0.06), (3072, 0.83, 0.12)]
)
def test_full_filling_on_the_papers_strong_scaling_jobs(gpus, hidden, over_the_bound):
    job = example(f"strong-{gpus}")
    full = simulate(job)
    fine, none = (simulate(job.with_plan(fill=fill)).timeline for fill in ("fine", "none"))
    figures = full.figures()
    assert figures["encoder_hidden"] >= hidden and figures["fits"]
    assert fine.seconds >= 1.08 * figures["step_seconds"]
    assert 1 <= figures["step_seconds"] / figures["lower_bound_seconds"] <= 1 + over_the_bound
    noisy_gain = seconds_with_noise(none, 0.2) - seconds_with_noise(full.timeline, 0.2)
    assert noisy_gain >= 0.8 * (none.seconds - figures["step_seconds"])
    assert seconds_with_noise(full.timeline, 0.2) > figures["step_seconds"]


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_jobs_schedule_is_a_program_that_passes_the_verifier(system, frozen):
    job = replace(SMALL, encoders={"tower": TOWER, "ear": replace(TOWER, layers=3, frozen=frozen)})
    job = job.with_plan(encoder={"tower": Parallel(pp=2, tp=2), "ear": Parallel()})
    simulation = simulate(job, system)
    verify(project(simulation.timeline))
    figures = simulation.figures()
    assert 0 < figures["lower_bound_seconds"] <= figures["step_seconds"]
    for events in simulation.timeline.by_pp_rank:
        assert sum(e.instruction.kept for e in events if e.last == e.instruction.slicing.units) == 0


def test_the_systems_rank_as_the_paper_has_them():
    job = replace(SMALL, encoders={"tower": replace(TOWER, layers=24, hidden=2048, mlp=8192)})
    optimus, megatron, balanced = (simulate(job, system).timeline.seconds for system in SYSTEMS)
    assert optimus < balanced < megatron


def test_a_frozen_encoder_costs_no_backward_and_no_optimizer_state():
    frozen = simulate(replace(SMALL, encoders={"tower": replace(TOWER, frozen=True)})).timeline
    assert not any(event.cursor.key.backward for event in frozen.events if not event.cursor.is_llm)
    assert frozen.fullest.at_peak["encoder gradients"] == 0


def test_under_tp_the_first_layer_does_not_wait_for_all_gathers():
    """Norms have buckets of their own, since all TP ranks hold them."""
    timeline = simulate(SMALL.with_plan(llm=Parallel(tp=2), chunks=1)).timeline
    waits = (x.end - x.start for x in find_bubbles(timeline, 0) if x.kind == "DP all-gather")
    assert sum(waits) < 0.5 * timeline.passes.gathered


def test_hopper_runs_are_within_8_percent_on_average():
    errors = [own / theirs - 1 for _, theirs, own in automodel_runs("full")]
    assert len(errors) == 8 and statistics.fmean(map(abs, errors)) < 0.08


def test_the_long_video_fits_only_if_its_sequences_are_divided():
    job = example("long-video")
    figures = simulate(job).figures()
    assert figures["fits"] and figures["plan"]["llm"]["cp"] == 8 and figures["encoder_in_bubbles"]
    assert not simulate(replace(job, batch=32).with_plan(llm=Parallel(fsdp=True))).figures()["fits"]


def test_links_between_servers_are_slower_than_within():
    cluster = replace(GPUS["h100-80gb"], gpus=64)
    within, between = (cluster.hardware(Grid(pp=2, tp=tp)).links for tp in (4, 16))
    assert within.tensor.bandwidth == within.pipeline.bandwidth == cluster.server_bandwidth
    assert within.data.bandwidth == between.pipeline.bandwidth == cluster.network_bandwidth
    assert between.tensor.latency == cluster.network_latency


def test_encoder_activations_at_80_microbatches_are_those_at_16():
    def peak(count, fill):
        job = replace(SMALL, batch=4 * count).with_plan(chunks=1, encoder=Parallel(tp=4), fill=fill)
        return simulate(job).figures()["peak_encoder_activation_bytes"]

    assert peak(80, "full") <= 1.05 * peak(16, "full")
    assert peak(80, "coarse") > 3 * peak(16, "coarse")


def test_the_estimate_is_near_the_scheduler_and_does_not_depend_on_its_batch():
    subject, request = JobSubject(SMALL), Request(memory_limit=SMALL.cluster.memory)
    ranker = Ranker(subject, request)
    ranker.estimate(open_space(SMALL, keep=()))
    estimates, errors = ranker.ranking([]).estimates, []
    for candidate in random.Random(0).sample(list(estimates), 25):
        (alone,) = estimate([subject.sketch(candidate)], request)
        assert alone == pytest.approx(estimates[candidate])
        errors.append(
            abs(alone.seconds / schedule(subject.work(candidate), request, 0.3).seconds - 1)
        )
    assert statistics.median(errors) < 0.04


def test_the_planner_finds_the_best_of_a_space_that_can_be_scheduled_whole():
    job = replace(SMALL, batch=16).with_plan(encoder=Parallel())
    ranking = plan_job(job, ("encoder", "recompute", "microbatch"), 2, shows_progress=False)
    subject = JobSubject(job)
    every = [schedule(subject.work(one), Request(), 0.2).seconds for one in ranking.estimates]
    assert len(every) > 15
    assert ranking.finalists[0].timeline.seconds <= 1.02 * min(every)


def test_the_planner_recomputes_only_when_memory_is_short():
    job = replace(SMALL, llm=replace(SMALL.llm, tokens=32768), batch=8)
    roomy, tight = (
        plan_job(job.with_plan(memory_limit=size << 30), ("llm", "microbatch"), 1, False)
        for size in (80, 14)
    )
    assert roomy.finalists[0].candidate.recompute == "none"
    assert tight.finalists[0].candidate.recompute == "full"
    assert tight.finalists[0].timeline.fullest.peak <= 14 << 30 and tight.dropped[TOO_LARGE]


@pytest.mark.parametrize("system", ["optimus", "megatron"])
def test_an_open_choice_falls_back_on_a_layout_that_fits(system):
    job = SMALL.with_plan(encoder=Parallel(tp=4), chunks=1)
    lean = simulate(job.with_plan(recompute="full", fill="fine"), system).timeline.fullest.peak
    plain = simulate(job.with_plan(fill="fine"), system).timeline.fullest.peak
    for limit in (lean, plain - 1) if system == "optimus" else (plain,):
        opened = job.with_plan(chunks=None, memory_limit=limit)
        opened = opened.with_plan(recompute="auto") if system == "optimus" else opened
        assert simulate(opened, system).timeline.fullest.peak <= limit


@pytest.fixture
def job_file(tmp_path):
    (tmp_path / "job.toml").write_text(SMALL_FILE)
    return str(tmp_path / "job.toml")


def test_the_best_plan_is_saved_and_simulates_as_it_was_ranked(job_file, tmp_path, capsys):
    saved = str(tmp_path / "best.toml")
    assert main(["plan", job_file, "--top", "2", "--json", "--save", saved]) == 0
    output = capsys.readouterr()
    result = json.loads(output.out)
    times = [plan["step_seconds"] for plan in result["plans"]]
    assert times == sorted(times) and result["dropped"] and "estimating" in output.err
    assert main(["simulate", job_file, "--plan", saved, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["plan"] == result["plans"][0]["plan"]
    assert figures["step_seconds"] == times[0]
    plan = Plan.load(saved)
    assert (plan.dtype, plan.microbatch_size) == (torch.bfloat16, figures["plan"]["microbatch"])
    assert {
        "lower_bound_seconds",
        "encoder_hidden",
        "peak_memory_bytes",
        "mfu",
        "scheduling_seconds",
    } <= set(figures)


def test_a_model_is_planned_by_its_name_with_room_in_memory(tmp_path, capsys):
    def best(*words):
        sizes = "--batch-size", "8", "--top", "1", "--json"
        assert main(["plan", str(tmp_path), *sizes, *words]) == 0
        return json.loads(capsys.readouterr().out)

    text = hf.LlamaConfig(num_hidden_layers=4)
    vision = hf.CLIPVisionConfig(num_hidden_layers=2)
    hf.LlavaConfig(text_config=text, vision_config=vision).save_pretrained(tmp_path)
    one, two = (result["plans"][0] for result in best("--gpus", "1", "2"))
    assert 1.5 < one["step_seconds"] / two["step_seconds"] < 2.2
    for words in (["--lora", "8"], ["--freeze", "encoder", "llm"]):
        lean = best("--gpus", "1", *words)["plans"][0]
        assert lean["peak_memory"]["optimizer state"] < 0.03 * one["peak_memory"]["optimizer state"]
        assert 0.5 < lean["step_seconds"] / one["step_seconds"] < 0.9
    # The fastest plan would just fit this GPU.
    memory = int(1.02 * one["peak_memory_bytes"])
    (tmp_path / "gpu.toml").write_text(f"[cluster]\nmemory = {memory}")
    roomy = best("--gpus", "1", "--profile", str(tmp_path / "gpu.toml"))["plans"][0]
    assert roomy["peak_memory_bytes"] <= 0.9 * memory
    assert main(["plan", str(tmp_path)]) == 2 and "--gpus" in capsys.readouterr().err


def test_the_commands_print_tables_and_refuse_in_one_line(job_file, capsys):
    assert main(["plan", job_file, "--top", "1", "--keep", "llm"]) == 0
    assert "MFU" in capsys.readouterr().out
    assert main(["simulate", job_file, "--as", "Megatron", "--noise", "0.2"]) == 0
    assert "lower bound" in capsys.readouterr().out
    assert main(["simulate", job_file + ".missing"]) == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert main(["plan", job_file, "--save", job_file]) == 2


def test_a_timeline_exports_as_a_trace_and_as_a_picture(job_file, tmp_path, capsys):
    trace, picture = tmp_path / "step.json", tmp_path / "step.png"
    main(["simulate", job_file, "--json", "--timeline", str(trace), "--timeline", str(picture)])
    seconds = json.loads(capsys.readouterr().out)["step_seconds"]
    events = json.loads(trace.read_text())["traceEvents"]
    processes = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert processes == [
        f"fill={fill!r}, ranks {r}" for fill in ("none", "full") for r in ("0-1", "2-3")
    ]
    spans = sorted(
        (e["tid"], e["ts"], e["ts"] + e["dur"], e["pid"]) for e in events if e["ph"] == "X"
    )
    assert all(a[0] < b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))
    assert max(end for *_, end, pid in spans if pid > 2) == pytest.approx(1e6 * seconds, rel=0.1)
    colours = {
        tuple(pixel) for pixel in (imread(picture)[::3, ::3, :3] * 255).round().reshape(-1, 3)
    }
    assert {(0xD5, 0x5E, 0x00), (0x00, 0x9E, 0x73)} <= colours  # encoder backward, weight gradients


@pytest.mark.parametrize("kv_heads", [1, 4])
def test_a_job_predicts_what_explain_does_for_its_model(kv_heads):
    llm = Transformer(4, 1024, 16, kv_heads, 2816, 512, 32000, gated=True)
    plan = Plan(llm=Parallel(pp=2, tp=2), chunks=1, microbatches=4, sequence_parallel=True)
    job = Job(replace(GPUS["h100-80gb"], gpus=8), llm, {}, 16, 2, plan)
    timeline = simulate(job).timeline
    with torch.device("meta"):
        model = JobModel(llm, [], checkpoints_scores=False)
    batch = {"tokens": torch.zeros(512, 2, dtype=torch.long), "media": [], "is_brief": False}
    explained = explain(model, replace(plan, dtype=torch.bfloat16), batch, 8, gpu="h100-80gb")
    step = timeline.seconds - timeline.work.update_seconds
    assert explained.step_seconds == pytest.approx(step, rel=0.01)
    assert explained.peak_memory_bytes == pytest.approx(timeline.fullest.peak, rel=0.01)


def test_explain_predicts_a_real_model_for_the_gpu_that_it_is_given():
    model, plan = llava(), Plan(llm=Parallel(pp=2), microbatches=4, dtype=torch.bfloat16)
    a100, h100 = (explain(model, plan, microbatch(0), gpu=gpu) for gpu in GPUS)
    assert h100.step_seconds < a100.step_seconds and "h100-80gb" in h100.table()
    assert "addmm_wide_" in h100.table(view="after")
    with pytest.raises(PlanError, match="Did you mean 'h100-80gb'"):
        explain(model, plan, microbatch(0), gpu="h100-80")


def test_a_sharded_head_takes_no_stage_of_its_own():
    job = replace(SMALL, encoders={}).with_plan(llm=Parallel(pp=2, tp=8), chunks=4)
    stages = JobSubject(job).layout_of(*space_of(job)).parts["llm"].layers
    assert list(stages.values()) == list(range(8))


@pytest.mark.parametrize("system", [*SYSTEMS, "plan"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoders": dict.fromkeys("abc", replace(TOWER, layers=2048))}, "6,152 layers in all"),
        ({"llm": replace(SMALL.llm, tokens=1 << 25, heads=4096, attention="unfused")}, "PyTorch"),
        ({"llm": replace(SMALL.llm, heads=2, kv_heads=2)}, r"Use tp in \[1, 2\]"),
    ],
)
def test_a_job_that_cannot_run_is_refused_before_it_is_traced(
    changes, message, system, monkeypatch
):
    monkeypatch.setattr(TracedJob, "microbatch", lambda *_: pytest.fail("It was traced."))
    job = replace(SMALL, **changes)
    with pytest.raises(PlanError, match=message):
        plan_job(job, ["llm"], 1, False) if system == "plan" else simulate(job, system)


def test_a_mixtures_experts_are_divided_and_filling_hides_their_exchanges():
    job = example("qwen3-vl-30b-a3b")
    job = replace(job, llm=replace(job.llm, layers=12), batch=64).with_plan(chunks=2)
    none, full = (simulate(job.with_plan(fill=fill)) for fill in ("none", "full"))
    verify(project(full.timeline))
    assert full.figures()["lower_bound_seconds"] <= full.timeline.seconds
    assert full.timeline.seconds < none.timeline.seconds / 1.15
    held = sum(rank["expert weights"] for rank in full.timeline.work.resident)
    assert held == 12 * (128 // 4) * 3 * 2048 * 768 * 2
    open_job = replace(job, cluster=replace(job.cluster, gpus=8), batch=16)
    assert plan_job(open_job, (), 1, False).finalists[0].candidate.llm.ep > 1
