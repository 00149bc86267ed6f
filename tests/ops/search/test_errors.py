"""Bad arguments are refused with their numbers."""

import re
from functools import partial

import numpy as np
import pytest

import jointmatrix as jm

ROWS = np.zeros((20, 4), np.uint8)
WIDE = np.broadcast_to(np.uint8(0), (1, 2**21 + 1))


@pytest.mark.parametrize("op", [jm.pairwise, partial(jm.nearest, k=1)], ids=["pairwise", "nearest"])
@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (ROWS, ROWS[:, :3], ValueError, "32 bits.* 24"),
        (ROWS.astype(np.float32), ROWS, TypeError, "holds float32.*packbits"),
        (ROWS, ROWS.astype(bool), TypeError, "holds bool.*packbits"),
        (ROWS, ROWS.astype(np.int8), TypeError, "holds int8.*packbits minus 128"),
        (ROWS.view(np.uint32), ROWS, TypeError, "holds uint32; view it as uint8 if .* or else .*packbits"),
        (ROWS[0], ROWS, ValueError, r"\(4,\).*x\[None\]"),
        (ROWS, ROWS[None], ValueError, r"\(1, 20, 4\)"),
        (ROWS.tolist(), ROWS, TypeError, "not list"),
        (WIDE, WIDE, ValueError, "16,777,216 bits.*16,777,224"),
        (jm.Packed(ROWS, jm.bit, (20, 32)), ROWS, TypeError, "bit orders"),
        (ROWS, jm.Packed(ROWS, jm.bit, (20, 32)), TypeError, "bit orders"),
        (jm.Packed(ROWS, jm.bit, (20, 31)), jm.Packed(ROWS, jm.bit, (20, 32)), ValueError, "31 bits.* 32"),
        (*[jm.Packed(ROWS, jm.int4, (20, 8))] * 2, TypeError, "int4"),
        (*[jm.Packed(ROWS, jm.bit, (160, 4), axis=0)] * 2, ValueError, "axis 0"),
    ],
)
def test_bad_rows(op, x, y, error, message):
    with pytest.raises(error, match=message):
        op(x, y)


@pytest.mark.parametrize(
    ("k", "error", "message"),
    [
        (0, ValueError, "1 to 1024, not 0"),
        (-1, ValueError, "not -1"),
        (1025, ValueError, "not 1025"),
        (21, ValueError, "21.*only 20 rows"),
        (2.0, TypeError, "2.0"),
        (True, TypeError, "True"),
    ],
)
def test_bad_k(k, error, message):
    with pytest.raises(error, match=message):
        jm.nearest(ROWS, ROWS, k)


def test_bad_metric():
    for call in partial(jm.pairwise, ROWS, ROWS), partial(jm.nearest, ROWS, ROWS, 1):
        with pytest.raises(ValueError, match="'tanimoto', not 'cosine'"):
            call("cosine")


@pytest.mark.gpu
def test_host_queries_do_not_search_a_database_on_the_gpu():
    for call in jm.pairwise, partial(jm.nearest, k=1):
        with pytest.raises(ValueError, match="one device"):
            call(ROWS, jm.to_device(ROWS, "cuda"))


def test_the_advice_on_int8_rows_gives_the_bits_of_sentence_transformers(rng):
    bits = np.packbits(rng.standard_normal((5, 64)) > 0, axis=1)
    x = (bits.astype(np.int16) - 128).astype(np.int8)
    with pytest.raises(TypeError) as caught:
        jm.nearest(x, bits, 1)
    advice = re.search(r"; (x\..*?) gives the bits of sentence-transformers", str(caught.value))[1]
    np.testing.assert_array_equal(eval(advice, {"x": x, "numpy": np}), bits, strict=True)
