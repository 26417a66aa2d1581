"""The shapes of the commonest operators' results.

PyTorch infers these in Python, at ten times the cost. The rules need not check their arguments,
since the record's trace does, and each returns None to leave a case to PyTorch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from optimus_fx.ir.graphs import aten
from optimus_fx.torch_private import is_mutating

Tensor = torch.Tensor
_NO_REDUCTION = 0


def on_meta(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    rule = _rule(op)
    output = None if rule is None else rule(op, *args, **kwargs)
    return op(*args, **kwargs) if output is None else output


def _empty(sizes: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(sizes, dtype=dtype, device="meta")


@functools.cache
def _rule(op: Any) -> Callable[..., Tensor | None] | None:
    is_elementwise = torch.Tag.pointwise in op.tags and op.overloadpacket is not aten.frexp
    if is_elementwise and not is_mutating(op) and op is not aten.clone.default:
        return _elementwise
    return _RULES.get(op)


def _elementwise(op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if kwargs or not tensors or not all(tensor.is_contiguous() for tensor in tensors):
        return None
    sizes = max((tensor.shape for tensor in tensors), key=torch.Size.numel)
    for tensor in tensors:
        pairs = zip(reversed(tensor.shape), reversed(sizes), strict=False)
        if tensor.dim() > len(sizes) or any(size != whole and size != 1 for size, whole in pairs):
            return None
    kinds: Any = [(x.dtype, min(x.dim(), 1)) if isinstance(x, Tensor) else type(x) for x in args]
    dtype = _result_type(op, tuple(kinds))
    return None if dtype is None else _empty(sizes, dtype)


@functools.cache
def _result_type(op: Any, kinds: tuple[Any, ...]) -> torch.dtype | None:
    if not all(type(kind) is tuple or kind in (bool, int, float) for kind in kinds):
        return None
    return op(*(_empty([1] * x[1], x[0]) if type(x) is tuple else x(1) for x in kinds)).dtype


def _linear(op: Any, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor | None:
    fits = weight.dim() == 2 and x.shape[-1:] == weight.shape[1:] and x.dtype == weight.dtype
    return _empty((*x.shape[:-1], len(weight)), x.dtype) if fits else None


def _embedding(op: Any, weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return _empty((*indices.shape, weight.shape[-1]), weight.dtype)


def _norm(op: Any, x: Tensor, *_: Any) -> Tensor:
    return _empty(x.shape, x.dtype)


def _copy(op: Any, x: Tensor, memory_format: Any = None) -> Tensor | None:
    return _empty(x.shape, x.dtype) if memory_format is None and x.is_contiguous() else None


def _reduction(
    op: Any, x: Tensor, dims: Any = None, keeps: bool = False, dtype: Any = None
) -> Tensor | None:
    if not x.is_floating_point() or not x.dim():
        return None
    gone = {dim % x.dim() for dim in dims or range(x.dim())}
    sizes = [1 if dim in gone else n for dim, n in enumerate(x.shape) if keeps or dim not in gone]
    return _empty(sizes, dtype or x.dtype)


def _index(op: Any, x: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    first = indices[0]
    if first is None or not all(i is not None and i.shape == first.shape for i in indices):
        return None
    return _empty((*first.shape, *x.shape[len(indices) :]), x.dtype) if x.is_contiguous() else None


def _cat(op: Any, tensors: list[Tensor], dim: int = 0) -> Tensor | None:
    first = tensors[0]
    kinds = {(x.dtype, x.dim(), x.is_contiguous()) for x in tensors}
    if kinds != {(first.dtype, first.dim(), True)} or not 0 < first.dim() < 4:
        return None  # with more dimensions, the result may have its channels last
    sizes = list(first.shape)
    sizes[dim] = sum(x.shape[dim] for x in tensors)
    return _empty(sizes, first.dtype)


def _cross_entropy(op: Any, logits: Tensor, labels: Tensor, *options: Any) -> Tensor | None:
    is_each = options[1:2] == (_NO_REDUCTION,) and not labels.is_floating_point()
    return _empty(labels.shape, logits.dtype) if is_each else None


_RULES: dict[Any, Callable[..., Tensor | None]] = {
    aten.linear.default: _linear,
    aten.embedding.default: _embedding,
    aten.layer_norm.default: _norm,
    aten.clone.default: _copy,
    aten.index_put.default: lambda op, x, *_: _copy(op, x),
    aten.index_put_.default: lambda op, x, *_: x,
    aten.index.Tensor: _index,
    aten.cat.default: _cat,
    aten.cross_entropy_loss.default: _cross_entropy,
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, aten.mean.dim), _reduction),
}
