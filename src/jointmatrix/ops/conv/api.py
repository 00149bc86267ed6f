"""`jm.conv2d`. A call that was seen before costs one look-up, and an allocation for each launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from jointmatrix.arrays.interception import interceptable
from jointmatrix.arrays.libraries import as_view
from jointmatrix.compiler.capture import Capture, Hook
from jointmatrix.ops import bitmask
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.conv.plan import HOOKS, Call, Plan, make_plan
from jointmatrix.ops.conv.shapes import Sliding
from jointmatrix.runtime.places import place_of
from jointmatrix.runtime.streams import submit

_KEPT_PLANS = 1024
_plans: dict[Hashable, Plan] = {}


@interceptable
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
    sums after each step, and `epilogue` the sums plus the bias. docs/conv2d.md has the details.
    """
    image, filters = as_view(x, "x"), as_view(w, "w")
    offsets = None if bias is None else as_view(bias, "bias")
    given = on_input, on_weight, epilogue, on_accumulator
    functions: Any = [*map(bitmask.as_function, given)]
    options = Sliding.of(stride, padding, dilation, groups), precision, out_dtype
    key = [image.geometry, filters.geometry, image.address & 15, filters.address & 15, image.library, options]

    # There are up to three launches, each with its own values: two copies, and the convolution.
    captures = Capture(), Capture(), Capture()
    key.append(captures[2].freeze(offsets, "bias", vary=True))
    for index, function in enumerate(functions):
        if function is not None:
            key += index, captures[min(index, 2)].freeze(Hook(function), HOOKS[index], vary=True)
    views = [image, filters, *captures[0].views, *captures[1].views, *captures[2].views]
    for view in views:
        view.library.refuse_gradients(view.owner)
    place = place_of(views)
    whole_key = (place, *key, *[view.geometry for view in views[2:]])
    plan = _plans.get(whole_key)
    if plan is None:
        plan = make_plan(Call._make((image, filters, offsets, *functions, *options)), place)
        if len(_plans) >= _KEPT_PLANS:
            _plans.clear()
        _plans[whole_key] = plan
    for hook, name, tensor in zip(given, HOOKS, plan.tensors):
        if hook is not None:
            bitmask.check(hook, name, *tensor)

    result, address = plan.allocate()
    if plan.launch:
        addresses, copies = [image.address, filters.address], []
        for index, allocate, copy, sizes in plan.copies:
            copies.append(allocate())  # it must live until the last launch is queued
            submit(copy, [copies[-1][1], addresses[index], *captures[index].values, *sizes], views)
            addresses[index] = copies[-1][1]
        submit(plan.launch, [*addresses, *[address] * plan.writes, *captures[2].values, *plan.sizes], views)
    return image.library.adopt(result, image)
