"""Intercepts each torch call of a host pass. A call that needs no weight runs for real, on the CPU.
Any other is recorded, and its host tensors become inputs of the record."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from optimus_fx.capture import masks, overrides
from optimus_fx.capture.batch import Microbatch
from optimus_fx.capture.deferred import (
    STATE_ADVICE,
    Deferred,
    NeedsValues,
    Recorder,
    Refusal,
    earlier_call,
)
from optimus_fx.capture.record import Context, Provenance, Role
from optimus_fx.capture.weights import ModelTensors
from optimus_fx.torch_private import DisableTorchFunction

Tensor = torch.Tensor
Call = tuple[Any, Any, Any]  # a function, and its positional and keyword arguments
_CPU = torch.device("cpu")
_TAG = "optimus_tag"  # an attribute of a storage
_VIEW, _STEP = "optimus_view", "optimus_step"  # attributes of a tensor: how it was made
_NO_TENSORS = frozenset((int, float, bool, slice, type(None), torch.dtype, torch.device))
_NOTHING: frozenset[str] = frozenset()
# These functions' results hold the same token ids as an input.
_CARRIERS = {
    *("clone", "contiguous", "to", "long", "int", "type", "cat", "concat", "stack", "pad", "roll"),
    *("where", "masked_fill", "masked_fill_", "clamp", "clamp_", "clamp_min", "mul", "__mul__"),
    *("copy_", "__getitem__", "__setitem__", "reshape", "flatten", "repeat"),
}
# The record keeps the steps from a count to these operators, so that it can be pooled.
_ARITHMETIC = {
    *("add", "add_", "__add__", "__iadd__", "__radd__", "sub", "__sub__", "__isub__", "__rsub__"),
    *("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__rtruediv__"),
    *("__rdiv__", "mul", "mul_", "multiply", "__mul__", "__imul__", "__rmul__"),
}
_OF_COUNTS = _ARITHMETIC | {
    *("pow", "__pow__", "sqrt"),
    *("clamp", "clamp_min", "clip", "maximum", "max", "reciprocal", "float", "double", "to"),
    *("type_as", "type", "long", "clone"),
}
_METADATA = frozenset(("size", "dim", "numel", "__len__", "is_floating_point", "is_contiguous"))
_READS = frozenset(("item", "tolist", "__int__", "__float__", "__index__"))
_NEED_VALUES = _READS | {
    *("__bool__", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"),
    *("grad", "backward"),
}
_WRITES = {
    *("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__imod__"),
    *("__ifloordiv__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__ilshift__", "__irshift__"),
}
_OF_FIRST_SHAPE = {
    *("zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"),
}
_OF_SECOND_SHAPE = frozenset(("expand_as", "view_as", "reshape_as", "type_as", "to"))


class _Tag(NamedTuple):
    """The provenance of a host tensor, kept on its storage so that views share it."""

    owner: object  # the pass that made it
    fields: frozenset[str] = _NOTHING
    carries: frozenset[str] = _NOTHING
    role: Role = ""


class HostMode(TorchFunctionMode):
    """`where` returns the running module's path and checkpoint. `hook` registers a tensor hook."""

    def __init__(
        self,
        recorder: Recorder,
        model: ModelTensors,
        where: Callable[[], tuple[str, int]],
        hook: Callable[[Deferred, Any], Any],
        computes_tables: bool,
    ) -> None:
        super().__init__()
        self.has_deferred_tables = False
        self._tables = frozenset() if computes_tables else model.tables
        self._recorder, self._model, self._where, self._hook = recorder, model, where, hook
        self._is_paused = False
        self._identity = object()
        self._inputs: dict[int, tuple[Tensor, Deferred]] = {}
        self._forms: dict[int, tuple[Tensor, masks.Form | None, Tensor]] = {}
        # The storages that deferred values were written into, each with its tensor and stand-in.
        self._taken_over: dict[Any, tuple[Tensor, Deferred]] = {}
        self._batch: dict[Any, list[Tensor]] = {}
        self._tagged: Collection[Any] = ()
        self._backups: list[tuple[Tensor, Tensor]] = []
        recorder.stand_in = self.stand_in

    def arguments(self, microbatch: Microbatch) -> dict[str, Any]:
        """Returns `forward`'s arguments, tagged by field. `restore_batch` undoes any writes."""
        tensors = {}
        tags: dict[Any, frozenset[str]] = {}
        for name, given in microbatch.tensors.items():
            tensor = tensors[name] = self._model.on_host(given, is_batch=True).detach()
            storage = tensor.untyped_storage()
            tags[storage] = tags.get(storage, _NOTHING) | {name}
            self._batch.setdefault(storage, []).append(tensor)
            role: Role = "" if tensor.dim() else "given"
            setattr(storage, _TAG, _Tag(self._identity, tags[storage], tags[storage], role))
        self._tagged = list(tags)
        return microbatch.arguments(tensors)

    def restore_batch(self) -> None:
        for tensor, backup in self._backups:
            self._detach_inputs(tensor.untyped_storage())
            tensor.copy_(backup)
        for storage in self._tagged:  # the caller owns these, and may reuse them
            delattr(storage, _TAG)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def note_context(self) -> Context:
        kind = self._recorder.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._recorder.context = Context(*self._where(), torch.is_grad_enabled(), autocast)
        return self._recorder.context

    def is_deferred(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor:
            if type(tensor) is Deferred or isinstance(tensor, nn.Parameter):
                return True
        elif id(tensor) in self._tables:
            self.has_deferred_tables = True
            return True
        return bool(self._taken_over) and _storage(tensor) in self._taken_over

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if self._is_paused or (name in _METADATA and id(args[0]) not in self._model.parameters):
            return func(*args, **kwargs)
        if name == "__get__" and func.__self__.__name__ not in ("data", "T", "mT"):
            return func(
                self.stand_in(args[0]) if id(args[0]) in self._model.parameters else args[0]
            )
        if overrides.holds_tensors(func, args) and any(map(self.is_deferred, args[0])):
            with self:
                return overrides.stacked(args[0], kwargs)
        tensors = _tensors_in(kwargs, _tensors_in(args, [])) if kwargs else _tensors_in(args, [])
        deferred = list(map(self.is_deferred, tensors))
        if any(deferred):
            if name in _OF_FIRST_SHAPE and deferred == [True]:
                args, tensors = (self._of_its_shape(args[0]), *args[1:]), []
            elif name in _OF_SECOND_SHAPE and deferred == [False, True] and len(args) > 1:
                args, tensors = (args[0], self._of_its_shape(args[1]), *args[2:]), tensors[:1]
            else:
                return self._record(func, args, kwargs)
        return self._compute(func, args, kwargs, tensors)

    def _of_its_shape(self, tensor: Tensor) -> Tensor:
        meta = self.stand_in(tensor).meta
        return torch.empty((), dtype=meta.dtype).expand(meta.shape)

    def _compute(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Runs a call that needs no weight on the CPU, and tags its results' provenance."""
        name = func.__name__
        if self._recorder.device != _CPU or not all(tensor.is_cpu for tensor in tensors):
            if name == "cuda":
                return self._model.on_host(args[0])
            if (written := _written(name, args, kwargs)) is not None:
                self._check_is_new(written)
            args, kwargs = _mapped((args, kwargs), self._model.on_host, _CPU)
            args = [_CPU if name == "to" and isinstance(arg, str) else arg for arg in args]
            kwargs.update({"device": _CPU} if "device" in kwargs else {})
            tensors = _tensors_in((args, kwargs), [])
        if kwargs.get("generator") is not None:
            raise Refusal("it draws from its own torch.Generator. Use the default one.")
        if (written := _written(name, args, kwargs)) is not None:
            self._before_write(written)
        tags = [self._tag(tensor) for tensor in tensors]
        result = func(*args, **kwargs)
        if name in _READS and tags and tags[0].role == "count":
            self._recorder.counts_read.append(result)
        if name == "__bool__" and tags[0].fields:
            self._recorder.last_branch = len(self._recorder.values)
        results = [written] if written is not None else _tensors_in(result, [])
        if results:
            self._note_results((func, args, kwargs), tensors, tags, results, written is not None)
        return result

    def _note_results(
        self,
        call: Call,
        given: list[Tensor],
        tags: list[_Tag],
        results: list[Tensor],
        is_write: bool,
    ) -> None:
        name, first = call[0].__name__, _storage(given[0]) if given else None
        fields = _NOTHING.union(*(tag.fields for tag in tags))
        carries = _NOTHING.union(*(tag.carries for tag in tags)) if name in _CARRIERS else _NOTHING
        for index, tensor in enumerate(results):
            if (storage := _storage(tensor)) is None:
                continue
            if not is_write and any(tensor is arg for arg in given):
                continue
            if storage is first and not is_write:
                setattr(tensor, _VIEW, (call, index))
                continue
            is_ids = not tensor.is_floating_point() and tensor.dtype != torch.bool
            tag = _Tag(self._identity, fields, carries if is_ids else _NOTHING)
            is_number = not tensor.dim() and bool(fields) and not is_write
            has_count = any(source.role == "count" for source in tags) or any(
                hasattr(arg, _STEP) for arg in given
            )
            if is_number and all(source.role == "given" or not source.fields for source in tags):
                tag = tag._replace(role="given")
            elif is_number and name in ("sum", "count_nonzero"):
                tag = tag._replace(role="count")
                self._recorder.has_zero_count |= not tensor
            elif is_number and name == "mean" and given[0].numel():
                self._note_mean(tensor, given[0], tag)
            elif has_count and name in _OF_COUNTS and not is_write:
                setattr(tensor, _STEP, (call, [*tags, tag]))
            setattr(storage, _TAG, tag)

    def _note_mean(self, mean: Tensor, values: Tensor, tag: _Tag) -> None:
        """Notes a mean as one count divided by another, so that both can be pooled."""
        counts = values.sum(), mean.new_tensor(values.numel())
        count_tag = tag._replace(role="count")
        for count in counts:
            setattr(count.untyped_storage(), _TAG, count_tag)
        setattr(mean, _STEP, ((torch.div, counts, {}), [count_tag, count_tag, tag]))

    def _tag(self, tensor: Tensor) -> _Tag:
        tag = getattr(_storage(tensor), _TAG, None) or _Tag(None)
        if tag.fields and tag.owner is not self._identity:
            raise Refusal(earlier_call(tensor))
        return tag

    def _check_is_new(self, tensor: Tensor) -> None:
        storage = _storage(tensor)
        # A storage that cannot be resized is numpy's, so no mode saw it being made.
        if (
            storage is not None
            and storage.resizable()
            and self._tag(tensor).owner is not self._identity
        ):
            name = self._model.name_of(tensor) or "a stored tensor"
            raise Refusal(f"it changes {name} in place. {STATE_ADVICE}")

    def _before_write(self, tensor: Tensor) -> None:
        """Copies the record inputs and batch tensors that this write would otherwise change."""
        self._check_is_new(tensor)
        storage = _storage(tensor)
        self._backups += [(field, field.clone()) for field in self._batch.pop(storage, ())]
        self._detach_inputs(storage)

    def _detach_inputs(self, storage: Any) -> None:
        inputs = self._recorder.inputs
        for index, (tensor, provenance) in enumerate(inputs):
            if _storage(tensor) is storage:
                inputs[index] = tensor.clone(), provenance
        for cache in (self._inputs, self._forms):
            for key in [key for key, (tensor, *_) in cache.items() if _storage(tensor) is storage]:
                del cache[key]

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs a call on stand-ins, so that `Recorder.dispatch` records its operators."""
        name = func.__name__
        if name in _NEED_VALUES:
            raise NeedsValues(args[0])
        if func == overrides.SET_DATA:
            raise Refusal(overrides.SET_DATA_ADVICE)
        if name == "register_hook":
            with self:
                return self._hook(self.stand_in(args[0]), *args[1:])
        if name in ("requires_grad_", "retain_grad", "__set__"):
            return args[0] if name == "requires_grad_" else None  # only weights get gradients
        if name in ("__repr__", "__format__"):
            return repr(self.stand_in(args[0]))
        if (named := overrides.mean_of_labels(func, args, kwargs)) is not None:
            with self:
                return overrides.sum_over_count(func, named)
        self.note_context()
        written = _written(name, args, kwargs)
        if written is not None and not self.is_deferred(written):
            self._take_over(written)
        if func is F.scaled_dot_product_attention:
            args, kwargs = (), self._attention(masks.attention_arguments(args, kwargs))
        device = self._recorder.device
        if name in _ARITHMETIC:
            args = _mapped(args, self._from_counts, device)
        if name in ("cpu", "cuda"):
            return args[0]
        args, kwargs = _mapped((args, kwargs), self.stand_in, device)
        args, kwargs = overrides.with_wide_norms(func, args, kwargs)
        return func(*args, **kwargs)

    def with_counts(self, tensor: Tensor) -> Deferred:
        """As `stand_in`, but a host tensor that follows from counts can be pooled."""
        with self.paused():
            self.note_context()
            return self.stand_in(self._from_counts(tensor))

    def _from_counts(self, tensor: Tensor) -> Tensor:
        """Records the steps that made `tensor` from counts, unless an operand has changed."""
        if type(tensor) is not Tensor or not hasattr(tensor, _STEP):
            return tensor
        (func, args, kwargs), tags = getattr(tensor, _STEP)
        now = map(self._tag, [*_tensors_in((args, kwargs), []), tensor])
        if not all(map(operator.is_, now, tags)) or _storage(tensor) in self._taken_over:
            return tensor
        device = self._recorder.device
        args, kwargs = _mapped(
            (args, kwargs), lambda x: self.stand_in(self._from_counts(x)), device
        )
        return func(*args, **kwargs)

    def _attention(self, given: dict[str, Any]) -> dict[str, Any]:
        mask = given["attn_mask"]
        if mask is None or given["is_causal"] or self.is_deferred(mask):
            return given
        form, keys = self.form_of(mask)
        return given if form is None else masks.with_least_mask(given, self.stand_in(keys), form)

    def form_of(self, mask: Tensor) -> tuple[masks.Form | None, Tensor]:
        """Returns the mask's form and its row of keys, or None and the whole mask."""
        if id(mask) not in self._forms:
            keys = cpu_mask = self._model.on_host(mask)
            if (form := masks.find_form(cpu_mask)) is not None:
                keys = masks.keys_of(cpu_mask)
                tag = _Tag(self._identity, self._tag(cpu_mask).fields)
                setattr(keys.untyped_storage(), _TAG, tag)
            self._forms[id(mask)] = mask, form, keys
        return self._forms[id(mask)][1:]

    def _take_over(self, tensor: Tensor) -> None:
        """Makes a host tensor, such as zeros, deferred before deferred values are written in."""
        while hasattr(tensor, _VIEW):
            tensor = _tensors_in(getattr(tensor, _VIEW)[0][1:], [])[0]
        self._check_is_new(tensor)
        self._taken_over[_storage(tensor)] = tensor, self.stand_in(tensor).clone()  # type: ignore[assignment]

    def stand_in(self, tensor: Tensor) -> Deferred:
        """Returns the deferred tensor for `tensor`. A host tensor becomes a record input."""
        if type(tensor) is Deferred:
            return tensor
        with DisableTorchFunction():
            if self._taken_over and _storage(tensor) in self._taken_over:
                return self._view_of_deferred(tensor)
            if (known := self._inputs.get(id(tensor))) is None:
                known = self._inputs[id(tensor)] = tensor, self._new_stand_in(tensor)
            return known[1]

    def _new_stand_in(self, tensor: Tensor) -> Deferred:
        if (state := self._model.stand_in(tensor)) is not None:
            return state
        tag = self._tag(tensor := self._model.on_host(tensor))
        fields, carries = (tuple(sorted(names)) for names in (tag.fields, tag.carries))
        return self._recorder.input(tensor, Provenance(fields, carries, tag.role))

    def _view_of_deferred(self, tensor: Tensor) -> Deferred:
        root, deferred = self._taken_over[_storage(tensor)]
        if tensor is root:
            return deferred
        if not hasattr(tensor, _VIEW):
            raise NeedsValues
        (func, args, kwargs), index = getattr(tensor, _VIEW)
        args, kwargs = _mapped((args, kwargs), self.stand_in, self._recorder.device)
        return self.stand_in(_tensors_in(func(*args, **kwargs), [])[index])


def _storage(tensor: Tensor) -> Any:
    try:
        return Tensor.untyped_storage(tensor)  # a sharded parameter's own method refuses
    except (NotImplementedError, RuntimeError):  # under vmap, or sparse
        return None


def _written(name: str, args: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
    is_write = (name[-1] == "_" and name[-2] != "_") or name in _WRITES or kwargs.get("inplace")
    target = args[0] if is_write and args and name != "requires_grad_" else kwargs.get("out")
    return target if isinstance(target, Tensor) else None


def _tensors_in(arg: Any, tensors: list[Tensor]) -> list[Tensor]:
    if isinstance(arg, Tensor):
        tensors.append(arg)
    elif isinstance(arg, list | tuple | dict):
        for member in arg.values() if isinstance(arg, dict) else arg:
            if type(member) is Tensor or type(member) is Deferred:
                tensors.append(member)
            elif type(member) not in _NO_TENSORS:
                _tensors_in(member, tensors)
    return tensors


def _mapped(arg: Any, change: Callable[[Tensor], Tensor], device: torch.device) -> Any:
    if isinstance(arg, Tensor):
        return change(arg)
    if type(arg) in (list, tuple):
        return type(arg)([_mapped(member, change, device) for member in arg])
    if type(arg) is dict:
        return {key: _mapped(member, change, device) for key, member in arg.items()}
    return device if isinstance(arg, torch.device) else arg
