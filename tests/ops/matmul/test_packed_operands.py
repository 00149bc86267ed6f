"""`jm.matmul` on bits and 4-bit integers."""

import numpy as np
import pytest
from support import BACKENDS, assert_margin_intact, assert_same, narrow_values, packed, whole_numbers

import jointmatrix as jm


def counts(a, b, op):
    a, b = a.astype(np.float32), b.astype(np.float32)
    return (a @ (1 - b) + (1 - a) @ b if op == "xor" else a @ b).astype(int)


def bits(rng, *shapes):
    return [narrow_values(rng, shape, jm.bit) for shape in shapes]


@pytest.mark.parametrize("op", ["and", "xor"])
def test_any_k_gives_numpys_counts(matmul, rng, op):
    for k in 0, 1, 127, 129, 257:
        a, b = bits(rng, (19, k), (k, 35))
        result = matmul(packed(a, jm.bit), packed(b, jm.bit, 0), op=op)
        assert result.dtype == np.int32
        assert_same(result, counts(a, b, op), f"K = {k}")


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_120", "gfx90a"])
@pytest.mark.parametrize("check", [False, True])
def test_other_targets(rng, target, check):
    a, b = bits(rng, (19, 257), (257, 35))
    with jm.emulate(target, check):
        assert_same(jm.matmul(packed(a, jm.bit), packed(b, jm.bit, 0), op="xor"), counts(a, b, "xor"))


@pytest.mark.thorough(but="cpu|2136")
@pytest.mark.parametrize(("op", "k", "n"), [("and", 2048, 136), ("xor", 2136, 135), ("xor", 2045, 136)])
def test_a_large_product_with_a_tail(matmul, rng, op, k, n):
    """On Hopper, it is large enough for the main loop."""
    a, b = bits(rng, (2, 70, k), (2, k, n))
    c = whole_numbers(rng, (n,), np.int32)
    result = matmul(packed(a, jm.bit), packed(b, jm.bit, 1), c, op=op, alpha=-2)
    assert_same(result, c - 2 * counts(a, b, op))


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "k"), [("and", 8192), ("xor", 9001), ("xor", 66000)])
def test_several_waves_of_tiles(rng, op, k):
    """Each tile is held in 16 bits while the next is summed, unless its counts may pass that."""
    a, b = bits(rng, (2100, k), (k, 4100))
    a[:9], b[:, :9] = 1, 1
    with BACKENDS["gpu"].holding(a, b) as (x, y):
        result = jm.matmul(jm.pack(x, jm.bit), jm.pack(y.T, jm.bit).T, op=op)
        x, y = x.float(), y.float()
        assert result.equal((x @ y if op == "and" else x @ (1 - y) + (1 - x) @ y).int())


@pytest.mark.parametrize(("a_axis", "b_axis"), [(1, 1), (0, 0)])
def test_operands_packed_along_other_axes(matmul, rng, a_axis, b_axis):
    a, b = bits(rng, (3, 9, 21), (21, 11))
    assert_same(matmul(packed(a, jm.bit, a_axis), packed(b, jm.bit, b_axis), op="xor"), counts(a, b, "xor"))


def test_vectors(matmul, rng):
    a, b = bits(rng, (37, 21), (21,))
    assert_same(matmul(packed(a, jm.bit), packed(b, jm.bit)), a.astype(int) @ b)
    odd = matmul(packed(a, jm.bit), packed(b, jm.bit), epilogue=lambda x: x % 2 == 1, out_dtype=jm.bit)
    assert_same(odd.data, np.packbits(a @ b % 2, bitorder="little"))


@pytest.mark.parametrize(("m", "k", "n"), [(19, 40, 37), (130, 2048, 140)])
def test_one_binary_layer_feeds_the_next(matmul, rng, m, k, n):
    x, first, second = bits(rng, (m, k), (k, n), (n, 9))
    hidden = matmul(
        packed(x, jm.bit),
        packed(first, jm.bit, 0),
        op="xor",
        epilogue=lambda s, i, j: s <= k // 2 - j % 2,
        out_dtype=jm.bit,
    )
    expected = counts(x, first, "xor") <= k // 2 - np.arange(n) % 2
    assert (hidden.shape, hidden.dtype) == ((m, n), jm.bit)
    assert_same(hidden.data, np.packbits(expected, -1, "little"))
    assert_same(matmul(hidden, packed(second, jm.bit, 0), op="xor"), counts(expected, second, "xor"))


