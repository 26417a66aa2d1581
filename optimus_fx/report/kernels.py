"""What was lowered to Triton, and why anything else was not."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from tabulate import tabulate
from torch.fx import Node

from optimus_fx.compiler.analysis import at_sizes
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.cost.kernels import flops
from optimus_fx.ir.graphs import NOT_LOWERED, calls, is_triton, is_view, kernel_name
from optimus_fx.ir.grid import LLM
from optimus_fx.passes.communication import COLLECTIVES

_NAMES_SHOWN = 4
_NO_RULE = "no Triton kernel matches"
_NOT_ASKED = {
    "aten": "the plan has kernels='aten'",
    "auto": "kernels='auto' uses only what it has timed, in a live step on a GPU",
}


def nodes_of(step: CompiledStep, part: str, microbatch: int | None = None) -> list[Node]:
    """Returns a part's nodes with real shapes, for one microbatch or for each distinct one."""
    firsts = {lowered: index for index, lowered in reversed(list(enumerate(step.lowered)))}
    return [
        at_sizes(call.scope.body.graph, step.sizes[index][call.scope.binding])[node]
        for index in (sorted(firsts.values()) if microbatch is None else [microbatch])
        for call in step.lowered[index].calls
        if call.site.part == part
        for node in call.segment.nodes
    ]


def lowered_share(nodes: Sequence[Node]) -> float:
    return sum(map(flops, filter(is_triton, nodes))) / (sum(map(flops, nodes)) or 1)


def kernels_view(step: CompiledStep, parts: Collection[str], microbatch: int | None) -> str:
    names = [name for name in (*step.layout.encoders, LLM) if name in parts]
    nodes = {name: nodes_of(step, name, microbatch) for name in names}
    has_tried = any(is_triton(n) or NOT_LOWERED in n.meta for part in names for n in nodes[part])
    return kernels_table(nodes, _NO_RULE if has_tried else _NOT_ASKED.get(step.plan.kernels, ""))


def kernels_table(parts: Mapping[str, Sequence[Node]], otherwise: str = "") -> str:
    """Lists each Triton or heavy kernel in a row. Light kernels with one reason share a row."""
    rows = []
    for part, nodes in parts.items():
        default = "the LLM is left to ATen" if part == LLM else otherwise or _NO_RULE
        groups = defaultdict(list)
        for node in nodes:
            if not is_view(node) and not calls(node, *COLLECTIVES):
                reason = "" if is_triton(node) else node.meta.get(NOT_LOWERED, default)
                groups[kernel_name(node) if flops(node) or not reason else "", reason].append(node)
        total = sum(map(flops, nodes)) or 1
        ranked = sorted(groups.items(), key=lambda pair: (-sum(map(flops, pair[1])), pair[0][1]))
        for (_, reason), alike in ranked:
            share = sum(map(flops, alike)) / total
            rows.append((part, _names(alike), len(alike), f"{share:.1%}" if share else "", reason))
    headers = "part", "kernel", "calls", "FLOPs", "why not Triton"
    return tabulate(rows, headers, disable_numparse=True)


def _names(nodes: Sequence[Node]) -> str:
    names = list(dict.fromkeys(kernel_name(n).replace("_scaled_dot_product_", "") for n in nodes))
    others = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" +{others}" if others > 0 else "")
