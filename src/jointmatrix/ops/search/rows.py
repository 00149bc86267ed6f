"""Rows of bits: as the caller gives them, and as the kernels take them."""

from __future__ import annotations

from math import gcd
from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import HOST, Geometry, View
from jointmatrix.dtypes import bit, boolean, int8, int32, uint8
from jointmatrix.frontend import matrices
from jointmatrix.frontend.tracing import intrinsic
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import CHUNK_BYTES
from jointmatrix.language import Const, apply, bitcast, cdiv, convert, group_id, load, store, subbyte
from jointmatrix.operands.array import _on_host, scratch
from jointmatrix.operands.packed import Packed
from jointmatrix.ops.search import config, direct
from jointmatrix.ops.search.launch import as_table, launch, retyped, rows_of, table
from jointmatrix.ops.search.metrics import MAX_BITS, read_metric
from jointmatrix.ops.search.order import RUN, Blocks
from jointmatrix.ops.search.ranks import Scoring
from jointmatrix.runtime.places import place_of

_ELEMENT_BITS = {"bool": 1, "int8": 8, "uint8": 8, "uint16": 16, "uint32": 32, "uint64": 64}
_PACKED = "Packed"
_SAMPLED_ROWS, _TELLING_WIDTH = 16, 16  # so many packed bytes in a row are never all from -1 to 1
_SKEWED_PITCH = 1 << 20  # the most at which a GPU reads unaligned rows where they lie
_SKEWED_WIDTH = 1024  # the most bytes for which it has room for the shifted queries


class _Copying(NamedTuple):
    tile: tuple[int, int]
    options: Options = Options(unchecked=True)


@intrinsic
def _packed(booleans: Any) -> Any:
    return subbyte.packed(matrices.convert(booleans, bit), 1)


def _copy_rows(target: Any, source: Any, bits: Any, config: Const) -> None:
    height, width = config.tile
    corner = top, left = group_id(0) * height, group_id(1) * width
    if source.dtype is boolean:
        store(target, corner, _packed(load(source, (top, 8 * left), (height, 8 * width), "a")))
    elif source.dtype is int8:
        store(target, corner, bitcast(load(source, corner, config.tile, "a", other=-128), uint8) ^ 128)
    elif source.dtype is uint8 and bits % 8 and 0 <= bits // 8 - left < width:
        last, mask = bits // 8 - left, convert((1 << bits % 8) - 1, uint8)  # the byte with spare bits
        x = load(source, corner, config.tile, "a")
        store(
            target, corner, apply(lambda byte, _, col: byte & mask if col == last else byte, x, coords=True)
        )
    else:
        store(target, corner, load(source, corner, config.tile, "a"))


