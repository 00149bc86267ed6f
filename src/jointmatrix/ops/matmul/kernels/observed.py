"""The product with `on_accumulator`, which is called after each step of K."""

from __future__ import annotations

from jointmatrix.language import Array, Const, Matrix, Scalar, apply, bitcast, fill, load, mad, store, tiles
from jointmatrix.ops.common.kernels.hooks import StepHook, apply_hook, is_due
from jointmatrix.ops.matmul.kernels.epilogue import (
    Epilogue,
    batch_index,
    finish,
    without_negative_zeros,
)


def observed_matmul(
    a: Array,
    b: Array,
    d: Array,
    epilogue: Epilogue,
    config: Const,
    hook: StepHook,
    axes: Const,
    bits_type: Const,
    part_length: Scalar,
    ends_within_step: Const,
) -> None:
    """`axes` are the result's that the hook takes as coordinates, if any. `bits_type` is as wide as a sum.

    Where the plain product splits K, so does this, for the same bits. The hook then sees the sum of the
    finished parts and the current one, and a sum that it changes takes the place of both.
    """
    rows, cols, depth = config.tile

    def resume(seen: Scalar, new: Scalar, done: Scalar, acc: Scalar) -> tuple[Scalar, Scalar]:
        is_same = bitcast(seen, bits_type) == bitcast(new, bits_type)
        return done if is_same else new, acc if is_same else 0

    for corner in tiles(d.shape, (rows, cols)):
        batch, row, col = corner[:-2], corner[-2], corner[-1]

        def multiply(x: Array, y: Array, k: Scalar, acc: Matrix) -> Matrix:
            left = load(x, (row, k), (rows, depth), "a", config.a_type)
            return mad(left, load(y, (k, col), (depth, cols), "b", config.b_type), acc, op=config.op)

        def observe(acc: Matrix, step: Scalar) -> Matrix:
            def at_step(value: Scalar, *at: Scalar) -> Scalar:
                return hook.function(value) if axes is None else hook.function(value, *at, step)

            return apply_hook(at_step, axes or (), acc, d, corner, config.acc_type)

        x, y = a[batch_index(a, batch)], b[batch_index(b, batch)]
        total, step = fill(0, (rows, cols), config.acc_type), 0
        if part_length is None:
            for k in range(0, y.shape[0], depth):
                total = multiply(x, y, k, total)
                if is_due(hook, k // depth):
                    total = observe(total, k // depth)
        else:
            for start in range(0, y.shape[0], part_length):
                stop = min(start + part_length, y.shape[0])
                left, right = (x[:, :stop], y[:stop]) if ends_within_step else (x, y)
                acc = fill(0, (rows, cols), config.acc_type)
                for k in range(start, stop, depth):
                    acc = multiply(left, right, k, acc)
                    if is_due(hook, step):
                        seen = total + acc
                        total, acc = apply(resume, seen, observe(seen, step), total, acc)
                    step += 1
                total += acc
        store(d[batch], (row, col), finish(without_negative_zeros(total), d, batch, row, col, epilogue))
