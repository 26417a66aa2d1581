"""Finds out whether an optimizer treats each element, or each matrix, alone, by trying a copy."""

import contextlib
import copy
import math
from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from optimus_fx.torch_private import tree_leaves

Tensor = torch.Tensor

_NEED_MATRICES = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon)
_STEPS, _SIZES = 3, (16, 8)


class _UsageProbe(TorchFunctionMode):
    """Notes reductions and shape reads, such as a NaN check, which may matter only on other values.
    A library with its own kernels reads shapes too, but can only take pieces."""

    looks_at_wholes = needs_memory = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        given, results = (
            [leaf.numel() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
            for tree in ((args, kwargs), result)
        )
        if max(given, default=0) == math.prod(_SIZES):
            is_reduced = min(results, default=math.inf) < max(given)
            self.looks_at_wholes |= is_reduced or name in ("ndim", "dim", "shape", "size")
            self.needs_memory |= name == "data_ptr"
        return result


def is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether the optimizer's trial steps on a matrix equal its steps on two flat pieces."""
    if _is_wrapper(optimizer) or isinstance(optimizer, _NEED_MATRICES):
        return False  # the optimizer in a wrapper is asked when it steps
    if type(optimizer).__module__.startswith("torch.optim."):
        return True
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1 + _STEPS, *_SIZES, generator=generator).to(device)
    pieces = values.flatten(1).tensor_split([_SIZES[0] + 1], dim=1)
    try:
        for group in optimizer.param_groups:
            whole, _ = _trial(optimizer, group, [values], watch := _UsageProbe())
            if watch.looks_at_wholes and not watch.needs_memory:
                return False
            again, _ = _trial(optimizer, group, [values])
            if not torch.equal(whole, again):
                return False  # it draws random numbers
            apart = torch.cat([_trial(optimizer, group, [piece])[0] for piece in pieces])
            if not (apart - whole).norm() <= 1e-3 * whole.norm():
                return False
    except Exception:
        return False
    return True


def is_matrixwise(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether its steps on two matrices equal those on each alone, and whether all its state that
    is not per element is small enough for every rank to be sent it."""
    if _is_wrapper(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        return False
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, 1 + _STEPS, *_SIZES, generator=generator).to(device)
    matrices = [first, second * 10]
    try:
        for group in optimizer.param_groups:
            together, state = _trial(optimizer, group, matrices)
            apart = torch.cat([_trial(optimizer, group, [matrix])[0] for matrix in matrices])
            sizes = [x.numel() for x in state if isinstance(x, Tensor) and x.shape != _SIZES]
            if not torch.equal(together, apart) or max(sizes, default=0) > sum(_SIZES):
                return False
    except Exception:
        return False
    return True


def _is_wrapper(optimizer: Optimizer) -> bool:
    return any(isinstance(member, Optimizer) for member in vars(optimizer).values())


def _trial(
    optimizer: Optimizer, group: dict[str, Any], tensors: list[Tensor], watch: Any = None
) -> tuple[Tensor, list[Any]]:
    """Steps a fresh copy. Each tensor has a parameter's first values, and then its gradients.
    Returns all the updates, flat, and the state that they leave."""
    parameters = [torch.nn.Parameter(values[0].clone()) for values in tensors]
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            vars(twin)[name] = type(value)()
        elif name not in ("state", "param_groups", "step"):  # a scheduler wraps the original's step
            vars(twin)[name] = copy.deepcopy(value)
    settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
    if isinstance(settings.get("lr"), int | float):
        settings["lr"] = 0.1  # in a warm-up it may be 0
    twin.state, twin.param_groups = defaultdict(dict), [{**settings, "params": parameters}]
    pairs = list(zip(parameters, tensors, strict=True))
    for step in range(1, 1 + _STEPS):
        for parameter, values in pairs:
            parameter.grad = values[step].clone()
        with watch or contextlib.nullcontext():
            twin.step()
    updates = [(parameter.detach() - values[0]).flatten() for parameter, values in pairs]
    return torch.cat(updates), tree_leaves(list(twin.state.values()))
