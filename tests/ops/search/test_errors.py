"""Bad arguments are refused with their numbers."""

import re
from functools import partial

import numpy as np
import pytest

import jointmatrix as jm

ROWS = np.zeros((20, 4), np.uint8)
WIDE = np.broadcast_to(np.uint8(0), (1, 2**21 + 1))


@pytest.mark.parametrize(
    "op",
    [jm.pairwise, partial(jm.nearest, k=1), partial(jm.within, threshold=0)],
    ids=["pairwise", "nearest", "within"],
)
@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (ROWS, ROWS[:, :3], ValueError, "32 bits.* 24"),
        (ROWS.astype(np.float32), ROWS, TypeError, "holds float32; x > 0"),
        (ROWS, ROWS.astype(bool), TypeError, "holds bool, and their bit orders may differ.*packbits"),
        (ROWS, ROWS.astype(np.int8), TypeError, "holds int8.*packbits minus 128"),
        (ROWS.view(np.uint32), ROWS, TypeError, "holds uint32 but .* uint8, and their bit orders may differ"),
        (*[ROWS.view(np.int32)] * 2, TypeError, "holds int32; view it as unsigned"),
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
        (0, ValueError, "1 to 268,435,456, not 0"),
        (-1, ValueError, "not -1"),
        (None, TypeError, "not None"),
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
        with pytest.raises(ValueError, match=r"'cosine' or a jm\.Tversky, not 'tversky'"):
            call("tversky")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jm.nearest(ROWS, ROWS[0], 1), ValueError, r"\(4,\).*x\[None\]"),
        (lambda: jm.nearest(ROWS[0], None, 1), ValueError, r"queries must have the shape .*\(4,\)"),
        (lambda: jm.within(ROWS, 0.7, "dice"), TypeError, "not 0.7; to search the queries .* pass None"),
        (lambda: jm.nearest(ROWS, None, 20), ValueError, "20, but the queries have only 20 rows, and none"),
        (lambda: jm.nearest(ROWS, ROWS, 1, where=np.ones(19, bool)), ValueError, "20 rows, but it has 19"),
        (lambda: jm.within(ROWS, ROWS, 1, where=np.ones((20, 1), bool)), ValueError, r"shape \(20, 1\)"),
        (lambda: jm.within(ROWS, ROWS, 1, where=np.arange(20)), TypeError, "boolean .* holds int64"),
        (lambda: jm.within(ROWS, ROWS, 33), ValueError, "0 to the rows' 32 bits, not 33"),
        (lambda: jm.within(ROWS, ROWS, -1), ValueError, "not -1"),
        (lambda: jm.within(ROWS, ROWS, 10**400), ValueError, "32 bits, not 1000"),
        (lambda: jm.within(ROWS, ROWS, 0.7), ValueError, "whole number of bits, not 0.7; .* metric"),
        (lambda: jm.within(ROWS, ROWS, np.inf), ValueError, "not inf"),
        (lambda: jm.within(ROWS, ROWS), TypeError, "threshold must be a number, not None"),
        (lambda: jm.within(ROWS, ROWS, 70, "dice"), ValueError, "from 0 to 1, not 70"),
        (lambda: jm.butina(ROWS, -0.1), ValueError, "from 0 to 1, not -0.1"),
        (lambda: jm.butina(ROWS, np.nan), ValueError, "not nan"),
        (lambda: jm.butina(ROWS, "0.7"), TypeError, "not '0.7'"),
        (lambda: jm.Tversky(0.5, -0.25), ValueError, "beta must be from 0 to 1,000,000, not -0.25"),
        (
            lambda: jm.nearest(np.ones((2, 256), np.uint8), None, 1, jm.Tversky(0.12345678901, 1)),
            ValueError,
            "too many digits to rank",
        ),
        (
            lambda: jm.within(np.ones((2, 2**14), np.uint8), None, 0.7123456789, "cosine"),
            ValueError,
            "too many digits to be compared",
        ),
        (lambda: jm.Tversky(np.nan, 1), ValueError, "alpha .* not nan"),
        (lambda: jm.pairwise(ROWS, ROWS, "dice", out_dtype=jm.int32), TypeError, "float .* not int32"),
        (lambda: jm.pairwise(*[ROWS.repeat(8, 1)] * 2, out_dtype=jm.uint8), TypeError, "256, which uint8"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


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
