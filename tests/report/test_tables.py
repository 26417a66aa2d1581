"""The rank's graph, and the tables that show it."""

import re

import pytest
import torch
from models import Plain, llava, microbatch, plain_microbatch
from torch.fx import GraphModule

import optimus_fx
from optimus_fx import Parallel, Plan, explain
from optimus_fx.passes import communication

PLAN = Plan(llm=Parallel(pp=2, tp=2), encoder=Parallel(), microbatches=8, chunks=1, fill="fine")


@pytest.fixture(scope="module")
def explanation():
    return explain(llava(), PLAN, microbatch(0), world_size=8)


def rows(table):
    """Each row as a dict by column, cut where the rule under the headers has gaps."""
    header, rule, *lines = table.splitlines()
    columns = [slice(*found.span()) for found in re.finditer("-+", rule)]
    return [{header[at].strip(): line[at].strip() for at in columns} for line in lines]


def test_encoder_segments_sit_between_the_llms_starts_and_waits(explanation):
    module = explanation.graph_module_of(5)
    assert isinstance(module, GraphModule)
    module.graph.lint()
    actions = [node for node in module.graph.nodes if "action" in node.meta]
    module.graph.eliminate_dead_code()
    assert actions == [node for node in module.graph.nodes if "action" in node.meta]
    in_flight, inside = set(), 0
    for node in module.graph.nodes:
        if node.target is communication.start_all_reduce:
            assert node.args[2] == (4, 5)
            in_flight.add(node)
        elif node.target is communication.wait:
            in_flight.discard(node.args[0])
        elif node.op == "call_module" and not node.meta["action"].task.is_llm:
            inside += bool(in_flight)
    assert inside > 10
    calls = module.graph.find_nodes(op="call_module")
    assert len({call.target for call in calls}) < len(calls) / 4


def test_the_graph_module_is_what_runs():
    compiled = optimus_fx.compile(Plain(), Plan(microbatches=2), example=plain_microbatch(0))
    module, calls = compiled.graph_module, []
    for segment in module.children():
        segment.register_forward_hook(lambda *_: calls.append(None))
    compiled.step([plain_microbatch(3), plain_microbatch(6)])
    assert compiled.graph_module is module
    assert len(calls) == len(module.graph.find_nodes(op="call_module"))


def test_the_summary_fits_a_screen(explanation):
    lines = str(explanation).splitlines()
    assert len(lines) <= 38 and max(map(len, lines)) <= 100
    _, parts, stages, skipped, bubbles, _ = explanation.table().split("\n\n")
    assert [row["part"] for row in rows(skipped)] == ["model.vision_tower", "llm", "all"]
    assert [(row["part"], row["dp"], row["pp"], row["tp"]) for row in rows(parts)] == [
        ("model.vision_tower", "8", "1", "1"),
        ("llm", "2", "2", "2"),
    ]
    assert sum(map(int, rows(parts)[0]["microbatches"].split("+"))) == 8
    assert [row["ranks (replica 0)"] for row in rows(stages)] == ["0-3", "0-1", "2-3"]
    by_kind = {row["bubbles, mean a rank"]: row for row in rows(bubbles)}
    assert {"TP", "PP warm-up", "PP cool-down", "DP all-gather"} <= set(by_kind)
    assert float(by_kind["TP"]["count"]) == 8 * (2 * 4 + 2.5)  # the vocabulary's five, on two rows
    assert 0 < int(by_kind["TP"]["filled"].rstrip("%")) <= 100


def test_nodes_after_the_rewrite_can_be_filtered(explanation):
    everything = rows(explanation.table(rank=2, view="after"))
    names = [
        node.name for node in explanation.graph_module_of(2).graph.nodes if "action" in node.meta
    ]
    assert [row["node"] for row in everything] == names
    assert "start receive from 0" in {row["kernel or collective"] for row in everything}
    assert any(row["fills"] == "TP" and row["part"] != "llm" for row in everything)
    chosen = rows(explanation.table(rank=2, part="llm", microbatch=3))
    assert chosen == [row for row in everything if (row["part"], row["microbatch"]) == ("llm", "3")]
    assert {row["phase"] for row in chosen} == {"F", "B", "W"}


def test_nodes_before_the_rewrite_have_no_communication(explanation):
    everything = rows(explanation.table(view="before"))
    kernels = {row["kernel or collective"] for row in everything}
    assert {"convolution", "mm", "nll_loss_backward"} <= kernels and "all_reduce" not in kernels
    last_stage = rows(explanation.table(rank=3, view="before", part="llm"))
    assert {row["stage"] for row in last_stage} == {"1"}
    assert "lm_head" in {row["module"] for row in last_stage}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 8}, "rank must be from 0 to 7"),
        ({"microbatch": -1}, "microbatch must be from 0 to 7"),
        ({"part": "vision_tower"}, "Did you mean 'model.vision_tower'"),
        ({"view": "afterr"}, "Did you mean 'after'"),
    ],
)
def test_a_bad_filter_is_refused(explanation, options, message):
    with pytest.raises(ValueError, match=message):
        explanation.table(**options)


def test_explain_takes_a_meta_model_and_leaves_it_whole():
    with torch.device("meta"):
        model = llava(layers=2)
    shapes = [parameter.shape for parameter in model.parameters()]
    assert "64 ranks" in explain(model, PLAN, microbatch(0), world_size=64).table()
    assert [parameter.shape for parameter in model.parameters()] == shapes
