"""PyTorch's rules for a convolution's arguments, and the sizes that follow from them."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from jointmatrix.ir.patches import MAX_COUNT
from jointmatrix.operands.patches import as_pair

Shape = tuple[int, ...]
Pair = tuple[int, int]  # down, then across


class Sliding(NamedTuple):
    """How the filter moves over the image, as the caller gave it."""

    stride: Pair
    padding: Pair | str
    dilation: Pair
    groups: int

    @staticmethod
    def of(stride: Any, padding: Any, dilation: Any, groups: Any) -> Sliding:
        if not hasattr(groups, "__index__"):
            raise TypeError(f"groups must be an integer, not {groups!r}")
        margin = padding if isinstance(padding, str) else as_pair(padding, "padding", 0)
        return Sliding(as_pair(stride, "stride", 1), margin, as_pair(dilation, "dilation", 1), int(groups))


class Shapes(NamedTuple):
    images: int
    groups: int
    channels: int  # of the input, in one group
    filters: int  # in one group
    size: Pair  # of the input
    taps: Pair
    out: Pair
    stride: Pair
    dilation: Pair
    before: Pair  # the padding above and to the left
    after: Pair

    @property
    def pixels(self) -> int:
        return self.images * self.out[0] * self.out[1]

    @property
    def depth(self) -> int:
        return self.taps[0] * self.taps[1] * self.channels

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.channels == self.filters == 1

    @property
    def result(self) -> Shape:
        return self.images, self.groups * self.filters, *self.out

    @property
    def reach(self) -> Pair:
        """From the filter's first tap to its last."""
        return (self.taps[0] - 1) * self.dilation[0], (self.taps[1] - 1) * self.dilation[1]


def conv_shapes(x: Shape, w: Shape, bias: Shape | None, sliding: Sliding) -> Shapes:
    _check_channels(x, w, bias, sliding.groups)
    size, taps = x[-2:], w[2:]
    span = tuple((count - 1) * gap + 1 for count, gap in zip(taps, sliding.dilation))
    before, after = _padding(sliding, span)
    padded = tuple(map(sum, zip(before, size, after)))
    if any(map(operator.gt, span, padded)):
        raise ValueError(
            f"the filter must fit in the padded input, but {taps} with dilation {sliding.dilation} spans "
            f"{span}, and the input {size} is padded to {padded}; add padding, or use a smaller filter"
        )
    out = tuple((room - extent) // step + 1 for room, extent, step in zip(padded, span, sliding.stride))
    # A stride or dilation that is never taken may be any number. As 1 it suits every kernel.
    stride = tuple(step if count > 1 else 1 for step, count in zip(sliding.stride, out))
    dilation = tuple(gap if count > 1 else 1 for gap, count in zip(sliding.dilation, taps))
    after = tuple((o - 1) * s + e - b - n for o, s, e, b, n in zip(out, stride, span, before, size))
    pairs: list[Any] = [size, taps, out, stride, dilation, before, after]
    shapes = Shapes(x[0] if len(x) == 4 else 1, sliding.groups, w[1], w[0] // sliding.groups, *pairs)
    counts = {
        "output pixels in the batch": shapes.pixels,
        "weights in a filter": shapes.depth,
        "channels": max(x[-3], w[0]),
        "rows or columns in the padded input": max(padded),
    }
    for what, count in counts.items():
        if count > MAX_COUNT:
            raise ValueError(f"conv2d takes at most {MAX_COUNT:,} {what}, not {count:,}; split the call")
    return shapes


def _check_channels(x: Shape, w: Shape, bias: Shape | None, groups: int) -> None:
    if len(x) not in (3, 4) or len(w) != 4 or 0 in w[2:]:
        raise ValueError(
            f"x must have shape (N, C, H, W) or (C, H, W), and w (K, C / groups, R, S) with R and S at "
            f"least 1, not {x} and {w}; transpose an array whose channels come last, which copies nothing"
        )
    if groups < 1 or w[0] % groups or x[-3] % groups:
        raise ValueError(
            f"groups must divide both the {x[-3]} channels of x and the {w[0]} filters of w, but is {groups}"
        )
    if x[-3] != w[1] * groups:
        remedy = f"give w the shape {(w[0], x[-3] // groups, *w[2:])}, or change groups"
        if x[-1] == w[1] * groups:
            remedy = f"if x of shape {x} has its channels last, transpose it, which copies nothing"
        raise ValueError(
            f"x has {x[-3]} channels, but w of shape {w} with groups={groups} takes {w[1] * groups}; {remedy}"
        )
    if bias not in (None, w[:1]):
        raise ValueError(f"bias must have one value for each filter, so shape {w[:1]}, not {bias}")


def _padding(sliding: Sliding, span: Shape) -> tuple[Shape, Shape]:
    if not isinstance(sliding.padding, str):
        return sliding.padding, sliding.padding
    if sliding.padding == "valid":
        return (0, 0), (0, 0)
    if sliding.padding != "same":
        raise ValueError(f"padding must be 'same', 'valid', an integer or a pair, not {sliding.padding!r}")
    if sliding.stride != (1, 1):
        raise ValueError(f"padding='same' needs stride 1, not {sliding.stride}; give the padding in numbers")
    return tuple((extent - 1) // 2 for extent in span), tuple(extent // 2 for extent in span)
