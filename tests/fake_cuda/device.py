"""Compiles for a fake GPU, in a process that has loaded the shim."""

import contextlib
import types
from typing import NamedTuple
from unittest import mock

import torch

from optimus_fx.api.explanation import Explanation
from optimus_fx.capture import forward_run, template
from optimus_fx.capture.batch import from_example
from optimus_fx.capture.probing import probe
from optimus_fx.compiler.compiler import Compiler
from optimus_fx.compiler.peers import SingleProcess
from optimus_fx.compiler.step import CompiledStep

GENERATIONS = {"a100": 8, "h100": 9}


class Compiled(NamedTuple):
    compiler: Compiler
    records: list
    step: CompiledStep

    @property
    def bodies(self):
        """Maps each lowered graph, of a record or a template, to sizes that it runs at."""
        pairs = zip(self.step.lowered, self.step.sizes, strict=True)
        return {
            scope.body: sizes[scope.binding] for lowered, sizes in pairs for scope in lowered.scopes
        }

    @property
    def nodes(self):
        return [node for body in self.bodies for node in body.graph.nodes]


@contextlib.contextmanager
def pretending(shim, gpu):
    """Answers the questions that Python asks of the driver. No earlier template is reused."""
    shim.set_generation(GENERATIONS[gpu])
    properties = types.SimpleNamespace(total_memory=80 << 30, major=GENERATIONS[gpu], minor=0)
    replacements = {
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda.get_device_properties": lambda *_: properties,
        "torch.cuda.is_bf16_supported": lambda *_, **__: True,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        # Fake tensors would compute small constants for real, on the device.
        "torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT": -1,
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(mock.patch.object(forward_run, "probe", _probe_on_cpu))
        stack.enter_context(mock.patch.dict(template._kept, clear=True))
        yield


def _probe_on_cpu(*arguments):
    """An opaque module has to run once, which it can only do on the CPU."""
    return probe(*arguments[:-1], torch.device("cpu"))


def record(compiler, batches):
    with compiler.host.recording(backward=True, is_dry=True) as run:
        return [run(microbatch, 0, True) for microbatch in from_example(batches, len(batches))]


def compile_for(device, model, plan, batches):
    """Makes the calls of `explain`, and writes the graph of the last rank."""
    compiler, peers = (
        Compiler(model, plan, device, plan.llm.pp * plan.llm.tp, False),
        SingleProcess(),
    )
    records = record(compiler, batches)
    traced = compiler.trace(records)
    while (layout := compiler.grown_layout(traced, peers)) is not None:
        compiler.use_layout(layout)
    synced = compiler.layout.buckets_with(traced[0].analysis.trace.trainable)
    step = compiler.compile_step(traced, True, synced, None, peers)
    Explanation(step).graph_module_of(compiler.layout.world_size - 1)
    return Compiled(compiler, records, step)
