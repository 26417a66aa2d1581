"""The collectives among the ranks that divide a sequence, as operators with gradients.

Every such rank differentiates the whole loss, and the weights' gradients are averaged over them. So
a rank's gradient of a value that all have is right only on average, and that of a value which it
alone has is `ranks` times too large. Any backward that is linear keeps both properties.
"""

from typing import Any

import torch

Tensor = torch.Tensor

_LIBRARY = torch.library.Library("optimus_fx", "FRAGMENT")
_LIBRARY.define("gather_ranks(Tensor own, int ranks) -> Tensor")
_LIBRARY.define("scatter_ranks(Tensor stacked) -> Tensor")
_LIBRARY.define("with_mean_gradient(Tensor whole, int ranks) -> Tensor")
# Stacks the ranks' tensors.
GATHER_RANKS = torch.ops.optimus_fx.gather_ranks.default
# Gives the i-th rank the sum of `stacked[i]`.
SCATTER_RANKS = torch.ops.optimus_fx.scatter_ranks.default
# Changes nothing, but gives every rank the true gradient, for a backward that may not be linear.
WITH_MEAN_GRADIENT = torch.ops.optimus_fx.with_mean_gradient.default


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, ranks: int) -> Tensor:
        context.ranks = ranks
        return whole.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return GATHER_RANKS(gradient, context.ranks).mean(0), None


def _with_mean_gradient(whole: Tensor, ranks: int) -> Tensor:
    return _MeanGradient.apply(whole, ranks)


def _stacked(own: Tensor, ranks: int) -> Tensor:
    return own.new_empty(ranks, *own.shape)


torch.library.register_fake(GATHER_RANKS, _stacked, lib=_LIBRARY)
torch.library.register_fake(SCATTER_RANKS, lambda x: x.new_empty(x.shape[1:]), lib=_LIBRARY)
torch.library.register_autograd(GATHER_RANKS, lambda _, x: (SCATTER_RANKS(x), None), lib=_LIBRARY)
_LIBRARY.impl("with_mean_gradient", _with_mean_gradient, "CompositeImplicitAutograd")
