"""How much of a step was left out because the loss does not read it, and why other work was not."""

import math
from collections import Counter, defaultdict

from tabulate import tabulate
from torch.fx import Graph

from optimus_fx.capture.packing.tokenwise import prove
from optimus_fx.capture.trace import layer_call
from optimus_fx.compiler.analysis import TracedMicrobatch, at_sizes
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.cost.kernels import flops
from optimus_fx.ir.graphs import origin
from optimus_fx.ir.grid import LLM
from optimus_fx.ir.sizes import Sizes, evaluate


def skipped_table(step: CompiledStep) -> str:
    """A token counts as skipped if no layer runs on it. FLOPs are of products and attention."""
    parts: dict[str, Counter[str]] = defaultdict(Counter)
    for traced, count in Counter(step.microbatches).items():
        for part, figures in _figures(traced, step.layout.llm.cp).items():
            parts[part].update({name: count * figure for name, figure in figures.items()})
    if not any(figures["saved"] for figures in parts.values()):
        return ""
    rows = [(name, parts[name]) for name in (*step.layout.encoders, LLM) if name in parts]
    total = "all", Counter({key: sum(x[key] for _, x in rows) for key in ("done", "saved")})
    cells = [
        (name, _share(x["dead"], x["tokens"]), _share(x["saved"], x["saved"] + x["done"]))
        for name, x in (*rows, total)
    ]
    headers = "part", "tokens skipped", "FLOPs skipped"
    return tabulate(cells, headers, disable_numparse=True, colalign=("left", "right", "right"))


def obstacles(step: CompiledStep) -> list[str]:
    found = {entry[0]: entry for x in step.microbatches for entry in x.skipped.obstacles}
    return [
        f"{module or 'forward'}{f' and {count - 1} more' * (count > 1)}: tokens that the loss does "
        f"not read are computed, here and before, since {why}."
        for why, module, count in found.values()
    ]


def undivided(step: CompiledStep) -> list[str]:
    """Says how CP divides the layers, and why it leaves any whole."""
    if (cp := step.layout.llm.cp) == 1:
        return []
    layers = (node for x in step.microbatches for node in x.analysis.trace.layers)
    paths = {origin(node).module for node in layers if layer_call(node).template.is_divided}
    found = {entry[0]: entry for x in step.microbatches for entry in x.skipped.undivided}
    divided = f"each of {cp} ranks runs {len(paths)} layers on its share of the tokens"
    return [
        f"cp={cp}: {divided if paths else 'no layer is divided'}.",
        *(
            f"{module}{f' and {count - 1} more' * (count > 1)}: cp does not divide it, so it runs "
            f"whole on each rank, since {why}."
            for why, module, count in found.values()
        ),
    ]


def _share(part: float, whole: float) -> str:
    return f"{max(part, 0) / whole:.1%}" if whole else ""


def _flops(graph: Graph, sizes: Sizes) -> int:
    return round(sum(map(flops, at_sizes(graph, sizes).values())))


def _figures(traced: TracedMicrobatch, ranks: int) -> dict[str, Counter[str]]:
    part_of, before = traced.analysis.part_of, iter(traced.skipped.layers)
    of_modules = {origin(node).module: part for node, part in part_of.items()}
    parts: dict[str, Counter[str]] = defaultdict(Counter)
    for node, kernels in traced.kernels().items():
        parts[of_modules.get(origin(node).module, LLM)]["done"] += sum(map(flops, kernels))
    for module, saved in traced.skipped.products:
        parts[of_modules.get(module, LLM)]["saved"] += saved
    for node in traced.analysis.trace.layers:
        call, figures = layer_call(node), parts[part_of[node]]
        sizes = tuple(evaluate(size, traced.sizes) for size in call.sizes)
        if (base := call.template.base) is None:
            shape = call.template.shapes[0](sizes) if call.template.shapes else ()
            figures.setdefault("tokens", math.prod(shape[:-1]))
            continue
        whole, proof = next(before), prove(base)
        saved = _flops(base.joint(call.graded).graph, whole) - ranks * _flops(
            call.joint.graph, sizes
        )
        figures["saved"] += saved
        figures["done"] += (ranks - 1) * _flops(call.joint.graph, sizes)
        if "tokens" not in figures:
            figures["tokens"] = evaluate(proof.samples or 1, whole) * evaluate(proof.tokens, whole)
            figures["dead"] = figures["tokens"] - ranks * evaluate(proof.tokens, sizes)
    return parts
