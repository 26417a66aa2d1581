"""Sums over all but the last dimension: a bias's gradient. No atomics, so it is deterministic."""

import torch
import triton
import triton.language as tl

from optimus_fx.triton_kernels.launch import ADD, Kernel, as_rows

TILES = {"TILE_M": 128, "TILE_N": 32}


@Kernel
def column_sum_kernel(  # type: ignore[no-untyped-def]
    matrix, output, M, N, TILE_M: tl.constexpr, TILE_N: tl.constexpr
):
    columns = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    totals = tl.full((TILE_M, TILE_N), 0.0, tl.float32)
    for start in range(0, M, TILE_M):
        rows = (start + tl.arange(0, TILE_M)[:, None]).to(tl.int64)
        inside = (rows < M) & (columns[None, :] < N)
        totals += tl.load(matrix + rows * N + columns[None, :], inside, 0.0).to(tl.float32)
    tl.store(output + columns, tl.reduce(totals, 0, ADD).to(output.dtype.element_ty), columns < N)


def column_sum(tensor: torch.Tensor) -> torch.Tensor:
    matrix = as_rows(tensor)
    output = matrix.new_empty(matrix.shape[1])
    grid = (triton.cdiv(len(output), TILES["TILE_N"]),)
    column_sum_kernel.launch(grid, matrix, output, *matrix.shape, **TILES)
    return output
