"""Rows of bits, and the forms in which the kernels take them."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from jointmatrix.arrays.view import HOST, Geometry, View
from jointmatrix.dtypes import boolean, int32, uint8
from jointmatrix.language import cdiv
from jointmatrix.ops.search import config
from jointmatrix.ops.search.kernels import direct, lists
from jointmatrix.ops.search.kernels.order import ALIGNMENT, Blocks
from jointmatrix.ops.search.kernels.scores import Scoring, Test
from jointmatrix.ops.search.metrics import read_metric
from jointmatrix.ops.search.views import as_bits, retyped, sliced
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.plan import Recorder

ELEMENT_BITS = {"bool": 1, "int8": 8, "uint8": 8, "uint16": 16, "uint32": 32, "uint64": 64}
_SKEWED_PITCH = 1 << 20  # the most at which a GPU reads unaligned rows where they lie
_SKEWED_WIDTH = 1024  # the most bytes for which it has room for the shifted queries


class Rows(NamedTuple):
    """A 2-D array, and the bits that count in each row. Unless it holds uint8, it is read through a copy."""

    view: View
    bits: int

    @property
    def length(self) -> int:
        return self.view.geometry.shape[0]

    @property
    def clean_bytes(self) -> int:
        return max(self.bits + -self.bits % (8 * ALIGNMENT), 8 * ALIGNMENT) // 8

    @property
    def is_clean(self) -> bool:
        """Each row is contiguous, starts on 16 bytes, and is a multiple of 16 bytes with no spare bits."""
        dtype, _, (pitch, step) = self.view.geometry
        return (
            dtype is uint8
            and self.bits == 8 * self.clean_bytes
            and step == 1
            and self.clean_bytes <= pitch < 2**40
            and (self.view.address | pitch) % ALIGNMENT == 0
        )

    def skewed(self, few: bool) -> config.Skewed | None:
        """How a GPU can read rows that are not clean where they lie. `few` queries need no shifted copies."""
        dtype, (_, width), (pitch, step) = self.view.geometry
        if not (dtype is uint8 and width and step == 1 and 0 < pitch <= _SKEWED_PITCH):
            return None
        unit = gcd(pitch, ALIGNMENT)
        shifted = config.round_up(self.view.address % unit + ALIGNMENT - unit + width, ALIGNMENT)
        return config.Skewed(ALIGNMENT // unit, shifted, pitch) if few or width <= _SKEWED_WIDTH else None

    def part(self, start: int, count: int) -> Rows:
        return Rows(sliced(self.view, start, count), self.bits)

    def cleaned(self, plan: Recorder) -> Rows:
        return (
            self
            if self.is_clean
            else copy_rows(plan, self, plan.scratch((self.length, self.clean_bytes), uint8))
        )

    def source(self, device: Device, where: View | None = None) -> direct.Source:
        """These rows as the kernels of `direct` read them."""
        view, word = self.view, config.word_type(self.clean_bytes)
        source = direct.Source(view, self.length, self.bits, where)
        if device.runs_cpu_kernels:
            last = sliced(view, self.bits // 8, 1, axis=1)
            last = last._replace(geometry=last.geometry.transposed((1, 0)))
            return source._replace(data=as_bits(view), last_bytes=last if self.bits % 8 else None)
        if self.is_clean:
            return source._replace(data=retyped(view, word))
        start = view.address % ALIGNMENT
        geometry = Geometry.dense(word, (cdiv(start + view.geometry.span()[1], word.itemsize),))
        words = View(view.address - start, geometry, *view[2:])
        return source._replace(data=words, start=start, pitch=view.geometry.strides[0])

    def set_bits(self, plan: Recorder) -> View:
        """A column with the number in each clean row."""
        counts = plan.scratch((self.length, 1), int32)
        count_rows(plan, self.source(plan.device), counts, None, _PLAIN_COUNTS, Blocks(1))
        return counts


_PLAIN_COUNTS = Scoring(read_metric("hamming", 0), False, int32)


def copy_rows(plan: Recorder, rows: Rows, target: View) -> Rows:
    """Fills `target` with clean rows, whose padding and spare bits are 0."""
    dtype = rows.view.geometry.dtype
    height, width = (256, 64) if target.device == HOST else (32, 64) if rows.clean_bytes > 32 else (32, 32)
    tile = (height // 4, 256) if dtype is boolean else (height, max(width // dtype.itemsize, 8))
    grid = cdiv(rows.length, tile[0]), cdiv(8 * rows.clean_bytes // ELEMENT_BITS[str(dtype)], tile[1])
    elements = (
        as_bits(target) if dtype is boolean else retyped(target, dtype) if dtype.itemsize > 1 else target
    )
    plan.launch(
        config.subgroup_kernel(lists.copy_rows, plan.device), grid, elements, rows.view, rows.bits, tile
    )
    return Rows(target, 8 * rows.clean_bytes)


def count_rows(
    plan: Recorder, rows: direct.Source, terms: View, test: Test | None, scoring: Scoring, blocks: Blocks
) -> None:
    """Fills a column with each row's term."""
    shape = config.direct_config(scoring, blocks._replace(size=256), rows.bits, plan.device)
    groups = cdiv(terms.geometry.shape[0], shape.share)
    plan.launch(config.direct_kernel(direct.row_terms, shape, plan.device), groups, rows, terms, test, shape)
