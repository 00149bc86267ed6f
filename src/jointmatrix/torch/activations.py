"""Rounds a layer's input to 8-bit floats. Unlike `jm.quantize`, it is one launch, and waits for nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jointmatrix.arrays.libraries import as_view
from jointmatrix.dtypes import float32
from jointmatrix.language import Const, cdiv, fill, load, reduce, store, tiles, where
from jointmatrix.operands.quantized import Quantized
from jointmatrix.ops.caches import keep
from jointmatrix.runtime.kernel import kernel, persistent, prepare
from jointmatrix.runtime.places import host_place
from jointmatrix.runtime.streams import submit
from jointmatrix.torch.operands import quantized_of

_TILE_ELEMENTS = 4096
_LEAST_SCALE = 2.0**-126
_launches: dict[Any, Any] = {}


def quantize_rows(x: Tensor, width: int | None) -> Quantized:
    """In blocks of (1, width). A NaN or an infinity gives a NaN in its block."""
    (rows, depth), length = x.shape, max(1, width or x.shape[1])
    data = x.new_empty((rows, depth), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((rows, cdiv(depth, length) if width else 1), dtype=torch.float32)
    view = as_view(x, "the input")
    view.library.refuse_gradients(x)
    if (launch := _launches.get(key := (view.geometry, view.device, width, host_place()))) is None:
        columns = min(_TILE_ELEMENTS, max(128, 1 << (length - 1).bit_length()))
        tile = _TILE_ELEMENTS // columns, columns
        keep(_launches, key, launch := prepare(round_rows, persistent, x, data, scales, length, tile))
    assert launch
    submit(launch, [view.address, data.data_ptr(), scales.data_ptr(), length], [view])
    return quantized_of(data, scales, None, (1, width))


@kernel(scope="work_group")
def round_rows(x: Any, data: Any, scales: Any, length: int, tile: Const) -> None:
    for group, row in tiles(scales.T.shape, tile[:1]):
        start, stop = group * length, (group + 1) * length
        top = fill(0, tile, float32)
        for col in range(start, stop, tile[1]):
            top = max(top, abs(load(x[:, :stop], (row, col), tile, dtype=float32)))
        largest = reduce(top, "max", 1)
        scale = where(largest == 0, 1.0, max(largest / data.dtype.largest, _LEAST_SCALE))
        store(scales, (row, group), scale)
        for col in range(start, stop, tile[1]):
            store(data[:, :stop], (row, col), load(x, (row, col), tile, dtype=float32) * (1 / scale))