@pytest.mark.parametrize(
    ("a_type", "b_type", "size"),
    [
        (jm.int4, jm.uint4, (19, 77, 35)),
        (jm.int4, jm.int4, (256, 133, 257)),  # which Hopper widens
        (jm.int8, jm.int4, (19, 77, 35)),
        (jm.bit, jm.uint4, (19, 77, 35)),
    ],
)
def test_4_bit_and_mixed_types(matmul, rng, a_type, b_type, size):
    m, k, n = size
    a, b = (
        narrow_values(rng, (m, k), jm.int4 if a_type is jm.int8 else a_type),
        narrow_values(rng, (k, n), b_type),
    )
    assert_same(
        matmul(a if a_type is jm.int8 else packed(a, a_type), packed(b, b_type, 0)), a.astype(int) @ b
    )


def test_saturation_and_a_packed_out(matmul, rng):
    a, b = narrow_values(rng, (9, 30), jm.int4), narrow_values(rng, (30, 13), jm.int4)
    x, y, exact = packed(a, jm.int4), packed(b, jm.int4, 0), a.astype(int) @ b
    c = np.full(13, 2**31 - 50, np.int32)
    assert_same(matmul(x, y, c, saturate=True), np.minimum(exact + c, 2**31 - 1))
    out = matmul(x, y, out=packed(np.zeros((9, 13)), jm.int4), epilogue=lambda s: s / 16)
    assert_same(out.unpack(), (exact / 16).clip(-8, 7))
    assert_margin_intact(out.data)


def test_hooks(matmul, rng):
    a, b = narrow_values(rng, (9, 31), jm.int4), narrow_values(rng, (31, 13), jm.int4)
    result = matmul(
        packed(a, jm.int4),
        packed(b, jm.int4, 0),
        on_a=jm.BitMask(set=1),
        on_b=lambda x, k, j: x if k > j else 0,
    )
    assert_same(result, (a | 1).astype(int) @ np.tril(b, -1))


def test_masks_change_bits(rng):
    a, b, flip = bits(rng, (9, 31), (31, 13), (31, 1))
    masks = {"on_a": jm.BitMask(flip=1), "on_b": jm.BitMask(flip=flip)}
    assert_same(jm.matmul(packed(a, jm.bit), packed(b, jm.bit, 0), **masks), counts(1 - a, b ^ flip, "and"))


def test_a_repeated_call_sees_new_data_and_another_op(rng):
    a, b = bits(rng, (8, 16), (16, 8))
    x, y = jm.pack(a, jm.bit), jm.pack(b, jm.bit, 0)
    for op in "and", "and", "xor", "xor", "and":
        a[:] = narrow_values(rng, a.shape, jm.bit)
        x.data[:] = np.packbits(a, -1, "little")
        assert_same(jm.matmul(x, y, op=op), counts(a, b, op))
    nibbles = [jm.Packed(x.data, jm.uint4, (8, 4)), jm.Packed(y.data, jm.uint4, (4, 8), 0)]
    assert_same(jm.matmul(*nibbles), nibbles[0].unpack().astype(int) @ nibbles[1].unpack())


ONES = np.ones((8, 8), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jm.matmul(x, ONES, op="xor"), ValueError, "op must be 'mul' for bit by uint8"),
        (lambda x: jm.matmul(x, x, op="or"), ValueError, "not 'or'"),
        (lambda x: jm.matmul(x, ONES * 1.0), TypeError, "cannot multiply bit by float64"),
        (lambda x: jm.matmul(x, jm.pack(ONES[:7], jm.bit, 0)), ValueError, "8 columns, but b has 7 rows"),
        (lambda x: jm.matmul(x, x, out_dtype=jm.bit), TypeError, "only a boolean becomes a bit"),
        (lambda x: jm.matmul(x, x, on_a=lambda v: v ^ 1), TypeError, "on_a returns int64, but only a bool"),
        (lambda x: jm.matmul(ONES[0], ONES[0], out_dtype=jm.int4), ValueError, "two vectors"),
        (lambda x: jm.matmul(x, x, out=x.T), TypeError, "packed along its last axis"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(jm.pack(ONES, jm.bit))


def test_a_packed_result_of_few_columns_has_zeros_in_its_spare_bits():
    for n in 1, 3, 7:
        out = jm.Packed(np.full((20, 1), 255, np.uint8), jm.bit, (20, n))
        jm.matmul(np.ones((20, 5), np.int8), np.ones((5, n), np.int8), epilogue=lambda x: x > 0, out=out)
        assert_same(out.data, 2**n - 1)


def test_a_packed_results_spare_bits_are_zero_whatever_is_added(matmul):
    a, w, ones = np.zeros((128, 512), np.int8), np.zeros((65, 512), np.int8), np.ones((128, 1), np.int32)
    assert_same(matmul(a, w.T, ones, out_dtype=jm.int4).data[:, -1], 1)
    x, y = np.zeros((128, 4096), np.uint8), np.zeros((4096, 65), np.uint8)
    x[:, 0] = 1
    result = matmul(packed(x, jm.bit), packed(y, jm.bit, 0), op="xor", out_dtype=jm.uint4)
    assert_same(result.data[:, -1], 1)
