"""Segments compiled by Inductor, and the `optimus` backend of `torch.compile`."""

import copy
import logging
from collections import Counter
from dataclasses import replace

import families
import pytest
import torch
from models import Block, Plain, llava, microbatch, plain_microbatch, steps_of
from parity import (
    assert_as_accurate,
    assert_same_training,
    check_plan,
    float64_results_of,
    on_ranks,
    results_of,
    train_compiled,
)
from torch import nn

from optimus_fx import Parallel, Plan, PlanError
from optimus_fx.compiler.lowering import uses_inductor
from optimus_fx.passes import fuse

pytest.importorskip("triton")
from optimus_fx.triton_kernels.launch import Kernel


@pytest.fixture
def compilations(monkeypatch):
    """The code of each graph that Inductor compiles, with its inputs' layouts."""
    seen, compile_one = [], fuse._compile
    monkeypatch.setattr(fuse.logger, "warning", lambda *args: pytest.fail(str(args)))

    def spy(graph, kinds, changed):
        seen.append((graph.python_code("self").src, kinds))
        return compile_one(graph, kinds, changed)

    monkeypatch.setattr(fuse, "_compile", spy)
    fuse._compiled.cache_clear()
    yield seen
    fuse._compiled.cache_clear()


class Mlp(Block):
    def forward(self, x):
        return x + self.mlp(self.norm2(x))


def test_inductor_compiles_each_distinct_segment_once_and_changes_no_result(compilations):
    """With dropout, so it is compared with the same plan uncompiled."""
    model, steps = Plain(block=Mlp, dropout=0.2), steps_of(plain_microbatch, 2)
    plan = Plan(llm=Parallel(tp=2), encoder=Parallel(), kernels="triton", inductor=True)
    expected = on_ranks(model, replace(plan, inductor=False), lambda c: train_compiled(c, steps))
    assert not compilations
    assert_same_training(on_ranks(model, plan, lambda c: train_compiled(c, steps))[0], expected[0])
    assert len(set(compilations)) == len(compilations) > 3
    assert fuse._compiled.cache_info().hits > 3 * len(compilations)


def test_a_segment_that_inductor_cannot_compile_runs_as_it_is(compilations, monkeypatch):
    warnings = []
    monkeypatch.setattr(fuse, "_compile", lambda *_: 1 / 0)
    monkeypatch.setattr(fuse.logger, "warning", lambda *args: warnings.append(args))
    check_plan(llava(), Plan(llm=Parallel(pp=2), inductor=True), steps_of(microbatch, 2))
    assert warnings


def test_inductor_is_on_by_default_only_on_a_gpu(tmp_path):
    cases = [(None, "cuda"), (None, "cpu"), (False, "cuda"), (True, "cpu")]
    chosen = [uses_inductor(Plan(inductor=asked), torch.device(kind)) for asked, kind in cases]
    assert chosen == [True, False, False, True]
    Plan(inductor=False).save(tmp_path / "plan.toml")
    assert Plan.load(tmp_path / "plan.toml") == Plan(inductor=False)
    with pytest.raises(PlanError, match="True, False or None"):
        Plan(inductor="no")


@pytest.fixture
def launches(monkeypatch):
    """How often each Triton kernel really ran."""
    counts, launch = Counter(), Kernel.launch

    def spy(kernel, like, *args, **options):
        counts[kernel._function.__name__] += type(like) in (torch.Tensor, nn.Parameter)
        launch(kernel, like, *args, **options)

    monkeypatch.setattr(Kernel, "launch", spy)
    torch.compiler.reset()
    return counts


def assert_backend_matches(model, batches, **options):
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend="optimus", **options)
    exact = float64_results_of(eager, batches)
    assert_as_accurate(results_of(model, batches, compiled), results_of(eager, batches), exact)
    return compiled, eager


@pytest.mark.parametrize(
    ("build", "make"), [(llava, microbatch), (families.qwen_vl, families.qwen_vl_microbatch)]
)
def test_the_comparison_catches_any_gradient_that_is_a_thousandth_off(build, make):
    model, batches = build(), [make(0)]
    exact, eager = float64_results_of(model, batches), results_of(model, batches)
    assert_as_accurate({name: exact[name].to(eager[name].dtype) for name in exact}, eager, exact)
    # The rest are zero, and so is a thousandth of them.
    names = [name for name, _ in model.named_parameters() if exact[name].abs().max() > 1e-12]
    assert len(names) > 50
    for name in names:
        with pytest.raises(AssertionError, match=name):
            assert_as_accurate(eager | {name: 1.001 * eager[name]}, eager, exact)


