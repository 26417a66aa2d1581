"""The operators of a mixture of experts. Their shapes do not depend on the routing.

Each token makes k choices, and each choice becomes a *row*. Rows are sorted by expert, so an expert
takes one run of them, and `counts` has the runs' lengths. `order` has each row's flat choice, and
`places` each choice's row.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.node import has_side_effect

from optimus_fx.torch_private import grouped_mm

Tensor = torch.Tensor
_ALIGNED_BYTES = 16
_MOST_GROUPS = 1023  # of CUDA's kernel
_LIBRARY = torch.library.Library("optimus_fx", "FRAGMENT")


def _sort_choices(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    flat = choices.flatten().long()
    order, rows = flat.argsort(stable=True), torch.arange(len(flat), device=flat.device)
    places = torch.empty_like(order).scatter_(0, order, rows).view(choices.shape)
    return order, places, flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat))


def _spread_tokens(x: Tensor, order: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    rows = x.index_select(0, order // places.shape[1])
    return rows if weights is None else rows.mul_(weights.flatten()[order, None])


def _sum_choices(rows: Tensor, order: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    weights = None if weights is None else weights.detach().to(rows.dtype)
    return F.embedding_bag(places, rows.detach(), mode="sum", per_sample_weights=weights)


def _choice_dots(rows: Tensor, order: Tensor, places: Tensor, x: Tensor) -> Tensor:
    chosen = rows.index_select(0, places.flatten()).view(*places.shape, rows.shape[1])
    return torch.bmm(x.unsqueeze(1), chosen.mT).squeeze(1)


def _has_kernel(counts: Tensor, rows: Tensor, columns: int) -> bool:
    is_aligned = not any(n * rows.itemsize % _ALIGNED_BYTES for n in (rows.shape[1], columns))
    return is_aligned and rows.itemsize <= 4 and bool(len(rows)) and len(counts) <= _MOST_GROUPS


def _ends(counts: Tensor) -> Tensor:
    return counts.cumsum(0, dtype=torch.int32)


def _experts_of(counts: Tensor, rows: Tensor) -> Tensor:
    return torch.repeat_interleave(counts, output_size=len(rows))


def _grouped_mm(counts: Tensor, bias: Tensor | None, rows: Tensor, weight: Tensor) -> Tensor:
    is_dense = weight.is_contiguous() or weight.mT.is_contiguous()
    if is_dense and _has_kernel(counts, rows, weight.shape[2]):
        out = grouped_mm(rows.contiguous(), weight, _ends(counts))
    else:
        out = torch.cat(list(map(torch.mm, rows.split(counts.tolist()), weight)))
    return out if bias is None else out.add_(bias[_experts_of(counts, rows)])


def _grouped_outer(counts: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if not _has_kernel(counts, left, right.shape[1]):
        lengths = counts.tolist()
        return torch.stack(list(map(torch.mm, left.T.split(lengths, 1), right.split(lengths))))
    products = grouped_mm(left.contiguous().T, right.contiguous(), _ends(counts))
    # PyTorch does not promise to write the product of no rows.
    return products.masked_fill_((counts == 0)[:, None, None], 0)


def _grouped_sum(counts: Tensor, rows: Tensor) -> Tensor:
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    sums = wide.new_zeros(len(counts), rows.shape[1])
    return sums.index_add_(0, _experts_of(counts, rows), wide).to(rows.dtype)


@has_side_effect
def add_grouped_outer_(total: Tensor, counts: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Adds each expert's `left.T @ right` to its total. A CPU needs no temporary for that."""
    if not total.is_cpu or total.dtype != left.dtype:
        return total.add_(_grouped_outer(counts, left, right))
    lengths = counts.tolist()
    for own, first, second in zip(total, left.split(lengths), right.split(lengths), strict=True):
        if len(first):
            own.addmm_(first.T, second)
    return total


