"""`jm.matmul`. A call that was seen before costs one look-up, one allocation and one launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jointmatrix.arrays.interception import interceptable
from jointmatrix.arrays.libraries import LIBRARIES, as_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import as_dtype, int64, uint64
from jointmatrix.frontend.capture import Captured
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.quantized import Quantized
from jointmatrix.operands.sparse import Sparse
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.common.hooks import captured
from jointmatrix.ops.common.identify import identify
from jointmatrix.ops.common.types import largest_sum
from jointmatrix.ops.matmul.call import Call
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.plan import Result, record
from jointmatrix.runtime.device import host_device
from jointmatrix.runtime.plan import PLANS, ClusterRefused, PlannedCall, Recorder, keep

Factors = tuple[float | None, float | None]  # alpha and beta; one that changes nothing is None
_STORED = Packed, Quantized, Sparse
_ONE = 1  # to be told from 1.0, which makes an integer product a float


def _repeat_plain(a: Any, b: Any) -> Any:
    """The result of a call that was seen before, or else None."""
    library = LIBRARIES.get(type(a))
    if library is None or LIBRARIES.get(type(b)) is not library:
        return None
    key, addresses = library.identify_both(a, b, (None, None, "mul"), host_device())
    try:
        return plan.replay(addresses) if (plan := PLANS.get(key)) else None
    except ClusterRefused:
        return None


@interceptable(shortcut=_repeat_plain)
def matmul(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    op: str = "mul",
    saturate: bool = False,
    precision: str | None = None,
    out_dtype: Any = None,
    out: Any = None,
    on_a: Callable[..., Any] | BitMask | None = None,
    on_b: Callable[..., Any] | BitMask | None = None,
    on_accumulator: Callable[..., Any] | BitMask | None = None,
    epilogue: Callable[..., Any] | BitMask | None = None,
) -> Any:
    """`epilogue(alpha * (a @ b) + beta * c)`, with NumPy's rules for batches and vectors.

    Floats return their own type, and integers int32 or a type that holds them. Sums have at least 32 bits,
    and are never narrower than the result. `precision="tf32"` lets float32 use tensor cores, and "tf32x3"
    does so with nearly float32's accuracy. `on_a` and `on_b` change each element of an operand first, and
    `on_accumulator` the partial sums after each step. Operands may be `Packed`, and on bits `op` may be
    "and" or "xor". `a` may be `Sparse`, or `b` a transposed one. Either or both may be `Quantized`.
    docs/reference/matmul.md has the details.
    """
    key = None
    if alpha is beta is _ONE and out is on_a is on_b is on_accumulator is epilogue is None and not saturate:
        key, addresses = identify(a, b, c, precision, out_dtype, op)
        if plan := PLANS.get(key):
            try:
                return plan.replay(addresses)
            except ClusterRefused:
                pass
    left, right = _argument(a, "a"), _argument(b, "b")
    addend = None if c is None else as_view(c, "c")
    target = None if out is None else _argument(out, "out")
    like = left if type(left) is View else left.view
    factors = _factor(alpha, "alpha", like), _factor(beta, "beta", like)
    if (type(alpha) is not int or type(beta) is not int) and epilogue is None and not saturate:
        factors = _whole_factors(factors, _operand(left), _operand(target).dtype if target else out_dtype)
    call = Call(
        left,
        right,
        addend,
        target,
        factors[0] and Captured(factors[0], "alpha"),
        factors[1] and Captured(factors[1], "beta"),
        captured(on_a, "on_a"),
        captured(on_b, "on_b"),
        captured(on_accumulator, "on_accumulator"),
        captured(epilogue, "epilogue"),
        out_dtype,
        precision,
        bool(saturate),
        op,
    )
    written = [target if type(target) is View else target.view] if target else []
    if written and not written[0].writable:
        raise ValueError("out is read-only; pass a writable array, or leave out out")
    planned = PlannedCall(_record, call, written=written)
    for view in planned.views:
        view.library.refuse_gradients(view.owner)
    if saturate:
        _refuse_overflow(call, *factors)
    if target:
        planned.run()
        return out
    result, (dtype, shape) = like.library.adopt(planned.run(), like), planned.plan.notes
    if dtype.per_byte > 1:
        return Packed(result, dtype, shape)
    if key:
        keep(key, planned.plan)
    return result


def _argument(x: Any, name: str) -> Any:
    """A plain array stays a `View`, whose key is quicker to make than an `Operand`'s."""
    return Operand.of(x, name) if isinstance(x, _STORED) else as_view(x, name)


def _operand(x: View | Operand) -> Operand:
    return Operand.plain(x) if isinstance(x, View) else x


def _record(plan: Recorder, call: Call) -> Result:
    return record(
        plan, call._replace(a=_operand(call.a), b=_operand(call.b), out=call.out and _operand(call.out))
    )


def _factor(number: Any, name: str, a: View) -> float | None:
    if type(number) is int and number == 1:
        return None
    if isinstance(number, np.generic):
        number = number.item()
    if not isinstance(number, int | float):
        raise TypeError(f"{name} must be a Python or NumPy number, not {type(number).__name__}")
    return None if number == 1 and a.geometry.dtype.is_float else +number


def _whole_factors(factors: Factors, a: Operand, asked: Any) -> Factors:
    """No float type holds a result of 64-bit integers, so there an alpha of 2.0 is taken as 2."""
    if asked is None or a.dtype.is_float or a.scaling or as_dtype(asked) not in (int64, uint64):
        return factors
    if not all(x is None or (abs(x) < 2**63 and x == int(x)) for x in factors):
        return factors
    alpha, beta = (None if x is None else int(x) for x in factors)
    return alpha, beta


def _refuse_overflow(call: Call, alpha: float | None, beta: float | None) -> None:
    """The total is clamped once, so it must be exact in int64."""
    a, b = _operand(call.a), _operand(call.b)
    largest = abs(alpha or 1) * largest_sum(a.dtype, b.dtype, a.shape[-1])
    if call.c is not None and beta != 0:
        largest += abs(beta or 1) * 2**call.c.geometry.dtype.bits
    if largest >= 2**63:
        raise ValueError(
            "with saturate=True, alpha * (a @ b) + beta * c must fit in int64; "
            "use a c of 32 bits, and a smaller alpha and beta"
        )
