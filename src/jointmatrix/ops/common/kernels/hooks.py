"""How kernels call hooks. The op has checked that each is pure, and returns one number."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple, TypeAlias

from jointmatrix.dtypes import DType
from jointmatrix.language import Array, Matrix, Scalar, apply, convert

Hook: TypeAlias = Annotated[Any, "Hook"]  # a function of scalars, which an op passes as a `Captured`


class StepHook(NamedTuple):
    """`on_accumulator`."""

    function: Hook
    steps: tuple[Scalar, Scalar] | None  # the first and last at which it may change a sum, if they are known


def is_due(hook: StepHook, step: Scalar) -> Scalar:
    return True if hook.steps is None else hook.steps[0] <= step <= hook.steps[1]


def between_steps(first: Scalar, last: Scalar, hook: Hook, x: Scalar, *at: Scalar) -> Scalar:
    """As a `partial` of its first three, an `on_accumulator` that an op need not call at any other step."""
    return hook(x, *at) if first <= at[-1] <= last else x


def apply_hook(
    hook: Hook,
    axes: tuple[int, ...],
    m: Matrix,
    array: Array,
    corner: tuple[Scalar, ...],
    dtype: DType | None = None,
    inside: bool = False,
) -> Matrix:
    """The hook of each element of `m`, the tile at `corner` of `array`, in its type or `dtype`.

    `axes` picks the hook's coordinates. Elements outside the array are not passed to it, and become 0.
    `inside` promises that there are none.
    """
    rows, cols = array.shape[-2] - corner[-2], array.shape[-1] - corner[-1]

    def element(x: Scalar, i: Scalar, j: Scalar) -> Scalar:
        at = (*corner[:-2], corner[-2] + i, corner[-1] + j)
        exists = inside or (i < rows and j < cols)
        result = hook(x, *[at[axis] for axis in axes]) if exists else False
        return convert(result, dtype or array.dtype)

    return apply(element, m, coords=True)
