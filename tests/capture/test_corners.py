"""Rare spellings, each of which capture must not mistake for a common one."""

import copy

import pytest
import torch
from models import Block, Plain, plain_microbatch
from parity import assert_step_matches

import optimus_fx
from optimus_fx.capture.loss.terms import _order
from optimus_fx.capture.record import Line, Ref
from optimus_fx.capture.state import SavedAttributes
from optimus_fx.capture.tracer import Tracer
from optimus_fx.ir.graphs import aten


def trained_with(block):
    model = Plain((), block)
    compiled = optimus_fx.compile(copy.deepcopy(model))
    assert_step_matches(compiled, model, plain_microbatch(0, ()), rtol=1e-4, atol=1e-5)
    return compiled._traced()


@pytest.mark.parametrize(("given", "order"), [([0], 0), ([1], 1), ([], 2)])
def test_a_norm_keeps_its_order(given, order):
    line = Line(aten.linalg_vector_norm.default, [Ref("value", 0), *given], {}, (1,), None)
    assert _order(line) == order


class WritesItsInput(Block):
    def forward(self, x):
        with torch.no_grad():
            torch.tanh(x * 2, out=x)
        return super().forward(x)


class WritesItsOwn(Block):
    def forward(self, x):
        with torch.no_grad():
            gate = torch.tanh(x, out=x * 2)
        return super().forward(x) * gate


def test_a_layer_that_writes_its_input_with_out_has_no_template():
    assert "in place" in trained_with(WritesItsInput).inlined[0]


def test_a_layer_that_writes_its_own_tensor_with_out_has_a_template():
    assert not trained_with(WritesItsOwn).inlined


def test_constants_that_differ_only_in_shape_stay_apart():
    tracer = Tracer(torch.device("cpu"))
    shapes = [(0,), (0, 3)]
    assert [tracer._constant(torch.empty(sizes)).shape for sizes in shapes] == shapes
    assert [tensor.shape for tensor in tracer.constants.values()] == shapes


def test_a_deleted_attribute_is_a_change():
    block = Block()
    saved = SavedAttributes({"block": block})
    del block.style
    assert saved.changes() == {"block.style": None}
    saved.restore()
    assert block.style == "unbind"
