"""Pickles of `Packed` and `Sparse`, from this release and from the first."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import jointmatrix as jm

DATA = Path(__file__).parents[1] / "data"
BITS = [[1, 0, 1], [0, 0, 1]]
W = [[0, 5, 0, 7, 0, 0, 0, 0, -3], [1, 0, 0, 0, 0, 0, 2, 4, 0]]


def test_format_1_still_opens():
    packed = pickle.loads((DATA / "packed_v1.pickle").read_bytes())
    assert (packed.dtype, packed.axis, packed.unpack().tolist()) == (jm.bit, 0, BITS)
    half, nibbles = pickle.loads((DATA / "sparse_v1.pickle").read_bytes())
    assert (half.dtype, half.to_dense().tolist()) == (jm.float16, W)
    assert (nibbles.dtype, nibbles.to_dense().T.tolist()) == (jm.int4, W)


def on_gpu(x):
    return jm.to_device(np.array(x), "cuda")


@pytest.mark.parametrize("make", [np.array, torch.tensor, pytest.param(on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("through", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_round_trip_keeps_the_values_and_the_library(make, through):
    results = (
        through(jm.pack(make(W), jm.int4).T).T.unpack(),
        through(jm.compress(make(W), jm.bfloat16).T).T.to_dense(),
    )
    for result in results:
        assert type(result) is type(make(W))
        assert jm.to_device(result, "cpu").tolist() == W


def test_invalid_metadata_in_a_pickle_is_refused():
    data = pickle.dumps(jm.Sparse(np.zeros((1, 8)), np.array([[0xE9, 0xDC]], np.uint8), (1, 16), jm.float64))
    assert data.count(b"\xe9\xdc") == 1
    with pytest.raises(ValueError, match="low nibble 0xf"):
        pickle.loads(data.replace(b"\xe9\xdc", b"\xe9\xdf"))


def test_a_later_format_is_refused():
    x = jm.pack(np.array(BITS), jm.bit)
    with pytest.raises(ValueError, match="format 2, but this release reads format 1; upgrade"):
        x.__setstate__(x.__getstate__() | {"version": 2})
