"""Checks the operands of a scaled product, and launches it."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, float32, uint4, uint16, uint64, unsigned
from jointmatrix.frontend.capture import Captured, Known
from jointmatrix.frontend.compound import Packing
from jointmatrix.ir import Options
from jointmatrix.isa.arithmetic import PROMOTION_STEP
from jointmatrix.isa.targets import CPU, Target
from jointmatrix.language import cdiv
from jointmatrix.language.packed import PackedArray
from jointmatrix.language.sparse import SparseArray
from jointmatrix.operands.quantized import Block
from jointmatrix.ops.common.problem import MemoryLayout, Problem
from jointmatrix.ops.matmul.kernels import gemv, skinny
from jointmatrix.ops.matmul.kernels.epilogue import Epilogue
from jointmatrix.ops.matmul.kernels.scaled import (
    HOOK_STEP,
    Config,
    Factor,
    Observer,
    observed_matmul,
    scaled_matmul,
)
from jointmatrix.ops.matmul.launches import Arrays
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.scaled import config, few_tokens
from jointmatrix.ops.matmul.scaled.config import Schedule, Stored
from jointmatrix.ops.matmul.shapes import as_matrix, swapped
from jointmatrix.ops.matmul.split import launch_sum, scratch_for_parts
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.plan import Kernel, Recorder, persistent

_OBSERVED_SIDE = 64


class Product(NamedTuple):
    """The operands in the kernel's order. If `transposed`, it computes `b.T @ a.T`, and `left` is b."""

    left: Operand
    right: Operand
    transposed: bool
    k: int
    arithmetic: Config  # of the general kernel
    schedule: Schedule | gemv.Config | skinny.Config


def is_scaled(a: Operand, b: Operand) -> bool:
    return any(x.scaling or x.dtype.is_float8 for x in (a, b))


def _block(x: Operand, is_b: bool) -> Block:
    """As (rows, K). A side that covers its axis is None."""
    assert x.scaling
    rows, cols = (side if side and side < size else None for side, size in zip(x.scaling.block, x.shape))
    return (cols, rows) if is_b else (rows, cols)


def _named(x: Operand) -> str:
    return f"a Quantized of {x.dtype} and shape {x.shape}" if x.scaling else f"{x.dtype} of shape {x.shape}"


def float_types(a: Operand, b: Operand) -> tuple[DType, DType]:
    """The types of the plain product that has this one's sums and result."""
    if not (a.scaling and b.scaling):
        weights, x = (a, b) if a.scaling or (a.dtype.is_float8 and not b.scaling) else (b, a)
        if not x.dtype.is_float:
            raise TypeError(
                f"cannot multiply {_named(a)} by {_named(b)}: beside {weights.dtype} the other must be "
                "floats; convert it, or give it scales with jm.Quantized"
            )
        if x.metadata and weights.scaling:
            raise TypeError(f"cannot multiply {_named(a)} by {_named(b)} if the unquantised one is a Sparse")
        dtype = x.dtype if x.dtype.bits > 16 or (weights.scaling and x.dtype.bits == 16) else float32
        return dtype, dtype
    if a.dtype.bits != 8 or b.dtype.bits != 8 or a.dtype.is_float != b.dtype.is_float:
        raise TypeError(
            f"cannot multiply {_named(a)} by {_named(b)}: both must hold 8-bit floats, or both 8-bit "
            "integers; use .dequantize() on one"
        )
    width = _block(a, False)[1]
    if width != _block(b, True)[1] or (width or 0) % PROMOTION_STEP:
        raise ValueError(
            f"along K, both blocks must be whole or the same multiple of {PROMOTION_STEP}, but a of shape "
            f"{a.shape} has blocks of {a.scaling.block}, and b of shape {b.shape} has blocks of "
            f"{b.scaling.block}"
        )
    return float32, float32


def stored(x: Operand, is_b: bool) -> Stored:
    if not x.scaling:
        return Stored(x.dtype, sparse=bool(x.metadata))
    scales, zeros, _ = x.scaling
    return Stored(
        x.dtype, scales.geometry.dtype, zeros and zeros.geometry.dtype, _block(x, is_b), bool(x.metadata)
    )


def choose(a: Operand, b: Operand, problem: Problem, target: Target, is_packed: bool) -> Product:
    """The instructions take a sparse or widened operand on the left, and have few columns, not few rows.
    A result that `is_packed` takes the general kernel, with all of K."""
    x, y = stored(a, False), stored(b, True)
    if x.sparse or y.sparse:
        transposed = y.sparse
    elif x.dtype.bits != y.dtype.bits or bool(x.zeros) != bool(y.zeros):
        transposed = (y.dtype.bits, not y.zeros) < (x.dtype.bits, not x.zeros)
    else:
        transposed = problem.m <= 64 and problem.m < problem.n
    if transposed:
        a, b, x, y, problem = b, a, y, x, problem._replace(m=problem.n, n=problem.m)
    general = config.choose(x, y, problem, target)
    thin = few_tokens.for_cpu(x, y, problem) if target is CPU else few_tokens.for_gpu(x, y, problem, target)
    schedule = general._replace(part=problem.k) if is_packed else thin or general
    return Product(a, b, transposed, problem.k, general.config, schedule)


