"""Bits and 4-bit integers inside kernels."""

import numpy as np
import pytest
from support import OTHER_CHIPS, assert_margin_intact, assert_same, narrow_values, packed, poisoned

import jointmatrix as jm

NARROW = (jm.bit, jm.int4, jm.uint4)
TARGETS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx1100")


@jm.kernel
def gemm(a, b, d, depth: jm.Const, op: jm.Const):
    row, col = 16 * jm.group_id(0), 8 * jm.group_id(1)
    acc = jm.fill(5, (16, 8), jm.int32)
    for k in range(0, a.shape[1], depth):
        x, y = jm.load(a, (row, k), (16, depth), use="a"), jm.load(b, (k, col), (depth, 8), use="b")
        acc = jm.mad(x, y, acc, op=op)
    jm.store(d, (row, col), acc)


def counts(a, b, op):
    return (a[:, :, None] ^ b).sum(1) if op == "xor" else a.astype(int) @ b


def check_counts(run, rng, op, depth):
    for k in 1, 127, 129, 257:
        a, b, d = (
            narrow_values(rng, (19, k), jm.bit),
            narrow_values(rng, (k, 11), jm.bit),
            poisoned((19, 11), np.int32),
        )
        run(packed(a, jm.bit), packed(b, jm.bit, 0, "misaligned"), d, depth, op)
        assert_same(d, counts(a, b, op) + 5, f"K = {k}")
        assert_margin_intact(d)


@pytest.mark.thorough(but="cpu|checker|xor")
@pytest.mark.parametrize(("op", "depth"), [("and", 256), ("xor", 256), ("mul", 8), ("xor", 24)])
def test_bit_products_give_numpys_counts(backend, rng, op, depth):
    check_counts(lambda *args: backend.run(gemm, (2, 2), *args, also=OTHER_CHIPS), rng, op, depth)


@pytest.mark.parametrize("op", ["and", "xor"])
@pytest.mark.parametrize("target", TARGETS)
def test_each_target_counts_alike(rng, target, op):
    with jm.emulate(target, check=True):
        check_counts(gemm[2, 2], rng, op, 128)


@pytest.mark.parametrize(
    ("target", "dtype", "op", "issued"),
    [
        ("sm_75", jm.bit, "and", "m8n8k128.row.col.s32.b1.b1.s32.xor.popc"),
        ("sm_80", jm.bit, "xor", "m16n8k256.row.col.s32.b1.b1.s32.xor.popc"),
        ("sm_90", jm.bit, "xor", "m16n8k256.row.col.s32.b1.b1.s32.and.popc"),
        ("sm_120", jm.bit, "and", "m16n8k32.row.col.s32.s8.s8.s32"),
        ("sm_80", jm.int4, "mul", "m16n8k64.row.col.s32.s4.s4.s32"),
        ("sm_90", jm.int4, "mul", "m16n8k32.row.col.s32.s8.s8.s32"),
    ],
)
def test_only_native_instructions_are_chosen(target, dtype, op, issued):
    a = jm.pack(np.zeros((1, 1), np.uint8), dtype)
    asm = gemm.compile(a, a.T, np.zeros((1, 1), np.int32), 256, op, target=target).asm
    assert {line.split()[0] for line in asm.splitlines() if "mma." in line} == {"mma.sync.aligned." + issued}
    assert "shfl" not in asm  # the bytes go from memory to the product as they are


@pytest.mark.thorough(but="cpu|checker|axes[25]")
@pytest.mark.parametrize(
    ("a_type", "b_type", "axes"),
    [
        (jm.int4, jm.int4, (1, 0)),
        (jm.uint4, jm.int4, (1, 0)),
        (jm.int4, jm.uint4, (0, 1)),
        (jm.bit, jm.bit, (0, 1)),
        (jm.bit, jm.int4, (1, 0)),
        (jm.int4, jm.uint8, (1, 0)),
    ],
)
def test_products_of_any_types_and_axes(backend, rng, a_type, b_type, axes):
    a, b, d = (
        narrow_values(rng, (19, 77), a_type),
        narrow_values(rng, (77, 11), b_type),
        poisoned((19, 11), np.int32),
    )
    x, y = packed(a, a_type, axes[0]), packed(b, b_type, axes[1]) if b_type in NARROW else b
    backend.run(gemm, (2, 2), x, y, d, 64, "mul", also=["sm_80"])
    assert_same(d, a.astype(int) @ b + 5)


