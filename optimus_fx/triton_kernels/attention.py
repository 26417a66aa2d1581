"""Flash attention's forward (Dao, arXiv 2307.08691), with masks or packed sequences."""

import torch
import triton.language as tl

from optimus_fx.triton_kernels.attention_tiles import (
    SIZES,
    Bounds,
    Problem,
    empty_like,
    has_nothing_to_launch,
    load_tile,
    locate,
    masked,
    rows_of,
    store_tile,
)
from optimus_fx.triton_kernels.launch import ADD, EVERYTHING, MAX, Kernel, blocks_of
from optimus_fx.triton_kernels.tuning import tiles

Tensor = torch.Tensor

_CONFIGS = tiles(SIZES, (128, 64, 8, 3), (128, 128, 8, 2), (64, 32, 4, 3))


@Kernel
def attention_kernel(  # type: ignore[no-untyped-def]
    query, key, value, output, logs, mask, bounds, heads, lengths, scale,
    GROUP: tl.constexpr, CAUSAL: tl.constexpr, HEAD: tl.constexpr, MAIN: tl.constexpr,
    TAIL: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    blocks = blocks_of(lengths[0], TILE_Q)
    block, head, sample, first, queries, keys = locate(
        tl.program_id(0), blocks, heads, lengths, bounds, INDEX
    )
    q_place, kv_place = (sample, head, first), (sample, head // GROUP, first)
    at_q = (block * TILE_Q + tl.arange(0, TILE_Q)).to(INDEX)
    q = load_tile(query, q_place, at_q, queries, 0, MAIN, HEAD)
    total = tl.full((TILE_Q, MAIN), 0.0, tl.float32)
    if TAIL:
        q_tail = load_tile(query, q_place, at_q, queries, MAIN, TAIL, HEAD)
        total_tail = tl.full((TILE_Q, TAIL), 0.0, tl.float32)
    largest = tl.full((TILE_Q,), float("-inf"), tl.float32)
    weight = tl.full((TILE_Q,), 0.0, tl.float32)

    end = tl.where(block * TILE_Q < queries, keys, 0)  # a short sequence has idle tasks
    if CAUSAL:
        end = tl.minimum(end, (block + 1) * TILE_Q)
    for start in range(0, end, TILE_K):
        at_k = (start + tl.arange(0, TILE_K)).to(INDEX)
        k = load_tile(key, kv_place, at_k, keys, 0, MAIN, HEAD)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        if TAIL:
            k_tail = load_tile(key, kv_place, at_k, keys, MAIN, TAIL, HEAD)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision=PRECISION)
        scores = masked(scores * scale, mask, sample, head, at_q, at_k, queries, keys, CAUSAL, 1)
        new_largest = tl.maximum(largest, tl.reduce(scores, 1, MAX))
        shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)
        probs, rescale = tl.exp(scores - shift[:, None]), tl.exp(largest - shift)
        largest, weight = new_largest, weight * rescale + tl.reduce(probs, 1, ADD)
        p = probs.to(q.dtype)
        v = load_tile(value, kv_place, at_k, keys, 0, MAIN, HEAD)
        total = tl.dot(p, v, total * rescale[:, None], input_precision=PRECISION)
        if TAIL:
            v_tail = load_tile(value, kv_place, at_k, keys, MAIN, TAIL, HEAD)
            total_tail *= rescale[:, None]
            total_tail = tl.dot(p, v_tail, total_tail, input_precision=PRECISION)

    # A query that sees no key gives zeros, as in ATen, and takes no part in backward.
    divisor = tl.where(weight == 0, 1.0, weight)
    log = tl.where(weight == 0, float("inf"), largest + tl.log(divisor))
    tl.store(rows_of(logs, sample, head, first + at_q), log, at_q < queries)
    store_tile(output, q_place, at_q, queries, 0, HEAD, total / divisor[:, None])
    if TAIL:
        store_tile(output, q_place, at_q, queries, MAIN, HEAD, total_tail / divisor[:, None])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bounds: Bounds | None,
    scale: float,
    is_causal: bool,
    *,
    part: slice = EVERYTHING,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each query's softmax denominator.

    With `bounds` in place of a `mask`, one sample is several sequences, which start and end there.
    Given a `part`, it computes only those key heads, into the results `out` of an earlier call.
    """
    out = out or (empty_like(query), query.new_empty(query.shape[:3], dtype=torch.float32))
    if has_nothing_to_launch(query, bounds):
        return out
    problem = Problem((query, key, value, out[0]), mask, bounds, scale, is_causal, part)
    problem.launch(attention_kernel, _CONFIGS, False, *problem.tensors, problem.described(out[1]))
    return out
