"""`jm.pack` and `jm.Packed`."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import arranged, assert_same, narrow_values, packed

import jointmatrix as jm


def test_the_lowest_bits_come_first():
    assert jm.pack(np.array([1, 0, 0, 1, 0, 0, 0, 0, 1]), jm.bit).data.tolist() == [0b1001, 1]
    assert jm.pack(np.array([[-1, 2, -8]]), jm.int4).data.tolist() == [[0x2F, 0x08]]


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"), [(jm.bit, (3, 131), -1), (jm.int4, (2, 5, 3), 1), (jm.uint4, (4100,), 0)]
)
def test_packing_and_unpacking_on_each_device(backend, rng, dtype, shape, axis):
    values = narrow_values(rng, shape, dtype)
    with backend.holding(arranged(values, "strided"), packed(values, dtype, axis)) as (x, by_numpy):
        made = jm.pack(x, dtype, axis)
        assert (made.shape, made.dtype, type(made.data)) == (shape, dtype, type(x))
        results = made.unpack(), by_numpy.unpack(), by_numpy.T.unpack()
        results = [jm.to_device(x, "cpu") for x in results], jm.to_device(made, "cpu")
    for result, expected in zip((*results[0], results[1].unpack()), (values, values, values.T, values)):
        assert result.dtype == values.dtype
        assert_same(result, expected)


@pytest.mark.parametrize("source", [bool, np.float16, np.uint64])
def test_any_type_that_holds_the_values_packs(rng, source):
    values = narrow_values(rng, (2, 9), jm.bit)
    assert_same(jm.pack(values.astype(source), jm.bit).data, np.packbits(values, -1, "little"))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_an_empty_array(shape):
    assert jm.pack(np.zeros(shape), jm.bit).unpack().shape == shape


def test_other_libraries_name_the_types():
    x = torch.tensor([[[1, -2]]])
    assert jm.pack(x, ml_dtypes.int4).dtype is jm.pack(x, torch.int4).T.dtype is jm.int4


def test_the_data_is_live():
    data = np.zeros((1, 2), np.uint8)
    x = jm.Packed(data, jm.bit, (1, 9))
    data[0, 1] = 0xFF
    assert x.data is data and x.unpack().tolist() == [[0] * 8 + [1]]


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (2, jm.bit, r"from 0 to 1, but x\[1, 2\] is 2"),
        (-1, jm.uint4, r"from 0 to 15, but x\[1, 2\] is -1"),
        (8, jm.int4, r"from -8 to 7, but x\[1, 2\] is 8"),
        (0.5, jm.int4, r"x\[1, 2\] is 0.5"),
        (np.nan, jm.bit, r"x\[1, 2\] is nan"),
        (np.uint64(2**64 - 1), jm.int4, r"x\[1, 2\] is 18446744073709551615"),
    ],
)
def test_the_first_value_out_of_range_is_named(value, dtype, message):
    x = np.zeros((3, 4), np.asarray(value).dtype)
    x[1, 2] = x[2, 0] = value
    with pytest.raises(ValueError, match=message):
        jm.pack(x, dtype)


BYTES = np.zeros((2, 3), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jm.pack(BYTES, jm.int8), TypeError, "not int8"),
        (lambda: jm.pack([0, 1], jm.bit), TypeError, "not list"),
        (lambda: jm.pack(BYTES, jm.bit, 2), ValueError, r"axis 2 is out of range for shape \(2, 3\)"),
        (lambda: jm.pack(np.array(1), jm.bit), ValueError, "at least one axis"),
        (lambda: jm.pack(BYTES.astype(ml_dtypes.int4), jm.int4), TypeError, "convert it to int8"),
        (lambda: jm.Packed(BYTES, jm.bit, (2, 25)), ValueError, r"shape \(2, 4\), not \(2, 3\)"),
        (lambda: jm.Packed(BYTES.astype(float), jm.bit, (2, 24)), TypeError, "uint8, not float64"),
        (lambda: jm.Packed(BYTES, jm.bit, (2, 2.5)), TypeError, "tuple of integers"),
        (lambda: np.asarray(jm.Packed(BYTES, jm.bit, (2, 24))), TypeError, "unpack"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