@pytest.mark.parametrize("shape", ["m8n8k32", "m16n8k32", "m16n8k64"])
def test_pinned_4_bit_rows_saturate_at_each_step(backend, rng, shape):
    name = f"mma.sync.aligned.{shape}.row.col.satfinite.s32.s4.u4.s32"
    if backend.name not in ("checker", "gpu"):
        pytest.skip("the rows are NVIDIA's")

    @jm.kernel
    def pinned(a, b, c):
        x, y = jm.load(a, (0, 0), (16, 128), use="a"), jm.load(b, (0, 0), (128, 8), use="b")
        jm.store(c, (0, 0), jm.mad(x, y, jm.load(c, (0, 0), (16, 8)), instruction=name))

    a, b = narrow_values(rng, (16, 128), jm.int4), narrow_values(rng, (128, 8), jm.uint4)
    c, step = np.full((16, 8), -(2**31) + 100, np.int32), int(shape.partition("k")[2])
    expected = c.astype(int)
    for k in range(0, 128, step):
        expected = np.maximum(expected + a[:, k : k + step].astype(int) @ b[k : k + step], -(2**31))
    backend.run(pinned, 1, packed(a, jm.int4), packed(b, jm.uint4, 0), c)
    assert_same(c, expected)


@jm.kernel
def move(source, target, start, end, shape: jm.Const, use: jm.Const):
    jm.store(target, end, jm.load(source, start, shape, use))


@pytest.mark.parametrize(
    ("dtype", "shape", "use", "axes"),
    [
        (jm.bit, (8, 24), "accumulator", (1, 1)),
        (jm.bit, (8, 8), "a", (0, 1)),
        (jm.int4, (8, 16), "b", (1, 0)),
        (jm.uint4, (8, 1), "accumulator", (1, 1)),
    ],
)
def test_tiles_start_and_end_at_any_element(backend, rng, dtype, shape, use, axes):
    values = narrow_values(rng, (13, 29), dtype)
    for start, end in ((0, 0), (0, 0)), ((3, 5), (1, 11)), ((-2, -3), (9, -5)), ((8, 16), (0, 24)):
        before = narrow_values(rng, (13, 29), dtype)
        source, target = packed(values, dtype, axes[0]), packed(before, dtype, axes[1])
        backend.run(move, 1, source, target, start, end, shape, use)
        tile = np.pad(values, 32)[start[0] + 32 :, start[1] + 32 :][: shape[0], : shape[1]]
        expected = np.pad(before, 32)
        expected[end[0] + 32 :, end[1] + 32 :][: shape[0], : shape[1]] = tile
        assert_same(target.data, packed(expected[32:-32, 32:-32], dtype, axes[1]).data, f"{start} to {end}")
        assert_margin_intact(target.data)


def test_a_threshold_feeds_the_next_product(backend, rng):
    @jm.kernel
    def two_layers(x, w, bits, d):
        y, zero = jm.load(w, (0, 0), (32, 32), use="b"), jm.fill(0, (16, 32), jm.int32)
        hidden = jm.convert(jm.mad(jm.load(x, (0, 0), (16, 32), use="a"), y, zero, op="xor") < 16, jm.bit)
        jm.store(bits, (0, 0), hidden)
        jm.store(d, (0, 0), jm.mad(jm.convert(hidden, use="a"), y, zero, op="xor"))

    x, w = narrow_values(rng, (16, 32), jm.bit), narrow_values(rng, (32, 32), jm.bit)
    bits, d = packed(x, jm.bit), poisoned((16, 32), np.int32)
    backend.run(two_layers, 1, packed(x, jm.bit), packed(w, jm.bit, 0), bits, d)
    hidden = (counts(x, w, "xor") < 16).astype(np.uint8)
    assert_same(bits.data, packed(hidden, jm.bit).data)
    assert_same(d, counts(hidden, w, "xor"))


@pytest.mark.parametrize("dtype", [jm.bit, jm.int4])
def test_neighbours_in_a_byte_are_written_at_once(backend, rng, dtype):
    @jm.kernel(subgroups=2)
    def reverse(x, y):
        rows = x[1] if x.shape[0] > 1 else x[0]
        for i in jm.parallel(rows.shape[1]):
            y[jm.group_id(0), i] = rows[jm.group_id(0), len(rows.T) - 1 - i]

    values = narrow_values(rng, (2, 3, 75), dtype)
    y = packed(narrow_values(rng, (3, 75), dtype), dtype, 0)
    backend.run(reverse, 3, packed(values, dtype), y)
    assert_same(y.data, packed(values[1, :, ::-1], dtype, 0).data)


