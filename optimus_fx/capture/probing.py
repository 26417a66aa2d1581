"""Runs an opaque module once on made-up weights, to see what it returns, reads and changes."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optimus_fx.capture.arguments import Arguments, FieldIsRead
from optimus_fx.capture.checks import Uncheckable
from optimus_fx.capture.deferred import STATE_ADVICE, Deferred, Refusal
from optimus_fx.capture.hugging_face import collected_outputs
from optimus_fx.capture.interception import Stub, listening
from optimus_fx.capture.opaque import Dimension, OpaqueCall
from optimus_fx.capture.reads import Reads, Snapshot, UsesPythonRandom
from optimus_fx.capture.state import SavedAttributes, swapping
from optimus_fx.errors import CaptureError
from optimus_fx.torch_private import (
    MODULE_MEMBERS,
    autograd_bookkeeping,
    tree_flatten,
    tree_leaves,
    version_of,
)

Tensor = torch.Tensor
_MAX_WATCHED = 16


class NotSeparable(CaptureError):
    """The module cannot be opaque by itself, though one around it may be."""


class RaisedInEager(Exception):
    """The module's own code fails too, so the fault is not the tracer's."""


class OpaqueReads:
    """Checks that host passes do not change what an opaque module reads, as it runs later."""

    def __init__(self) -> None:
        self._watched: dict[OpaqueCall, Snapshot | None] = {}

    def watch(self, calls: Sequence[OpaqueCall]) -> None:
        """Starts to watch these calls, and raises if what they read has changed."""
        for call in calls:
            self._watched.setdefault(call, None)
            self._check(call)

    def start(self) -> None:
        """Renews stale snapshots before a host pass: the training loop may change anything."""
        self._watched = dict(list(self._watched.items())[-_MAX_WATCHED:])
        for call, snapshot in self._watched.items():
            if snapshot is None or not snapshot.holds():
                with contextlib.suppress(Uncheckable):
                    self._watched[call] = Snapshot((), call.reads, "")

    def end(self) -> None:
        for call in self._watched:
            self._check(call)

    def _check(self, call: OpaqueCall) -> None:
        if (snapshot := self._watched[call]) is not None and not snapshot.holds():
            raise Refusal(
                f"it changes {snapshot.change()}, which an opaque module reads, and that runs "
                "only later. Pass the value as an argument."
            )


def probe(
    call: OpaqueCall,
    root: Any,
    path: str,
    given: Arguments,
    weights: Sequence[Deferred],
    device: torch.device,
) -> OpaqueCall:
    """Runs the call once. Returns a copy of `call` that describes its results and reads."""
    if given.objects:
        raise NotSeparable(f"it takes a {type(given.objects[0]).__name__}")
    module, reads = root.module if isinstance(root, Stub) else None, Reads()
    generator = torch.Generator(device).manual_seed(0)

    def dummy(tensor: Deferred) -> Tensor:
        if tensor.host is not None:
            return tensor.host.to(device, copy=True)
        real = torch.zeros(tensor.meta.shape, dtype=tensor.meta.dtype, device=device)
        return real.uniform_(0.01, 0.1, generator=generator) if real.is_floating_point() else real

    saved: list[int] = []
    with (
        autograd_bookkeeping(True),
        listening(None),
        torch.random.fork_rng([device] * (device.type == "cuda")),
    ):
        tensors = [dummy(tensor) for tensor in (*given.tensors, *weights)]
        # Copies, since autograd lets nothing write to a leaf.
        tensors = [
            t.requires_grad_(wants).clone()
            for t, wants in zip(tensors, call.differentiated, strict=True)
        ]
        of_weights = {weight.data_ptr() for weight in tensors[len(given.tensors) :]}

        def pack(tensor: Tensor) -> Tensor:
            saved.append(tensor.nbytes * (tensor.data_ptr() not in of_weights))
            return tensor.detach()

        with (
            _guarding_buffers(module, device),
            _refusing_effects(module or root, path, reads),
            reads.tracking(is_isolated=True),
            torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x),
        ):
            try:
                output = call.run(module, tensors, given.sizes)
            except FieldIsRead:
                raise
            except Exception as error:
                raise RaisedInEager from error
    if any(map(version_of, tensors)):
        raise NotSeparable("it changes one of its inputs or weights in place")
    leaves, tree = tree_flatten(output)
    if not all(isinstance(leaf, Tensor | None | str | bool) for leaf in leaves):
        raise NotSeparable("it returns something other than tensors")
    fixed = {size for weight in weights for size in weight.meta.shape}
    results = tuple(
        (leaf.dtype, _dimensions(leaf, given, fixed), leaf.requires_grad)
        for leaf in leaves
        if isinstance(leaf, Tensor)
    )
    kept = -(-sum(saved) // max(tensors[0].numel(), 1)) if given.tensors else 1
    marked = tuple(Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    return replace(call, leaves=marked, tree=tree, results=results, reads=reads, kept=max(kept, 1))


@contextlib.contextmanager
def _guarding_buffers(module: nn.Module | None, device: torch.device) -> Iterator[None]:
    def copy(buffer: Tensor) -> Tensor:
        if buffer.is_meta:
            return torch.ones_like(buffer, device=device)
        return buffer.to(device, copy=True)

    tables = [vars(child)[MODULE_MEMBERS[1]] for child in (module.modules() if module else ())]
    with swapping(tables, copy):
        copies = [(table, *entry) for table in tables for entry in table.items()]
        yield
        for table, name, buffer in copies:
            if buffer is not None and (table[name] is not buffer or version_of(buffer)):
                raise Refusal(f"it changes its buffer {name}. {STATE_ADVICE}")


def _dimensions(result: Tensor, given: Arguments, fixed: set[int]) -> tuple[Dimension, ...]:
    """Guesses how a result's sizes follow from the inputs'. Each real call checks the guess."""
    inputs: list[list[tuple[int, Dimension]]] = []
    for tensor, first in zip(given.tensors, given.starts, strict=True):
        places = iter(range(first, len(given.sizes)))
        inputs.append([(n, (1, (next(places),)) if n > 1 else (n, ())) for n in tensor.meta.shape])
    for dims in inputs:
        if [size for size, _ in dims] == list(result.shape):
            return tuple(dimension for _, dimension in dims)

    def guess(dim: int, size: int) -> Dimension:
        if size < 2 or (size in fixed and dim == result.dim() - 1):
            return size, ()
        rows = [
            (math.prod(n for n, _ in dims[:-1]), (1, sum((d[1] for _, d in dims[:-1]), ())))
            for dims in inputs
        ]
        aligned = [dims[dim] for dims in inputs if dim < len(dims)]
        others = [(n, (1, (place,))) for place, n in enumerate(given.sizes)]
        for number, dimension in (*aligned, *rows, *others, *((n, (n, ())) for n in fixed)):
            if number == size:
                return dimension
        raise NotSeparable("the shape of its result does not follow from those of its inputs")

    return tuple(guess(dim, size) for dim, size in enumerate(result.shape))


@contextlib.contextmanager
def _refusing_effects(root: Any, path: str, reads: Reads) -> Iterator[None]:
    """Raises if the code leaves a loss term in an attribute or a list, where it would be lost."""
    modules = dict(root.named_modules(prefix=path)) if isinstance(root, nn.Module) else {}
    attributes, collected = SavedAttributes(modules), collected_outputs()
    try:
        yield
        left = attributes.changes()
        try:
            snapshot = Snapshot((root,), reads, path)
            left |= dict(zip(snapshot.names, snapshot.tensors, strict=True))
        except UsesPythonRandom as error:
            raise Refusal(
                f"{error}, which would differ among ranks. Use torch's random functions."
            ) from None
        except Uncheckable:
            pass
    finally:
        attributes.restore()
    for name, value in left.items():
        if any(isinstance(leaf, Tensor) and leaf.grad_fn for leaf in tree_leaves(value)):
            raise NotSeparable(
                f"it keeps a tensor that needs a gradient in {name}, and should return it"
            )
    if collected_outputs() != collected:
        raise NotSeparable("transformers collects outputs from inside it")
