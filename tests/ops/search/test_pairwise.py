import numpy as np
import pytest
from search_reference import exact_scores, random_rows, rounded
from support import arranged

import jointmatrix as jm
from jointmatrix.ops.search.kernels.scores import small_quotient


def assert_scores(found, x, y, metric):
    np.testing.assert_array_equal(
        jm.to_device(found, "cpu"), rounded(exact_scores(x, y, metric)), strict=True
    )


@pytest.mark.parametrize(
    ("m", "n", "width"), [(1, 1, 1), (0, 3, 2), (3, 2, 0), (37, 70, 21), (300, 520, 128)]
)
def test_scores(device, metric, rng, m, n, width):
    x, y = (
        random_rows(rng, m, width),
        arranged(random_rows(rng, n, width), "misaligned" if m < 99 else "row-major"),
    )
    with device.holding(x, y) as arrays:
        assert_scores(jm.pairwise(*arrays, metric), x, y, metric)


def test_spare_bits_never_count(device, metric, rng):
    x, y = random_rows(rng, 37, 17), random_rows(rng, 70, 17)
    with device.holding(x, y) as arrays:
        found = jm.pairwise(*(jm.Packed(z, jm.bit, (len(z), 129)) for z in arrays), metric)
    x[:, -1] &= 1
    y[:, -1] &= 1
    assert_scores(found, x, y, metric)


def test_each_fraction_in_float32_is_correctly_rounded(device):
    @jm.kernel
    def divide(out):
        corner = 8 * jm.group_id(0), 128 * jm.group_id(1)

        def quotient(_, i, j):
            return small_quotient(jm.float32(corner[0] + i), jm.float32(corner[1] + j + 1))

        jm.store(out, corner, jm.apply(quotient, jm.fill(0, (8, 128), jm.int32), coords=True))

    out, numbers = np.empty((4097, 4096), np.float32), np.arange(4097, dtype=np.float32)
    device.run(divide, (513, 32), out)
    assert (out == numbers[:, None] / numbers[1:]).all()


def test_out_dtype(run, rng):
    x, y = random_rows(rng, 3, 21), random_rows(rng, 70, 21)
    for metric, dtype in ("tanimoto", np.float64), ("hamming", np.uint8):
        expected = exact_scores(x, y, metric).astype(dtype)
        np.testing.assert_array_equal(run(jm.pairwise, x, y, metric, out_dtype=dtype), expected, strict=True)


def test_known_similarities():
    x, y = (
        np.packbits([[1, 1, 0, 0], [0, 0, 0, 0]], axis=1),
        np.packbits([[1, 0, 1, 0], [0, 0, 0, 0]], axis=1),
    )
    assert jm.pairwise(x, y, "tanimoto").tolist() == [[np.float32(1 / 3), 0], [0, 0]]
    assert jm.pairwise(x, y).tolist() == [[2, 2], [2, 0]]
