"""The product with `on_accumulator`: a work-group kernel that calls the hook after each step of K."""

from __future__ import annotations

from typing import Any, NamedTuple

from jointmatrix.dtypes import DType, unsigned
from jointmatrix.frontend.capture import Captured
from jointmatrix.ir import Options
from jointmatrix.language import Const, apply, bitcast, cdiv, fill, load, mad, store, tiles
from jointmatrix.language.packed import in_whole_bytes
from jointmatrix.language.private import as_operand
from jointmatrix.ops import hooks
from jointmatrix.ops.hook_checks import check_hook
from jointmatrix.ops.hooks import apply_hook, is_due
from jointmatrix.ops.matmul.launches import Arrays
from jointmatrix.ops.matmul.problem import Problem, ProductKind
from jointmatrix.ops.matmul.split import Parts
from jointmatrix.ops.matmul.tiles import (
    Tail,
    batch_index,
    finish,
    rows_per_metadata_byte,
    without_negative_zeros,
)
from jointmatrix.runtime.plan import Kernel, Recorder, persistent

NAME = "on_accumulator"
_SIDE = 64


class Config(NamedTuple):
    a_type: DType
    b_type: DType
    sum_type: DType
    sum_bits: DType
    form: ProductKind
    step: int  # in rows of B, as it is stored
    is_split: bool
    axes: tuple[int, ...] | None  # of the result, that are the hook's coordinates; None if it takes none


def _mad_step(a: Any, b: Any, metadata: Any, acc: Any, row: Any, col: Any, k: Any, config: Config) -> Any:
    (op, sparse), span, slots = config.form, rows_per_metadata_byte(config.a_type), None
    if sparse:
        slots = load(metadata, (row, k // span), (_SIDE, config.step // span), "a")
    x = as_operand(load(a, (row, k >> sparse), (_SIDE, config.step >> sparse), "a"), config.a_type, slots)
    return mad(x, as_operand(load(b, (k, col), (config.step, _SIDE), "b"), config.b_type), acc, op=op)


def _hooked(hook: Any, sums: Any, d: Any, corner: tuple[Any, ...], step: Any, config: Config) -> Any:
    def at_step(x: Any, *at: Any) -> Any:
        return hook(x) if config.axes is None else hook(x, *at, step)

    return apply_hook(at_step, config.axes or (), sums, d, corner, config.sum_type)


def _hooked_matmul(
    a: Any, b: Any, d: Any, metadata: Any, tail: Any, hook: Any, part: Any, config: Const
) -> None:
    """Where the plain product splits K, so does this, for the same bits. The hook then sees the sum of the
    finished parts and the current one, and a sum that it changes takes the place of both."""

    def resume(seen: Any, new: Any, done: Any, acc: Any) -> tuple[Any, Any]:
        is_same = bitcast(seen, config.sum_bits) == bitcast(new, config.sum_bits)
        return done if is_same else new, acc if is_same else 0

    for corner in tiles(d.shape, (_SIDE, _SIDE)):
        batch, row, col = corner[:-2], corner[-2], corner[-1]
        x, y = a[batch_index(a, batch)], b[batch_index(b, batch)]
        slots = None if metadata is None else metadata[batch_index(metadata, batch)]
        total, step = fill(0, (_SIDE, _SIDE), config.sum_type), 0
        if config.is_split:
            for start in range(0, y.shape[0], part):
                stop, span = start + part, rows_per_metadata_byte(config.a_type)
                left, right = x[:, start >> config.form.sparse : stop >> config.form.sparse], y[start:stop]
                kept = None if slots is None else slots[:, start // span : stop // span]
                acc = fill(0, (_SIDE, _SIDE), config.sum_type)
                for k in range(0, right.shape[0], config.step):
                    acc = _mad_step(left, right, kept, acc, row, col, k, config)
                    if is_due(hook, step):
                        seen = total + acc
                        new = _hooked(hook, seen, d, corner, step, config)
                        total, acc = apply(resume, seen, new, total, acc)
                    step += 1
                total += acc
        else:
            for k in range(0, y.shape[0], config.step):
                total = _mad_step(x, y, slots, total, row, col, k, config)
                if is_due(hook, k // config.step):
                    total = _hooked(hook, total, d, corner, k // config.step, config)
        result = finish(without_negative_zeros(total), d, batch, row, col, tail)
        store(in_whole_bytes(d[batch]), (row, col), result)


_KERNEL = Kernel(_hooked_matmul, Options(work_group=True))


def coordinate_count(hook: Captured | None, dtype: DType, ndim: int) -> int:
    """Of a hook on the sums of a result with `ndim` axes, which are of `dtype`."""
    axes = "one for each axis of the result, and the step"
    return 0 if hook is None else hooks.operand_coordinates(hook, NAME, dtype, ndim + 1, axes)


def launch_hooked(
    plan: Recorder,
    hook: Captured,
    axes: tuple[int, ...] | None,
    shape: tuple[int, ...],
    problem: Problem,
    form: ProductKind,
    parts: Parts,
    arrays: Arrays,
    tail: Tail,
) -> None:
    """`shape` is the result's, as the caller knows it."""
    (a, b, result, metadata, _), dtype = arrays, problem.sum_type
    step = hooks.step_length(problem.a_type, problem.b_type) << form.sparse
    is_split = parts.number > 1 and dtype.is_float
    runs = parts.runs(problem.k) if is_split else [(0, 1, problem.k)]
    if steps := sum(count * cdiv(length, step) for _, count, length in runs):
        check_hook(plan, hook, dtype, (*shape, steps))
    config = Config(problem.a_type, problem.b_type, dtype, unsigned(dtype.bits), form, step, is_split, axes)
    plan.launch(_KERNEL, persistent, a, b, result.in_kernel(), metadata, tail, hook, parts.length, config)
