"""What attention's forward and backward kernels share: their arguments, tiles and masks.

Tensors are (samples, heads, tokens, width). A kernel gets each as a pointer and its strides. A
head's width is a power of two and a `TAIL`, so that 72 and 80 are computed as 80, not as 128.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from optimus_fx.capture.varlen import check_bounds, window_bounds
from optimus_fx.triton_kernels import devices
from optimus_fx.triton_kernels.launch import (
    EVERYTHING,
    Kernel,
    has_no_data,
    index_type,
    precision,
)
from optimus_fx.triton_kernels.tuning import Config, tiles

Tensor = torch.Tensor
Bounds = Tensor | Sequence[int]  # cumulative lengths, from 0 to the number of tokens

MAX_WIDTH = 256
SIZES = "TILE_Q TILE_K"
_SMALL = tiles(SIZES, (32, 32, 4, 2), (16, 16, 4, 1))  # for float32, and the widest heads
_INTERPRETER = tiles(SIZES, (64, 64, 4, 1))


@Kernel
def locate(task, blocks, heads, lengths, bounds, INDEX: tl.constexpr):  # type: ignore[no-untyped-def]
    """A task's block and head, where its sequence starts, and its numbers of queries and keys."""
    sequence = tl.cast(task // blocks // heads, INDEX)
    if bounds is None:
        sample, first, queries, keys = sequence, 0, lengths[0], lengths[1]
    else:
        sample, first = 0, tl.load(bounds + sequence)
        queries = tl.load(bounds + sequence + 1) - first
        keys = queries
    return task % blocks, tl.cast(task // blocks % heads, INDEX), sample, first, queries, keys


@Kernel
def rows_of(tensor, sample, head, tokens):  # type: ignore[no-untyped-def]
    return tensor[0] + sample * tensor[1] + head * tensor[2] + tokens * tensor[3]


@Kernel
def _tile(  # type: ignore[no-untyped-def]
    tensor, place, tokens, count, FROM: tl.constexpr, SIZE: tl.constexpr, HEAD: tl.constexpr
):
    """Returns a tile's pointers and mask. `place` is a sample, a head and a first token. `HEAD` is
    the width and the strides' unit: Triton alone vectorises only multiples of 16, not 72."""
    start = place[0] * tensor[1] + place[1] * tensor[2] + (place[2] + tokens) * tensor[3]
    columns = FROM + tl.arange(0, SIZE)[None, :]
    inside = (tokens[:, None] < count) & (columns < HEAD[0])
    return tensor[0] + start[:, None] * HEAD[1] + columns, inside


@Kernel
def load_tile(  # type: ignore[no-untyped-def]
    tensor, place, tokens, count, FROM: tl.constexpr, SIZE: tl.constexpr, HEAD: tl.constexpr
):
    pointers, inside = _tile(tensor, place, tokens, count, FROM, SIZE, HEAD)
    return tl.load(pointers, inside, 0.0)


@Kernel
def store_tile(  # type: ignore[no-untyped-def]
    tensor, place, tokens, count, FROM: tl.constexpr, HEAD: tl.constexpr, values
):
    pointers, inside = _tile(tensor, place, tokens, count, FROM, values.shape[1], HEAD)
    tl.store(pointers, values.to(tensor[0].dtype.element_ty), inside)


@Kernel
def _additive(given):  # type: ignore[no-untyped-def]
    return (
        given.to(tl.float32) if given.dtype.is_floating() else tl.where(given, 0.0, float("-inf"))
    )


@Kernel
def masked(  # type: ignore[no-untyped-def]
    scores, mask, sample, head, at_q, at_k, queries, keys,
    CAUSAL: tl.constexpr, KEY_AXIS: tl.constexpr,
):  # fmt: skip
    """Masks `scores`. `mask` is boolean or additive, with a query stride only if queries differ."""
    of_keys = tl.where(at_k < keys, 0.0, float("-inf"))
    across_k, across_q = tl.expand_dims(at_k, 1 - KEY_AXIS), tl.expand_dims(at_q, KEY_AXIS)
    if mask is not None:
        if len(mask) == 5:
            pointers = rows_of(mask, sample, head, across_k) + across_q * mask[4]
            scores += _additive(tl.load(pointers, (across_k < keys) & (across_q < queries), 0))
        else:
            of_keys += _additive(tl.load(rows_of(mask, sample, head, at_k), at_k < keys, 0))
    scores += tl.expand_dims(of_keys, 1 - KEY_AXIS)
    if CAUSAL:
        scores = tl.where(across_k <= across_q, scores, float("-inf"))
    return scores


class Problem:
    """One call's arguments, for the key heads in `part`."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        mask: Tensor | None,
        bounds: Bounds | None,
        scale: float,
        is_causal: bool,
        part: slice,
    ) -> None:
        """`tensors` are the query, the key, and all others with a head's width."""
        query, key = tensors[:2]
        samples, self._heads, queries, self.width = query.shape
        self._key_heads, self._part = key.shape[1], part
        self._like, self._device = query, devices.describe(query.device)
        self.group = self._heads // self._key_heads
        self.key_heads = len(range(self._key_heads)[part])
        self.sequences, self.lengths = samples, (queries, key.shape[2])
        self._bounds = None
        if bounds is not None:
            on_host = window_bounds(bounds) if isinstance(bounds, Tensor) else bounds
            check_bounds(on_host, queries)
            longest = max((end - start for start, end in itertools.pairwise(on_host)), default=0)
            self.sequences, self.lengths = len(on_host) - 1, (longest, longest)
            if isinstance(bounds, Tensor) and bounds.device == query.device:
                self._bounds = bounds.to(torch.int32).contiguous()
            elif not has_no_data(query):
                self._bounds = _on_device(tuple(on_host), query.device)

        tensors = [t if t.stride(3) == 1 else _with_dense_rows(t) for t in tensors]
        unit = math.gcd(8, *(stride for t in tensors for stride in t.stride()[:3]))
        self.tensors = [self.described(t, unit) for t in tensors]
        self._mask = None
        if mask is not None:
            mask = mask.expand(samples, self._heads, queries, key.shape[2])
            base, by_sample, by_head, by_query = self.described(mask)
            self._mask = base, by_sample, by_head, mask.stride(3), *([by_query] if by_query else [])
        main = max(1 << self.width.bit_length() - 1, 16)
        tail = max(triton.next_power_of_2(self.width - main), 16) if self.width > main else 0
        self._scale = scale
        self._options = {
            "GROUP": self.group,
            "CAUSAL": is_causal,
            "HEAD": (self.width, unit),
            "MAIN": main,
            "TAIL": tail,
            "PRECISION": precision(query),
            "INDEX": index_type(*tensors, mask),
        }

    def described(self, tensor: Tensor, unit: int = 1) -> tuple[Any, ...]:
        sliced = tensor
        if self._part is not EVERYTHING:
            first, last, _ = self._part.indices(self._key_heads)
            each = tensor.shape[1] // self._key_heads
            sliced = tensor[:, first * each : last * each]
        return sliced, *(stride // unit for stride in tensor.stride()[:3])

    def launch(
        self, kernel: Kernel, configs: Sequence[Config], by_keys: bool, *tensors: Any
    ) -> None:
        """Launches a program for each tile of a head's queries, or if `by_keys`, of its keys. It
        leaves no multiprocessor free: it is only quick with several programs on each."""
        heads = self.key_heads * (1 if by_keys else self.group)

        def programs(config: Config) -> int:
            blocks = triton.cdiv(self.lengths[by_keys], config["TILE_K" if by_keys else "TILE_Q"])
            return self.sequences * heads * blocks

        if not self._device.capability:
            configs = _INTERPRETER
        elif self._like.dtype == torch.float32 or self.width > 128:
            configs = _SMALL
        elif self._options["CAUSAL"] and not by_keys:  # with its mask, large tiles would spill
            configs = configs[::-1]
        sizes = (self.sequences * heads, *self.lengths)
        kernel.launch_tuned(
            self._like,
            programs,
            *(*tensors, self._mask, self._bounds, heads, self.lengths, self._scale),
            configs=configs,
            problem=(*(size.bit_length() for size in sizes), len(self._mask or ())),
            **self._options,
        )


def has_nothing_to_launch(query: Tensor, bounds: Bounds | None) -> bool:
    """Whether a call is only traced, and has bounds that cannot be read or sizes that are symbolic.

    Other calls on meta tensors go on to their launches, from which kernels can be built.
    """
    return has_no_data(query) and (isinstance(bounds, Tensor) or not query.is_meta)


def empty_like(tensor: Tensor) -> Tensor:
    """Allocates with a token's heads side by side, as the linear layers around attention want."""
    _, heads, tokens, width = tensor.shape
    strides = tokens * heads * width, width, heads * width, 1
    return tensor.new_empty_strided(tensor.shape, strides)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return empty_like(tensor).copy_(tensor)


@functools.lru_cache(maxsize=1024)
def _on_device(bounds: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(bounds, dtype=torch.int32).to(device, non_blocking=True)
