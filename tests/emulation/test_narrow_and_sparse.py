"""The IR's packed and sparse operations, on the CPU and in the checker."""

import numpy as np
import pytest
from floats import hard_operands
from support import assert_same, random_bits, whole_numbers

import jointmatrix as jm
from jointmatrix.compiler import ir
from jointmatrix.compiler.tracing import emit, intrinsic
from jointmatrix.dtypes import bit, int4, sparse_group, uint4
from jointmatrix.isa.table import fastest
from jointmatrix.runtime.kernel import Kernel


def on_both(target, function, *args):
    """Runs a kernel, whose last array is its result, compiled and then checked."""
    *inputs, like = args
    results = np.zeros((2, *like.shape), like.dtype)
    for check, out in enumerate(results):
        with jm.emulate(target, check):
            Kernel(function, ir.Options(trusted=True))[len(out)](*inputs, out)
    assert_same(*results)
    return results[0]


@intrinsic
def operation(name, dtype, shape, use, *operands, **attributes):
    return emit(name, ir.Matrix(dtype, shape, use), *operands, **attributes)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [bit, int4, uint4], ids=str)
def test_pack_and_unpack(rng, dtype, axis):
    """The last byte has spare bits, which come back as 0."""
    shape, size = (75, 75), 75 * dtype.per_byte - 1
    wide = (75, size) if axis else (size, 75)

    def round_trip(x, out):
        values = operation("unpack", dtype, wide, "a", jm.load(x, (0, 0), shape, "a"), axis=axis)
        jm.store(out[0, 0], (0, 0), values)
        jm.store(out[0, 1], (0, 0), operation("pack", jm.uint8, shape, "a", values, axis=axis))

    x = random_bits(rng, shape, np.uint8)
    values, again = on_both("cpu", round_trip, x, np.zeros((1, 2, *wide), np.int16))[0].swapaxes(1, 2 - axis)
    x = x.swapaxes(0, 1 - axis).copy()
    assert_same(values[:, :: dtype.per_byte] % 2**dtype.bits, x % 2**dtype.bits)
    x[:, -1] %= 2 ** (8 - dtype.bits)
    assert_same(again[:, :75], x)


def sparse_product(target, types, row, shape, a, b, c, slots):
    """`slots` gives, for each stored value of A, its place in its group."""
    (m, n, k), group = shape, min(4, sparse_group(types[0]))
    held = [jm.uint8 if x.bits == 4 else x for x in types]

    def multiply(a, b, c, metadata, d):
        tile = jm.group_id(0)
        x, y = (
            jm.load(a[tile], (0, 0), (m, k // 2), "a", held[0]),
            jm.load(b[tile], (0, 0), (k, n), "b", held[1]),
        )
        z, e = jm.load(c[tile], (0, 0), (m, n)), jm.load(metadata[tile], (0, 0), (m, k // group // 2), "a")
        jm.store(
            d[tile],
            (0, 0),
            operation("mad", z.dtype, (m, n), "accumulator", x, y, z, e, row=row, op="mul", group=group),
        )

    nibbles = np.where(slots, 0xE, 0x4) if group == 2 else slots[..., ::2] | slots[..., 1::2] << 2
    metadata = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).astype(np.uint8) ^ ir.FIRST_SLOTS
    return on_both(target, multiply, a, b, c, metadata, c)


def random_slots(rng, shape, dtype):
    group = min(4, sparse_group(dtype))
    order = rng.random((*shape[:-1], shape[-1] * 2 // group, group)).argsort()
    return np.sort(order[..., : group // 2]).reshape(shape)


@pytest.mark.parametrize(
    ("target", "types"),
    [
        ("cpu", (jm.float16, jm.bfloat16, jm.float32)),
        ("cpu", (jm.float16,) * 3),
        ("cpu", (jm.tf32, jm.tf32, jm.float32)),
        ("cpu", (jm.int8, jm.uint8, jm.int32)),
        ("cpu", (jm.int64,) * 3),
        ("sm_80", (jm.float16,) * 3),
        ("sm_90", (jm.float16, jm.float16, jm.float32)),
        ("sm_90", (jm.tf32, jm.tf32, jm.float32)),
    ],
    ids=str,
)
def test_sparse_products(rng, target, types):
    m, n, k = shape = 10, 100, 88
    row = fastest(target, shape, types, sparse=True)
    a, b, c = hard_operands(rng, [(m, k // 2), (k, n), (m, n)], types)
    if types[0] is jm.tf32 and row is None:
        a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
    a[0], b[0], c[0] = (whole_numbers(rng, x.shape[1:], x.dtype) for x in (a, b, c))
    slots = random_slots(rng, a.shape, types[0])
    d = sparse_product(target, types, row, shape, a, b, c, slots)
    group, dense = sparse_group(types[0]), np.zeros((m, k))
    np.put_along_axis(dense, np.arange(k // 2) * 2 // group * group + slots[0], a[0], axis=1)
    assert_same(d[0], dense @ b[0].astype(float) + c[0])


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("types", [(jm.uint8, jm.int8, jm.int32), (int4, uint4, jm.int32)], ids=str)
def test_sparse_integer_rows(rng, types, saturate):
    m, n, k = shape = 16, 24, 136
    a, b, c = hard_operands(rng, [(m, k // 2), (k, n), (m, n)], (jm.uint8, jm.uint8, jm.int32))
    c[0] = np.iinfo(np.int32).max - rng.integers(0, 500, (m, n))
    row = fastest("sm_80", shape, types, saturate, sparse=True)
    sparse_product("sm_80", types, row, shape, a, b, c, random_slots(rng, a.shape, types[0]))
