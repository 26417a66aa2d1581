"""The operators that passes may hand any layout really take any."""

import itertools

import pytest
import torch
from models import Plain, llava, microbatch, plain_microbatch
from parity import loss_of

from optimus_fx.capture.strides import _TAKE_ANY_LAYOUT, in_order
from optimus_fx.torch_private import TorchDispatchMode, tree_map_only


def with_gaps(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def reversed_in_memory(tensor):
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


class Scrambling(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tried = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        expected, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        for scramble in (with_gaps, reversed_in_memory) if name in _TAKE_ANY_LAYOUT else ():
            actual = op(*tree_map_only(torch.Tensor, scramble, args), **(kwargs or {}))
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, msg=name)
            self.tried.add(name)
        return expected


@pytest.mark.parametrize(
    ("build", "make"), [(llava, microbatch), (lambda: Plain(style="softmax"), plain_microbatch)]
)
def test_trusted_operators_take_any_layout(build, make):
    model, batch = build(), make(0)
    with Scrambling() as mode:
        loss_of(model(**batch)).backward()
    assert len(mode.tried) > 12


@pytest.mark.parametrize("sizes", [(2, 3, 4), (2, 1, 4), (1, 3, 1)])
def test_any_layout_is_restored_to_the_traced_strides_and_copied_only_if_it_differs(sizes):
    values = torch.randn(sizes)
    for given, traced in itertools.product(itertools.permutations(range(3)), repeat=2):
        tensor = torch.empty_permuted(sizes, given).copy_(values)
        restored = in_order(tensor, traced)
        assert torch.equal(restored, values)
        assert restored.stride() == torch.empty_permuted(sizes, traced).stride()
        assert given != traced or restored is tensor
