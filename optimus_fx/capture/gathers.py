"""Turns code that cuts features apart and joins them again into one gather of rows.

Models do that image by image, so its lines would follow the number and shapes of the images. The
gather's index is computed on the host, by making the same moves on the rows' numbers.
"""

import contextlib
import math
from typing import Any, NamedTuple

import torch

from optimus_fx.capture.deferred import Deferred, Recorder
from optimus_fx.capture.loss.draft import name_of
from optimus_fx.capture.record import Line, Ref, map_refs, refs_in, results_of
from optimus_fx.capture.shapes import on_meta
from optimus_fx.ir.graphs import aten

Tensor = torch.Tensor
_CUTS = frozenset(("split", "split_with_sizes", "unbind", "select", "chunk", "tensor_split"))
_JOINS = frozenset(("cat", "concat", "stack"))
_RESHAPES = frozenset(("reshape", "flatten", "unflatten", "unsqueeze", "squeeze"))
_PERMUTES = frozenset(("permute", "transpose", "t", "movedim", "numpy_T", "mT"))
_COPIES = frozenset(("contiguous", "clone", "alias"))
_MOVES = _CUTS | _JOINS | _RESHAPES | _PERMUTES | _COPIES | {"slice", "narrow", "expand"}


class _Rows(NamedTuple):
    """A tensor's row numbers. They have its shape, but size 1 in the feature dimension `dim`."""

    numbers: Tensor
    dim: int


class _NotRows(Exception):
    """A move cuts or mixes the features."""


def fold_gathers(recorder: Recorder, stand_ins: dict[Ref, Deferred]) -> list[Line]:
    """Returns the recorder's lines with gathers added. The record drops the replaced lines."""
    return _Folder(recorder, stand_ins).lines()


class _Folder:
    def __init__(self, recorder: Recorder, stand_ins: dict[Ref, Deferred]) -> None:
        self._recorder, self._stand_ins = recorder, stand_ins
        self._makers: dict[Ref, Line] = {}
        self._cut: set[Ref] = set()
        self._rows: dict[Ref, _Rows] = {}
        self._sources: dict[Ref, tuple[int, int]] = {}  # the features' dimension, and the rows
        self._takes_last = True

    def lines(self) -> list[Line]:
        given, joins = self._recorder.lines, []
        for line in given:
            name = name_of(line)
            if name in _MOVES and line.context.has_gradient == given[-1].context.has_gradient:
                results = [Ref("value", key) for key in line.results if key is not None]
                self._makers.update(dict.fromkeys(results, line))
                if name in _CUTS or not self._cut.isdisjoint(refs_in(line.args)):
                    self._cut.update(results)
                    joins += [line] if name in _JOINS else []
        folded = {id(line): self._gather(line) for line in joins}
        return [new for line in given for new in folded.get(id(line)) or [line]]

    def _tensor(self, ref: Ref) -> Deferred:
        if ref.kind == "input":
            raise _NotRows
        return self._recorder.values[ref.key] if ref.kind == "value" else self._stand_ins[ref]

    def _gather(self, join: Line) -> list[Line] | None:
        target = Ref("value", join.results[0])
        meta = self._tensor(target).meta
        if meta.dim() < 2 or meta.shape[-1] < 2 or not meta.numel():
            return None
        for takes_last in (True, False):
            self._rows, self._sources, self._takes_last = {}, {}, takes_last
            with contextlib.suppress(_NotRows):
                numbers, dim = self._moved(target, meta, is_join=True)
                if dim == meta.dim() - 1:
                    return self._emit(join, numbers.flatten(), meta)
        return None

    def _moved(self, ref: Ref, like: Tensor, is_join: bool = False) -> _Rows:
        if ref in self._rows:
            return self._rows[ref]
        tensor, line = self._tensor(ref), self._makers.get(ref)
        if (tensor.memory.is_written and not is_join) or tensor.meta.dtype != like.dtype:
            raise _NotRows
        is_whole = ref not in self._cut and tensor.meta.shape[-1:] == like.shape[-1:]
        if line is None or (is_whole and name_of(line) != "expand"):
            self._rows[ref] = self._source(ref, list(tensor.meta.shape), like.shape[-1])
            return self._rows[ref]
        inputs = [self._moved(arg, like) for arg in refs_in(line.args)]
        results = [Ref("value", key) for key in line.results]
        moved = _move(line, inputs, [self._tensor(out).meta for out in results], like.shape[-1])
        self._rows.update(zip(results, moved, strict=True))
        return self._rows[ref]

    def _source(self, ref: Ref, sizes: list[int], width: int) -> _Rows:
        """Numbers a source's rows. Any dimension of `width` will do, if it ends whole and last."""
        dims = [dim for dim, size in enumerate(sizes) if size == width]
        if not dims:
            raise _NotRows
        dim, first = dims[-1 if self._takes_last else 0], self._row_count()
        sizes[dim] = 1
        self._sources[ref] = dim, math.prod(sizes)
        return _Rows(torch.arange(first, first + math.prod(sizes)).view(sizes), dim)

    def _row_count(self) -> int:
        return sum(count for _, count in self._sources.values())

    def _emit(self, join: Line, index: Tensor, meta: Tensor) -> list[Line]:
        recorder, lines, index_meta = self._recorder, [], index.to("meta")
        joined = self._tensor(Ref("value", join.results[0]))

        def call(op: Any, *args: Any) -> Ref:
            metas = map_refs(
                args, lambda ref: index_meta if ref.kind == "input" else self._tensor(ref).meta
            )
            made = recorder.result(on_meta(op, metas, {}), joined.trains).ref
            lines.append(Line(op, args, {}, (made.key,), join.context))
            return made

        rows = [
            call(aten.reshape.default, call(aten.movedim.int, ref, dim, -1), [-1, meta.shape[-1]])
            for ref, (dim, _) in self._sources.items()
        ]
        table = call(aten.cat.default, rows) if len(rows) > 1 else rows[0]
        if not torch.equal(index, torch.arange(self._row_count())):
            table = call(aten.index_select.default, table, 0, recorder.input(index).ref)
        elif joined.memory.is_written:
            table = call(aten.clone.default, table)
        sizes = [-1, *meta.shape[1:]]
        return [*lines, Line(aten.reshape.default, (table, sizes), {}, join.results, join.context)]


