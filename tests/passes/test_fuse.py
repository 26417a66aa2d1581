"""Inductor on segments whose sizes vary."""

import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx import Graph, GraphModule

from optimus_fx.passes import fuse
from optimus_fx.torch_private import autograd_bookkeeping

aten = torch.ops.aten


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(fuse.logger, "warning", lambda text, *args: seen.append(text % args))
    return seen


@pytest.fixture
def compilations(monkeypatch):
    """Whether each compilation was fixed or symbolic."""
    seen = []

    def spy(name, kind):
        compile_it = getattr(fuse, name)
        monkeypatch.setattr(fuse, name, lambda *args: seen.append(kind) or compile_it(*args))

    spy("compile_with_inductor", "fixed")
    spy("compile_symbolically", "symbolic")
    fuse._compiled.cache_clear()
    yield seen
    fuse._compiled.cache_clear()


def segment():
    """It takes (tokens, 8) and (tokens / 2, 16) tensors, the number of tokens, and any int."""
    graph = Graph()
    x, y, tokens, shift = map(graph.placeholder, ("x", "y", "tokens", "shift"))
    rows = graph.call_function(operator.floordiv, (tokens, 2))

    def call(target, *args):
        node = graph.call_function(target, args)
        node.meta["val"] = object()
        return node

    merged = call(aten.reshape.default, call(aten.sin.default, x), [rows, 16])
    product = call(aten.add.Scalar, call(aten.mul.Tensor, merged, y), shift)
    graph.output((product, call(aten.div.Scalar, call(aten.sum.dim_IntList, product, [0]), tokens)))
    return GraphModule(nn.Module(), graph)


def inputs_of(tokens, shift=3):
    return torch.randn(tokens, 8), torch.randn(tokens // 2, 16), tokens, shift


PLAIN = segment()


def check(module, *inputs):
    with torch.no_grad(), autograd_bookkeeping(False):
        results = module(*inputs)
    torch.testing.assert_close(results, PLAIN(*inputs), atol=1e-4, rtol=1e-4)


def test_ten_lengths_take_two_compilations(compilations, warnings):
    module = fuse.fuse(segment())
    # At 16 tokens the rows equal the width, which must not be taken for a rule.
    for tokens in (12, 16, 8, 32, 4, 50, 12, 130, 6, 1000, 78):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check, module, *inputs_of(tokens)).result()
    check(fuse.fuse(segment()), *inputs_of(22))
    assert compilations == ["fixed", "symbolic"]

    for tokens in range(4, 600, 2):
        check(module, *inputs_of(tokens))
    shared = fuse._compiled(next(module.children())._code)
    assert len(shared.versions) == 2 and len(shared.remembered) <= fuse._MAX_REMEMBERED
    assert not warnings


def test_it_compiles_again_only_when_a_guard_fails(compilations, warnings):
    module = fuse.fuse(segment())

    def compiles(*inputs):
        before = len(compilations)
        check(module, *inputs)
        return len(compilations) > before

    def with_gaps(tokens):
        return torch.randn(tokens, 24)[:, 8:16], *inputs_of(tokens)[1:]

    assert compiles(*inputs_of(12)) and compiles(*inputs_of(16))
    assert compiles(*inputs_of(2))  # one row
    assert compiles(*with_gaps(10)) and not compiles(*with_gaps(14))
    assert compiles(*inputs_of(20, shift=0))
    assert not any(compiles(*inputs_of(24, shift)) for shift in (-5, 1, 7))
    # Inductor checks no sizes against each other, so the guards must.
    x, y, tokens, shift = inputs_of(40)
    assert not warnings
    with pytest.raises(RuntimeError, match="shape"):
        module(x, y, tokens + 2, shift)


def test_modules_with_one_code_and_their_own_fixed_sizes_get_no_symbols(compilations, monkeypatch):
    monkeypatch.setattr(fuse, "compile_with_inductor", lambda module, _: module)
    for tokens in (12, 16):
        check(fuse.fuse(segment()), *inputs_of(tokens))
    assert "symbolic" not in compilations


def test_a_failure_warns_once_and_changes_no_result(compilations, warnings, monkeypatch):
    monkeypatch.setattr(fuse, "compile_with_inductor", lambda module, _: module)
    monkeypatch.setattr(fuse, "compile_symbolically", lambda _: 1 / 0)
    module = fuse.fuse(segment())
    for tokens in (12, 16, 20, 24):
        check(module, *inputs_of(tokens))
    assert len(warnings) == 1 and "division by zero" in warnings[0]


def test_endless_compiling_stops_with_a_warning(compilations, warnings, monkeypatch):
    monkeypatch.setattr(fuse, "compile_with_inductor", lambda module, _: module)
    module = fuse.fuse(segment())
    for shift in range(2 * fuse._MAX_COMPILATIONS):
        check(module, *inputs_of(12, shift + 0.5))  # a float never becomes a symbol
    assert len(warnings) == 1 and "did not cover" in warnings[0]
