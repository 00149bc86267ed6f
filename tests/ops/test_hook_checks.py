"""What a hook captures is checked at each call. The checker runs these, since it compiles nothing."""

import numpy as np
import pytest
from support import assert_same, packed

import jointmatrix as jm

A, B = np.ones((3, 5), np.int8), np.ones((5, 20), np.int8)
X, W = np.ones((2, 3, 4, 5), np.int8), np.ones((6, 3, 2, 2), np.int8)


@pytest.fixture(autouse=True)
def in_the_checker():
    with jm.emulate("cpu", check=True):
        yield


def run(name, hook):
    if name in ("on_a", "on_b", "epilogue"):
        return jm.matmul(A, B, **{name: hook})
    return jm.conv2d(X, W, **{name.removeprefix("conv_"): hook})


def message(name, hook):
    with pytest.raises(jm.CompileError) as caught:
        run(name, hook)
    assert caught.value.location.file == __file__ and caught.value.location.caller is None
    return caught.value.args[0]


@pytest.mark.parametrize("name", ["on_a", "on_b", "on_input", "on_weight"])
def test_a_captured_mask_gets_the_error_of_a_literal(name):
    mask, hook = 0x80, lambda v: v ^ mask
    assert (run(name, hook) < 0).all()
    mask = 0x100
    assert message(name, hook) == message(name, lambda v: v ^ 0x100)


@pytest.mark.parametrize("name", ["epilogue", "conv_epilogue", "on_accumulator"])
def test_so_does_one_on_the_sums(name):
    mask = 1 << 32
    assert message(name, lambda v: v | mask) == message(name, lambda v: v | 1 << 32)


def test_the_mask_is_told_from_the_calls_other_numbers():
    mask, table = 1, np.ones(20, np.int32)
    result = jm.matmul(A, B, A[:, :1], alpha=2**32 + 1, epilogue=lambda v, row, col: v ^ mask ^ table[col])
    assert_same(result, 6)


MASKS = {
    "shifted": lambda bit: lambda v: v ^ 1 << bit,
    "inverted": lambda bit: lambda v: ~(1 << bit) & v,
    "chosen": lambda bit: lambda v, row, k: v ^ (1 << bit if k == 2 else 0),
    "guarded": lambda bit: lambda v, row, k: v ^ 1 << bit if (row, k) == (1, 2) else v,
    "default": lambda bit: lambda v, mask=1 << bit: v | mask,
    "numpy": lambda bit: lambda v, mask=np.int64(1) << bit: v ^ mask,  # noqa: B008
    "array": lambda bit: lambda v, row, k, masks=np.full(5, 1 << bit): v ^ masks[k],  # noqa: B008
}


@pytest.mark.parametrize("form", MASKS)
def test_each_form_of_a_mask(form):
    run("on_a", MASKS[form](7))
    assert "0x100 has 9 bits, but int8 has 8" in message("on_a", MASKS[form](8))


def test_a_mask_on_the_bits_of_a_float_or_on_a_nibble():
    mask, x = 0x10000, np.ones((2, 2), np.float16)
    with pytest.raises(jm.CompileError, match="17 bits, but uint16 has 16"):
        jm.matmul(x, x, on_b=lambda v: jm.bitcast(jm.bitcast(v, jm.uint16) ^ mask, jm.float16))
    mask = 16
    with pytest.raises(jm.CompileError, match="5 bits, but int4 has 4"):
        jm.matmul(packed(A, jm.int4), B, on_a=lambda v: v ^ mask)


def test_a_wide_mask_that_loses_nothing_unasked_is_allowed():
    mask, is_wide, table = 0x102, False, np.full(5, 0x102)
    for hook, value in (
        (lambda v: v ^ jm.convert(mask, jm.int8), 3),
        (lambda v: (int(v) ^ mask) >> 8, 1),
        (lambda v: v ^ mask if is_wide else v, 1),
        (lambda v: v ^ mask & 0xFF, 3),
        (lambda v, row, k: (v ^ table[k]) & 0xFF, 3),
        (lambda v, row, k: (v ^ table[k]) >> 8, 1),
    ):
        assert_same(run("on_a", hook), 5 * value)


@pytest.mark.parametrize(
    ("name", "axis", "length"),
    [
        ("on_a", 1, 5),
        ("on_b", 0, 5),
        ("epilogue", 1, 20),
        ("on_input", 3, 5),
        ("on_weight", 0, 6),
        ("conv_epilogue", 2, 3),
        ("on_accumulator", 1, 6),
    ],
)
def test_an_array_that_a_coordinate_indexes_must_be_long_enough(name, axis, length):
    def scaled(scales):
        return {
            0: lambda v, *at: v * scales[at[0]],
            1: lambda v, *at: v * scales[at[1]],
            2: lambda v, *at: v * scales[at[2]],
            3: lambda v, *at: v * scales[at[3]],
        }[axis]

    assert_same(run(name, scaled(np.full(length, 2, np.int8))), 2 * run(name, None))
    with pytest.raises(
        ValueError, match=f"{name.removeprefix('conv_')}.*`scales`.* {length - 1},.* {length};"
    ):
        run(name, scaled(np.ones(length - 1, np.int8)))


def test_each_form_of_an_index():
    table, bits, limit = np.ones((3, 9), np.int32), packed(np.ones((3, 9), np.uint8), jm.bit), 12
    sparse, out = jm.compress(jm.prune(table)), np.full((3, 20), 7, np.int32)
    for hook in (
        lambda v, row, col: table[row][col],
        lambda v, row, col: table.T[jm.convert(col, jm.int32), row],
        lambda v, row, col: table[row, col] if v > 0 else 0,
        lambda v, row, col: table[row, col] if col < limit else 0,
        lambda v, row, col: sum([table[i, col] for i in range(3)]),
        lambda v, row, col: bits[row, col],
        lambda v, row, col: sparse[row, col],
    ):
        with pytest.raises(ValueError, match=r"length 9, .* length 20"):
            jm.matmul(A, B, out=out, epilogue=hook)
    assert (out == 7).all()


def test_a_guarded_read_of_a_short_array_is_allowed():
    table, bits, limit, is_on = np.ones(9, np.int32), packed(np.ones(20, np.uint8), jm.bit), 9, False
    for hook, count in (
        (lambda v, row, col: table[col] if col < limit else 0, 9),
        (lambda v, row, col: table[col] if v > 0 and col < len(table) else 0, 9),
        (lambda v, row, col: table[col] if col == row else 0, 1),
        (lambda v, row, col: table[col if col < limit else 0], 20),
        (lambda v, row, col: table[col] if is_on else 0, 0),
        (lambda v, row, col: table[col // 3], 20),
        (lambda v, row, col: bits[col], 20),
    ):
        assert_same(run("epilogue", hook).sum(1), count)
