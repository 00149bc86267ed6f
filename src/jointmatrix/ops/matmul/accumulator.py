"""Checks `on_accumulator`, and launches the product that calls it."""

from __future__ import annotations

from jointmatrix.dtypes import DType, unsigned
from jointmatrix.frontend.capture import Captured
from jointmatrix.ir import Options
from jointmatrix.language import cdiv
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.hook_checks import check_hook
from jointmatrix.ops.matmul.kernels.observed import observed_matmul
from jointmatrix.ops.matmul.launches import Product, kernel_config
from jointmatrix.ops.matmul.split import SplitK
from jointmatrix.runtime.plan import Kernel, Recorder, persistent

_KERNEL, _SIDE = Kernel(observed_matmul, Options(work_group=True)), 64


def coordinate_count(hook: Captured | None, dtype: DType, ndim: int) -> int:
    """Of a hook on the sums of a result with `ndim` axes, which are of `dtype`."""
    axes = "one for each axis of the result, and the step"
    return 0 if hook is None else hooks.operand_coordinates(hook, "on_accumulator", dtype, ndim + 1, axes)


def launch_observed(
    plan: Recorder,
    product: Product,
    split_k: SplitK,
    hook: Captured,
    axes: tuple[int, ...] | None,
    shape: tuple[int, ...],
) -> None:
    """`shape` is the result's, as the caller knows it, and `axes` picks the hook's coordinates."""
    problem, kind, arrays, epilogue = product
    dtype, step = problem.acc_type, hooks.step_length(problem.a_type, problem.b_type) << kind.sparse
    is_split = split_k.parts > 1 and dtype.is_float
    runs = split_k.runs(problem.k) if is_split else [(0, 1, problem.k)]
    if steps := sum(count * cdiv(length, step) for _, count, length in runs):
        check_hook(plan, hook, dtype, (*shape, steps))
    config = kernel_config(product, (_SIDE, _SIDE, step * problem.a_type.per_byte))
    observer = hooks.step_hook(hook), axes, unsigned(dtype.bits)
    parts = (split_k.length, split_k.length % step != 0) if is_split else (None, False)
    plan.launch(_KERNEL, persistent, *arrays.in_kernel(problem), epilogue, config, *observer, *parts)
