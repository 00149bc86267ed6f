"""The second kernel of a split K, where no cluster adds its parts."""

from __future__ import annotations

from jointmatrix.language import Array, Const, load, store, tiles
from jointmatrix.ops.matmul.kernels.epilogue import Epilogue, finish


def add_parts(parts: Array, d: Array, epilogue: Epilogue, split_k: Const, tile: Const) -> None:
    """`parts` is (*batch, part, rows, columns). They are added in order."""
    for corner in tiles(d.shape, tile):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        acc = sum([load(parts[(*batch, i)], (row, col), tile) for i in list(range(split_k))])
        store(d[batch], (row, col), finish(acc, d, batch, row, col, epilogue))
