"""`kernels="auto"` as on a GPU: real checks in the interpreter, with a clock that the test sets."""

import functools
import logging
import threading

import families
import pytest
import torch
from models import Plain, plain_microbatch, steps_of
from parity import check_plan, on_ranks
from test_lowering import RmsBlock, kernels

from optimus_fx import Parallel, Plan
from optimus_fx.compiler import compiler
from optimus_fx.ir.graphs import kernel_name
from optimus_fx.passes.lowering import trials

pytest.importorskip("triton")
from optimus_fx.passes.lowering import attention, norms, products

REPLICAS = Plan(llm=Parallel(dp=2))
STEPS = steps_of(plain_microbatch, 2, steps=1)


@pytest.fixture
def auto(monkeypatch):
    """Triton takes `seconds(its kernels' names)`, and ATen one second. Gives the logged errors."""
    errors, handler = [], logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("optimus_fx"), "handlers", [handler])
    monkeypatch.setattr(compiler, "tries_kernels", lambda *_: True)

    def set_clock(seconds):
        def time_call(side, _):
            names = {kernel_name(node) for node in side.func.graph.nodes}
            return seconds(names) if any(name.startswith("triton.") for name in names) else 1.0

        monkeypatch.setattr(trials, "time_call", time_call)
        return errors

    return set_clock


def on_one_rank():
    """True in the first thread that asks."""
    first = []
    return lambda: first.append(threading.get_ident()) or first[0] == threading.get_ident()


def test_correct_and_faster_kernels_are_all_kept(auto):
    errors = auto(lambda _: 0.5)
    model = Plain(block=RmsBlock, gate=torch.nn.GELU())
    state = torch.get_rng_state()
    (compiled,) = check_plan(model, Plan(), STEPS)
    assert not errors and "Triton, 100.0% of FLOPs" in compiled.table()
    assert torch.equal(state, torch.get_rng_state())


def test_ranks_that_time_differently_make_one_choice(auto):
    is_slow_rank = on_one_rank()
    slow = {"triton.attention": 1.75, "triton.linear_activation": 9, "triton.layer_norm": 1.25}
    auto(lambda names: max(slow.get(name, 0.5) for name in names) if is_slow_rank() else 0.5)
    first, second = check_plan(Plain(), REPLICAS, STEPS)
    counts = kernels(first)
    assert counts == kernels(second) and counts["triton.layer_norm"] == 4
    assert not counts["triton.attention"] and not counts["triton.attention_backward"]
    assert not counts["triton.linear_activation"] and not counts["addmm"]  # its parts still win
    assert "ATen is faster, by 1.12x" in first.table(view="kernels")


def scaled(result):
    return result * 1.01


def with_one_nan(result):
    result.view(-1)[-1] = torch.nan
    return result


def raising(result):
    raise RuntimeError("it does not compile")


@pytest.mark.parametrize(
    ("rules", "name", "spoil"),
    [
        (products, "linear", scaled),
        (products, "add_product", with_one_nan),
        (attention, "attention_backward", lambda own: (*own[:2], scaled(own[2]))),
        (norms, "layer_norm", raising),
    ],
    ids=["wrong", "NaN", "one wrong gradient", "raises"],
)
def test_a_kernel_that_fails_on_one_rank_is_reported_and_used_by_none(
    auto, monkeypatch, rules, name, spoil
):
    errors, kernel, is_faulty_rank = auto(lambda _: 0.5), getattr(rules, name), on_one_rank()

    @functools.wraps(kernel)
    def faulty(*args):
        result = kernel(*args)
        return spoil(result) if not args[0].is_meta and is_faulty_rank() else result

    monkeypatch.setattr(rules, name, faulty)
    for compiled in check_plan(Plain(), REPLICAS, STEPS):
        assert not kernels(compiled)[f"triton.{name}"] and kernels(compiled)["triton.column_sum"]
        assert "MISMATCH" in compiled.table(view="kernels")
    assert errors and all(f"triton.{name} on" in error and "REJECTED" in error for error in errors)


def test_a_new_shape_on_one_replica_is_tried_before_it_trains(auto):
    timed = []
    auto(lambda names: timed.append(names) or 0.5)

    def run(compiled):
        counts = []
        for length in (3, 3, 5, 7):
            sight = torch.randn(2, length if compiled.dp_rank else 3, 6)
            compiled.step({**plain_microbatch(0), "sight": sight})
            assert "Triton, 100.0% of FLOPs" in compiled.table()
            counts.append(len(timed))
        return counts

    first, same, longer, longest = on_ranks(Plain(), REPLICAS, run)[1]
    # The layers' trials hold for any length. The stem's three hold once its length has varied.
    assert same == first and longest == longer == first + 3


def test_attention_in_windows_is_tried_once_for_all_images(auto):
    timed = []
    errors = auto(lambda names: timed.append(names) or 0.5)
    grids = [(1, 4, 6), (1, 2, 4)], [(1, 6, 2), (1, 2, 2), (1, 2, 8)]
    steps = [[families.qwen_vl_microbatch(0, own)] for own in grids]
    (compiled,) = check_plan(families.qwen_vl(), Plan(), steps)
    assert not errors and kernels(compiled)["triton.attention_backward"] == 2
    assert sum("triton.attention" in names for names in timed) == 1
