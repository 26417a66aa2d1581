from dataclasses import replace

import pytest
import torch
from models import Plain, plain_microbatch
from threads import run_ranks
from torch.utils.flop_counter import FlopCounterMode

from optimus_fx import Parallel, Plan, explain
from optimus_fx.compiler.planning import empty_layout
from optimus_fx.cost import formulas
from optimus_fx.cost import model as cost_model
from optimus_fx.cost.hardware import CPU
from optimus_fx.cost.kernels import flops
from optimus_fx.ir.graphs import is_matmul
from optimus_fx.runtime.timing import links

CPU_CORE = CPU.hardware()


def traced_nodes(model):
    kernels = explain(model, Plan(), plain_microbatch(0))._step.microbatches[0].kernels()
    return [node for own in kernels.values() for node in own]


def test_flops_equal_pytorchs_count(all_tokens):
    model = Plain(style="softmax")
    with FlopCounterMode(display=False) as counter:
        model(**plain_microbatch(0)).backward()
    assert sum(map(flops, traced_nodes(model))) == counter.get_total_flops()


def test_a_ring_all_reduce_sends_twice_all_but_one_piece():
    assert formulas.ALL_REDUCE_SECONDS(nbytes=8, ranks=4, bandwidth=2, latency=1) == 7


def test_measurement_replaces_the_formula_and_corrects_its_kin(monkeypatch):
    products = list(filter(is_matmul, traced_nodes(Plain())))
    assumed = cost_model.CostModel(CPU_CORE)
    live = cost_model.CostModel(CPU_CORE, torch.device("cpu"))
    monkeypatch.setattr(cost_model, "time_kernel", lambda node, _: 3 * assumed.kernel_seconds(node))
    live.calibrate(products[:2])
    for node in products:
        assert live.kernel_seconds(node) == pytest.approx(3 * assumed.kernel_seconds(node))


def test_links_are_fitted_to_their_timings(monkeypatch):
    moved = []

    def clock(call, device, runs):
        call()
        return 1e-3 + moved[-1] / 1e8

    def measure(world):
        meet = world._meet

        def counting(purpose, ranks, item):
            moved.extend([item.nbytes] if torch.is_tensor(item) else [])
            return meet(purpose, ranks, item)

        world._meet = counting
        layout = empty_layout(Plan(llm=Parallel(tp=2)), replace(CPU, gpus=2))
        return links.measure_links(world, layout, CPU_CORE.links)

    monkeypatch.setattr(links, "time_runs", clock)
    first, second = run_ranks(2, measure)
    assert first == second
    assert first.tensor.bandwidth == pytest.approx(1e8, rel=0.01)
    assert first.tensor.latency == pytest.approx(1e-3, rel=0.02)
    assert first.data.bandwidth == pytest.approx(0.5e8, rel=0.01)
