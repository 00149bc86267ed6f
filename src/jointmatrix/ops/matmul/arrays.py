"""A call's arrays as the kernels take them: with both axes, and as few batch axes as the strides allow."""

from __future__ import annotations

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.language import cdiv
from jointmatrix.ops.matmul.call import Call, Checked
from jointmatrix.ops.matmul.launches import Arrays
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.shapes import Shapes, as_matrix, broadcast, merge_batches, without_repeats


def kernel_arrays(call: Call, checked: Checked, c: View | None, d: View, merge: bool) -> Arrays:
    """Each as (*batch, rows, columns)."""
    shapes, batch, dtype = checked.shapes, checked.shapes.batch, checked.dtype

    def batched(view: View, vector_axis: int) -> Geometry:
        matrix = as_matrix(view.geometry, vector_axis)
        return broadcast(matrix, (*batch, *matrix.shape[-2:]), "an operand")

    a, b = call.a, call.b
    packed_axis = None if dtype.per_byte == 1 else shapes.axes[-1] - len(batch) - 2
    if packed_axis not in (None, -1, -2):
        raise ValueError(
            f"a result of {dtype} cannot be packed along a batch axis; give b an axis of length 1"
        )
    by_row = [batched(a.view, 1), shapes.with_both_axes(d.geometry)]
    by_row += [shapes.with_both_axes(c.geometry)] if c else []
    by_row += [batched(a.metadata, 1)] if a.metadata else []
    found = [batched(b.view, 0), *by_row]
    found = merge_batches(*found) if merge and packed_axis != -2 else found
    y, x, result, *rest = found

    c = c and c._replace(geometry=without_repeats(rest[0], own_axes=0))
    metadata = a.metadata and a.metadata._replace(geometry=without_repeats(rest[-1]))
    if b.metadata:  # it has no batch axes of its own
        matrix = as_matrix(b.metadata.geometry, 0)
        metadata = b.metadata._replace(
            geometry=broadcast(matrix, (1,) * (len(y.shape) - 2) + matrix.shape, "b")
        )
    sizes = [*result.shape]
    sizes[packed_axis or -1] = cdiv(sizes[packed_axis or -1], dtype.per_byte)
    stored = result._replace(shape=tuple(sizes))
    return Arrays(
        a.view._replace(geometry=without_repeats(x)),
        b.view._replace(geometry=without_repeats(y)),
        Operand(d._replace(geometry=stored), dtype, result.shape, packed_axis),
        metadata,
        c,
    )


def transposed_axes(shapes: Shapes) -> tuple[int, ...]:
    """The result's axes, among those of its transpose."""
    rows = len(shapes.batch)
    return tuple(axis if axis < rows else 2 * rows + 1 - axis for axis in shapes.axes)
