"""How many tokens each of a rank's experts took."""

from collections.abc import Mapping, Sequence

import torch
from tabulate import tabulate

from optimus_fx.ir.graphs import joined

# For each layer's path: a module in it, whether replicas divide its experts, and their counts.
Loads = Mapping[str, Sequence[tuple[str, bool, torch.Tensor]]]
_WIDEST = 60


def experts_view(loads: Loads, ep_rank: int) -> str:
    totals: dict[tuple[str, bool], torch.Tensor] = {}
    for layer, notes in loads.items():
        for module, is_divided, counts in notes:
            key = joined(layer, module), is_divided
            totals[key] = counts + totals.get(key, 0)
    if not totals:
        return "No experts have run as grouped products on this rank. Loads come from a step."
    rows = []
    for (module, is_divided), total in totals.items():
        tokens = total.tolist()
        first = len(tokens) * ep_rank * is_divided
        skew = max(tokens) * len(tokens) / max(sum(tokens), 1)
        ids = f"{first}-{first + len(tokens) - 1}"
        rows.append((module, ids, f"{skew:.2f}", " ".join(map(str, tokens))))
    headers = "module", "experts here", "most / mean", "tokens of each, in the latest step"
    return tabulate(rows, headers, disable_numparse=True, maxcolwidths=[None, None, None, _WIDEST])
