"""The error of each `precision` in each chip's arithmetic, with no GPU: python benchmarks/accuracy.py"""

from contextlib import nullcontext
from unittest import mock

import numpy as np

import jointmatrix as jm
from jointmatrix.ops.matmul import tf32x3

TARGETS = ("sm_80", "sm_90", "gfx942", "cpu")


def product(a, b, precision):
    return jm.matmul(a, b.T, precision=precision)


def large_product(a, b, precision):
    """Summed as a corner of a large result is, which would take minutes to emulate whole."""
    with mock.patch.object(tf32x3, "_SHORT_PART", tf32x3._LONG_PART):
        return product(a, b, precision)


def convolution(a, b, precision):
    """The same sums, as 256 channels under a filter that is as wide as the image."""
    x, w = (z.reshape(len(z), 1, -1, 256).transpose(0, 3, 1, 2) for z in (a, b))
    return jm.conv2d(x, w, precision=precision)[:, :, 0, 0]


def row(name, op, side, k, data):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal if data == "normal" else rng.random)((2, side, k), np.float32)
    exact = a.astype(np.float64) @ b.T.astype(np.float64)

    def error(precision, target):
        with nullcontext() if target == "cpu" else jm.emulate(target):
            return np.linalg.norm(op(a, b, precision) - exact) / np.linalg.norm(exact)

    errors = error(None, "cpu"), error("tf32", "sm_90"), *(error("tf32x3", target) for target in TARGETS)
    return f"| {name} | {k:,} | {data} | {' | '.join(f'{x:.1e}' for x in errors)} |"


def rows():
    for *work, depths in (
        ("`matmul`, small result", product, 16, (256, 4096, 65536)),
        ("`matmul`, large result", large_product, 24, (4096, 65536)),  # another side, so another plan
        ("`conv2d`", convolution, 16, (256, 4096)),
    ):
        yield from (row(*work, k, data) for k in depths for data in ("normal", "positive"))


if __name__ == "__main__":
    print(f"| Op | K | Data | float32 | tf32 | {' | '.join(f'tf32x3, {x}' for x in TARGETS)} |")
    print("|---" * (5 + len(TARGETS)) + "|", *rows(), sep="\n")
