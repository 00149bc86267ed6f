"""Checks the operands of a scaled product, and prepares its launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from jointmatrix.arrays.view import View
from jointmatrix.backends.interface import Launch
from jointmatrix.compiler.capture import Capture, Hook, Known
from jointmatrix.compiler.compound import Packing
from jointmatrix.compiler.language import cdiv
from jointmatrix.compiler.packed import PackedArray
from jointmatrix.compiler.sparse import SparseArray
from jointmatrix.dtypes import DType, float32, uint4, uint8, unsigned
from jointmatrix.ir import Options
from jointmatrix.isa.arithmetic import PROMOTION_STEP
from jointmatrix.operands.array import allocator
from jointmatrix.operands.quantized import Block
from jointmatrix.ops.matmul import split
from jointmatrix.ops.matmul.launches import Arrays
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.problem import Problem, Storage
from jointmatrix.ops.matmul.repack import swapped
from jointmatrix.ops.matmul.scaled import config, gemv
from jointmatrix.ops.matmul.scaled.config import Schedule, Stored
from jointmatrix.ops.matmul.scaled.kernel import HOOK_STEP, Factor, Observer, observed_matmul, scaled_matmul
from jointmatrix.ops.matmul.shapes import as_matrix
from jointmatrix.ops.matmul.tiles import Tail
from jointmatrix.runtime.kernel import Kernel, persistent, prepare
from jointmatrix.runtime.places import Place

_FAR = 1 << 52  # between the stand-in addresses of a prepared launch
_OBSERVED_SIDE = 64


class Pair(NamedTuple):
    """The operands in the kernel's order. If `turned`, it computes `b.T @ a.T`, and `left` is b."""

    left: Operand
    right: Operand
    turned: bool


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


def wants_copy(x: Operand, is_b: bool, other: Operand, place: Place) -> bool:
    """Whether the operand is first copied with its runs along K, in its own type."""
    if x.axis is not None and x.axis != x.k_axis(is_b):
        return True
    if place.runs_cpu_kernels or place.target.name != "sm_90":
        return False
    view = x.view._replace(geometry=as_matrix(x.view.geometry, 1))
    storage = Storage.of(swapped(view) if x.k_axis(is_b) == -2 else view)
    is_readable = storage.tma and (storage.row_major or x.dtype.bits == 16)
    return not is_readable and (not x.scaling or x.dtype.bits == other.dtype.bits)


def ordered(a: Operand, b: Operand, rows: int, cols: int) -> Pair:
    """The instructions take a sparse or widened operand on the left, and have few columns, not few rows."""
    x, y = stored(a, False), stored(b, True)
    if x.sparse or y.sparse:
        turned = y.sparse
    elif x.dtype.bits != y.dtype.bits or bool(x.zeros) != bool(y.zeros):
        turned = (y.dtype.bits, not y.zeros) < (x.dtype.bits, not x.zeros)
    else:
        turned = rows <= 64 and rows < cols
    return Pair(b, a, True) if turned else Pair(a, b, False)


def _stand_in(view: View, number: int) -> View:
    """The passes see that it overlaps no other, as the caller has made sure. `number` is its address's."""
    return view._replace(address=(number + 1) * _FAR + view.address % 16)


def _factors(pair: Pair, arrays: Arrays, k: int) -> tuple[Factor, Factor, int]:
    """And how many of the launch's values precede the tail's. `arrays` is in the kernel's order."""
    numbers, factors = iter(range(3 + bool(arrays.metadata), 8)), []
    for is_b in False, True:
        is_left = is_b == pair.turned
        x: Operand = pair[not is_left]  # type: ignore[assignment]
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
    left, right = factors[::-1] if pair.turned else factors
    return left, right, next(numbers, 8)


def _bound(
    kernel: Kernel, own: Sequence[Any], *rest: Any
) -> Callable[[Sequence[Any], Sequence[Any], int], None]:
    """It takes the addresses of the stand-ins in `own`, by their numbers, and the values of `rest`."""
    launch, capture = prepare(kernel, persistent, *own, *rest), Capture()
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