def _move(line: Line, inputs: list[_Rows], results: list[Tensor], width: int) -> list[_Rows]:
    """Applies one line's move to the row numbers of its inputs."""
    name, (numbers, dim) = name_of(line), inputs[0]
    if name in _COPIES:
        return inputs
    if name in _RESHAPES or name == "expand":
        sizes = list(results[0].shape)
        if name == "expand":
            dim += len(sizes) - numbers.dim()
        else:
            before = math.prod(numbers.shape[:dim])
            starts = (
                at for at, n in enumerate(sizes) if n == width and math.prod(sizes[:at]) == before
            )
            dim = next(starts, -1)
        if dim < 0:
            raise _NotRows
        sizes[dim] = 1
        return [_Rows(numbers.expand(sizes) if name == "expand" else numbers.reshape(sizes), dim)]
    if name in _JOINS:
        if any(rows.dim != dim for rows in inputs):
            raise _NotRows
        along = line.args[1] if len(line.args) > 1 else line.kwargs.get("dim", 0)
        along %= results[0].dim()
        if name != "stack" and along == dim:
            raise _NotRows
        joined = line.op([rows.numbers for rows in inputs], along)
        return [_Rows(joined, dim + (name == "stack" and along <= dim))]
    # Only the features have a stride in the probe, so a view of it shows where they have gone.
    whole = numbers.expand(*numbers.shape[:dim], width, *numbers.shape[dim + 1 :])
    strides = [int(at == dim) for at in range(whole.dim())]
    probe = torch.empty(width).as_strided(whole.shape, strides)
    outputs = (results_of(line.op(base, *line.args[1:], **line.kwargs)) for base in (whole, probe))
    placed = []
    for moved, view in zip(*outputs, strict=True):
        dims = [at for at, n in enumerate(view.stride()) if n == 1 and view.shape[at] == width]
        if len(dims) != 1:
            raise _NotRows
        placed.append(_Rows(moved.narrow(dims[0], 0, 1), dims[0]))
    return placed
