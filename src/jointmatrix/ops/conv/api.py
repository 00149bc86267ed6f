"""`jm.conv2d`. A call that was seen before costs one look-up, and an allocation for each launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jointmatrix.arrays.interception import interceptable
from jointmatrix.arrays.libraries import as_view
from jointmatrix.ops import bitmask
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.common.hooks import captured
from jointmatrix.ops.common.identify import identify
from jointmatrix.ops.conv.plan import Call, record
from jointmatrix.ops.conv.shapes import Sliding
from jointmatrix.runtime.plan import PLANS, ClusterRefused, PlannedCall, keep

_HOOKS = ("on_input", "on_weight", "on_accumulator", "epilogue")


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
    given = on_input, on_weight, on_accumulator, epilogue
    options = Sliding.of(stride, padding, dilation, groups), precision, out_dtype
    # A call whose only hooks are masks finds its plan by what is cheapest to read from its arrays.
    key, values = identify(x, w, bias, options)
    for index, hook in enumerate(given):
        if hook is not None and key:
            mask, numbers = bitmask.identify(hook, type(x))
            key, values = mask and (key, index, mask), values + numbers
    if plan := PLANS.get(key):
        try:
            return plan.replay(values)
        except ClusterRefused:
            pass

    image, filters, offsets = (
        as_view(x, "x"),
        as_view(w, "w"),
        None if bias is None else as_view(bias, "bias"),
    )
    planned = PlannedCall(
        record, Call._make((image, filters, offsets, *map(captured, given, _HOOKS), *options))
    )
    for view in planned.views:
        view.library.refuse_gradients(view.owner)
    result = image.library.adopt(planned.run(), image)
    if key and all(bitmask.is_settled(hook, dtype) for hook, dtype in zip(given, planned.plan.notes)):
        keep(key, planned.plan)
    return result
