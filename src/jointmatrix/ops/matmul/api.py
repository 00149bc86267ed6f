"""`jm.matmul`. A call that was seen before costs one look-up, one allocation and one launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from jointmatrix.arrays.interception import interceptable
from jointmatrix.arrays.libraries import LIBRARIES, Allocator, Library, as_view
from jointmatrix.arrays.view import HOST, Geometry, View
from jointmatrix.backends.interface import ClusterRefused, Launch
from jointmatrix.dtypes import as_dtype, int64, uint64
from jointmatrix.frontend.capture import Capture, Hook
from jointmatrix.isa.targets import limited
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.quantized import Quantized
from jointmatrix.operands.sparse import Sparse
from jointmatrix.ops import bitmask
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.caches import keep
from jointmatrix.ops.matmul.copies import hooked
from jointmatrix.ops.matmul.operand import Operand
from jointmatrix.ops.matmul.plan import Call, Plan, make_plan
from jointmatrix.ops.matmul.repack import copy_into
from jointmatrix.ops.matmul.shapes import as_matrix
from jointmatrix.ops.matmul.types import largest_sum
from jointmatrix.runtime.places import host_place, place_of
from jointmatrix.runtime.streams import submit

_ONE = 1  # to be told from 1.0, which makes an integer product a float
_STORED = {Packed, Quantized, Sparse}
_plans: dict[Hashable, Plan] = {}
# For calls with only a, b and c, keyed by what is cheapest to read from them.
_repeats: dict[Hashable, tuple[Launch, Allocator, Library, str]] = {}


def _repeat(key: Hashable, addresses: list[int]) -> Any:
    """The result of a call that was seen before, or else None."""
    if repeat := _repeats.get(key):
        launch, allocate, library, device = repeat
        result, addresses[2] = allocate()
        try:
            launch(addresses, 0 if device == HOST else library.stream(device))
        except ClusterRefused:
            return None
        return result
    return None


def _repeat_plain(a: Any, b: Any) -> Any:
    library = LIBRARIES.get(type(a))
    if library is None or LIBRARIES.get(type(b)) is not library:
        return None
    key, addresses = library.identify_both(a, b, (None, None, "mul"), host_place())
    return _repeat(key, addresses)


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
        if (result := _repeat(key, addresses)) is not None:
            return result
    left, right = Operand.of(a, "a"), Operand.of(b, "b")
    x = left.view
    left = left if on_a is None else hooked(left, False, on_a, "on_a")
    right = right if on_b is None else hooked(right, True, on_b, "on_b")
    addend = None if c is None else as_view(c, "c")
    target = None if out is None else Operand.of(out, "out")
    factors = _factor(alpha, "alpha", x), _factor(beta, "beta", x)
    call = Call(left, right, addend, *factors, epilogue, target, out_dtype, precision, bool(saturate), op)
    if on_accumulator is not None:
        call = call._replace(on_accumulator=on_accumulator)
    if type(alpha) is not int or type(beta) is not int:
        call = _with_whole_factors(call)
    try:
        result, plan = _run(call, x)
    except ClusterRefused:
        result, plan = _run(call, x, without_clusters=True)
    if out is None and plan.dtype.per_byte > 1:
        return Packed(result, plan.dtype, plan.shape)
    if key and plan.launch:
        keep(_repeats, key, (plan.launch, plan.allocate, x.library, x.device))
    return result if out is None else out


def identify(a: Any, b: Any, c: Any, *options: Any) -> tuple[Hashable, list[int]]:
    """A key if the arrays are of one library; and the launch's values, less the result's address."""
    library = LIBRARIES.get(type(a))
    if library is None or LIBRARIES.get(type(b)) is not library:
        return _identify_stored(a, b, c, options) if _STORED & {type(a), type(b)} else (None, [])
    found = library.identify_both(a, b, options, host_place())
    if c is None:
        return found
    key, addresses = found
    c_address, c_key = library.identify(c) if LIBRARIES.get(type(c)) is library else (0, None)
    return key and c_key and (key, c_key), [*addresses, c_address]


def _identify_stored(a: Any, b: Any, c: Any, options: Any) -> tuple[Hashable, list[int]]:
    """`identify` of the arrays within a `Packed`, `Sparse` or `Quantized`."""
    (x, a_form), (y, b_form) = (z._stored() if type(z) in _STORED else (z, None) for z in (a, b))
    key, addresses = identify(x, y, c, options, a_form, b_form)
    others: list[int] = []
    library = LIBRARIES.get(type(x))
    for z in a, b:
        data = z._data if type(z) is Quantized else z
        if type(data) is Sparse:
            others.insert(0, data._metadata.address)
        for array in (z._scales, z._zeros) if data is not z and key else ():
            if array is not None:
                is_alike = library and LIBRARIES.get(type(array)) is library
                address, part = library.identify(array) if library and is_alike else (0, None)
                key = key and part and (key, part)
                others.append(address)
    addresses[3:3] = others
    return key, addresses


def _factor(number: Any, name: str, a: View) -> float | None:
    if type(number) is int and number == 1:
        return None
    if isinstance(number, np.generic):
        number = number.item()
    if not isinstance(number, int | float):
        raise TypeError(f"{name} must be a Python or NumPy number, not {type(number).__name__}")
    return None if number == 1 and a.geometry.dtype.is_float else +number


def _with_whole_factors(call: Call) -> Call:
    """No float type holds a result of 64-bit integers, so there an alpha of 2.0 is taken as 2."""
    asked = call.out.dtype if call.out else call.out_dtype
    if asked is None or call.a.dtype.is_float or call.a.scaling or as_dtype(asked) not in (int64, uint64):
        return call
    factors = call.alpha, call.beta
    are_whole = all(x is None or (abs(x) < 2**63 and x == int(x)) for x in factors)
    if not are_whole or call.epilogue is not None or call.saturate:
        return call
    alpha, beta = (None if x is None else int(x) for x in factors)
    return call._replace(alpha=alpha, beta=beta)


def _run(call: Call, like: View, without_clusters: bool = False) -> tuple[Any, Plan]:
    """Gives the result, in `like`'s library, unless it went to `call.out`.

    A plan that is made `without_clusters` has the same bits, and takes the place of the one that had them.
    """
    a, b, c, alpha, beta, epilogue, out = call[:7]
    views, values = [a.view, b.view], []
    key: tuple[Any, ...] = (a.key, b.key, like.library, call[7:-1])
    if c is not None or not (alpha is beta is None and epilogue is call.on_accumulator is None):
        capture = Capture()
        hook = None if epilogue is None else Hook(bitmask.as_function(epilogue))
        tail = [capture.freeze(x, name, True) for x, name in zip((c, alpha, beta, hook), Call._fields[2:])]
        if call.on_accumulator is not None:
            tail.append(
                capture.freeze(Hook(bitmask.as_function(call.on_accumulator)), "on_accumulator", True)
            )
        key += (*tail, alpha == 0, beta == 0, c and c.address & 15, *[x.geometry for x in capture.views])
        views, values = views + capture.views, capture.values
    if others := call.other_views:
        views, values = [*views, *others], [*(view.address for view in others), *values]
    for view in views:
        view.library.refuse_gradients(view.owner)
    if out is not None:
        if not out.view.writable:
            raise ValueError("out is read-only; pass a writable array, or leave out out")
        key += (out.key,)
    place = place_of(views if out is None else [*views, out.view])
    plan = _plans.get((place, key))
    if plan is None or without_clusters:
        target = limited(place.target, cluster=1) if without_clusters else place.target
        plan = make_plan(call, like, place._replace(target=target))
        keep(_plans, (place, key), plan)
    bitmask.check(epilogue, "epilogue", plan.epilogue_type, plan.shape)
    if plan.check_epilogue:
        if call.on_accumulator is not None:  # the check takes a capture that ends with the epilogue
            (capture := Capture()).freeze(hook, "epilogue", True)
        plan.check_epilogue(capture)
    if plan.partial_sums:
        plan.partial_sums.check(call.on_accumulator)
    if call.saturate:
        _refuse_overflow(call, plan)

    operands = a.view.address, b.view.address
    if out is None:
        result, address = plan.allocate()
        if plan.launch:
            submit(plan.launch, [*operands, address, *values], [like, *views])
        return like.library.adopt(result, like), plan
    d = out.view
    d.library.note_write(d.owner)
    # Each element of c is read by those who write it, so the very same array may be both.
    read = views if c is None or c[:2] != d[:2] else views[:2] + views[3:]
    if any(d.overlaps(view) for view in read):
        draft = as_view(plan.allocate()[0], "out")
        _run(call._replace(out=out._replace(view=draft)), like, without_clusters)
        copy_into(_as_matrices(d), _as_matrices(draft))
    elif plan.launch:
        submit(plan.launch, [*operands, d.address, *values], [*views, d])
    return None, plan


def _as_matrices(view: View) -> View:
    array = view.geometry
    return view._replace(geometry=as_matrix(array if array.shape else Geometry.dense(array.dtype, (1,)), 1))


def _refuse_overflow(call: Call, plan: Plan) -> None:
    """The total is clamped once, so it must be exact in int64."""
    largest = abs(call.alpha or 1) * largest_sum(call.a.dtype, call.b.dtype, plan.shapes.k)
    if call.c is not None and call.beta != 0:
        largest += abs(call.beta or 1) * 2**call.c.geometry.dtype.bits
    if largest >= 2**63:
        raise ValueError(
            "with saturate=True, alpha * (a @ b) + beta * c must fit in int64; "
            "use a c of 32 bits, and a smaller alpha and beta"
        )
