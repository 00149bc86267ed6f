"""Checks the operands of a scaled product, and prepares its launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.backends.interface import Grid, Launch
from jointmatrix.dtypes import DType, float32, uint4, uint8, uint16, uint64, unsigned
from jointmatrix.frontend.capture import Capture, Hook, Known
from jointmatrix.frontend.compound import Packing
from jointmatrix.ir import Options
from jointmatrix.isa.arithmetic import PROMOTION_STEP
from jointmatrix.isa.targets import CPU, Target
from jointmatrix.language import cdiv
from jointmatrix.language.packed import PackedArray
from jointmatrix.language.sparse import SparseArray
from jointmatrix.operands.array import allocator
from jointmatrix.operands.quantized import Block
from jointmatrix.ops.matmul.launches import Arrays
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.problem import MemoryLayout, Problem
from jointmatrix.ops.matmul.repack import swapped
from jointmatrix.ops.matmul.scaled import config, gemv, skinny
from jointmatrix.ops.matmul.scaled.config import Schedule, Stored
from jointmatrix.ops.matmul.scaled.kernel import (
    HOOK_STEP,
    Config,
    Factor,
    Observer,
    add_parts,
    observed_matmul,
    scaled_matmul,
)
from jointmatrix.ops.matmul.shapes import as_matrix
from jointmatrix.ops.matmul.tiles import Tail
from jointmatrix.runtime.kernel import Kernel, Persistent, persistent, prepare
from jointmatrix.runtime.places import Place

_FAR = 1 << 52  # between the stand-in addresses of a prepared launch
_SCRATCH = 8  # the number of a stand-in after all of the operands'
_OBSERVED_SIDE = 64
_ADDED, _ADDED_SIDE = 1024, 256  # the elements of `add_parts`'s tile, and the most along a run
# It takes the stand-ins' addresses by their numbers, the other values, and a stream.
Run = Callable[[Any, Sequence[Any], int], None]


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
    thin = gemv.choose(x, y, problem) if target is CPU else skinny.choose(x, y, problem, target)
    schedule = general._replace(part=problem.k) if is_packed else thin or general
    return Product(a, b, transposed, problem.k, general.config, schedule)


def wanted_copies(product: Product, place: Place) -> tuple[bool, bool]:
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
        if place.runs_cpu_kernels or place.target.name != "sm_90":
            return False
        is_readable = storage.tma and (storage.row_major or x.dtype.bits == 16)
        return not is_readable and (not x.scaling or x.dtype.bits == other.dtype.bits)

    a, b = product[1::-1] if product.transposed else product[:2]
    return is_wanted(a, False, b), is_wanted(b, True, a)


def _stand_in(view: View, number: int) -> View:
    """The passes see that it overlaps no other, as the caller has made sure. `number` is its address's."""
    return view._replace(address=(number + 1) * _FAR + view.address % 16)


def _factors(product: Product, arrays: Arrays) -> tuple[Factor, Factor, int]:
    """And how many of the launch's values precede the tail's. `arrays` is in the kernel's order."""
    numbers, factors = iter(range(3 + bool(arrays.metadata), _SCRATCH)), []
    for is_b in False, True:
        is_left = is_b == product.transposed
        x, k = product.left if is_left else product.right, product.k
        data: Any = _stand_in(arrays.a if is_left else swapped(arrays.b), is_b)
        last = len(data.geometry.shape) - 1
        if x.metadata:
            metadata: Any = _stand_in(arrays.metadata or x.metadata, 3)
            nibbles = PackedArray(metadata, 2 * metadata.geometry.shape[-1], Packing(uint4, last))
            data = SparseArray(data, nibbles, k, Packing(x.dtype, last))
        elif x.axis is not None:
            data = PackedArray(data, k, Packing(x.dtype, last))
        views = x.scaling[:2] if x.scaling else (None, None)
        factors.append(
            Factor(data, *(z and _stand_in(swapped(z) if is_b else z, next(numbers)) for z in views))
        )
    left, right = factors[::-1] if product.transposed else factors
    return left, right, next(numbers, _SCRATCH)


