"""Lets a traced model read tensor values, as long as they follow from the batch alone.

Tracing runs on fake tensors. Each one that does not depend on weights or randomness has a real
*shadow*, which answers `.item()`, `bool()` or boolean indexing. Every answer leaves a *guard*: a
traced boolean that says whether another batch would have got the same answer.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakTensorKeyDictionary

from optimus_fx.capture.origins import OriginTracker, label_new_nodes
from optimus_fx.errors import CaptureError
from optimus_fx.graphs import aten, is_random
from optimus_fx.torch_private import (
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    hint_of,
    named_arguments,
    outside_tracing,
    tree_leaves,
    tree_map,
    tree_map_only,
    written_arguments,
)

Tensor = torch.Tensor

# These read only their input's shape and type, so their result has a shadow whatever the input.
_FILL_OF_FACTORY = {
    aten.zeros_like.default: 0,
    aten.ones_like.default: 1,
    aten.new_zeros.default: 0,
    aten.new_ones.default: 1,
    aten.full_like.default: None,
    aten.new_full.default: None,
}
# How a draw from [0, 1) compares with 0 or less, as in LayerDrop that is switched off.
_AGAINST_ZERO = {
    aten.lt.Scalar: False,
    aten.le.Scalar: False,
    aten.gt.Scalar: True,
    aten.ge.Scalar: True,
}
# The names of a table and of its indices, the dimension that they index, and what they are.
_INDEXING = {
    aten.embedding.default: ("weight", "indices", 0, "an index of the embedding"),
    aten.nll_loss_forward.default: ("self", "target", -1, "a label"),
}
_STATE_ADVICE = (
    "State that a forward pass updates cannot be kept exact across microbatches and ranks. "
    "Put that module in eval mode, or make the update outside forward."
)
_TABLE = "optimus_table"  # an attribute of fake tensors


def cached_table(fake: Tensor) -> Tensor | None:
    """The value of a tensor that outlived its trace, if neither batch nor weights went into it."""
    return getattr(fake, _TABLE, None)


class ShadowMode(TorchDispatchMode):
    def __init__(self, origins: OriginTracker, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.guards: list[Tensor] = []
        self.router = ""  # the latest module to choose among a few options by its weights
        self._origins = origins
        self._state_names = {_storage(tensor): name for name, tensor in state.items()}
        self._shadows = WeakTensorKeyDictionary()
        self._overwritten: set[StorageWeakRef] = set()
        self._from_batch: set[StorageWeakRef] = set()
        self._uniform: set[StorageWeakRef] = set()
        self._readers: dict[OpOverload, Callable[..., Any]] = {
            aten._local_scalar_dense.default: self._item,
            aten._assert_async.default: self._check,
            aten._assert_async.msg: self._check,
            aten.nonzero.default: self._nonzero,
            aten.index.Tensor: self._index,
            aten.masked_select.default: self._masked_select,
            aten.masked_scatter.default: self._masked_scatter,
            aten.repeat_interleave.Tensor: self._repeat_interleave,
        }

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        varying = self._from_batch | self._overwritten
        for tensor, shadow in self._shadows.items():
            if isinstance(tensor, FakeTensor) and _storage(tensor) not in varying:
                setattr(tensor, _TABLE, shadow)

    def remember(self, tensor: Tensor, real: Tensor, is_batch: bool = False) -> None:
        self._from_batch.update([_storage(tensor)] if is_batch else [])
        if not real.is_meta:
            with outside_tracing():
                self._shadows[tensor] = real.detach().to("cpu", copy=True)

    def shadow(self, tensor: Tensor) -> Tensor | None:
        real = cached_table(tensor) if isinstance(tensor, FakeTensor) else tensor
        if real is not None and tensor not in self._shadows:
            self.remember(tensor, real)
        return None if _storage(tensor) in self._overwritten else self._shadows.get(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or get_proxy_mode() is None:
            return op(*args, **kwargs)
        self._refuse_side_effects(op, args, kwargs)
        if op in _INDEXING and not self._origins.in_backward:
            self._check_indices(named_arguments(op, args, kwargs), *_INDEXING[op])
        self._uniform.difference_update(map(_storage, written_arguments(op, args, kwargs)))
        if op in _AGAINST_ZERO and _storage(args[0]) in self._uniform and args[1] <= 0:
            options = {"dtype": torch.bool, "device": args[0].device}
            output = self._run(aten.full.default, args[0].shape, _AGAINST_ZERO[op], **options)
        elif op in self._readers:
            output = self._readers[op](*args, **kwargs)
        elif op in _FILL_OF_FACTORY:
            output = self._factory(op, named_arguments(op, args, kwargs))
        elif {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
            output = self._fold(op, args, kwargs)
        else:
            output = self._run(op, *args, **kwargs)
        if op is aten.rand.default or (op is aten.uniform_.default and len(args) == 1):
            self._uniform.update([_storage(output)] * _is_one_number(output))
        inputs = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
        has_gradient = any(getattr(item, "requires_grad", False) for item in inputs)
        label_new_nodes(self._origins.current(has_gradient and op is not aten.detach.default))
        return output

    def _run(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Trace one operation, and run it on the shadows if all its inputs have one."""
        output = op(*args, **kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if is_random(op, args, kwargs) or any(self.shadow(tensor) is None for tensor in inputs):
            self._overwritten.update(map(_storage, written_arguments(op, args, kwargs)))
            self.router = self._origins.location if op is aten.topk.default else self.router
            return output
        real = self._on_shadows(op, args, kwargs)
        reads_batch = not self._from_batch.isdisjoint(map(_storage, inputs))
        for tensor, shadow in zip(tree_leaves(output), tree_leaves(real), strict=True):
            if isinstance(tensor, Tensor):
                self._shadows[tensor] = shadow
                self._from_batch.update([_storage(tensor)] if reads_batch else [])
        return output

    def _on_shadows(self, op: Any, args: Any, kwargs: Any) -> Any:
        def to_real(item: Any) -> Any:
            if isinstance(item, torch.device):
                return torch.device("cpu")
            if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
                return hint_of(item)
            return self._require(item) if isinstance(item, Tensor) else item

        args, kwargs = tree_map(to_real, (args, kwargs))
        with outside_tracing():
            return op(*args, **kwargs)

    def _require(self, tensor: Tensor) -> Tensor:
        shadow = self.shadow(tensor)
        if shadow is None:
            raise CaptureError(
                f"Cannot trace {self._origins.location}: its control flow or a shape depends on "
                "a tensor computed from weights or random numbers. Use torch.where or a mask in "
                "place of .item(), `if tensor` or boolean indexing. Values that follow from the "
                "batch alone may be read."
            )
        return shadow

    def _refuse_side_effects(self, op: Any, args: Any, kwargs: Any) -> None:
        where = self._origins.location
        for tensor in written_arguments(op, args, kwargs):
            name = self._state_names.get(_storage(tensor))
            if name is not None or not isinstance(tensor, FakeTensor):
                raise CaptureError(
                    f"Cannot trace {where}: it changes {name or 'a stored tensor'} in place. "
                    + _STATE_ADVICE
                )
        if "batch_norm" in op.name() and not self._origins.in_backward:
            named = named_arguments(op, args, kwargs)
            if named.get("training", True) and named.get("running_mean") is not None:
                raise CaptureError(
                    f"Cannot trace {where}: it updates batch statistics. {_STATE_ADVICE}"
                )
        if is_random(op, args, kwargs) and kwargs.get("generator") is not None:
            raise CaptureError(
                f"Cannot trace {where}: it draws from its own torch.Generator. Use the default one."
            )
        if is_random(op, args, kwargs) and self._origins.in_backward:
            raise CaptureError(
                f"Cannot trace {where}: it draws random numbers in the backward pass, as dropout "
                "under activation checkpointing does. Turn off one of the two."
            )

    def _factory(self, op: OpOverload, named: dict[str, Any]) -> Tensor:
        like = named["self"]
        fill = named.get("fill_value", _FILL_OF_FACTORY[op])
        options = {"dtype": named["dtype"] or like.dtype, "device": named["device"] or like.device}
        return self._run(aten.full.default, list(named.get("size", like.shape)), fill, **options)

    def _item(self, tensor: Tensor) -> Any:
        answer = self._on_shadows(Tensor.item, (tensor,), {})
        self.guards.append(aten.eq.Scalar(tensor, answer))
        return answer

    def _check(self, condition: Tensor, message: str = "an assertion failed") -> None:
        if self.shadow(condition) is not None and not self._item(condition):
            raise ValueError(message)

    def _check_indices(
        self, named: dict[str, Any], table: str, name: str, dim: int, called: str
    ) -> None:
        """In mid-step, one that is out of range would be a device assert, fatal on CUDA."""
        indices, count = named[name], named[table].shape[dim]
        if self.shadow(indices) is None:
            return
        if "ignore_index" in named:
            is_ignored = self._run(aten.eq.Scalar, indices, named["ignore_index"])
            indices = self._run(aten.masked_fill.Scalar, indices, is_ignored, 0)
        clamped = self._run(aten.clamp.default, indices, 0, count - 1)
        fits = self._run(aten.all.default, self._run(aten.eq.Tensor, indices, clamped))
        self._check(fits, f"{called} is not from 0 to {count - 1}")

    def _nonzero(self, mask: Tensor) -> Tensor:
        count = self._item(self._run(aten.count_nonzero.default, mask))
        return self._run(aten.nonzero_static.default, mask, size=count)

    def _index(self, tensor: Tensor, indices: list[Tensor | None]) -> Tensor:
        positions: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                positions += self._run(aten.unbind.int, self._nonzero(index), 1)
            else:
                positions.append(index)
        return self._run(aten.index.Tensor, tensor, positions)

    def _masked_select(self, tensor: Tensor, mask: Tensor) -> Tensor:
        sizes = torch.broadcast_shapes(tensor.shape, mask.shape)
        tensor, mask = (self._run(aten.expand.default, item, sizes) for item in (tensor, mask))
        return self._index(tensor, [mask])

    def _masked_scatter(self, tensor: Tensor, mask: Tensor, values: Tensor) -> Tensor:
        """Too few values would otherwise fail in mid-step, on one stage alone."""
        if self.shadow(mask) is not None and mask.numel():
            room = values.numel() // max(tensor.numel() // mask.numel(), 1)
            fits = self._run(aten.le.Scalar, self._run(aten.count_nonzero.default, mask), room)
            self._check(fits, "masked_scatter has more places to fill than values")
        return self._run(aten.masked_scatter.default, tensor, mask, values)

    def _repeat_interleave(self, repeats: Tensor, output_size: int | None = None) -> Tensor:
        if output_size is None:
            output_size = self._item(self._run(aten.sum.default, repeats))
        return self._run(aten.repeat_interleave.Tensor, repeats, output_size=output_size)

    def _fold(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Any other reader becomes a constant, which holds while its inputs stay the same."""
        real = self._on_shadows(op, args, kwargs)
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor):
                device = tensor.device
                same = aten.eq.Tensor(tensor, self._constant(self._require(tensor), device))
                self.guards.append(aten.all.default(same))
        return tree_map_only(Tensor, lambda tensor: self._constant(tensor, device), real)

    def _constant(self, real: Tensor, device: torch.device) -> Tensor:
        with outside_tracing():
            real = real.clone()
        lifted = self._run(aten.lift_fresh_copy.default, real)
        return self._run(aten._to_copy.default, lifted, device=device)


def _is_one_number(tensor: Tensor) -> bool:
    return bool(tensor.untyped_storage().nbytes() == tensor.element_size())


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
