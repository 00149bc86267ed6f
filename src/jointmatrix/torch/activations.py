"""Rounds a layer's input to 8-bit floats. Unlike `jm.quantize`, it is one launch, and waits for nothing."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import float8_e4m3fn, float32
from jointmatrix.language import Const, cdiv, fill, load, reduce, store, tiles, where
from jointmatrix.operands.quantized import Quantized
from jointmatrix.runtime.device import host_device
from jointmatrix.runtime.kernel import kernel
from jointmatrix.runtime.plan import PLANS, PlannedCall, Recorder, keep, persistent
from jointmatrix.torch.operands import quantized_of

_TILE_ELEMENTS = 4096
_LEAST_SCALE = 2.0**-126


def quantize_rows(x: Tensor, width: int | None) -> Quantized:
    """In blocks of (1, width). A NaN or an infinity gives a NaN in its block."""
    view = as_view(x, "the input")
    view.library.refuse_gradients(x)
    plan = PLANS.get(key := (_record, view.geometry, view.device, view.address & 15, width, host_device()))
    if plan is None:
        keep(key, plan := PlannedCall(_record, view, width).plan)
    data, scales = plan.replay([view.address])
    return quantized_of(data, scales, None, (1, width))


def _record(plan: Recorder, x: View, width: int | None) -> None:
    rows, depth = x.geometry.shape
    length = max(1, width or depth)
    data = plan.result((rows, depth), float8_e4m3fn)
    scales = plan.result((rows, cdiv(depth, length) if width else 1), float32)
    columns = min(_TILE_ELEMENTS, max(128, 1 << (length - 1).bit_length()))
    plan.launch(round_rows, persistent, x, data, scales, length, (_TILE_ELEMENTS // columns, columns))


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
