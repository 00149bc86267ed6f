"""`jm.quantize`: a block's range gives its scale and zero, and each value is rounded to the nearest step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, as_dtype, boolean, float32, float64, limits, uint8, unsigned
from jointmatrix.language import Const, bitcast, cdiv, convert, fill, floor, load, reduce, rint, store, tiles
from jointmatrix.operands.elements import Index, computed, first_where
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.pruning import compress
from jointmatrix.operands.quantized import Quantized, as_block, block_counts, block_sides
from jointmatrix.operands.sparse import Sparse
from jointmatrix.runtime.array import scratch
from jointmatrix.runtime.kernel import kernel, persistent

_TILE_ELEMENTS, _MOST_COLUMNS = 2048, 128


def quantize(w: Any, dtype: Any, block: Sequence[int | None] = (1, 128)) -> Quantized:
    """The nearest `Quantized` of a float matrix: symmetric, but with zeros for unsigned types.

    A `Sparse` stays so. NaN or infinity is an error. It waits for the device.
    """
    element, sides = as_dtype(dtype), as_block(block)
    if element is boolean or element.bits not in (4, 8):
        raise TypeError(f"quantize makes int4, uint4, int8, uint8 or an 8-bit float, not {element}")
    if isinstance(w, Sparse):
        if element.bits == 4 or element.kind == "uint":
            raise TypeError(f"a Sparse becomes int8 or an 8-bit float, not {element}; use its .to_dense()")
        if w._transposed:
            return quantize(w.T, element, sides[::-1]).T
        dense = quantize(w.to_dense(), element, sides)
        return Quantized(compress(dense.data), dense.scales, None, sides)
    view: Any = as_view(w, "w")
    source, shape, _ = view.geometry
    if not source.is_float:
        raise TypeError(
            f"w must hold floats, not {source}; jm.Quantized wraps values that are quantised already"
        )
    if len(shape) != 2:
        raise ValueError(f"w must be a matrix, but has shape {shape}")
    wide = float64 if source is float64 else float32
    counts, (height, width) = block_counts(sides, shape), block_sides(sides, shape)
    low, high = _ranges(view, counts, (height, width), wide)
    if first_where(view, counts, lambda at: not -math.inf < low[at] <= high[at] < math.inf):
        index = first_where(view, shape, lambda at: not abs(convert(view[at], wide)) < math.inf) or ()
        raise ValueError(f"w of shape {shape} must be finite, but w{list(index)} is NaN or infinite")

    least, most = (-element.largest, element.largest) if element.is_float else limits(element)
    is_symmetric = element.kind != "uint"
    scale_type = source if source.bits == 16 and element.bits == 4 else wide
    bits_type = unsigned(scale_type.bits)

    def scale(at: Index) -> Any:
        bottom, top = convert(low[at], float64), convert(high[at], float64)
        return _scale(max(top, -bottom) if is_symmetric else top - bottom, most, scale_type, bits_type)

    scales = computed(view, counts, scale_type, scale)
    zeros = None
    if not is_symmetric:
        zeros = computed(
            view, counts, uint8, lambda at: min(rint(-low[at] / convert(scales[at], wide)), most)
        )

    def value(index: Index) -> Any:
        at = index[0] // height, index[1] // width
        steps = convert(view[index], wide) / convert(scales[at], wide)
        if element.is_float:
            return steps
        reach = floor(source.largest / convert(scales[at], wide))  # a further step would overflow w's type
        steps = min(max(rint(steps), -reach), reach)
        return min(max(steps if zeros is None else steps + zeros[at], least), most)

    def byte(index: Index) -> Any:
        row, col = index[0], 2 * index[1]
        return (
            int(value((row, col))) & 15 | (int(value((row, col + 1))) if col + 1 < view.shape[1] else 0) << 4
        )

    if element.bits == 8:
        return Quantized(computed(view, shape, element, value), scales, zeros, sides)
    data = computed(view, (shape[0], cdiv(shape[1], 2)), uint8, byte)
    return Quantized(Packed(data, element, shape), scales, zeros, sides)


def _ranges(w: View, counts: tuple[int, ...], sides: tuple[int, int], dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest of each block's values and 0. Each of two passes reduces the rows' runs, and
    writes its results transposed."""
    low = high = w
    for count, side in zip(counts[::-1], sides[::-1]):
        results = [scratch((count, low.geometry.shape[0]), dtype, w) for _ in range(2)]
        columns = min(_MOST_COLUMNS, max(8, 1 << (side - 1).bit_length()))
        _reduce_runs[persistent](
            low, high, results[0], results[1], side, (_TILE_ELEMENTS // columns, columns)
        )
        low, high = results
    return low, high


# The rest is in the kernel language.


@kernel(scope="work_group")
def _reduce_runs(low: Any, high: Any, least: Any, most: Any, length: int, tile: Const) -> None:
    for run, row in tiles(least.shape, tile[:1]):
        start = run * length
        bottom = top = fill(0, tile, least.dtype)
        for col in range(start, min(start + length, low.shape[1]), tile[1]):
            bottom = min(bottom, load(low[:, : start + length], (row, col), tile, dtype=least.dtype))
            top = max(top, load(high[:, : start + length], (row, col), tile, dtype=least.dtype))
        store(least.T, (row, run), reduce(bottom, "min", 1))
        store(most.T, (row, run), reduce(top, "max", 1))


def _scale(span: Any, steps: Any, dtype: DType, bits_type: DType) -> Any:
    """`span / steps`. One with few digits is rounded up, so that nothing is clipped; but none so far that
    `steps` of them overflow. A block of zeros gets 1."""
    exact = span / steps
    nearest = convert(exact, dtype)
    is_coarse = dtype.bits == 16 or exact < 2.0**dtype.min_exponent
    bits = bitcast(nearest, bits_type) + (is_coarse and convert(nearest, float64) < exact)
    bits -= convert(convert(bitcast(bits, dtype), float64) * steps > dtype.largest, bits_type)
    return bitcast(bits, dtype) if span > 0 else convert(1, dtype)
