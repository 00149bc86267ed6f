"""The input and the filters as the kernels read them: in place, or through a copy that also runs a hook."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.libraries import Allocator
from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Launch
from jointmatrix.backends.simt.shared import CHUNK_BYTES
from jointmatrix.operands.array import allocator
from jointmatrix.ops import hooks
from jointmatrix.ops.matmul.problem import Storage
from jointmatrix.ops.matmul.repack import prepare_copy

CHANNELS_LAST = (0, 2, 3, 1)
_AXES = {"on_input": "n, c, h, w", "on_weight": "k, c, r, s"}
_UNMOVED, _TAPS_FIRST = (0, 1, 2, 3), (2, 3, 0, 1)


class Operand(NamedTuple):
    view: View  # what the kernel reads; a copy has no address yet
    allocate: Allocator | None = None
    copy: Launch | None = None  # takes the copy's address, the caller's, and the hook's values


def merged(array: Geometry, start: int, stop: int) -> Geometry | None:
    """With the axes from `start` up to `stop` as one, if the strides allow."""
    dtype, shape, strides = array
    moving = [axis for axis in range(start, stop) if shape[axis] > 1]
    if any(strides[outer] != strides[inner] * shape[inner] for outer, inner in pairwise(moving)):
        return None
    stride = strides[moving[-1]] if moving else dtype.itemsize
    return Geometry(
        dtype,
        (*shape[:start], prod(shape[start:stop]), *shape[stop:]),
        (*strides[:start], stride, *strides[stop:]),
    )


def split(array: Geometry, axis: int, outer: int, inner: int) -> Geometry:
    dtype, shape, strides = array
    steps = strides[axis] * inner, strides[axis]
    return Geometry(
        dtype,
        (*shape[:axis], outer, inner, *shape[axis + 1 :]),
        (*strides[:axis], *steps, *strides[axis + 1 :]),
    )


def _suits_vectors(view: View, on_cpu: bool) -> bool:
    dtype, shape, strides = view.geometry
    if on_cpu:
        return shape[-1] == 1 or strides[-1] == dtype.itemsize
    return Storage.of(view)[:2] == (True, True)


def image(x: View, hook: Callable[..., Any] | None, in_runs: bool, on_cpu: bool, like: View) -> Operand:
    """`x` as (n, h, w, c). `in_runs` says that its channels are to be read by vectors."""
    dtype, shape, _ = x.geometry
    in_place = x._replace(geometry=x.geometry.transposed(CHANNELS_LAST))
    if hook is None and (not in_runs or _suits_vectors(in_place, on_cpu)):
        return Operand(in_place)
    order = CHANNELS_LAST if in_runs else _UNMOVED
    stored = Geometry.dense(dtype, x.geometry.transposed(order).shape)
    target = x._replace(address=0, geometry=stored.transposed(_inverse(order)), writable=True)
    copy = _copy(target, x, hook, "on_input", order, [(1, 3)] * in_runs, order)
    view = target._replace(geometry=target.geometry.transposed(CHANNELS_LAST))
    return Operand(view, allocator((prod(shape),), dtype, like), copy)


def filters(w: View, hook: Callable[..., Any] | None, by_vectors: bool, on_cpu: bool, like: View) -> Operand:
    """`w` as (filter, K), where K runs through (r, s, c)."""
    dtype, (count, channels, rows, cols), _ = w.geometry
    flat = merged(w.geometry.transposed(CHANNELS_LAST), 1, 4)
    if hook is None and flat and (not by_vectors or _suits_vectors(w._replace(geometry=flat), on_cpu)):
        return Operand(w._replace(geometry=flat))
    size, depth = dtype.itemsize, rows * cols * channels
    pitch = depth + -depth % (CHUNK_BYTES // size)
    strides = (pitch * size, size, cols * channels * size, channels * size)
    target = w._replace(address=0, geometry=w.geometry._replace(strides=strides), writable=True)
    copy = _copy(target, w, hook, "on_weight", CHANNELS_LAST, [(1, 4), (1, 3)], _TAPS_FIRST)
    view = target._replace(geometry=Geometry(dtype, (count, depth), (pitch * size, size)))
    return Operand(view, allocator((count * pitch,), dtype, like), copy)


def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def _copy(
    target: View,
    source: View,
    hook: Callable[..., Any] | None,
    name: str,
    stored: tuple[int, ...],
    merges: list[tuple[int, int]],
    otherwise: tuple[int, ...],
) -> Launch | None:
    """The copy's tiles span its last two axes, which should be long. So it takes the axes as they are
    `stored`, with the first of `merges` that the strides and the hook allow; or else in another order."""
    count = (
        0 if hook is None else hooks.operand_coordinates(hook, name, source.geometry.dtype, 4, _AXES[name])
    )
    for merge in [] if count else merges:
        to, of = (merged(x.geometry.transposed(stored), *merge) for x in (target, source))
        if to and of:
            return prepare_copy(target._replace(geometry=to), source._replace(geometry=of), hook)
    target, source = (x._replace(geometry=x.geometry.transposed(otherwise)) for x in (target, source))
    return prepare_copy(target, source, hook, _inverse(otherwise)[:count])