def schedule_of(pair: Pair, problem: Problem, place: Place) -> Schedule:
    left, right = stored(pair.left, pair.turned), stored(pair.right, not pair.turned)
    return config.choose(left, right, problem, place.target)


def _result(arrays: Arrays, tail: Tail) -> tuple[Any, Tail]:
    """A c with the result's strides may be the result itself."""
    d = _stand_in(arrays.d.view, 2)
    c = tail.c and (d if tail.c.geometry == d.geometry else _stand_in(tail.c, 8))
    if c and c.address % 16 != tail.c.address % 16:
        c = _stand_in(tail.c, 8)
    return arrays.d._replace(view=d).in_kernel(), tail._replace(c=c)


def prepare_scaled(pair: Pair, schedule: Schedule, k: int, arrays: Arrays, tail: Tail, like: View) -> Launch:
    """It takes the addresses of a, b, the result, any metadata, a's and then b's scales and zeros, and then
    the tail's values."""
    (left, right, count), (d, tail) = _factors(pair, arrays, k), _result(arrays, tail)
    chosen, parts, shape = schedule.config, cdiv(k, schedule.part), arrays.d.shape
    options = Options(work_group=True, stages=schedule.stages, follows=True, leads=parts > 1)
    kernel = Kernel(scaled_matmul, options)
    if parts == 1:
        run = _bound(kernel, (left, right, d, None), tail, chosen)
        return lambda values, stream: run(values, values[count:], stream)

    stack = like._replace(address=0, geometry=split.stack_of(shape, chosen.total_type, parts), writable=True)
    sums = _stand_in(split.in_stack(stack, shape, 0, parts), 2)
    run = _bound(kernel, (left, right, sums, schedule.part // chosen.tile[2]), None, chosen)
    add = prepare(split.ADD_PARTS, split.tile_total(shape), stack, d, tail)
    allocate = allocator((prod(stack.geometry.shape), chosen.total_type.itemsize), uint8, like)

    def launch(values: Sequence[Any], stream: int) -> None:
        assert add
        _memory, address = allocate()
        run([*values[:2], address, *values[3:count]], (), stream)
        add([address, values[2], *values[count:]], stream)

    return launch


def prepare_gemv(pair: Pair, problem: Problem, arrays: Arrays, tail: Tail) -> Launch | None:
    """As `prepare_scaled`. None if the CPU's kernel for a few vectors does not take the product."""
    chosen = gemv.choose(stored(pair.left, pair.turned), stored(pair.right, not pair.turned), problem)
    if not chosen or arrays.d.axis is not None or arrays.a.geometry.strides[-1] != 1:
        return None
    if prod(arrays.d.shape[:-2]) > 1:
        return None
    (left, right, count), (d, tail) = _factors(pair, arrays, problem.k), _result(arrays, tail)
    operands = gemv.as_words(left, getattr(left.data, "data", left.data), right.data, chosen)
    run = _bound(Kernel(gemv.gemv, Options(work_group=True)), (*operands, d), tail, chosen)
    return lambda values, stream: run(values, values[count:], stream)


def hook_step(pair: Pair) -> int:
    return HOOK_STEP << bool(pair.left.metadata)


def prepare_observed(
    pair: Pair,
    schedule: Schedule,
    k: int,
    arrays: Arrays,
    tail: Tail,
    hook: Callable[..., Any],
    axes: tuple[int, ...] | None,
) -> Launch:
    """As `prepare_scaled`, with the values of `on_accumulator` last. `axes` are its coordinates."""
    (left, right, count), (d, tail), depth = _factors(pair, arrays, k), _result(arrays, tail), hook_step(pair)
    chosen = schedule.config._replace(tile=(_OBSERVED_SIDE, _OBSERVED_SIDE, depth))
    observer = Observer(Hook(hook), Known(axes), unsigned(chosen.total_type.bits))
    own = left, right, d, cdiv(schedule.part, depth)
    run = _bound(Kernel(observed_matmul, Options(work_group=True)), own, tail, observer, chosen)
    return lambda values, stream: run(values, values[count:], stream)
