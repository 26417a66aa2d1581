"""Variable-length attention against SDPA window by window: the operators, and Triton's kernels."""

import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from optimus_fx.capture import varlen, window_kernels
from optimus_fx.capture.varlen import VARLEN_ATTENTION, VARLEN_ATTENTION_BACKWARD, window_bounds
from optimus_fx.torch_private import autograd_bookkeeping

SCALE = 0.3
LENGTHS = [0, 5, 5, 0, 5, 1, 37, 3, 3, 0]
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 6e-2, torch.float64: 1e-12}
LAYOUTS = {
    "heads first": lambda x: x.contiguous(),
    "fused": lambda x: torch.stack([x.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2),
    "transposed": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
    "one token": lambda x: x[:, :, :1].expand_as(x),
    "one head": lambda x: x[:, :1].expand_as(x),
}


def problem(lengths=LENGTHS, key_heads=4, dtype=torch.float32, width=8, value_width=None):
    """The query, key, value, the output's gradient, and the bounds."""
    generator, value_width = torch.Generator().manual_seed(0), value_width or width
    shapes = (4, width), (key_heads, width), (key_heads, value_width), (4, value_width)
    tensors = (torch.randn(1, sum(lengths), *shape, generator=generator) for shape in shapes)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)])
    return *(tensor.to(dtype).transpose(1, 2) for tensor in tensors), bounds


def by_window(query, key, value, gradient, bounds, is_causal):
    inputs = [
        tensor.double().contiguous().detach().requires_grad_() for tensor in (query, key, value)
    ]
    outs, logs = [], []
    for q, k, v in zip(*(x.split(bounds.diff().tolist(), 2) for x in inputs), strict=True):
        options = {"is_causal": is_causal, "scale": SCALE, "enable_gqa": True}
        outs.append(F.scaled_dot_product_attention(q, k, v, **options))
        scores = q @ k.repeat_interleave(4 // k.shape[1], 1).mT * SCALE
        hidden = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1) & is_causal
        logs.append(scores.masked_fill(hidden, -torch.inf).logsumexp(3))
    out = torch.cat(outs, 2)
    return out, torch.cat(logs, 2), *torch.autograd.grad(out, inputs, gradient.double())


def with_autograd(query, key, value, gradient, bounds, is_causal=False):
    inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    out, logsumexp = VARLEN_ATTENTION(*inputs, bounds, SCALE, is_causal)
    assert not logsumexp.requires_grad
    return out, logsumexp, *torch.autograd.grad(out, inputs, gradient)


def assert_right(results, inputs, is_causal=False):
    dtype = inputs[0].dtype
    for result, expected in zip(results, by_window(*inputs, is_causal), strict=True):
        tolerance = TOLERANCES[dtype]
        torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=tolerance)
        if result.dim() == 4:
            assert result.dtype == dtype and result.transpose(1, 2).is_contiguous()
    assert results[1].dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("key_heads", [4, 2, 1])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("value_width", [8, 6])  # no fused kernel takes two widths
def test_it_matches_sdpa_window_by_window(dtype, key_heads, is_causal, value_width):
    inputs = problem(key_heads=key_heads, dtype=dtype, value_width=value_width)
    assert_right(with_autograd(*inputs, is_causal), inputs, is_causal)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lengths", [LENGTHS, [7], [1, 1]], ids=str)
def test_it_takes_any_strides_without_autograd(layout, lengths):
    *tensors, bounds = problem(lengths, key_heads=2)
    *inputs, gradient = tensors = [LAYOUTS[layout](tensor) for tensor in tensors]
    with torch.no_grad(), autograd_bookkeeping(False):
        out, logs = VARLEN_ATTENTION(*inputs, bounds, SCALE, True)
        saved = LAYOUTS["gaps"](out), LAYOUTS["transposed"](logs)
        gradients = VARLEN_ATTENTION_BACKWARD(gradient, *inputs, bounds, *saved, SCALE, True)
    assert_right((out, logs, *gradients), (*tensors, bounds), True)


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_it_takes_no_tokens(lengths):
    assert all(result.shape[2] == 0 for result in with_autograd(*problem(lengths)))


def test_equal_windows_share_a_call_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(varlen, "_MAX_BATCH", 2)
    batches = list(varlen._batches(problem()[-1].tolist()))
    assert batches == [(0, 2, 5), (10, 1, 5), (15, 1, 1), (16, 1, 37), (53, 2, 3)]


def test_the_bounds_are_read_from_their_copy_on_the_host():
    *tensors, bounds = inputs = problem()
    unread = torch.zeros_like(bounds)
    unread.on_host = bounds
    assert window_bounds(unread) == bounds.tolist()
    assert_right(with_autograd(*tensors, unread), inputs)


