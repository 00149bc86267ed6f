"""Scores and neighbours by NumPy alone."""

import numpy as np


def exact_scores(x, y, metric):
    """Tanimoto's are float64, in which different fractions of these sizes differ."""

    def count(combine):
        return np.array([np.bitwise_count(combine(row, y)).sum(1, np.int32) for row in x]).reshape(
            len(x), len(y)
        )

    if metric == "hamming":
        return count(np.bitwise_xor).astype(np.int32)
    return count(np.bitwise_and) / np.maximum(count(np.bitwise_or), 1)


def rounded(scores):
    return scores.astype(np.float32) if scores.dtype == np.float64 else scores


def assert_nearest(found, queries, rows, k, metric):
    """`found` is what a stable sort gives."""
    __tracebackhide__ = True
    scores = exact_scores(queries, rows, metric)
    order = np.argsort(scores if metric == "hamming" else -scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(found[1], order, strict=True)
    np.testing.assert_array_equal(found[0], rounded(np.take_along_axis(scores, order, 1)), strict=True)


def random_rows(rng, count, width):
    """Rows of all densities, so that there are empty ones, and Tanimoto's order is not Hamming's."""
    dense, sparse, sparser = rng.integers(0, 256, (3, count, width), np.uint8)
    kind = rng.integers(0, 32, (count, 1))
    return np.select(
        [kind == 0, kind < 8, kind < 16], [0 * dense, dense & sparse & sparser, dense & sparse], dense
    )


def ever_closer(count, bits):
    """Each row has at least as many bits as the one before, so it is at least as close to a row of ones."""
    return np.packbits(np.arange(bits) <= np.arange(count)[:, None] * bits // count, axis=1)