@pytest.mark.parametrize(("dtype", "axis"), [(jm.bit, 1), (jm.uint4, 0)])
def test_copies_into_shared_memory(backend, rng, dtype, axis):
    @jm.kernel(subgroups=2)
    def staged(x, d, col):
        tile = jm.shared((8, 128), dtype)
        jm.prefetch(x, (0, col), (8, 128))
        jm.copy(tile, x, (1, col))
        jm.barrier()
        jm.store(d, (0, 64 * jm.subgroup_id()), jm.load(tile, (0, 64 * jm.subgroup_id()), (8, 64)))

    values = narrow_values(rng, (7, 203), dtype)
    for col in 0, 3, 128:
        d = poisoned((8, 128), np.int16)
        backend.run(staged, 1, packed(values, dtype, axis), d, col)
        assert_same(d, np.pad(values, (0, 128))[1:9, col : col + 128], f"from column {col}")


def test_4_bit_arithmetic_wraps_and_floats_saturate(backend):
    @jm.kernel
    def compute(x, f, d):
        for i in jm.parallel(16):
            v = x[i]
            results = (
                v + v,
                -v,
                v >> 1,
                jm.popcount(v),
                jm.bitcast(v, jm.uint4),
                jm.int4(f[i]),
                jm.uint4(f[i]),
                v < 9,
            )
            for j, result in enumerate(results):
                d[j, i] = result

    x, f, d = np.arange(-8, 8), np.linspace(-20, 20, 16), poisoned((8, 16), np.int32)
    backend.run(compute, 1, packed(x, jm.int4), f, d)
    wrapped = [(y + 8) % 16 - 8 for y in (x + x, -x)]
    expected = *wrapped, x >> 1, np.bitwise_count(x & 15), x & 15, f.clip(-8, 7), f.clip(0, 15), x < 9
    assert_same(d, np.array(expected))


def test_bits_compute_as_booleans_do(backend, rng):
    @jm.kernel
    def compute(x, d):
        m = jm.load(x, (0, 0), (8, 16))
        jm.store(d[0], (0, 0), 2 * m - 1)
        jm.store(d[1], (0, 0), ~m ^ jm.reduce(m, "min", 0))
        jm.store(d[2], (0, 0), jm.reduce(m, "sum", 1) + jm.fill(1, (8, 16), jm.bit))

    x, d = narrow_values(rng, (8, 16), jm.bit).astype(int), poisoned((3, 8, 16), np.int32)
    x[:, 3] = 1
    backend.run(compute, 1, packed(x, jm.bit), d)
    assert_same(d, np.stack([2 * x - 1, 1 - x ^ x.min(0), x.sum(1, keepdims=True) + np.ones_like(x)]))


def tile(x, use="accumulator"):
    return jm.load(x, (0, 0), (8, 8), use)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, d: jm.store(x, (0, 0), tile(d)), "only a boolean converts to bit, not int32"),
        (lambda x, d: jm.fill(2, (8, 8), jm.bit), "a bit is 0 or 1, not 2"),
        (
            lambda x, d: jm.mad(tile(d, "a"), tile(x, "b"), tile(d), op="xor"),
            "op must be 'mul' for int32 × bit",
        ),
        (lambda x, d: jm.mad(tile(x, "a"), tile(x, "b"), tile(d), op="or"), "'mul' or 'and' or 'xor'"),
        (lambda x, d: x.T[0], "must keep axis 0"),
        (lambda x, d: jm.bitcast(x[0, 0], jm.uint8), "bit has 1 bits and uint8 has 8"),
        (lambda x, d: jm.copy(jm.shared((8, 8), jm.int4), x, (0, 0)), "does not convert"),
        (lambda x, d: jm.copy(jm.shared((8, 8), jm.uint8), x, (0, 0)), "a packed 2-D array of bit"),
        (lambda x, d: jm.atomic_add(x, (0, 0), 1), "a packed 2-D array of bit"),
    ],
)
def test_mistakes_are_compile_errors(body, message):
    @jm.kernel
    def run(x, d):
        body(x, d)

    with pytest.raises(jm.CompileError, match=message):
        run[1](jm.pack(np.ones((8, 8), bool), jm.bit), np.zeros((8, 8), np.int32))


def test_the_checker_reports_an_index_among_the_spare_bits():
    @jm.kernel
    def peek(x, d):
        d[0] = x[5]

    x, d = packed(np.ones(5), jm.bit), np.ones(1)
    peek[1](x, d)
    assert d[0] == 0
    with jm.emulate("cpu", check=True), pytest.raises(jm.KernelFault, match=r"x\[5\] is out of range"):
        peek[1](x, d)


@pytest.mark.parametrize(("dtype", "value"), [(jm.bit, 1), (jm.int4, -3), (jm.uint4, 9)])
def test_a_constant_is_packed_at_compile_time(dtype, value):
    @jm.kernel
    def constant(out):
        jm.store(out, (0, 0), jm.fill(value, (8, 32), dtype))

    out = jm.pack(np.zeros((8, 32), np.int8), dtype)
    constant[1](out)
    assert (out.unpack() == value).all()
    assert "pack(" not in constant.compile(out, target="sm_80").ir