class Rows(NamedTuple):
    """A 2-D array, and the bits that count in each row. Unless it holds uint8, it is read through a copy."""

    view: View
    bits: int

    @property
    def length(self) -> int:
        return self.view.geometry.shape[0]

    @property
    def clean_bytes(self) -> int:
        return config.round_up(max(1, cdiv(self.bits, 8)), CHUNK_BYTES)

    @property
    def is_clean(self) -> bool:
        """Each row is contiguous, starts on 16 bytes, and is a multiple of 16 bytes with no spare bits."""
        dtype, _, (pitch, step) = self.view.geometry
        return (
            dtype is uint8
            and self.bits == 8 * self.clean_bytes
            and step == 1
            and self.clean_bytes <= pitch < 2**40
            and (self.view.address | pitch) % CHUNK_BYTES == 0
        )

    def skewed(self, few: bool) -> config.Skewed | None:
        """How a GPU can read rows that are not clean where they lie. `few` queries need no shifted copies."""
        dtype, (_, width), (pitch, step) = self.view.geometry
        if not (dtype is uint8 and width and step == 1 and 0 < pitch <= _SKEWED_PITCH):
            return None
        unit = gcd(pitch, CHUNK_BYTES)
        shifted = config.round_up(self.view.address % unit + CHUNK_BYTES - unit + width, CHUNK_BYTES)
        return config.Skewed(CHUNK_BYTES // unit, shifted, pitch) if few or width <= _SKEWED_WIDTH else None

    def part(self, start: int, count: int) -> Rows:
        return Rows(rows_of(self.view, start, count), self.bits)

    def copy_to(self, target: View) -> Rows:
        """Fills `target` with clean rows, whose padding and spare bits are 0."""
        dtype = self.view.geometry.dtype
        height, width = (
            (256, 64) if target.device == HOST else (32, 64) if self.clean_bytes > 32 else (32, 32)
        )
        tile = (height // 4, 32) if dtype is boolean else (height, max(width // dtype.itemsize, 8))
        words = retyped(target, dtype) if dtype.itemsize > 1 else target
        grid = tuple(cdiv(size, side) for size, side in zip(words.geometry.shape, tile))
        launch(_copy_rows, grid, words, self.view, self.bits, config=_Copying(tile))
        return Rows(target, 8 * self.clean_bytes)

    def cleaned(self) -> Rows:
        return (
            self
            if self.is_clean
            else self.copy_to(scratch((self.length, self.clean_bytes), uint8, self.view))
        )

    def source(self, where: View | None, on_cpu: bool) -> direct.Source:
        view, word = self.view, config.word_type(self.clean_bytes)
        if on_cpu or self.is_clean:
            return direct.Source(view if on_cpu else retyped(view, word), self.length, self.bits, 0, 0, where)
        start = view.address % CHUNK_BYTES
        geometry = Geometry.dense(word, (cdiv(start + view.geometry.span()[1], word.itemsize),))
        words = View(view.address - start, geometry, *view[2:])
        return direct.Source(words, self.length, self.bits, start, view.geometry.strides[0], where)

    def set_bits(self) -> View:
        """A column with the number in each clean row."""
        on_cpu, counts = place_of([self.view]).runs_cpu_kernels, scratch((self.length, 1), int32, self.view)
        shape = config.direct(_PLAIN_COUNTS, Blocks(RUN), self.bits, on_cpu)
        groups = cdiv(self.length, shape.share)
        launch(direct.row_terms, groups, self.source(None, on_cpu), counts, None, config=shape)
        return counts


_PLAIN_COUNTS = Scoring(read_metric("hamming", 0), False, int32)


def kind_of(x: Any) -> str:
    """How the rows hold their bits."""
    return _PACKED if isinstance(x, Packed) else str(as_view(x, "rows").geometry.dtype)


def row_bits(name: str, dtype: object, shape: tuple[int, ...], one_row: bool = False) -> int:
    """The width of an array's rows. With `one_row`, it may be 1-D."""
    if str(dtype) not in _ELEMENT_BITS:
        remedy = "x > 0 gives one bit for each element"
        if "int" in str(dtype):
            remedy = f"view it as unsigned if its bits are packed already, or else {remedy}"
        raise TypeError(
            f"{name} must hold booleans, or bits packed into unsigned words, but it holds {dtype}; {remedy}"
        )
    if len(shape) != 2 and not (one_row and len(shape) == 1):
        remedy = "one row is x[None]" if len(shape) == 1 else "reshape it"
        raise ValueError(f"{name} must have the shape (rows, width), not {shape}; {remedy}")
    return _ELEMENT_BITS[str(dtype)] * shape[-1]


def read_rows(x: Any, name: str, is_distance: bool = False, one_row: bool = False) -> Rows:
    """int8 is `packbits` less 128, which flips a bit of each byte. That changes no distance."""
    if isinstance(x, Packed):
        if x.dtype is not bit:
            raise TypeError(f"{name} must hold bits, but it is a Packed of {x.dtype}; use jm.pack(x, jm.bit)")
        if len(x.shape) not in (2, 2 - one_row) or x.axis != len(x.shape) - 1:
            raise ValueError(
                f"{name} must have the shape (rows, bits) and be packed along its rows, but it has the shape "
                f"{x.shape} and is packed along axis {x.axis}; pack a 2-D array with axis=-1"
            )
        return Rows(as_table(x._view()), x.shape[-1])
    view = as_view(x, name)
    bits, view = row_bits(name, view.geometry.dtype, view.geometry.shape, one_row), as_table(view)
    dtype, (count, width), (pitch, step) = view.geometry
    if dtype is int8 and is_distance:
        view = view._replace(geometry=view.geometry._replace(dtype=uint8))
    elif dtype.itemsize > 1 and (step == dtype.itemsize or width <= 1):
        view = table(view, uint8, count, bits // 8, pitch)
    return Rows(view, bits)


def check_packed(x: Any, name: str, is_distance: bool) -> None:
    """int8 is also how people keep one bit, or one sign, in each element. The first rows tell."""
    if kind_of(x) != "int8":
        return
    sample = _on_host(rows_of(as_table(as_view(x, name)), 0, _SAMPLED_ROWS))
    if not len(sample) or sample.shape[1] < _TELLING_WIDTH:
        return
    low, high = sample.min(), sample.max()
    is_harmless = low >= 0 and (is_distance or high == 0)  # 0 and 1 differ in one bit either way
    if low >= -1 and high <= 1 and not is_harmless:
        raise ValueError(
            "int8 is read as eight bits in each element, as sentence-transformers packs them, but the first "
            f"rows of {name} hold only {low} to {high}; x > 0 gives one bit for each element"
        )


def check_kinds(names: tuple[str, str], kinds: tuple[str, str]) -> None:
    """A `Packed` of bits has its booleans in a known order. No other two kinds say how theirs correspond."""
    if kinds[0] == kinds[1] or set(kinds) == {"bool", _PACKED}:
        return
    if _PACKED in kinds:
        packed, plain = names if kinds[0] == _PACKED else names[::-1]
        remedy = f"if both have the lowest bit first, pass {packed}.data, or wrap {plain} in jm.Packed"
    elif "bool" in kinds:
        remedy = "pack the booleans as the other was packed, such as by numpy.packbits(x, axis=-1)"
    elif "int8" in kinds:
        remedy = (
            "x.view(numpy.uint8) ^ 128 gives the bits of sentence-transformers' 'binary', which is "
            "packbits minus 128; leave out the ^ 128 for packed bytes that were only cast to int8"
        )
    else:
        remedy = "if their bytes are in one order, view both as uint8"
    first, second = (f"{name} {'is a' if x == _PACKED else 'holds'} {x}" for name, x in zip(names, kinds))
    raise TypeError(f"{first} but {second}, and their bit orders may differ; {remedy}")


def check_widths(names: tuple[str, str], bits: int, other_bits: int) -> None:
    if bits != other_bits:
        raise ValueError(
            f"all rows must be equally wide, but those of {names[0]} have {bits:,} bits and those of "
            f"{names[1]} have {other_bits:,}"
        )
    if bits > MAX_BITS:
        raise ValueError(f"a row may have at most {MAX_BITS:,} bits, but these have {bits:,}")
