"""Rows as people keep them."""

import numpy as np
import pytest
from search_reference import assert_nearest, assert_within, exact_scores, random_rows, rounded

import jointmatrix as jm

KINDS = {
    "bool": lambda x: np.unpackbits(x, axis=1, count=8 * x.shape[1] - 3).view(bool),
    "int8": lambda x: (x.astype(np.int16) - 128).astype(np.int8),
    "uint16": lambda x: x.view(np.uint16),
    "uint64": lambda x: x.view(np.uint64),
    "uint32-by-columns": lambda x: np.asfortranarray(x.view(np.uint32)),
}


@pytest.mark.thorough(but="tanimoto|int8")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(run, metric, rng, kind):
    queries, rows = random_rows(rng, 9, 40), random_rows(rng, 500, 40)
    for x in queries, rows:
        x[:, -1] &= 0xF8
    given = [*map(KINDS[kind], (queries, rows))]
    assert_nearest(run(jm.nearest, *given, 20, metric), queries, rows, 20, metric)
    threshold = 140 if metric == "hamming" else 0.35
    assert_within(run(jm.within, *given, threshold, metric), queries, rows, threshold, metric)
    if metric == "tanimoto":
        np.testing.assert_array_equal(
            run(jm.pairwise, *given, metric), rounded(exact_scores(queries, rows, metric))
        )


def test_int8_with_one_bit_in_each_element_is_not_taken_for_packed(run, rng):
    """RDKit's `ConvertToNumpyArray` is often given int8."""
    bits = rng.integers(0, 2, (9, 40), np.int8)
    with pytest.raises(ValueError, match="rows of database hold only 0 to 1; x > 0"):
        run(jm.within, 0 * bits[0], bits, 0.5, "tanimoto")
    with pytest.raises(ValueError, match="rows of x hold only -1 to 1"):
        run(jm.pairwise, 2 * bits - 1, 2 * bits - 1)
    assert run(jm.nearest, bits, bits, 9)[0].tolist() == np.sort((bits[:, None] != bits).sum(2)).tolist()


def test_a_filter_may_be_a_list(rng):
    rows = random_rows(rng, 3, 21)
    assert jm.nearest(rows[0], rows, 1, where=[False, False, True])[1].tolist() == [2]


def test_booleans_meet_a_packed_of_them(rng):
    x = rng.random((40, 21)) < 0.5
    assert jm.nearest(x, jm.pack(x, jm.bit), 1)[1].ravel().tolist() == [*range(40)]


@pytest.mark.thorough(but="tanimoto")
def test_one_query_gives_no_axis(run, metric, rng):
    rows = random_rows(rng, 500, 21)
    query, threshold = rows[7], 70 if metric == "hamming" else 0.3
    assert_nearest([x[None] for x in run(jm.nearest, query, rows, 3, metric)], rows[7:8], rows, 3, metric)
    assert_within(run(jm.within, query, rows, threshold, metric), rows[7:8], rows, threshold, metric)
    expected = rounded(exact_scores(rows[7:8], rows, metric))[0]
    np.testing.assert_array_equal(run(jm.pairwise, query, rows, metric), expected, strict=True)
    np.testing.assert_array_equal(run(jm.pairwise, rows[:3], query, metric), expected[:3], strict=True)
    np.testing.assert_array_equal(run(jm.pairwise, query, rows[9], metric), expected[9], strict=True)


@pytest.mark.parametrize("queries", [1, 9])
def test_each_width_and_offset_ignores_its_neighbours(run, rng, queries):
    for width, pitch, start in (1, 1, 0), (7, 9, 1), (21, 21, 5), (64, 80, 3), (111, 111, 0), (300, 301, 1):
        wanted, rows = random_rows(rng, queries, width), random_rows(rng, 1003, width)
        memory = np.full(start + 1003 * pitch, 255, np.uint8)
        placed = memory[start:].reshape(1003, pitch)[:, :width]
        placed[...] = rows
        assert_nearest(run(jm.nearest, wanted, placed, 2), wanted, rows, 2, "hamming")
