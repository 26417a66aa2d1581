"""Tensors that follow from weights. In a host pass they have a shape and no values, and each
operator on one leaves a line in the record."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from optimus_fx.capture.record import Context, Line, Provenance, Ref
from optimus_fx.capture.shapes import on_meta
from optimus_fx.errors import CaptureError
from optimus_fx.ir.graphs import aten
from optimus_fx.torch_private import (
    NO_TORCH_FUNCTION,
    is_mutating,
    named_arguments,
    without_dispatch,
    without_storage,
    written_arguments,
)

Tensor = torch.Tensor
STATE_ADVICE = (
    "State that a forward pass updates cannot be kept exact across microbatches and ranks. "
    "Put that module in eval mode, or make the update outside forward."
)
_META = torch.device("meta")
_MASKS = torch.bool, torch.uint8
_DETACHING = frozenset((aten.detach.default, aten.detach_.default))
current = threading.local()  # has a `recorder` during a host pass


class Refusal(CaptureError):
    """No way of running the module would be exact. The message follows the module's name."""


class NeedsValues(CaptureError):
    """The code reads what a host pass does not compute, so it can only run as an opaque module."""

    def __init__(self, tensor: Any = None) -> None:
        self.has_weights = getattr(tensor, "has_weights", False)
        super().__init__(
            "its control flow, a shape or a library outside torch depends on a tensor computed "
            "from weights"
        )


class Memory:
    """The storage that views of one tensor share. `state` names it if it is a weight or buffer, and
    `first` is the number of the result that allocated it, if any."""

    __slots__ = "first", "is_written", "state", "trains"

    def __init__(self, trains: bool, state: str = "", first: int = -1) -> None:
        self.first = first
        self.trains, self.state, self.is_written = trains, state, False


