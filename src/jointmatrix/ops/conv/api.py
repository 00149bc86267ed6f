"""`jm.conv2d`. A call that was seen before costs one look-up, and an allocation for each launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from jointmatrix.arrays.interception import interceptable
from jointmatrix.arrays.libraries import Library, as_view
from jointmatrix.arrays.view import HOST, View
from jointmatrix.frontend.capture import Capture, Hook
from jointmatrix.ops import bitmask
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.caches import keep
from jointmatrix.ops.common.identify import identify
from jointmatrix.ops.conv.plan import HOOKS, Call, Plan, make_plan
from jointmatrix.ops.conv.shapes import Sliding
from jointmatrix.runtime.places import place_of
from jointmatrix.runtime.streams import submit

_plans: dict[Hashable, Plan] = {}
# For calls whose only hooks are masks, keyed by what is cheapest to read from their arrays.
_repeats: dict[Hashable, tuple[Plan, Library, str]] = {}


@interceptable()
def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] | str = 0,
    dilation: int | tuple[int, int] = 1,
    groups: int = 1,
    *,
    precision: str | None = None,
    out_dtype: Any = None,
    on_input: Callable[..., Any] | BitMask | None = None,
    on_weight: Callable[..., Any] | BitMask | None = None,
    on_accumulator: Callable[..., Any] | BitMask | None = None,
    epilogue: Callable[..., Any] | BitMask | None = None,
) -> Any:
    """`torch.nn.functional.conv2d`, with `matmul`'s types. Channels-last strides are the fast case.

    `on_input` and `on_weight` change each element before it is multiplied, `on_accumulator` the partial
    sums after each step, and `epilogue` the sums plus the bias. docs/reference/conv2d.md has the details.
    """
    given = on_input, on_weight, epilogue, on_accumulator
    options = Sliding.of(stride, padding, dilation, groups), precision, out_dtype
    key, addresses = identify(x, w, bias, options)
    values: list[list[Any]] = [[], [], addresses[2:]]
    for index, hook in enumerate(given):
        if hook is not None and key:
            mask, numbers = bitmask.identify(hook, type(x))
            key = mask and (key, index, mask)
            values[min(index, 2)] += numbers
    if repeat := _repeats.get(key):
        plan, library, device = repeat
        stream = 0 if device == HOST else library.stream(device)
        return _run(plan, addresses[:2], values, lambda launch, numbers: launch(numbers, stream))

    image, filters = as_view(x, "x"), as_view(w, "w")
    offsets = None if bias is None else as_view(bias, "bias")
    call = Call._make((image, filters, offsets, *map(bitmask.as_function, given), *options))
    plan, values, views = _plan(call)
    settled = [bitmask.check(hook, name, *tensor) for hook, name, tensor in zip(given, HOOKS, plan.tensors)]
    if key and all(settled):
        keep(_repeats, key, (plan, image.library, image.device))
    result = _run(plan, [image.address, filters.address], values, partial(submit, views=views))
    return image.library.adopt(result, image)


def _plan(call: Call) -> tuple[Plan, list[list[Any]], list[View]]:
    """The plan; the values that the call gives its three launches; and all the arrays that it reads."""
    x, w, bias = call[:3]
    captures = Capture(), Capture(), Capture()
    key = [x.geometry, w.geometry, x.address & 15, w.address & 15, x.library, call[7:]]
    key.append(captures[2].freeze(bias, "bias", vary=True))
    for index, name in enumerate(HOOKS):
        if (hook := getattr(call, name)) is not None:
            key += name, captures[min(index, 2)].freeze(Hook(hook), name, vary=True)
    views = [x, w, *(view for capture in captures for view in capture.views)]
    for view in views:
        view.library.refuse_gradients(view.owner)
    place = place_of(views)
    whole_key = (place, *key, *[view.geometry for view in views[2:]])
    plan = _plans.get(whole_key)
    if plan is None:
        plan = make_plan(call, place)
        keep(_plans, whole_key, plan)
    for index, check in plan.checks:
        if index < 2:
            check(captures[index])
        else:  # the other two share a capture, in which a function that both call appears once
            own, name = Capture(), HOOKS[index]
            own.freeze(Hook(getattr(call, name)), name, vary=True)
            check(own)
    return plan, [capture.values for capture in captures], views


def _run(plan: Plan, addresses: list[int], values: list[list[Any]], start: Callable[..., None]) -> Any:
    """The copies of x and w, of which each one's first runs its hook, and then the convolution."""
    result, address = plan.allocate()
    copies = []  # they must live until the last launch is queued
    for index, allocate, copy, sizes in plan.copies:
        copies.append(allocate())
        start(copy, [copies[-1][1], addresses[index], *values[index], *sizes])
        addresses[index], values[index] = copies[-1][1], []
    if plan.launch:
        start(plan.launch, [*addresses, *[address] * plan.writes, *values[2], *plan.sizes])
    return result
