"""Rows of bits: as the caller gives them, and as the kernels take them."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import HOST, View
from jointmatrix.compiler.language import Const, apply, cdiv, convert, group_id, load, store
from jointmatrix.dtypes import uint8
from jointmatrix.ir import Options
from jointmatrix.operands.array import scratch
from jointmatrix.ops.search import config, cpu, gpu
from jointmatrix.ops.search.launch import launch, retyped
from jointmatrix.ops.search.ranks import MAX_BITS
from jointmatrix.runtime.places import place_of

_CHUNK_BITS = 128


class _Copying(NamedTuple):
    tile: tuple[int, int]
    options: Options = Options(trusted=True)


def _copy_rows(target: Any, source: Any, bits: Any, config: Const) -> None:
    corner = group_id(0) * config.tile[0], group_id(1) * config.tile[1]
    last = bits // 8 - corner[1]  # the byte with spare bits, if there are any
    mask = convert((1 << bits % 8) - 1, uint8)
    x = load(source, corner, config.tile, "a")
    if bits % 8 and 0 <= last < config.tile[1]:
        store(
            target, corner, apply(lambda byte, _, col: byte & mask if col == last else byte, x, coords=True)
        )
    else:
        store(target, corner, x)


class Rows(NamedTuple):
    """A 2-D array of bytes, and the bits that count in each row. Kernels take rows that are clean."""

    view: View
    bits: int

    @property
    def length(self) -> int:
        return self.view.geometry.shape[0]

    @property
    def clean_bytes(self) -> int:
        return int(max(1, cdiv(self.bits, _CHUNK_BITS)) * _CHUNK_BITS // 8)

    @property
    def is_clean(self) -> bool:
        """Each row is contiguous, starts on 16 bytes, and is a multiple of 16 bytes with no spare bits."""
        pitch, step = self.view.geometry.strides
        whole = self.bits == 8 * self.clean_bytes
        return (
            whole
            and step == 1
            and self.clean_bytes <= pitch < 2**40
            and (self.view.address | pitch) % 16 == 0
        )

    def copy_to(self, target: View) -> View:
        """Fills `target` with clean rows, whose padding and spare bits are 0."""
        tile = (256, 64) if target.device == HOST else (32, 64) if self.clean_bytes > 32 else (32, 32)
        grid = tuple(cdiv(size, side) for size, side in zip(target.geometry.shape, tile))
        launch(_copy_rows, grid, target, self.view, self.bits, config=_Copying(tile))
        return target

    def cleaned(self) -> View:
        return (
            self.view
            if self.is_clean
            else self.copy_to(scratch((self.length, self.clean_bytes), uint8, self.view))
        )


def count_bits(rows: View, counts: View, padding: int = 0) -> View:
    """Fills a column with the bits that are set in each clean row, and the rest of it with `padding`."""
    on_cpu, row_bytes = place_of([rows]).runs_cpu_kernels, rows.geometry.shape[1]
    counting = config.counting(None, config.MAX_BLOCK, row_bytes, on_cpu)
    words, groups = (
        retyped(rows, config.word_type(row_bytes, on_cpu)),
        cdiv(counts.geometry.shape[0], counting.share),
    )
    launch((cpu if on_cpu else gpu).count_bits, groups, words, counts, padding, config=counting)
    return counts


def check_bytes(name: str, dtype: Any, shape: tuple[Any, ...]) -> None:
    if str(dtype) != "uint8":
        remedy = "numpy.packbits(x > 0, axis=1) packs one bit for each element"
        if str(dtype) == "int8":
            remedy = (
                "x.view(numpy.uint8) ^ 128 gives the bits of sentence-transformers' 'binary', which is "
                "packbits minus 128; leave out the ^ 128 for packed bytes that were only cast to int8; "
                f"or else {remedy}"
            )
        elif "int" in str(dtype):
            remedy = f"view it as uint8 if its bits are packed already, or else {remedy}"
        raise TypeError(f"{name} must hold bits packed into uint8, but it holds {dtype}; {remedy}")
    if len(shape) != 2:
        remedy = "one row is x[None]" if len(shape) == 1 else "reshape it"
        raise ValueError(f"{name} must have the shape (rows, bytes), not {shape}; {remedy}")


def read_rows(x: Any, name: str) -> Rows:
    view = as_view(x, name)
    check_bytes(name, view.geometry.dtype, view.geometry.shape)
    return Rows(view, 8 * view.geometry.shape[1])


def check_widths(names: tuple[str, str], bits: int, other_bits: int) -> None:
    if bits != other_bits:
        raise ValueError(
            f"all rows must be equally wide, but those of {names[0]} have {bits:,} bits and those of "
            f"{names[1]} have {other_bits:,}"
        )
    if bits > MAX_BITS:
        raise ValueError(f"a row may have at most {MAX_BITS:,} bits, but these have {bits:,}")