class Deferred(Tensor):
    """A tensor with only a shape. If it stands in for a host tensor, `host` has the values."""

    ref: Ref
    meta: Tensor
    memory: Memory
    trains: bool
    has_weights = True  # whether it depends on a weight
    host: Tensor | None
    recorder: "Recorder | None"  # none for a weight, which serves every pass
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (recorder := getattr(current, "recorder", None)) is None:
            raise CaptureError(
                "This tensor was kept from the forward of a compiled model, where what follows "
                "from weights has a shape but no values."
            )
        return recorder.dispatch(op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a {self.meta.dtype} tensor of shape {tuple(self.meta.shape)}, computed later>"


def defer(ref: Ref, meta: Tensor, device: torch.device, memory: Memory, trains: bool) -> Deferred:
    tensor: Deferred = without_storage(Deferred, meta, device, trains)
    tensor.ref, tensor.meta, tensor.memory, tensor.trains = ref, meta, memory, trains
    tensor.host = tensor.recorder = None
    return tensor


def trains(tensor: Deferred) -> bool:
    """Whether a gradient flows through the tensor, perhaps due to a write to one of its views."""
    return tensor.trains or tensor.memory.trains


class Recorder:
    """Collects the lines of one host pass. `stand_in` turns any tensor into a deferred one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lines: list[Line] = []
        self.values: list[Deferred] = []
        self.inputs: list[tuple[Tensor, Provenance]] = []
        self.context = Context("", 0, False, None)
        self.has_zero_count = False  # a guard such as `max(count, 1)` may hide the zero
        self.counts_read: list[float] = []  # counts that became Python numbers
        self.last_branch = -1  # `len(values)` when `forward` last branched on the batch
        self.stand_in: Callable[[Tensor], Deferred] = self.input

    def input(self, tensor: Tensor, provenance: Provenance = Provenance()) -> Deferred:  # noqa: B008
        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)
        deferred = defer(Ref("input", len(self.inputs)), meta, self.device, Memory(False), False)
        deferred.host, deferred.recorder, deferred.has_weights = tensor, self, False
        self.inputs.append((tensor, provenance))
        return deferred

    def result(self, meta: Tensor, needs_gradient: bool, memory: Memory | None = None) -> Deferred:
        needs_gradient &= meta.is_floating_point() or meta.is_complex()
        ref = Ref("value", len(self.values))
        memory = memory or Memory(False, first=ref.key)
        deferred = defer(ref, meta, self.device, memory, needs_gradient)
        deferred.recorder = self
        self.values.append(deferred)
        return deferred

    def close(self) -> None:
        """Breaks the cycles with its tensors, which only the garbage collector would free."""
        self.lines, self.values, self.inputs = [], [], []
        del self.stand_in

    def check_owner(self, tensor: Deferred) -> None:
        if tensor.recorder is not self and tensor.recorder is not None:
            raise Refusal(earlier_call(tensor.meta))

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Infers the shapes of `op`'s results, adds its line, and returns deferred tensors."""
        if op in _SPECIAL and (result := _SPECIAL[op](self, op, args, kwargs)) is not None:
            return result
        given: list[Deferred] = []

        def split(arg: Any) -> tuple[Any, Any]:
            """Returns the argument in two forms: for the line, and for the meta kernel."""
            if isinstance(arg, Tensor):
                tensor = arg if type(arg) is Deferred else self.stand_in(arg)
                self.check_owner(tensor)
                given.append(tensor)
                return tensor.ref, tensor.meta
            if isinstance(arg, list | tuple):
                pairs = list(map(split, arg))
                return [ref for ref, _ in pairs], [meta for _, meta in pairs]
            if isinstance(arg, torch.Generator):
                raise Refusal("it draws from its own torch.Generator. Use the default one.")
            return (_META, _META) if isinstance(arg, torch.device) else (arg, arg)

        refs, metas = split(args)
        named_refs, named_metas = (
            dict(zip(kwargs, half, strict=True)) for half in split([*kwargs.values()])
        )
        op = aten.reshape.default if op is aten.view.default else op  # strides may differ later
        needs_gradient = (
            self.context.has_gradient and op not in _DETACHING and any(map(trains, given))
        )
        if is_mutating(op):
            self._write(written_arguments(op, args, kwargs), needs_gradient)
        try:
            output = on_meta(op, metas, named_metas)
        except Exception:
            return self._on_host(op, args, kwargs, given)
        if not isinstance(output, Tensor | list | tuple):
            return output
        results, numbers = [], []
        for meta in [output] if isinstance(output, Tensor) else output:
            same = next((arg for arg in given if arg.meta is meta), None)
            if not isinstance(meta, Tensor):  # CUDA's attention kernels return lengths too
                same = meta
            if same is None and meta is not None:
                storage = meta.untyped_storage()
                base = next((arg for arg in given if arg.meta.untyped_storage() is storage), None)
                results.append(
                    self.result(meta, needs_gradient, None if base is None else base.memory)
                )
            else:
                results.append(same)  # type: ignore[arg-type]
            numbers.append(None if same is not None or meta is None else results[-1].ref.key)
        has_weights = any(arg.has_weights for arg in given)
        for result in results:
            if type(result) is Deferred:
                result.has_weights = has_weights
        if is_mutating(op) or any(number is not None for number in numbers):
            self.lines.append(Line(op, refs, named_refs, tuple(numbers), self.context))
        if torch.Tag.inplace_view in op.tags:
            with without_dispatch():
                aten.as_strided_(given[0], given[0].meta.shape, given[0].meta.stride())
            given[0].trains &= op not in _DETACHING
        return results[0] if isinstance(output, Tensor) else type(output)(results)

    def _write(self, tensors: list[Any], needs_gradient: bool) -> None:
        for tensor in tensors:
            if type(tensor) is Deferred and tensor.memory.state:
                raise Refusal(f"it changes {tensor.memory.state} in place. {STATE_ADVICE}")
            if type(tensor) is not Deferred or tensor.host is not None:
                raise NeedsValues
            tensor.memory.is_written = True
            tensor.memory.trains |= needs_gradient

    def _on_host(self, op: Any, args: Any, kwargs: Any, given: list[Deferred]) -> Any:
        """Handles a meta kernel's error: computes on the host if possible, or else raises."""
        if all(tensor.host is not None for tensor in given):
            result = op(*map(_values, args), **{key: _values(arg) for key, arg in kwargs.items()})
            return self.input(result) if isinstance(result, Tensor) else result
        if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags) or (
            op in (aten.item.default, aten.is_nonzero.default)
        ):
            raise NeedsValues from None
        raise

    def derived(self, tensor: Tensor, source: Any) -> Deferred:
        """Adds `tensor` as an input that follows from the same batch fields as `source`."""
        source = source if type(source) is Deferred else self.stand_in(source)
        fields = self.inputs[source.ref.key][1].fields if source.ref.kind == "input" else ()
        return self.input(tensor, Provenance(fields))


def earlier_call(tensor: Tensor) -> str:
    return (
        f"it reads a tensor of shape {tuple(tensor.shape)} that an earlier call computed from its "
        "batch or weights, and a compiled step carries no such state. Compute it in each call, or "
        "keep it in the training loop."
    )


def _values(arg: Any) -> Any:
    """Returns the host values of an argument, or None for a tensor that has none."""
    if isinstance(arg, list | tuple):
        return list(map(_values, arg))
    return arg.host if type(arg) is Deferred else arg


