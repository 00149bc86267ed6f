"""Scores, neighbours and clusters by NumPy and exact fractions alone."""

from fractions import Fraction

import numpy as np

WEIGHTS = {"tanimoto": (1, 1), "dice": (0.5, 0.5)}


def fractions(x, y, metric):
    """The integer numerators and denominators of the similarities; for cosine, of their squares."""
    own, theirs = np.bitwise_count(x).sum(1, np.int64)[:, None], np.bitwise_count(y).sum(1, np.int64)
    both = np.array([np.bitwise_count(row & y).sum(1, np.int64) for row in x]).reshape(len(x), len(y))
    if metric == "hamming":
        return own + theirs - 2 * both, 1
    if metric == "cosine":
        return both**2, np.maximum(own * theirs, 1)
    alpha, beta = (
        Fraction(weight).limit_denominator(1000)
        for weight in WEIGHTS.get(metric) or (metric.alpha, metric.beta)
    )
    unit = alpha.denominator * beta.denominator
    apart = int(alpha * unit) * (own - both) + int(beta * unit) * (theirs - both)
    return unit * both, np.maximum(unit * both + apart, 1)


def exact_scores(x, y, metric):
    """Similarities are float64, in which different fractions of these sizes differ."""
    top, bottom = fractions(x, y, metric)
    return (
        top.astype(np.int32)
        if metric == "hamming"
        else np.sqrt(top / bottom)
        if metric == "cosine"
        else top / bottom
    )


def rounded(scores):
    return scores.astype(np.float32) if scores.dtype == np.float64 else scores


def _ordered(queries, database, metric, where):
    """The scores, the rows in the order of a stable sort, and which of them count."""
    rows = queries if database is None else database
    scores = exact_scores(queries, rows, metric)
    counts = np.ones(scores.shape, bool) if database is not None else ~np.eye(len(rows), dtype=bool)
    counts = counts if where is None else counts & where
    return scores, np.lexsort((scores if metric == "hamming" else -scores, ~counts)), counts


def assert_nearest(found, queries, rows, k, metric, where=None):
    """`found` is what a stable sort gives."""
    __tracebackhide__ = True
    scores, order, _ = _ordered(queries, rows, metric, where)
    np.testing.assert_array_equal(found[1], order[:, :k], strict=True)
    np.testing.assert_array_equal(found[0], rounded(np.take_along_axis(scores, order[:, :k], 1)), strict=True)


def passes(x, y, threshold, metric):
    top, bottom = fractions(x, y, metric)
    if metric == "hamming":
        return top <= threshold
    least = Fraction(str(threshold)) ** (2 if metric == "cosine" else 1)
    if least.denominator > 2**20:
        top, bottom = top.astype(object), bottom.astype(object)
    return (top * least.denominator >= bottom * least.numerator).astype(bool)


def assert_within(found, queries, rows, threshold, metric, where=None):
    __tracebackhide__ = True
    scores, order, counts = _ordered(queries, rows, metric, where)
    hits = passes(queries, queries if rows is None else rows, threshold, metric) & counts
    hits = np.take_along_axis(hits, order, 1)
    np.testing.assert_array_equal(found[0], np.cumulative_sum(hits.sum(1), include_initial=True), strict=True)
    np.testing.assert_array_equal(found[2], order[hits], strict=True)
    np.testing.assert_array_equal(found[1], rounded(np.take_along_axis(scores, order, 1)[hits]), strict=True)


def assert_clusters(found, rows, threshold, metric):
    __tracebackhide__ = True
    near, labels, centroids = passes(rows, rows, threshold, metric), np.full(len(rows), -1), []
    np.fill_diagonal(near, True)
    for _, row in sorted(zip(near.sum(1), range(len(rows))), reverse=True):
        if labels[row] < 0:
            labels[near[row] & (labels < 0)] = len(centroids)
            centroids.append(row)
    np.testing.assert_array_equal(found[1], np.array(centroids, np.int64), strict=True)
    np.testing.assert_array_equal(found[0], labels, strict=True)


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