def _operator(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.optimus_fx, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    return operator


_ROUTING = "Tensor order, Tensor places"
SORT_CHOICES = _operator(
    "sort_choices(Tensor choices, int experts) -> (Tensor, Tensor, Tensor)",
    _sort_choices,
    lambda x, n: tuple(x.new_empty(s, dtype=torch.int64) for s in ([x.numel()], x.shape, [n])),
)
SPREAD_TOKENS = _operator(
    f"spread_tokens(Tensor x, {_ROUTING}, Tensor? weights) -> Tensor",
    _spread_tokens,
    lambda x, order, *_: x.new_empty(order.shape[0], x.shape[1]),
)
SUM_CHOICES = _operator(
    f"sum_choices(Tensor rows, {_ROUTING}, Tensor? weights) -> Tensor",
    _sum_choices,
    lambda rows, _, places, __: rows.new_empty(places.shape[0], rows.shape[1]),
)
CHOICE_DOTS = _operator(
    f"choice_dots(Tensor rows, {_ROUTING}, Tensor x) -> Tensor",
    _choice_dots,
    lambda rows, _, places, __: rows.new_empty(places.shape),
)
GROUPED_MM = _operator(
    "grouped_mm(Tensor counts, Tensor? bias, Tensor rows, Tensor weight) -> Tensor",
    _grouped_mm,
    lambda _, __, rows, weight: rows.new_empty(rows.shape[0], weight.shape[2]),
)
GROUPED_OUTER = _operator(
    "grouped_outer(Tensor counts, Tensor left, Tensor right) -> Tensor",
    _grouped_outer,
    lambda counts, left, right: left.new_empty(counts.shape[0], left.shape[1], right.shape[1]),
)
GROUPED_SUM = _operator(
    "grouped_sum(Tensor counts, Tensor rows) -> Tensor",
    _grouped_sum,
    lambda counts, rows: rows.new_empty(counts.shape[0], rows.shape[1]),
)
ROUTING = SORT_CHOICES, SPREAD_TOKENS, SUM_CHOICES, CHOICE_DOTS


def _spread_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    _, order, places, weights = context.saved_tensors
    assert weights is None, "only a backward spreads with weights"
    return SUM_CHOICES(gradient, order, places, None), None, None, None


def _sum_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    rows, order, places, weights = context.saved_tensors
    of_rows = of_weights = None
    if context.needs_input_grad[0]:
        of_rows = SPREAD_TOKENS(gradient, order, places, weights)
    if context.needs_input_grad[3]:
        of_weights = CHOICE_DOTS(rows, order, places, gradient).to(weights.dtype)
    return of_rows, None, None, of_weights


def _product_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (counts, _, rows, weight), wanted = context.saved_tensors, context.needs_input_grad
    return (
        None,
        GROUPED_SUM(counts, gradient) if wanted[1] else None,
        GROUPED_MM(counts, None, gradient, weight.mT) if wanted[2] else None,
        GROUPED_OUTER(counts, rows, gradient) if wanted[3] else None,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


for _forward, _backward in (
    (SPREAD_TOKENS, _spread_backward),
    (SUM_CHOICES, _sum_backward),
    (GROUPED_MM, _product_backward),
):
    torch.library.register_autograd(_forward, _backward, setup_context=_save, lib=_LIBRARY)


def run_experts(
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    up: tuple[Tensor, Tensor | None],
    activation: Callable[[Tensor], Tensor],
    down: tuple[Tensor, Tensor | None],
) -> Tensor:
    """Returns each token's weighted sum of its chosen experts' MLPs. `up` and `down` each have the
    matrices, as (experts, inputs, outputs), and the biases."""
    kind, dtype = x.device.type, up[0].dtype
    if torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    experts, bias = up[0].shape[0], None if up[1] is None else up[1].to(dtype)
    order, places, counts = SORT_CHOICES(choices, experts)
    rows = SPREAD_TOKENS(x.to(dtype), order, places, None)
    inner = activation(GROUPED_MM(counts, bias, rows, up[0].to(dtype)))
    rows = GROUPED_MM(counts, None, inner.to(dtype), down[0].to(dtype))
    out = SUM_CHOICES(rows, order, places, weights)
    if down[1] is not None:  # added by token, so that under TP the rows can stay partial sums
        dense = weights.new_zeros(x.shape[0], experts).scatter_add(1, choices, weights)
        out = out + dense.to(dtype) @ down[1].to(dtype)
    return out.to(x.dtype)