def _index(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> Any:
    """Replaces boolean masks with positions, so that the number selected becomes a size."""
    tensor, indices, *rest = args
    if not any(index is not None and index.dtype in _MASKS for index in indices):
        return None
    positions: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            positions.append(index)
            continue
        if (mask := _values(index)) is None:
            raise NeedsValues
        if mask.shape != tensor.shape[len(positions) : len(positions) + mask.dim()]:
            raise Refusal(f"a mask of shape {tuple(mask.shape)} indexes {tuple(tensor.shape)}.")
        positions += [recorder.derived(column, index) for column in mask.nonzero().unbind(1)]
    return recorder.dispatch(op, (tensor, positions, *rest), kwargs)


def _masked_select(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> Any:
    tensor, mask = args
    if _values(mask) is None:
        raise NeedsValues
    sizes = torch.broadcast_shapes(tensor.shape, mask.shape)
    whole = recorder.dispatch(aten.expand.default, (tensor, sizes), {})
    mask = recorder.derived(_values(mask).expand(sizes), mask)
    return recorder.dispatch(aten.index.Tensor, (whole, [mask]), {})


def _masked_scatter(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> Any:
    """Records an `index_put`, of whole rows if the mask allows, as for image features."""
    tensor, given, source = args
    if (mask := _values(given)) is None:
        raise NeedsValues
    mask, row = mask.expand(tensor.shape), []
    if mask.dim() > 1 and source.numel() % mask.shape[-1] == 0:
        first = mask[..., 0]
        if not mask.stride(-1) or torch.equal(mask.any(-1), mask.all(-1)):
            mask, row = first, [mask.shape[-1]]
    rows, count = recorder.dispatch(aten.reshape.default, (source, [-1, *row]), {}), int(mask.sum())
    if count > len(rows.meta):
        raise Refusal("masked_scatter has more places to fill than values.")
    if count < len(rows.meta):
        rows = recorder.dispatch(aten.slice.Tensor, (rows, 0, 0, count), {})
    put = aten.index_put_.default if is_mutating(op) else aten.index_put.default
    return recorder.dispatch(put, (tensor, [recorder.derived(mask, given)], rows), {})


def _repeat_interleave(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> Any:
    tensor, given, dim, _ = named_arguments(op, args, kwargs).values()
    if (repeats := _values(given)) is None:
        raise NeedsValues
    if dim is None:
        tensor, dim = recorder.dispatch(aten.reshape.default, (tensor, [-1]), {}), 0
    index = torch.arange(tensor.shape[dim]).repeat_interleave(repeats)
    return recorder.dispatch(
        aten.index_select.default, (tensor, dim, recorder.derived(index, given)), {}
    )


def _tensor_split(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> Any:
    if (places := _values(args[1])) is None:
        raise NeedsValues
    split = aten.tensor_split.indices if places.dim() else aten.tensor_split.sections
    return recorder.dispatch(split, (args[0], places.tolist(), *args[2:]), kwargs)


def _check_indices(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> None:
    """Checks ids and labels now. In mid-step a bad one is a device assert, fatal on CUDA."""
    table, indices = args[0], _values(args[1])
    if indices is None or indices.is_floating_point():
        return
    called, count = "an index of the embedding", table.shape[0]
    if op is not aten.embedding.default:
        called, count = "a label", table.shape[min(1, table.dim() - 1)]
    if indices.numel() and not 0 <= indices.min() <= indices.max() < count:
        ignored = named_arguments(op, args, kwargs).get("ignore_index")
        outside = indices[(indices < 0) | (indices >= count)]
        if ignored is None or (outside != ignored).any():
            raise Refusal(f"{called} is not from 0 to {count - 1}.")


def _needs_values(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> None:
    """PyTorch cannot trace `ctc_loss`, even with its lengths as lists."""
    raise NeedsValues


def _check_statistics(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> None:
    given = named_arguments(op, args, kwargs)
    if given.get("training", given.get("use_input_stats")) and given["running_mean"] is not None:
        raise Refusal(f"it updates batch statistics. {STATE_ADVICE}")


# A handler that returns None has only checked the call.
_SPECIAL: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.index.Tensor, aten.index_put.default, aten.index_put_.default), _index),
    aten.ctc_loss.IntList: _needs_values,
    aten.masked_select.default: _masked_select,
    **dict.fromkeys((aten.masked_scatter.default, aten.masked_scatter_.default), _masked_scatter),
    aten.repeat_interleave.self_Tensor: _repeat_interleave,
    aten.tensor_split.tensor_indices_or_sections: _tensor_split,
    **dict.fromkeys(
        (aten.embedding.default, aten.cross_entropy_loss.default, aten.nll_loss_nd.default),
        _check_indices,
    ),
    **dict.fromkeys((aten.batch_norm.default, aten.instance_norm.default), _check_statistics),
}
