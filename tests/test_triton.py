"""Kernels in the interpreter against float64, the lowering pass, and builds for real GPUs."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from models import Block, Plain, llava, microbatch, plain_microbatch, steps_of
from parity import check_plan
from torch import nn

from optimus_fx import Parallel, Plan, PlanError, explain
from optimus_fx.graphs import kernel_name

triton = pytest.importorskip("triton")
from optimus_fx.triton_kernels import activation, column_sum, linear, norm  # noqa: E402

pytestmark = pytest.mark.usefixtures("shared_traces")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def strided(dtype, *sizes):
    """Neither contiguous nor at the start of its storage."""
    torch.manual_seed(sum(sizes))
    return torch.randn(*reversed(sizes), 2).to(dtype)[..., 1].permute(*reversed(range(len(sizes))))


def assert_near(actual, exact, dtype):
    assert actual.dtype == dtype
    scale = 8 * torch.finfo(dtype).eps * max(exact.abs().max().item(), 1)
    torch.testing.assert_close(actual.double(), exact, rtol=0, atol=scale)


@DTYPES
@pytest.mark.parametrize(("rows", "inner", "columns"), [(1, 1, 1), (131, 7, 129), (5, 300, 33)])
def test_products(dtype, rows, inner, columns):
    left, right = strided(dtype, rows, inner), strided(dtype, inner, columns)
    bias, total = strided(dtype, columns), strided(dtype, rows, columns)
    product = left.double() @ right.double()
    assert_near(linear.linear(left, right, None), product, dtype)
    assert_near(linear.linear(left, right, bias), product + bias, dtype)
    expected = product + total
    linear.add_product(total, left, right)
    assert_near(total, expected, dtype)
    assert_near(column_sum.column_sum(left), left.double().sum(0), dtype)


@DTYPES
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(dtype, name):
    left, right, gradient = strided(dtype, 37, 9), strided(dtype, 9, 21), strided(dtype, 37, 21)
    left[0] *= 100  # far into the tails
    before, after = linear.linear_activation(left, right, None, name)
    x = before.double().requires_grad_()
    exact = ACTIVATIONS[name](x)
    for row in (0, slice(1, None)):
        assert_near(after[row], exact.detach()[row], dtype)
    (slope,) = torch.autograd.grad(exact, x, gradient.double())
    assert_near(activation.activation_backward(gradient, before, name), slope, dtype)


@DTYPES
@pytest.mark.parametrize("sizes", [(1, 2), (3, 43, 72), (70, 1000)])
def test_norms(dtype, sizes, monkeypatch):
    monkeypatch.setattr(norm, "_MAX_BACKWARD_PROGRAMS", 2)  # so that a program takes several tiles
    x, gradient = strided(dtype, *sizes) + 1, strided(dtype, *sizes).flip(0).cos()
    weight, bias = strided(dtype, sizes[-1]), strided(dtype, sizes[-1]).sin()
    exact = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]

    y, means, rstds = norm.layer_norm(x, weight, bias, 1e-2)
    actual = y, *norm.layer_norm_backward(gradient, x, means, rstds, weight)
    output = F.layer_norm(exact[0], sizes[-1:], *exact[1:], 1e-2)
    expected = output, *torch.autograd.grad(output, exact, gradient.double())
    y, rstds = norm.rms_norm(x, weight, 1e-2)
    actual += y, *norm.rms_norm_backward(gradient, x, rstds, weight)
    output = F.rms_norm(exact[0], sizes[-1:], exact[1], 1e-2)
    expected += output, *torch.autograd.grad(output, exact[:2], gradient.double())
    for own, theirs in zip(actual, expected, strict=True):
        assert_near(own, theirs.detach(), dtype)


def kernels(compiled, of_llm):
    module = compiled.graph_module
    return Counter(
        kernel_name(node)
        for call in module.graph.find_nodes(op="call_module")
        if call.meta["action"].task.is_llm == of_llm and call.meta["action"].task.microbatch == 0
        for node in module.get_submodule(call.target).graph.nodes
    )


def test_llavas_encoder_is_lowered_and_matches_eager():
    plan = Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2), kernels="triton")
    compiled = check_plan(llava(), plan, steps_of(microbatch, 2))[0]
    encoder = kernels(compiled, of_llm=False)
    assert not {"mm", "addmm", "addmm_", "gelu", "sigmoid", "native_layer_norm"} & set(encoder)
    assert encoder["triton.add_product"] == 2 * 6 + 2
    assert encoder["triton.linear_activation"] == encoder["triton.activation_backward"] == 3
    assert encoder["triton.layer_norm"] == encoder["triton.layer_norm_backward"] == 5
    assert not any(name.startswith("triton") for name in kernels(compiled, of_llm=True))


class RmsBlock(Block):
    def __init__(self, gate):
        super().__init__()
        self.norm1 = hf.models.llama.modeling_llama.LlamaRMSNorm(16)
        self.norm2 = nn.RMSNorm(16, eps=1e-6)
        self.mlp[1] = gate


@pytest.mark.parametrize("gate", [nn.SiLU(), nn.ReLU(inplace=True), nn.GELU("tanh")], ids=str)
def test_rms_norms_and_activations_are_lowered_and_match_eager(gate):
    model = Plain(block=RmsBlock, gate=gate)
    compiled = check_plan(model, Plan(kernels="triton"), steps_of(plain_microbatch, 2))[0]
    encoder = kernels(compiled, of_llm=False)
    assert encoder["triton.rms_norm"] == encoder["triton.rms_norm_backward"] == 4
    assert encoder["triton.linear_activation"] == encoder["triton.activation_backward"] == 2


def test_a_cpu_uses_aten_unless_asked_and_refuses_interpreted_bfloat16():
    assert "Triton" not in explain(Plain(), Plan(), plain_microbatch(0)).table()
    example = {**plain_microbatch(0), "sight": torch.ones(2, 3, 6, dtype=torch.bfloat16)}
    with pytest.raises(PlanError, match=r"bfloat16.*kernels='aten'"):
        explain(Plain().bfloat16(), Plan(kernels="triton"), example)


PRODUCT = {"ACTIVATION": "gelu", "ACCUMULATE": False, "PRECISION": "ieee", **linear.TILES}
NORM = {"ROWS": 2, "WIDTH": 1024}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("kernel", "pointers", "constants"),
    [
        (linear.product_kernel, 5, {**PRODUCT, "left_k": 1, "right_k": 1, "output_n": 1}),
        (activation.activation_backward_kernel, 3, {"ACTIVATION": "gelu_tanh", "BLOCK": 1024}),
        (column_sum.column_sum_kernel, 2, column_sum.TILES),
        (norm.norm_kernel, 6, NORM),
        (norm.norm_backward_kernel, 8, NORM),
    ],
    ids=["product", "activation", "column_sum", "norm", "norm_backward"],
)
def test_kernels_build_for_ampere_and_hopper(kernel, pointers, constants, capability):
    def kind(position, name):
        if position < pointers:
            return "*fp32" if name.endswith(("means", "rstds", "sums")) else "*bf16"
        return "constexpr" if name in constants else "fp32" if name == "eps" else "i32"

    signature = {name: kind(index, name) for index, name in enumerate(kernel.compiled.arg_names)}
    aligned = [i for i, kind in enumerate(signature.values()) if kind not in ("constexpr", "fp32")]
    attributes = {(index,): [["tt.divisibility", 16]] for index in aligned}
    source = triton.compiler.ASTSource(kernel.compiled, signature, constants, attributes)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    built = triton.compile(source, target=target, options=linear.GPU_OPTIONS)
    assert built.metadata.shared <= 160 * 1024
    assert ("mma" in built.asm["ptx"]) == (kernel is linear.product_kernel)
