"""Every kernel on awkward shapes against float64, on any device. `make gpu-check` runs them too."""

import functools
import itertools

import torch
import torch.nn.functional as F

from optimus_fx.triton_kernels import activation, devices, linear, norm
from optimus_fx.triton_kernels.attention import attention
from optimus_fx.triton_kernels.attention_backward import attention_backward
from optimus_fx.triton_kernels.column_sum import column_sum
from optimus_fx.triton_kernels.patches import patches, patches_backward

ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class Maker:
    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def dense(self, *sizes):
        return torch.randn(sizes, generator=self._generator).to(self.device, self.dtype)

    def strided(self, *sizes):
        """Neither contiguous nor at the start of its storage."""
        return self.dense(*reversed(sizes), 2)[..., 1].permute(*reversed(range(len(sizes))))

    def far_apart(self, *sizes, dim=0):
        """Its offsets pass 32 bits. The memory between is never touched."""
        values = self.dense(*sizes).movedim(dim, 0).contiguous()
        stride = (2**31 // (len(values) - 1) // 16 + 1) * 16
        spread = values.new_empty_strided(values.shape, (stride, *values.stride()[1:]))
        return spread.copy_(values).movedim(0, dim)

    def assert_near(self, actual, exact):
        """Within a few roundings of the largest value."""
        for own, theirs in zip(actual, exact, strict=True):
            assert own.dtype == self.dtype
            roundings = 32 if self.dtype == torch.float32 else 2
            scale = roundings * torch.finfo(self.dtype).eps * max(theirs.abs().max().item(), 0.1)
            torch.testing.assert_close(own.double(), theirs.detach(), rtol=0, atol=scale)


def exactly(function, gradient, *inputs):
    """The result in float64, then the gradients of `inputs`."""
    inputs = [item.double().requires_grad_() for item in inputs]
    output = function(*inputs)
    return output, *torch.autograd.grad(output, inputs, gradient.double())


def in_parts(kernel, count, *args):
    """In two launches, which leave multiprocessors free."""
    devices.leave_free(devices.NCCL_MULTIPROCESSORS)
    try:
        first = kernel(*args, part=slice(count // 2, count))
        return kernel(*args, part=slice(0, count // 2), out=first)
    finally:
        devices.leave_free(0)


def products(make, rows, inner, columns, layout="strided"):
    left, right = getattr(make, layout)(rows, inner), getattr(make, layout)(columns, inner).T
    bias, total = make.strided(columns), getattr(make, layout)(rows, columns)
    product = left.double() @ right.double()
    expected = product + bias, product + bias, product + total, left.double().sum(0)
    actual = linear.linear(left, right, bias), in_parts(linear.linear, rows, left, right, bias)
    make.assert_near((*actual, linear.add_product(total, left, right), column_sum(left)), expected)


def activations(make, kind):
    function, left, right = ACTIVATIONS[kind], make.strided(37, 9), make.strided(9, 21)
    gradient, gate = make.strided(37, 21), make.dense(37, 21)
    left[0] *= 30  # far into the tails
    before, after = in_parts(linear.linear_activation, 37, left, right, None, None, kind)
    actual = [after, activation.activation_backward(gradient, before, kind)]
    expected = list(exactly(function, gradient, before))

    kept, gated = linear.linear_activation(left, right, None, gate, kind, False)
    assert kept is None
    actual += [gated, *activation.gated_backward(gradient, gate, before, kind)]
    expected += exactly(lambda a, b: function(a) * b, gradient, gate, before)
    actual += [activation.activation(gate, before, kind)]
    expected += [expected[2]]
    actual += [in_parts(linear.linear_activation_backward, 37, left, right, gate, kind)]
    expected += exactly(function, left.double() @ right.double(), gate)[1:]
    for rows in (slice(1), slice(1, None)):
        make.assert_near([item[rows] for item in actual], [item[rows] for item in expected])


def norms(make, *sizes, adds):
    x, gradient, width = make.strided(*sizes) + 1, make.strided(*sizes), sizes[-1:]
    weight, bias = make.strided(*width), make.strided(*width)
    residual, carried = (make.strided(*sizes) if adds else None for _ in range(2))
    summed = x + residual if adds else x

    def check(total, actual, expected):
        assert torch.equal(total, summed) if adds else total is None
        output, of_input, *others = expected
        make.assert_near(actual, (output, of_input + carried if adds else of_input, *others))

    total, y, means, rstds = norm.layer_norm(x, residual, weight, bias, 1e-2)
    backward = norm.layer_norm_backward(gradient, summed, means, rstds, weight, carried, True)
    exact = exactly(lambda x, *w: F.layer_norm(x, width, *w, 1e-2), gradient, summed, weight, bias)
    check(total, (y, *backward), exact)
    total, y, rstds = norm.rms_norm(x, residual, weight, 1e-2, make.dtype)
    backward = norm.rms_norm_backward(gradient, summed, rstds, weight, carried, adds)
    exact = exactly(lambda x, w: F.rms_norm(x, width, w, 1e-2), gradient, summed, weight)
    check(total, (y, *backward)[: 2 + adds], exact[: 2 + adds])


def attends(make, width, queries, keys, masking="", heads=2, key_heads=2, layout="dense"):
    bounds = (0, 3, 3 + 70, queries) if masking == "packed" else None
    samples, is_causal = 1 if bounds else 2, "causal" in masking
    sizes = [(queries, heads), (keys, key_heads), (keys, key_heads), (queries, heads)]
    *inputs, gradient = (
        (make.dense if index and layout == "far_apart" else getattr(make, layout))(
            samples, *own, width
        ).transpose(1, 2)
        for index, own in enumerate(sizes)
    )
    mask, visible = None, torch.ones(queries, keys, dtype=torch.bool, device=make.device)
    visible = visible.tril() if is_causal else visible
    if bounds:
        owners = torch.bucketize(torch.arange(keys), torch.tensor(bounds), right=True)
        visible = (owners[:, None] == owners).to(make.device)
    elif "padding" in masking:
        mask = make.dense(samples, 1, 1, keys) > -1
        mask[1, ..., : keys - 3] = False  # whole tiles, and if causal, whole queries
        visible = visible & mask
    elif masking == "bias":
        mask = make.strided(1, heads, queries, keys).masked_fill(~visible.triu(-2), -torch.inf)

    def reference(query, key, value):
        key, value = (item.repeat_interleave(heads // key_heads, 1) for item in (key, value))
        scores = query @ key.mT * width**-0.5 + (mask.double() if masking == "bias" else 0)
        scores = scores.masked_fill(~visible, -torch.inf)
        is_blind = scores.isinf().all(-1, keepdim=True)
        return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0) @ value

    args = *inputs, mask, bounds, width**-0.5, is_causal
    launch = (lambda kernel, _, *args: kernel(*args)) if width == 64 else in_parts
    output, logs = launch(attention, key_heads, *args)
    backward = launch(attention_backward, key_heads, *args, gradient, output, logs)
    make.assert_near((output, *backward), exactly(reference, gradient, *inputs))


def embeds_patches(make, sizes, window, step, padding, layout="strided"):
    x = getattr(make, layout)(2, 3, *sizes)
    matrix = patches(x, window, step, padding)
    gradient, width = make.strided(*matrix.shape), matrix.shape[1]
    identity = torch.eye(width, dtype=torch.float64, device=make.device).view(width, 3, *window)

    def reference(x):
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(sizes) - 1]
        return convolve(x, identity, None, step, padding).movedim(1, -1).reshape(-1, width)

    backward = patches_backward(gradient, x.shape, window, step, padding)
    make.assert_near((matrix, backward), exactly(reference, gradient, x))


def _case(function, *args, **options):
    words = [*map(str, args), *(f"{key}={item}" for key, item in options.items())]
    name = f"{function.__name__}({', '.join(words)})"
    return name, lambda device, dtype: function(Maker(device, dtype), *args, **options)


CASES = dict(
    [
        *itertools.starmap(
            functools.partial(_case, products),
            [(1, 1, 1), (131, 7, 129), (5, 300, 33), (1200, 144, 272, "dense")],
        ),
        _case(products, 3, 5, 4, "far_apart"),
        *(_case(activations, kind) for kind in ACTIVATIONS),
        _case(norms, 1, 2, adds=False),
        _case(norms, 3, 43, 72, adds=True),
        _case(norms, 640, 1000, adds=False),
        _case(norms, 3, 6144, adds=True),
        _case(attends, 1, 1, 1),
        _case(attends, 64, 131, 131),
        _case(attends, 72, 70, 70, "padding"),
        _case(attends, 80, 140, 140, "packed"),
        _case(attends, 128, 131, 131, "causal, padding", heads=4),
        _case(attends, 104, 9, 67, "bias", layout="strided"),
        _case(attends, 256, 67, 5, heads=3, key_heads=1),
        _case(attends, 8, 3, 3, "causal", layout="far_apart"),
        _case(embeds_patches, (29, 30), (14, 14), (14, 14), (0, 0)),
        _case(embeds_patches, (2, 4, 4), (2, 4, 4), (2, 4, 4), (0, 0, 0), "far_apart"),
        _case(embeds_patches, (25,), (3,), (2,), (1,)),
        _case(embeds_patches, (7, 9), (3, 1), (1, 2), (2, 0)),
    ]
)
