"""Kernels in the interpreter against float64, their tuning, and builds for real GPUs."""

import pytest
import torch

triton = pytest.importorskip("triton")
from builds import SHARED_MEMORY, building  # noqa: E402
from kernel_cases import CASES  # noqa: E402

from optimus_fx.passes.slices import bounds  # noqa: E402
from optimus_fx.triton_kernels import activation, devices, linear, norm, tuning  # noqa: E402
from optimus_fx.triton_kernels.attention import attention  # noqa: E402
from optimus_fx.triton_kernels.attention_backward import attention_backward  # noqa: E402
from optimus_fx.triton_kernels.column_sum import column_sum  # noqa: E402
from optimus_fx.triton_kernels.patches import patches, patches_backward  # noqa: E402

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_float64(name, dtype):
    CASES[name](CPU, dtype)


def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(TypeError, match="bfloat16"):
        column_sum(torch.ones(2, 2, dtype=torch.bfloat16))


def test_a_launch_leaves_multiprocessors_free_only_while_asked():
    hopper = devices.Device(90, 132)
    devices.leave_free(16)
    capped = devices.programs(1000, hopper), devices.programs(7, hopper)
    devices.leave_free(0)
    assert (*capped, devices.programs(1000, hopper)) == (116, 7, 1000)


@pytest.mark.parametrize(("count", "units"), [(5, 5), (511, 4), (512, 4), (513, 4), (9232, 32)])
def test_slices_cover_every_row_once_in_whole_tiles(count, units):
    parts = [range(count)[bounds(count, (unit, unit + 1, units))] for unit in range(units)]
    assert all(parts) and [row for part in parts for row in part] == list(range(count))
    assert count < 128 * units or all(part.start % 128 == 0 for part in parts)


def test_tuning_keeps_the_fastest_that_fits_and_adds_a_gradient_once(monkeypatch):
    configs = tuning.tiles("TILE_M TILE_N TILE_K", *((size, 16, 16, 4, 1) for size in (16, 32, 64)))
    launch, launched = linear.product_kernel.launch, []

    def spy(*args, **options):
        if options["TILE_M"] == 16:
            raise triton.runtime.errors.OutOfResources(2, 1, "shared memory")
        launched.append(options["TILE_M"])
        launch(*args, **options)

    monkeypatch.setattr(linear.product_kernel, "launch", spy)
    monkeypatch.setattr(linear.product_kernel, "_tuned", {})
    monkeypatch.setattr(linear, "_INTERPRETER", configs)
    monkeypatch.setattr(tuning, "time_call", lambda call, _: call() or 1 / launched[-1])
    total, ones = torch.ones(3, 3), torch.ones(3, 3)
    for _ in range(2):
        linear.add_product(total, ones, ones)
    assert launched == [32, 64, 64, 64] and torch.equal(total, 7 * ones)

    torch.use_deterministic_algorithms(True)
    try:
        linear.linear(ones, ones, None)
    finally:
        torch.use_deterministic_algorithms(False)
    assert launched[4:] == [32, 32]


def blank(*sizes, dtype=torch.bfloat16):
    return torch.empty(sizes, dtype=dtype, device="meta")


def products():
    x, weight, bias, hidden = blank(577, 1024), blank(4096, 1024), blank(4096), blank(577, 4096)
    linear.linear(x, weight.T, bias)
    linear.linear(hidden, weight, None)
    linear.linear_activation(x, weight.T, bias, None, "gelu")
    linear.linear_activation(x, weight.T, bias, hidden, "silu")
    linear.linear_activation_backward(x, weight.T.contiguous(), hidden, "gelu_tanh")
    linear.add_product(weight, hidden.T, x)


def attends(width, masking):
    x = blank(1, 1000, 16, width).transpose(1, 2)
    mask = blank(1, 1, 1, 1000, dtype=torch.bool) if "padding" in masking else None
    args = x, x, x, mask, (0, 64, 1000) if masking == "packed" else None, 0.1, "causal" in masking
    attention_backward(*args, x, *attention(*args))


def light_kernels():
    for width in (1152, 6144):
        x, weight = blank(577, width), blank(width)
        _, _, means, rstds = norm.layer_norm(x, x, weight, weight, 1e-5)
        norm.layer_norm_backward(x, x, means, rstds, weight, x, True)
    x, weight, image = blank(577, 1280), blank(1280), blank(2, 3, 224, 224)
    norm.rms_norm_backward(x, x, norm.rms_norm(x, x, weight, 1e-6, x.dtype)[2], weight, x, True)
    activation.activation(x, x, "silu")
    activation.gated_backward(x, x, x, "silu")
    activation.activation_backward(x, x, "quick_gelu")
    column_sum(x)
    geometry = (14, 14), (14, 14), (0, 0)
    patches_backward(patches(image, *geometry), image.shape, *geometry)


LAUNCHES = {
    "products": products,
    "attention, 64": lambda: attends(64, ""),
    "attention, 72, padded": lambda: attends(72, "padding"),
    "attention, 80, packed": lambda: attends(80, "packed"),
    "attention, 128": lambda: attends(128, ""),
    "attention, 128, causal": lambda: attends(128, "causal, padding"),
    "light kernels": light_kernels,
}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", LAUNCHES)
def test_the_default_configurations_build_for_ampere_and_hopper(name, capability):
    with building(capability) as builds:
        LAUNCHES[name]()
    assert builds
    for build in builds:
        assert (build.name, build.spilled) == (build.name, 0)
        assert build.shared <= SHARED_MEMORY[capability]
        if name != "light kernels":
            assert ("wgmma.mma_async" if capability == 90 else "mma.sync") in build.assembly
            assert "cp.async" in build.assembly, "its loads are not pipelined"
