"""Joins what a microbatch returns into one tensor, so that a graph has a single result.

That is the loss alone, or a vector of the loss and its metrics, or all that `predict` asks for.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from optimus_fx.capture.record import Outputs
from optimus_fx.errors import CaptureError
from optimus_fx.torch_private import tree_leaves, tree_map_only
from optimus_fx.words import suggest

Tensor = torch.Tensor
Defer = Callable[[Tensor], Tensor]
ALL_OUTPUTS = ("*",)  # in place of names, for all outputs that are tensors


class BadOutput(CaptureError):
    """The fault is in what was returned, and in no module."""


def join_loss(output: Any, is_users: bool, defer: Defer) -> tuple[Tensor, Outputs]:
    """Takes the loss and any scalars beside it. If `output` is that of the user's loss function,
    it may hold nothing else."""
    loss = defer(_loss_of(output, "The loss function" if is_users else "The model's forward"))
    metrics: dict[str, Tensor] = {}
    for name, given in output.items() if isinstance(output, Mapping) else ():
        if isinstance(given, int | float) or (isinstance(given, Tensor) and not given.dim()):
            metrics[name] = given if isinstance(given, Tensor) else _as_tensor(given)
        elif is_users and given is not None and name != "loss":
            kind = f"has shape {tuple(given.shape)}" if torch.is_tensor(given) else "is no number"
            raise BadOutput(
                f"The loss function returned {name!r}, which {kind}. Return only scalars beside "
                "the loss, such as a mean, and use predict for whole tensors."
            )
    metrics.pop("loss", None)
    names = tuple(sorted(metrics, key=str))
    outputs = Outputs(loss.dtype, names)
    if not names:
        return loss, outputs
    scalars = [loss, *(defer(metrics[name]).detach() for name in names)]
    return torch.stack([scalar.to(torch.float64) for scalar in scalars]), outputs


def _as_tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)


def _loss_of(output: Any, source: str) -> Tensor:
    loss = output if isinstance(output, Tensor) else _fields(output).get("loss")
    loss = getattr(output, "loss", None) if loss is None else loss
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        return loss.reshape(()) if loss.dim() else loss
    if isinstance(loss, Tensor):
        got = f"a {loss.dtype} tensor of shape {tuple(loss.shape)}"
    else:
        got = f"a {type(output).__name__} with no loss"
    raise BadOutput(
        f"{source} returned {got}. It must return a scalar loss, or an object or dict with "
        "`loss`. A Hugging Face model does so when the batch has `labels`."
    )


def _fields(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Mapping):
        return output
    return output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", {})


def join_named(output: Any, names: Sequence[str], defer: Defer) -> tuple[Tensor, Outputs]:
    """A bare tensor is named "logits", and a tuple's items "0", "1" and so on."""
    fields = {"logits": output} if isinstance(output, Tensor) else _fields(output)
    if type(output) in (tuple, list):
        fields = {str(at): field for at, field in enumerate(output)}
    fields = {name: field for name, field in fields.items() if field is not None}
    tensors_only = [name for name, field in fields.items() if _has_only_tensors(field)]
    names = (tensors_only or ["logits"]) if names == ALL_OUTPUTS else names
    for name in names:
        if name not in fields:
            has = f"has {sorted(fields)}" if fields else f"is a {type(output).__name__}"
            raise BadOutput(
                f"predict asks for {name!r}, but the model's output {has}.{suggest(name, fields)}"
            )
        if name not in tensors_only:
            raise BadOutput(f"predict gives only tensors, and the output's {name!r} holds more.")
    named = {name: fields[name] for name in names}
    tensors = [defer(leaf) for leaf in tree_leaves(named) if leaf is not None]
    # The common type must hold each of the others exactly.
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    if not all(tensor.is_floating_point() for tensor in tensors):
        dtype = torch.promote_types(dtype, torch.float64)
    flats = [tensor.reshape(-1).to(dtype) for tensor in tensors]
    described = tree_map_only(Tensor, lambda x: _Kind(tuple(x.shape), x.dtype), named)
    return torch.cat(flats) if len(flats) > 1 else flats[0], Outputs(dtype, (), described)


def _has_only_tensors(field: Any) -> bool:
    leaves = [leaf for leaf in tree_leaves(field) if leaf is not None]
    return bool(leaves) and all(isinstance(leaf, Tensor) for leaf in leaves)


class _Kind:
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.dtype = torch.Size(shape), dtype


def split_named(joined: Tensor, outputs: Outputs) -> dict[str, Any]:
    """Undoes `join_named`."""
    sizes = [kind.shape.numel() for kind in tree_leaves(outputs.named) if kind is not None]
    flats = iter(joined.split(sizes))
    return tree_map_only(_Kind, lambda x: next(flats).view(x.shape).to(x.dtype), outputs.named)