@pytest.mark.parametrize("bounds", [[], [0, 5], [1, 6], [0, 7], [0, 4, 2, 6]], ids=str)
def test_bounds_that_do_not_cover_the_tokens_are_refused(bounds):
    with pytest.raises(ValueError, match="from 0 to the number of tokens, 6"):
        with_autograd(*problem([6])[:4], torch.tensor(bounds, dtype=torch.int32))


def test_tensors_that_do_not_fit_are_refused():
    query, key, value, _, bounds = problem([6])
    for message, inputs in {
        "1-D tensor of integers": (query, key, value, bounds.float()),
        r"must be \(1, heads, 6, width\)": (query, key[:, :, :5], value[:, :, :5], bounds),
        "cannot be grouped": (query, key[:, :3], value[:, :3], bounds),
    }.items():
        with pytest.raises(ValueError, match=message):
            VARLEN_ATTENTION(*inputs, SCALE, False)


@pytest.mark.parametrize("kernels", [window_kernels.CUDA, window_kernels.FLASH])
def test_the_cuda_path_fits_the_shapes_of_its_kernels(kernels):
    query, key, value, gradient, _ = (x.to("meta") for x in problem([37], key_heads=2))
    out, logs = kernels.forward(query, key, value, SCALE, True, None)
    gradients = kernels.backward(gradient, query, key, value, out, logs, SCALE, True, None)
    assert logs.shape == (1, 4, 37)
    assert [x.shape for x in (out, *gradients)] == [x.shape for x in (query, query, key, value)]


def test_the_operators_pass_opcheck():
    *inputs, gradient, bounds = problem(key_heads=2)
    saved = VARLEN_ATTENTION(*inputs, bounds, SCALE, True)
    arguments = gradient, *inputs, bounds, *saved, SCALE, True
    torch.library.opcheck(VARLEN_ATTENTION_BACKWARD, arguments)
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    torch.library.opcheck(VARLEN_ATTENTION, (*inputs, bounds, SCALE, True))


def traced(function, inputs):
    """Also checks that tracing assumed nothing of the numbers of tokens and windows."""
    module = make_fx(function, tracing_mode="symbolic")(*inputs)
    query, *_, bounds = (node.meta["val"] for node in module.graph.find_nodes(op="placeholder"))
    free = query.shape[2].node.expr.free_symbols | bounds.shape[0].node.expr.free_symbols
    guards = query.fake_mode.shape_env.guards
    assert len(free) == 2 and not [guard for guard in guards if guard.expr.free_symbols & free]
    return module


def test_one_trace_serves_all_windows():
    module = traced(lambda *inputs: with_autograd(*inputs), problem(key_heads=2))
    calls = [node.target for node in module.graph.nodes if hasattr(node.target, "is_view")]
    kernels = [target for target in calls if not target.is_view]
    assert kernels == [VARLEN_ATTENTION, VARLEN_ATTENTION_BACKWARD]
    inputs = problem([9, 2], key_heads=2)
    assert_right(module(*inputs), inputs)


def test_a_call_imports_neither_dynamo_nor_triton():
    code = """
import sys, torch
from optimus_fx.capture.varlen import VARLEN_ATTENTION
loaded = set(sys.modules)
x = torch.ones(1, 1, 2, 8, requires_grad=True)
VARLEN_ATTENTION(x, x, x, torch.tensor([0, 2]), 1.0, False)[0].sum().backward()
assert not {"torch._dynamo", "triton"} & (set(sys.modules) - loaded)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def with_triton():
    pytest.importorskip("triton")
    from optimus_fx.triton_kernels.attention import attention
    from optimus_fx.triton_kernels.attention_backward import attention_backward

    def run(query, key, value, gradient, bounds, is_causal=False):
        arguments = query, key, value, None, bounds, SCALE, is_causal
        results = attention(*arguments)
        return *results, *attention_backward(*arguments, gradient, *results)

    return run


@pytest.mark.parametrize("is_causal", [False, True])
def test_triton_takes_bounds_as_a_tensor(with_triton, is_causal):
    *tensors, bounds = inputs = problem([3, 0, 70], key_heads=2, width=16)
    bounds = LAYOUTS["gaps"](bounds.int()) if is_causal else bounds
    assert_right(with_triton(*tensors, bounds, is_causal), inputs, is_causal)
    with pytest.raises(ValueError, match="from 0 to the number of tokens"):
        with_triton(*tensors, bounds + 1)


def test_triton_does_not_read_the_bounds_of_a_query_with_no_data(with_triton):
    inputs = problem(key_heads=2)
    on_meta = [tensor.to("meta") for tensor in inputs]
    for own, theirs in zip(with_triton(*on_meta), with_autograd(*inputs), strict=True):
        assert (own.shape, own.stride()) == (theirs.shape, theirs.stride())
    traced(lambda *inputs: with_triton(*inputs), inputs)
