"""Follows "Adding a pass" in docs/architecture.md, with the page's own code."""

import re

from torchrun import ROOT

from optimus_fx.capture import template
from optimus_fx.compiler import lowering
from optimus_fx.ir.graphs import aten, calls


def squares(graph):
    return sum(calls(node, aten.pow.Tensor_Scalar) and node.args[1] == 2 for node in graph.nodes)


def test_the_example_pass_rewrites_graphs_and_matches_eager(monkeypatch):
    section = (ROOT / "docs/architecture.md").read_text().split("## Adding a pass\n")[1]
    example, simplify, before = {}, lowering.simplify, []
    for code in re.findall("```python\n(.*?)```", section, re.S):
        exec(code, example)

    def simplify_and_multiply(graph):
        simplify(graph)
        before.append(squares(graph))
        example["multiply_squares"](graph)
        assert not squares(graph)

    monkeypatch.setattr(lowering, "simplify", simplify_and_multiply)
    monkeypatch.setattr(template, "_kept", {})  # shares no lowered template with other tests
    example["test_training_matches_eager"]()
    assert any(before)