def _bound(kernel: Kernel, grid: Grid | Persistent, own: Sequence[Any], tail: Tail | None, *rest: Any) -> Run:
    """`own` has stand-ins for the arrays. The values of the tail and the rest follow them."""
    # The stand-ins tell the passes all, unless a c may be the result or a hook has arrays of its own.
    is_settled = not any(isinstance(x, Observer) for x in rest) and (
        not tail or (tail.epilogue is None and not any(tail.c is x for x in own if x is not None))
    )
    launch, capture = prepare(kernel, grid, *own, tail, *rest, settled=is_settled), Capture()
    capture.freeze(tuple(own), "", True)
    template, addresses = capture.values, {view.address for view in capture.views}
    slots = [(i, x // _FAR - 1) for i, x in enumerate(template) if x in addresses]

    def run(arrays: Sequence[Any], values: Sequence[Any], stream: int) -> None:
        assert launch
        filled = [*template, *values]
        for slot, number in slots:
            filled[slot] = arrays[number]
        launch(filled, stream)

    return run


def _result(arrays: Arrays, tail: Tail) -> tuple[Any, Tail]:
    """A c with the result's strides may be the result itself."""
    d = _stand_in(arrays.d.view, 2)
    is_alike = tail.c and tail.c.geometry == d.geometry and tail.c.address % 16 == d.address % 16
    c = tail.c and (d if is_alike else _stand_in(tail.c, _SCRATCH + 1))
    return arrays.d._replace(view=d).in_kernel(), tail._replace(c=c)


def prepare_product(product: Product, arrays: Arrays, tail: Tail, like: View) -> Launch:
    """It takes the addresses of a, b, the result, any metadata, a's and then b's scales and zeros, and then
    the tail's values."""
    (left, right, count), (d, tail) = _factors(product, arrays), _result(arrays, tail)
    schedule, shape = product.schedule, arrays.d.shape
    if isinstance(schedule, Schedule) and schedule.part < product.k:
        return _in_parts(schedule, (left, right, d), count, product.k, tail, like)
    if isinstance(schedule, Schedule):
        options = Options(work_group=True, pdl_wait=True)
        run = _bound(
            Kernel(scaled_matmul, options), persistent, (left, right, d, None), tail, schedule.config
        )
    elif isinstance(schedule, gemv.Config):
        own = *gemv.as_words(left, getattr(left.data, "data", left.data), right.data, schedule), d
        run = _bound(Kernel(gemv.gemv, Options(work_group=True)), persistent, own, tail, schedule)
    else:
        own = (
            left._replace(data=skinny.as_words(left.data.data, uint16)),
            skinny.as_words(right.data, uint64),
            d,
        )
        kernel = Kernel(
            skinny.skinny_matmul,
            Options(schedule.parts, unchecked=True, pdl_wait=True, pdl_launch=schedule.pdl_launch),
        )
        run = _bound(kernel, (cdiv(shape[-2], schedule.rows), prod(shape[:-2]), 1), own, tail, schedule)
    return lambda values, stream: run(values, values[count:], stream)


def _in_parts(
    schedule: Schedule, own: tuple[Factor, Factor, View], count: int, k: int, tail: Tail, like: View
) -> Launch:
    """Of K. A second kernel adds their sums."""
    (left, right, d), chosen, parts = own, schedule.config, cdiv(k, schedule.part)
    shape = d.geometry.shape
    *batch, m, n = shape
    # The sums have the result's contiguous axis, in runs that start on 16 bytes.
    is_row_major = MemoryLayout.of(d).row_major
    runs, length = (m, n) if is_row_major else (n, m)
    padded = Geometry.dense(chosen.total_type, (*batch, parts, runs, length + -length % 4))
    stack = like._replace(
        address=0, geometry=padded._replace(shape=(*batch, parts, runs, length)), writable=True
    )
    sums = _stand_in(stack if is_row_major else swapped(stack), 0)
    kernel = Kernel(scaled_matmul, Options(work_group=True, pdl_wait=True, pdl_launch=True))
    turns = schedule.part // chosen.tile[2]
    run = _bound(kernel, persistent, (left, right, _stand_in(sums, 2), turns), None, chosen)
    side = min(_ADDED_SIDE, 1 << (length - 1).bit_length())
    tile = (_ADDED // side, side)[:: 1 if is_row_major else -1]
    adder = Kernel(add_parts, Options(work_group=True, pdl_wait=True))
    add = _bound(
        adder, (prod(batch) * cdiv(m, tile[0]) * cdiv(n, tile[1]), 1, 1), (sums, d), tail, parts, tile
    )
    allocate = allocator((prod(padded.shape), chosen.total_type.itemsize), uint8, like)

    def launch(values: Sequence[Any], stream: int) -> None:
        _memory, address = allocate()
        run([*values[:2], address, *values[3:count]], (), stream)
        add([address, None, values[2]], values[count:], stream)

    return launch


def hook_step(product: Product) -> int:
    return HOOK_STEP << bool(product.left.metadata)


def prepare_observed(
    product: Product,
    arrays: Arrays,
    tail: Tail,
    like: View,
    hook: Callable[..., Any],
    axes: tuple[int, ...] | None,
) -> Launch:
    """As `prepare_product`, with the values of `on_accumulator` last. `axes` are its coordinates."""
    chosen = product.arithmetic._replace(tile=(_OBSERVED_SIDE, _OBSERVED_SIDE, hook_step(product)))
    total, shape = chosen.total_type, arrays.d.shape
    plain = like._replace(address=0, geometry=Geometry.dense(total, shape), writable=True)
    no_tail = tail._replace(c=None, alpha=None, beta=None, epilogue=None, work_type=total)
    multiply = prepare_product(product, arrays._replace(d=Operand.plain(plain)), no_tail, like)
    allocate = allocator((prod(shape), total.itemsize), uint8, like)

    (left, right, count), (d, tail) = _factors(product, arrays), _result(arrays, tail)
    observer = Observer(Hook(hook), Known(axes), unsigned(total.bits))
    own = left, right, d, _stand_in(plain, _SCRATCH)
    run = _bound(Kernel(observed_matmul, Options(work_group=True)), persistent, own, tail, observer, chosen)

    def launch(values: Sequence[Any], stream: int) -> None:
        _memory, address = allocate()
        multiply([*values[:2], address, *values[3:count]], stream)
        run({**dict(enumerate(values[:count])), _SCRATCH: address}, values[count:], stream)

    return launch
