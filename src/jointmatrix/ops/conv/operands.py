"""The input and the filters as the kernels read them: in place, or through a copy that also runs a hook."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.dtypes import DType
from jointmatrix.ir import Options
from jointmatrix.isa.layouts import CHUNK_BYTES
from jointmatrix.ops import hooks
from jointmatrix.ops.conv.cpu import reorder_filters
from jointmatrix.ops.conv.rewrite import prepare_rewrite
from jointmatrix.ops.conv.shapes import MAX_COUNT
from jointmatrix.ops.matmul.problem import MemoryLayout
from jointmatrix.ops.matmul.repack import prepare_copy
from jointmatrix.ops.matmul.tf32x3 import prepare_tripled
from jointmatrix.runtime.kernel import Kernel, prepare
from jointmatrix.runtime.places import Place

Order = tuple[int, ...]
_CHANNELS_LAST, _UNMOVED, _TAPS_FIRST = (0, 2, 3, 1), (0, 1, 2, 3), (2, 3, 0, 1)
_AXES = {"on_input": "n, c, h, w", "on_weight": "k, c, r, s"}


class Operand(NamedTuple):
    view: View  # what the kernel reads; a copy has no address yet
    copy: Launch | None = None  # takes the copy's address, the caller's, the hook's values and `sizes`
    sizes: tuple[Any, ...] = ()


def on_cpu(place: Place) -> bool:
    """The checker has no `gather_part`, so it runs the portable kernels even for the CPU."""
    return place.runs_cpu_kernels and not place.check


def merged(array: Geometry, start: int, stop: int) -> Geometry | None:
    """With the axes from `start` up to `stop` as one, if the strides allow."""
    dtype, shape, strides = array
    moving = [axis for axis in range(start, stop) if shape[axis] > 1]
    if any(strides[outer] != strides[inner] * shape[inner] for outer, inner in pairwise(moving)):
        return None
    size, stride = prod(shape[start:stop]), strides[moving[-1]] if moving else dtype.itemsize
    return Geometry(dtype, (*shape[:start], size, *shape[stop:]), (*strides[:start], stride, *strides[stop:]))


def split(array: Geometry, axis: int, outer: int, inner: int) -> Geometry:
    dtype, shape, strides = array
    sizes = (*shape[:axis], outer, inner, *shape[axis + 1 :])
    return Geometry(dtype, sizes, (*strides[:axis], strides[axis] * inner, *strides[axis:]))


def in_whole_vectors(array: Geometry) -> Geometry:
    """With the padding that a copy has at the end of its last axis."""
    *others, last = array.shape
    return array._replace(shape=(*others, last + -last % (CHUNK_BYTES // array.dtype.itemsize)))


def _transposed(view: View, order: Order) -> View:
    return view._replace(geometry=view.geometry.transposed(order))


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _is_aligned(view: View) -> bool:
    storage = MemoryLayout.of(view)
    return storage.row_major and storage.aligned


def image(x: View, hook: Callable[..., Any] | None, in_runs: bool, place: Place) -> Operand:
    """`x` as (n, h, w, c). `in_runs` says that its channels are to be read by vectors."""
    dtype, _, strides = x.geometry
    in_place = _transposed(x, _CHANNELS_LAST)
    readable = not in_runs or (strides[1] == dtype.itemsize if on_cpu(place) else _is_aligned(in_place))
    if hook is None and readable:
        return Operand(in_place)
    copy = copied(x, hook, "on_input", in_runs, place)
    return copy._replace(view=_transposed(copy.view, _CHANNELS_LAST))


def filters(w: View, hook: Callable[..., Any] | None, by_vectors: bool, place: Place) -> Operand:
    """`w` as (filter, K), where K runs through (r, s, c). `by_vectors` makes each filter whole vectors."""
    dtype, (count, channels, rows, cols), _ = w.geometry
    flat = merged(w.geometry.transposed(_CHANNELS_LAST), 1, 4)
    size, depth = dtype.itemsize, rows * cols * channels
    pitch = depth * size + -depth * size % CHUNK_BYTES
    in_vectors = flat and pitch == depth * size and _is_aligned(w._replace(geometry=flat))
    if hook is None and flat and (in_vectors or not by_vectors):
        return Operand(w._replace(geometry=flat))
    strides = (pitch, size, cols * channels * size, channels * size)
    target = w._replace(address=0, geometry=w.geometry._replace(strides=strides), writable=True)
    view = target._replace(geometry=Geometry(dtype, (count, depth), (pitch, size)))
    if hook is None and on_cpu(place):
        views = (_transposed(x, _CHANNELS_LAST) for x in (target, w))
        return Operand(view, prepare(Kernel(reorder_filters, Options()), count, *views))
    return Operand(view, *_copy(target, w, hook, "on_weight", place, [(1, 4), (1, 3)], _TAPS_FIRST))


def tripled(view: View, is_filters: bool, groups: int) -> Operand:
    """For tf32x3: a channels-last copy of an (n, c, h, w) array, with each group's channels tripled."""
    array = view.geometry.transposed(_CHANNELS_LAST)
    source = view._replace(geometry=merged(array, 0, 3) or merged(array, 1, 3) or array)
    copy, launch = prepare_tripled(source, is_filters, groups, array.shape[3] // groups)
    stored = Geometry.dense(array.dtype, (*array.shape[:3], 3 * array.shape[3]))
    return Operand(copy._replace(geometry=stored.transposed(_inverse(_CHANNELS_LAST))), launch)


def copied(
    view: View,
    hook: Callable[..., Any] | None,
    name: str,
    channels_last: bool,
    place: Place,
    dtype: DType | None = None,
) -> Operand:
    """A dense copy with the axes of `view`. One without a hook may have another type."""
    order = _CHANNELS_LAST if channels_last else _UNMOVED
    stored = Geometry.dense(dtype or view.geometry.dtype, view.geometry.transposed(order).shape)
    target = view._replace(address=0, geometry=stored.transposed(_inverse(order)), writable=True)
    return Operand(target, *_copy(target, view, hook, name, place, [(1, 3)] * channels_last, order))


def _is_words(view: View) -> bool:
    """Whether `rewrite` can take this (outer, down, across, channel) array."""
    (dtype, shape, _), flat = view.geometry, merged(view.geometry, 0, 4)
    in_chunks = view.address % CHUNK_BYTES == shape[3] * dtype.itemsize % CHUNK_BYTES == 0
    is_dense = flat is not None and flat.strides[0] == dtype.itemsize
    return (
        in_chunks
        and is_dense
        and prod(shape) * dtype.itemsize % (2 * CHUNK_BYTES) == 0 < prod(shape) < MAX_COUNT
    )


def _copy(
    target: View,
    source: View,
    hook: Callable[..., Any] | None,
    name: str,
    place: Place,
    merges: list[tuple[int, int]],
    otherwise: Order,
) -> tuple[Launch | None, tuple[Any, ...]]:
    """`repack`'s tiles span the last two axes, which should be long. So it takes the axes channels-last,
    with the first of `merges` that the strides and the hook allow, or else in the order `otherwise`."""
    count = (
        0 if hook is None else hooks.operand_coordinates(hook, name, source.geometry.dtype, 4, _AXES[name])
    )
    views = [_transposed(x, _CHANNELS_LAST) for x in (target, source)]
    if hook is not None and not on_cpu(place) and all(map(_is_words, views)):
        return prepare_rewrite(views[1], hook, count, place.target.lanes)
    for merge in [] if count else merges:
        to, of = (merged(x.geometry, *merge) for x in views)
        if to and of:
            return prepare_copy(target._replace(geometry=to), source._replace(geometry=of), hook), ()
    target, source = (_transposed(x, otherwise) for x in (target, source))
    return prepare_copy(target, source, hook, _inverse(otherwise)[:count]), ()
