"""Chooses the kernels for quantised weights times a few tokens, and gives them their operands as words."""

from __future__ import annotations

from math import gcd

from jointmatrix.arrays.view import Geometry, View
from jointmatrix.dtypes import DType, float32, tf32, uint32
from jointmatrix.isa.targets import Target
from jointmatrix.language import cdiv
from jointmatrix.ops.common.problem import Problem
from jointmatrix.ops.matmul.kernels import gemv, skinny
from jointmatrix.ops.matmul.scaled.config import PROCESSORS, Stored

_MOST_TOKENS, _MOST_CPU_TOKENS = 16, 4
_MOST_SIDE = 2**29
_LEAST_GROUP = 32
_MMA_ROWS = 16
_RUN, _MOST_RUNS, _MOST_TURNS = 128, 4, 256  # of `gemv`


def _has_byte_zeros(weights: Stored) -> bool:
    return weights.zeros is None or (weights.zeros.is_integer and weights.zeros.bits == 8)


def for_gpu(weights: Stored, x: Stored, problem: Problem, target: Target) -> skinny.Config | None:
    """None if the product is not of this kind. `problem` has the weights on the left."""
    step = gcd(weights.block[1] or skinny.RUN, skinny.RUN)
    zeros_fit = weights.zeros is x.dtype or _has_byte_zeros(weights)
    types_fit = weights.dtype.bits == 4 and x.dtype.bits == 16 and problem.acc_type is float32 and zeros_fit
    sizes_fit = problem.n <= _MOST_TOKENS and step >= _LEAST_GROUP and problem.k % _LEAST_GROUP == 0
    sizes_fit &= max(problem.m, problem.k) < _MOST_SIDE
    if not (target.vendor == "nvidia" and target.generation >= 80 and types_fit and sizes_fit):
        return None
    # A tile of 8 tokens is swizzled, and so is read faster than one of 4.
    tokens, rows, split_k = problem.n if problem.n <= 2 else 8 * cdiv(problem.n, 8), 32, 4
    if target.name == "sm_90":
        # Each work-group reads all of x, so they are as few as fill the card.
        bands = cdiv(problem.batches * problem.m, _MMA_ROWS * PROCESSORS)
        bands = 1 if bands == 2 and problem.n <= 4 else bands
        rows, split_k = (_MMA_ROWS * bands, 8) if bands <= 3 else (32 if bands <= 6 else 64, 4)
    # Small work-groups that start early would crowd onto the first processors that are free.
    pdl_launch = rows > _MMA_ROWS or problem.batches * problem.m > _MMA_ROWS * PROCESSORS
    return skinny.Config(weights.dtype, x.dtype, weights.block, step, rows, tokens, split_k, pdl_launch)


def as_words(view: View, dtype: DType) -> View:
    """Its last axis is contiguous."""
    stored, (*outer, length), (*strides, _) = view.geometry
    shape = (*outer, length * stored.itemsize // dtype.itemsize)
    return view._replace(geometry=Geometry(dtype, shape, (*strides, dtype.itemsize)))


def for_cpu(weights: Stored, x: Stored, problem: Problem) -> gemv.Config | None:
    """As `for_gpu`."""
    height, width = weights.block
    run = gcd(width or _RUN, _RUN, problem.k)
    runs = gcd(problem.k // run, _MOST_RUNS)
    turns = problem.k // (run * runs)
    is_plain = weights.dtype.is_integer and not weights.sparse and not x.scales and problem.a_type is not tf32
    fits = run >= _LEAST_GROUP and turns <= _MOST_TURNS and problem.batches * problem.n <= _MOST_CPU_TOKENS
    if not (is_plain and _has_byte_zeros(weights) and fits and problem.acc_type is float32):
        return None
    return gemv.Config(weights.dtype, run, runs, turns, height or problem.m, width)


def as_runs(weights: View, x: View, config: gemv.Config) -> tuple[View, View]:
    """The weights as (output, run, turn, word), and x as (*batch, vector, run, place, turn, word)."""
    places = 32 // config.dtype.bits
    words = config.run // places
    outputs, pitch = weights.geometry.shape[-2], weights.geometry.strides[-2]
    stored = Geometry(
        uint32, (outputs, config.runs, config.turns, words), (pitch, 4 * words, 4 * words * config.runs, 4)
    )

    dtype, (*vectors, _), (*down, across) = x.geometry
    steps = config.run, 1, config.runs * config.run, places
    parts = Geometry(
        dtype,
        (*vectors, config.runs, places, config.turns, words),
        (*down, *(step * across for step in steps)),
    )
    return weights._replace(geometry=stored), x._replace(geometry=parts)
