"""Launches the kernel that multiplies patches by filters."""

from __future__ import annotations

from math import prod

import numpy as np

from jointmatrix.arrays.view import View
from jointmatrix.dtypes import DType, bfloat16, float32
from jointmatrix.isa.targets import CPU
from jointmatrix.operands.patches import Patches
from jointmatrix.ops.common import hooks
from jointmatrix.ops.common.problem import Problem
from jointmatrix.ops.common.types import Types, factor_type
from jointmatrix.ops.conv import config
from jointmatrix.ops.conv.kernels import dense
from jointmatrix.ops.conv.kernels.lines import ElementHook
from jointmatrix.ops.conv.operands import CHANNELS_LAST, is_aligned, merged, padded, split, transposed
from jointmatrix.ops.conv.shapes import Shapes
from jointmatrix.runtime.plan import Kernel, Recorder


def launch_dense(
    plan: Recorder,
    shapes: Shapes,
    types: Types,
    x: View,
    w: View,
    y: View,
    bias: View | None,
    epilogue: ElementHook | None,
    on_accumulator: ElementHook | None,
) -> None:
    """`x` and `y` have PyTorch's axes, and `w` is (filter, K)."""
    device, by_group = plan.device, (shapes.groups, shapes.filters)
    problem = Problem(shapes.groups, shapes.pixels, shapes.filters, shapes.depth, types.a, types.b, types.acc)
    pixels, result = _as_matrix(x, shapes, device.runs_cpu_kernels), _by_group(y, shapes)
    patches, filters = _patches(x, shapes), split(w, 0, *by_group)
    _, _, facts = patches._parts()
    layer = config.Layer(
        problem,
        types.result,
        config.Source.MATRIX if pixels else config.source_of(facts.run_bytes, facts.fits_tma),
        prod(shapes.stride) * shapes.channels * types.a.itemsize,
        is_aligned(filters),
        len(result.geometry.shape) == 4,
        hooks.step_length(types.a, types.b) if on_accumulator else None,
    )
    choice = config.choose(layer, device)
    factors: tuple[View | Patches, View | Patches] = pixels or patches, filters
    if choice.filters == "padded":
        factors = factors[0], padded(plan, filters, choice.tile[1:])
    elif choice.filters == "gathered":  # as the pixels of one line
        factors = patches, Patches(split(filters, 0, 1, 1), 1, groups=1)

    def factor(dtype: DType) -> DType:
        """A CPU's instruction for bfloat16 sums several steps at once, so a hook would change its bits."""
        return float32 if dtype is bfloat16 and device.target is CPU else factor_type(dtype, types.acc)

    bias = bias and split(split(bias, 0, *by_group), 1, 1, shapes.filters)
    size = np.uint32(shapes.out[0]), np.uint32(shapes.out[1])
    counts = [hook.coordinates if hook else 0 for hook in (on_accumulator, epilogue)]
    plan.launch(
        Kernel(dense.conv, choice.options),
        choice.grid,
        *factors,
        dense.Output(result, size, bias, epilogue and epilogue.function),
        on_accumulator and hooks.step_hook(on_accumulator.function),
        dense.Config(choice.tile, factor(types.a), factor(types.b), types.acc, types.work, *counts),
    )


def _by_group(view: View, shapes: Shapes) -> View:
    """As (group, pixel, channel) if the strides allow, or else as (group, image, pixel, channel)."""
    channels = view.geometry.shape[1] // shapes.groups
    grouped = split(transposed(view, CHANNELS_LAST), 3, shapes.groups, channels)
    pixels = transposed(grouped, (3, 0, 1, 2, 4))
    return merged(pixels, 1, 4) or merged(pixels, 2, 4) or pixels


def _as_matrix(x: View, shapes: Shapes, on_cpu: bool) -> View | None:
    """The patches of a pointwise layer may be the image itself."""
    if shapes.taps != (1, 1) or shapes.stride != (1, 1) or any(shapes.before + shapes.after):
        return None
    pixels = _by_group(x, shapes)
    return pixels if len(pixels.geometry.shape) == 3 and (on_cpu or is_aligned(pixels)) else None


def _patches(x: View, shapes: Shapes) -> Patches:
    (top, left), (bottom, right) = shapes.before, shapes.after
    image, padding = transposed(x, CHANNELS_LAST), ((top, bottom), (left, right))
    return Patches(image, shapes.taps, shapes.stride, padding, shapes.dilation, shapes.groups)
