"""Finds the layers in a module tree."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from optimus_fx.ir.graphs import prefixes

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass(frozen=True)
class Outline:
    """Module paths. `layers` are where a pipeline may be cut; `lists` only hold other modules.
    `blocks` are the layers with several matrices, each of whose kinds is traced once."""

    layers: frozenset[str]
    blocks: frozenset[str]
    lists: frozenset[str]


def outline(model: nn.Module) -> Outline:
    """Finds the layers: modules with several matrices, in a container or among like siblings."""
    matrices = Counter(
        path
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.dim() > 1
        for path in prefixes(name)
    )
    items, siblings, lists = [], [], []
    for parent_path, parent in model.named_modules():
        if isinstance(parent, nn.ModuleList | nn.ModuleDict):
            lists.append(parent_path)
        classes = Counter(type(child) for child in parent.children())
        for name, child in parent.named_children():
            path = f"{parent_path}.{name}".lstrip(".")
            if isinstance(parent, _CONTAINERS):
                items.append(path)
            elif classes[type(child)] > 1 and not isinstance(child, _CONTAINERS):
                siblings.append(path)

    def holders(paths: Collection[str]) -> set[str]:
        return {prefix for path in paths for prefix in prefixes(path)[:-1]}

    blocks = {path for path in items + siblings if matrices[path] > 1}
    blocks -= holders(blocks.intersection(items))
    # A plain stack of linear layers has no blocks; then each of its items is a layer.
    stacks = holders(blocks)
    blocks |= {
        path for path in items if matrices[path] == 1 and path.rpartition(".")[0] not in stacks
    }
    layers = {path for path in blocks if blocks.isdisjoint(prefixes(path)[:-1])}
    # A linear layer with adapters is no block. They lie in dicts, by the adapter's name.
    dicts = [path for path, module in model.named_modules() if isinstance(module, nn.ModuleDict)]
    adapted = Counter(
        outer for path in dicts for outer in prefixes(path)[:-1] for _ in range(matrices[path])
    )
    several = (path for path in layers if matrices[path] - adapted[path] * (path not in items) > 1)
    return Outline(frozenset(layers), frozenset(several), frozenset(lists))
