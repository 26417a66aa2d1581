"""A microbatch's time on one rank, from its trace alone, in a few microseconds."""

from collections import Counter
from typing import Any

import sympy
from torch.fx import Graph

from optimus_fx.capture.trace import layer_call
from optimus_fx.compiler.analysis import TracedMicrobatch
from optimus_fx.cost.hardware import Hardware
from optimus_fx.cost.kernels import flops, traffic
from optimus_fx.ir.graphs import is_attention, is_layer, operations
from optimus_fx.ir.sizes import evaluator


def estimated_seconds(traced: TracedMicrobatch, hardware: Hardware) -> float:
    trace = traced.analysis.trace
    if estimated_seconds not in trace.derived:
        layers = Counter((call.joint, call.sizes) for call in map(layer_call, trace.layers))
        for joint, _ in layers:
            if estimated_seconds not in joint.derived:
                joint.derived[estimated_seconds] = _totals(joint.graph)
        trace.derived[estimated_seconds] = [
            (1, _totals(trace.graph), tuple),
            *((n, x.derived[estimated_seconds], evaluator(at)) for (x, at), n in layers.items()),
        ]
    rates = hardware.flop_rate, hardware.attention_flop_rate, hardware.memory_bandwidth
    return sum(
        count * total / rate
        for count, totals, sizes_of in trace.derived[estimated_seconds]
        for total, rate in zip(totals(sizes_of(traced.sizes)), rates, strict=True)
    )


def _totals(graph: Graph) -> Any:
    """Returns a function of the sizes: the products' FLOPs, attention's, and the others' bytes."""
    terms: list[list[Any]] = [[], [], []]
    for node in operations(graph):
        if not is_layer(node):
            work = flops(node)
            terms[int(is_attention(node)) if work else 2].append(work or traffic(node))
    return evaluator([sympy.Add(*own) for own in terms])
