"""Sums over all but the last dimension: a bias's gradient. No atomics, so it is deterministic."""

import torch
import triton
import triton.language as tl

from optimus_fx.triton_kernels.launch import ADD, Kernel, as_rows, blocks_of

Tensor = torch.Tensor

_TILE_M, _TILE_N = 64, 64
_ROWS_A_PROGRAM = 512  # a taller matrix is summed in two rounds, to have programs for every SM


@Kernel
def column_sum_kernel(  # type: ignore[no-untyped-def]
    matrix, output, M, N, height, TILE_M: tl.constexpr, TILE_N: tl.constexpr
):
    """Sums each band of `height` rows into one row of `output`."""
    across = blocks_of(N, TILE_N)
    band = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * TILE_N + tl.arange(0, TILE_N)
    totals = tl.full((TILE_M, TILE_N), 0.0, tl.float32)
    for start in range(0, height, TILE_M):
        rows = band * height + start + tl.arange(0, TILE_M)[:, None]
        inside = (rows < M) & (columns[None, :] < N)
        totals += tl.load(matrix + rows * N + columns[None, :], inside, 0.0).to(tl.float32)
    sums = tl.reduce(totals, 0, ADD).to(output.dtype.element_ty)
    tl.store(output + band * N + columns, sums, columns < N)


def column_sum(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    matrix = as_rows(tensor)
    if len(matrix) > _ROWS_A_PROGRAM:
        matrix = _sum_bands(matrix, _ROWS_A_PROGRAM, torch.float32)
    return _sum_bands(matrix, max(len(matrix), 1), dtype or tensor.dtype).view(-1)


def _sum_bands(matrix: Tensor, height: int, dtype: torch.dtype) -> Tensor:
    rows, columns = matrix.shape
    output = matrix.new_empty((max(triton.cdiv(rows, height), 1), columns), dtype=dtype)
    programs = len(output) * triton.cdiv(columns, _TILE_N)
    column_sum_kernel.launch(
        matrix, programs, matrix, output, rows, columns, height, TILE_M=_TILE_M, TILE_N=_TILE_N
    )
    return output