def wanted_copies(product: Product, device: Device) -> tuple[bool, bool]:
    """Whether a, and b, is first copied with its runs along K, in its own type."""

    def is_wanted(x: Operand, is_b: bool, other: Operand) -> bool:
        if x.axis is not None and x.axis != x.k_axis(is_b):
            return True
        view = x.view._replace(geometry=as_matrix(x.view.geometry, 1))
        view = swapped(view) if x.k_axis(is_b) == -2 else view
        storage = MemoryLayout.of(view)
        if isinstance(product.schedule, gemv.Config):
            return x is product.left and view.geometry.strides[-1] != 1
        if isinstance(product.schedule, skinny.Config):
            return not (storage.aligned and storage.row_major)
        if device.runs_cpu_kernels or device.target.name != "sm_90":
            return False
        is_readable = storage.tma and (storage.row_major or x.dtype.bits == 16)
        return not is_readable and (not x.scaling or x.dtype.bits == other.dtype.bits)

    a, b = product[1::-1] if product.transposed else product[:2]
    return is_wanted(a, False, b), is_wanted(b, True, a)


def _factors(product: Product, arrays: Arrays) -> tuple[Factor, Factor]:
    """`arrays` is in the kernel's order."""

    def factor(x: Operand, data: Any, is_b: bool) -> Factor:
        last = len(data.geometry.shape) - 1
        if x.metadata:
            metadata: Any = arrays.metadata
            nibbles = PackedArray(metadata, 2 * metadata.geometry.shape[-1], Packing(uint4, last))
            data = SparseArray(data, nibbles, product.k, Packing(x.dtype, last))
        elif x.axis is not None:
            data = PackedArray(data, product.k, Packing(x.dtype, last))
        scales, zeros = x.scaling[:2] if x.scaling else (None, None)
        return Factor(data, *(z and swapped(z) if is_b else z for z in (scales, zeros)))

    left = factor(product.left, arrays.a, product.transposed)
    return left, factor(product.right, swapped(arrays.b), not product.transposed)


def launch_product(plan: Recorder, product: Product, arrays: Arrays, epilogue: Epilogue) -> None:
    (left, right), d = _factors(product, arrays), arrays.d.in_kernel()
    schedule, shape = product.schedule, arrays.d.shape
    if isinstance(schedule, Schedule) and schedule.part < product.k:
        _launch_split_k(plan, schedule, left, right, d, product.k, epilogue)
    elif isinstance(schedule, Schedule):
        kernel = Kernel(scaled_matmul, Options(work_group=True, pdl_wait=True))
        plan.launch(kernel, persistent, left, right, d, None, epilogue, schedule.config)
    elif isinstance(schedule, gemv.Config):
        words, x = few_tokens.as_runs(arrays.a, right.data, schedule)
        kernel = Kernel(gemv.gemv, Options(work_group=True, for_host=True))
        plan.launch(kernel, persistent, left._replace(data=words), x, d, epilogue, schedule)
    else:
        weights = left._replace(data=few_tokens.as_words(arrays.a, uint16))
        x = few_tokens.as_words(right.data, uint64)
        options = Options(schedule.split_k, pdl_wait=True, pdl_launch=schedule.pdl_launch)
        grid = cdiv(shape[-2], schedule.rows), prod(shape[:-2])
        plan.launch(Kernel(skinny.skinny_matmul, options), grid, weights, x, d, epilogue, schedule)


def _launch_split_k(
    plan: Recorder, schedule: Schedule, left: Factor, right: Factor, d: View, k: int, epilogue: Epilogue
) -> None:
    """A second kernel adds the parts' sums."""
    chosen = schedule.config
    parts = scratch_for_parts(plan, d, chosen.total_type, cdiv(k, schedule.part))
    kernel = Kernel(scaled_matmul, Options(work_group=True, pdl_wait=True, pdl_launch=True))
    plan.launch(kernel, persistent, left, right, parts, schedule.part // chosen.tile[2], None, chosen)
    launch_sum(plan, parts, d, epilogue)


def hook_step(product: Product) -> int:
    return HOOK_STEP << bool(product.left.metadata)


def launch_observed(
    plan: Recorder,
    product: Product,
    arrays: Arrays,
    epilogue: Epilogue,
    hook: Captured,
    axes: tuple[int, ...] | None,
) -> None:
    """With `on_accumulator`, whose coordinates are `axes`."""
    chosen = product.arithmetic._replace(tile=(_OBSERVED_SIDE, _OBSERVED_SIDE, hook_step(product)))
    plain = plan.scratch(arrays.d.shape, chosen.total_type)
    bare = epilogue._replace(c=None, alpha=None, beta=None, hook=None, work_type=chosen.total_type)
    launch_product(plan, product, arrays._replace(d=Operand.plain(plain)), bare)
    observer = Observer(hook, Known(axes), unsigned(chosen.total_type.bits))
    kernel, d = Kernel(observed_matmul, Options(work_group=True)), arrays.d.in_kernel()
    plan.launch(kernel, persistent, *_factors(product, arrays), d, plain, epilogue, observer, chosen)
