"""Flash attention's backward: a kernel for the queries, then one for the keys and values.

Each computes the scores again. That is two products more than one kernel would need, but it takes
no atomics, so the result is deterministic.
"""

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
from optimus_fx.triton_kernels.launch import ADD, EVERYTHING, Kernel, blocks_of
from optimus_fx.triton_kernels.tuning import tiles

Tensor = torch.Tensor

_QUERY_CONFIGS = tiles(SIZES, (128, 32, 8, 3), (128, 64, 8, 2), (64, 32, 4, 2))
_KEY_CONFIGS = tiles(SIZES, (32, 64, 8, 2), (64, 128, 8, 2), (32, 64, 4, 2))


@Kernel
def query_gradient_kernel(  # type: ignore[no-untyped-def]
    query, key, value, gradient, output, of_query, logs, means,
    mask, bounds, heads, lengths, scale,
    GROUP: tl.constexpr, CAUSAL: tl.constexpr, HEAD: tl.constexpr, MAIN: tl.constexpr,
    TAIL: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Writes the queries' gradients, and `means`: each query's sum of `output * gradient`."""
    blocks = blocks_of(lengths[0], TILE_Q)
    block, head, sample, first, queries, keys = locate(
        tl.program_id(0), blocks, heads, lengths, bounds, INDEX
    )
    q_place, kv_place = (sample, head, first), (sample, head // GROUP, first)
    at_q = (block * TILE_Q + tl.arange(0, TILE_Q)).to(INDEX)
    q = load_tile(query, q_place, at_q, queries, 0, MAIN, HEAD)
    dy = load_tile(gradient, q_place, at_q, queries, 0, MAIN, HEAD)
    y = load_tile(output, q_place, at_q, queries, 0, MAIN, HEAD)
    mean = tl.reduce(dy.to(tl.float32) * y.to(tl.float32), 1, ADD)
    dq = tl.full((TILE_Q, MAIN), 0.0, tl.float32)
    if TAIL:
        q_tail = load_tile(query, q_place, at_q, queries, MAIN, TAIL, HEAD)
        dy_tail = load_tile(gradient, q_place, at_q, queries, MAIN, TAIL, HEAD)
        y_tail = load_tile(output, q_place, at_q, queries, MAIN, TAIL, HEAD)
        mean += tl.reduce(dy_tail.to(tl.float32) * y_tail.to(tl.float32), 1, ADD)
        dq_tail = tl.full((TILE_Q, TAIL), 0.0, tl.float32)
    tl.store(rows_of(means, sample, head, first + at_q), mean, at_q < queries)
    log = tl.load(rows_of(logs, sample, head, first + at_q), at_q < queries, float("inf"))

    end = tl.where(block * TILE_Q < queries, keys, 0)
    if CAUSAL:
        end = tl.minimum(end, (block + 1) * TILE_Q)
    for start in range(0, end, TILE_K):
        at_k = (start + tl.arange(0, TILE_K)).to(INDEX)
        k = load_tile(key, kv_place, at_k, keys, 0, MAIN, HEAD)
        v = load_tile(value, kv_place, at_k, keys, 0, MAIN, HEAD)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        dp = tl.dot(dy, tl.trans(v), input_precision=PRECISION)
        if TAIL:
            k_tail = load_tile(key, kv_place, at_k, keys, MAIN, TAIL, HEAD)
            v_tail = load_tile(value, kv_place, at_k, keys, MAIN, TAIL, HEAD)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision=PRECISION)
            dp = tl.dot(dy_tail, tl.trans(v_tail), dp, input_precision=PRECISION)
        scores = masked(scores * scale, mask, sample, head, at_q, at_k, queries, keys, CAUSAL, 1)
        ds = (tl.exp(scores - log[:, None]) * (dp - mean[:, None])).to(q.dtype)
        dq = tl.dot(ds, k, dq, input_precision=PRECISION)
        if TAIL:
            dq_tail = tl.dot(ds, k_tail, dq_tail, input_precision=PRECISION)

    store_tile(of_query, q_place, at_q, queries, 0, HEAD, dq * scale)
    if TAIL:
        store_tile(of_query, q_place, at_q, queries, MAIN, HEAD, dq_tail * scale)


@Kernel
def key_gradient_kernel(  # type: ignore[no-untyped-def]
    query, key, value, gradient, of_key, of_value, logs, means,
    mask, bounds, heads, lengths, scale,
    GROUP: tl.constexpr, CAUSAL: tl.constexpr, HEAD: tl.constexpr, MAIN: tl.constexpr,
    TAIL: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Writes the keys' and values' gradients. Here the scores have a row for each key."""
    blocks = blocks_of(lengths[1], TILE_K)
    block, key_head, sample, first, queries, keys = locate(
        tl.program_id(0), blocks, heads, lengths, bounds, INDEX
    )
    kv_place = (sample, key_head, first)
    at_k = (block * TILE_K + tl.arange(0, TILE_K)).to(INDEX)
    k = load_tile(key, kv_place, at_k, keys, 0, MAIN, HEAD)
    v = load_tile(value, kv_place, at_k, keys, 0, MAIN, HEAD)
    dk, dv = tl.full((TILE_K, MAIN), 0.0, tl.float32), tl.full((TILE_K, MAIN), 0.0, tl.float32)
    if TAIL:
        k_tail = load_tile(key, kv_place, at_k, keys, MAIN, TAIL, HEAD)
        v_tail = load_tile(value, kv_place, at_k, keys, MAIN, TAIL, HEAD)
        dk_tail = tl.full((TILE_K, TAIL), 0.0, tl.float32)
        dv_tail = tl.full((TILE_K, TAIL), 0.0, tl.float32)

    skipped = block * TILE_K // TILE_Q if CAUSAL else 0
    end = tl.where(block * TILE_K < keys, blocks_of(queries, TILE_Q), 0)
    for index in range(skipped * GROUP, end * GROUP):  # each query head that shares this key
        head = key_head * GROUP + index % GROUP
        q_place = (sample, head, first)
        at_q = (index // GROUP * TILE_Q + tl.arange(0, TILE_Q)).to(INDEX)
        q = load_tile(query, q_place, at_q, queries, 0, MAIN, HEAD)
        dy = load_tile(gradient, q_place, at_q, queries, 0, MAIN, HEAD)
        log = tl.load(rows_of(logs, sample, head, first + at_q), at_q < queries, float("inf"))
        mean = tl.load(rows_of(means, sample, head, first + at_q), at_q < queries, 0.0)
        scores = tl.dot(k, tl.trans(q), input_precision=PRECISION)
        dp = tl.dot(v, tl.trans(dy), input_precision=PRECISION)
        if TAIL:
            q_tail = load_tile(query, q_place, at_q, queries, MAIN, TAIL, HEAD)
            dy_tail = load_tile(gradient, q_place, at_q, queries, MAIN, TAIL, HEAD)
            scores = tl.dot(k_tail, tl.trans(q_tail), scores, input_precision=PRECISION)
            dp = tl.dot(v_tail, tl.trans(dy_tail), dp, input_precision=PRECISION)
        scores = masked(scores * scale, mask, sample, head, at_q, at_k, queries, keys, CAUSAL, 0)
        probs = tl.exp(scores - log[None, :])
        p, ds = probs.to(k.dtype), (probs * (dp - mean[None, :])).to(k.dtype)
        dv = tl.dot(p, dy, dv, input_precision=PRECISION)
        dk = tl.dot(ds, q, dk, input_precision=PRECISION)
        if TAIL:
            dv_tail = tl.dot(p, dy_tail, dv_tail, input_precision=PRECISION)
            dk_tail = tl.dot(ds, q_tail, dk_tail, input_precision=PRECISION)

    store_tile(of_key, kv_place, at_k, keys, 0, HEAD, dk * scale)
    store_tile(of_value, kv_place, at_k, keys, 0, HEAD, dv)
    if TAIL:
        store_tile(of_key, kv_place, at_k, keys, MAIN, HEAD, dk_tail * scale)
        store_tile(of_value, kv_place, at_k, keys, MAIN, HEAD, dv_tail)


def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bounds: Bounds | None,
    scale: float,
    is_causal: bool,
    gradient: Tensor,
    output: Tensor,
    logs: Tensor,
    *,
    part: slice = EVERYTHING,
    out: tuple[Tensor, ...] | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of the query, key and value, from `attention`'s arguments and results."""
    out = out or tuple(map(empty_like, (query, key, value)))
    if has_nothing_to_launch(query, bounds):
        return out
    tensors = query, key, value, gradient, output, *out
    problem = Problem(tensors, mask, bounds, scale, is_causal, part)
    *inputs, result, of_query, of_key, of_value = problem.tensors
    rows = problem.described(logs), problem.described(torch.empty_like(logs))
    problem.launch(query_gradient_kernel, _QUERY_CONFIGS, False, *inputs, result, of_query, *rows)
    problem.launch(key_gradient_kernel, _KEY_CONFIGS, True, *inputs, of_key, of_value, *rows)
    return out