def test_the_backend_lowers_the_encoder_and_not_the_llm(launches):
    compiled, eager = assert_backend_matches(Plain(), [plain_microbatch(0)])
    assert launches["attention_kernel"] == launches["key_gradient_kernel"] == 2
    assert launches["product_kernel"] == 3 * 9 - 1 and launches["norm_backward_kernel"] == 4
    with torch.no_grad():
        torch.testing.assert_close(*(own(**plain_microbatch(1)) for own in (compiled, eager)))
    assert launches["attention_kernel"] == 4


@pytest.mark.parametrize(
    ("build", "make"), [(llava, microbatch), (families.qwen_vl, families.qwen_vl_microbatch)]
)
def test_the_backend_trains_hugging_face_models(launches, build, make):
    assert_backend_matches(build(), [make(0)])
    assert launches["key_gradient_kernel"] >= 2 and launches["patches_kernel"] == 2


class Broken(Plain):
    """It has graph breaks, and changes what one graph returns before the next reads it."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def logits(self, text, media):
        features = self.senses["sight"](self.norm(media["sight"]))
        first, words = features[:, 0], self.words(text)
        torch._dynamo.graph_break()
        first.mul_(2)
        x = torch.cat([features, words], 1)
        torch._dynamo.graph_break()
        return self.head(self.blocks[0](x)[:, 3:])


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_backend_follows_graph_breaks_and_new_shapes(launches, dynamic):
    batches = [plain_microbatch(0, length=length) for length in (5, 6, 7)]
    assert_backend_matches(Broken(), batches, dynamic=dynamic)
    assert launches["key_gradient_kernel"] == 2 * len(batches)


class Overwriting(nn.Module):
    """It changes a tensor in place, of which backward needs only a copy."""

    def __init__(self, copying):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.copying = nn.Linear(8, 8), nn.Linear(8, 8), copying

    def forward(self, x):
        y = self.first(x)
        z = self.second(self.copying(y))
        torch._dynamo.graph_break()
        y += z
        return y.float().pow(2).mean()


def widened_rms(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("copying", [lambda y: torch.cat([y]), widened_rms])
def test_the_backend_saves_a_copy_wherever_eager_does(launches, copying):
    x = torch.linspace(-1, 2, 24).view(3, 8).half()
    eager, model = Overwriting(copying).half(), Overwriting(copying).half()
    (eager(x) + torch.compile(model, backend="optimus")(x)).backward()
    for own, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(own.grad, theirs.grad, rtol=1e-2, atol=2e-3)
    assert launches["product_kernel"]


@pytest.mark.parametrize("take", [lambda y: y[y > 0], lambda y: y[1:].as_strided((2, 2), (2, 1))])
def test_the_backend_runs_what_it_cannot_lower_as_it_is(launches, take):
    class Taking(nn.Linear):
        def forward(self, x):
            return take(super().forward(x)).sum()

    batch = {"x": torch.linspace(-1, 2, 12).view(3, 4)}
    assert_backend_matches(Taking(4, 4), [batch, batch], fullgraph=True)


def test_the_backend_hands_the_rest_to_inductor(launches, compilations):
    assert_backend_matches(Plain(block=Mlp), [plain_microbatch(0)], options={"inductor": True})
    assert compilations and launches["product_kernel"]


def test_the_backend_logs_its_table_and_refuses_what_it_cannot_do(launches, monkeypatch):
    logger, lines, handler = logging.getLogger("optimus_fx"), [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "isEnabledFor", lambda _: True)
    torch.compile(nn.Linear(2, 2), backend="optimus")(torch.ones(3, 2))
    assert "triton.linear" in lines[0]
    with pytest.raises(Exception, match="Did you mean 'kernels'"):
        torch.compile(nn.Linear(2, 3), backend="optimus", options={"kernel": 1})(torch.ones(3, 2))
    with pytest.raises(PlanError, match="bfloat16"):
        torch.compile(nn.Linear(2, 4).bfloat16(), backend="optimus")(torch.ones(3, 2).bfloat16())
