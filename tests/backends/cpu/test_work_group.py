"""Work-group kernels on the CPU: joined products and merged tiles must give the bits of the plain reading."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import arranged, assert_same, poisoned, random_bits, underlying_bytes, whole_numbers

import jointmatrix as jm
from jointmatrix.backends.cpu import isa, passes
from jointmatrix.frontend.capture import Capture
from jointmatrix.isa.targets import CPU
from jointmatrix.runtime.kernel import _program

work_group = jm.kernel(scope="work_group")
M, N, K = 16, 32, 32


def zeros(dtype=jm.float32):
    return jm.fill(0, (M, N), dtype)


def tile_product(a, b, row, col, dtype=jm.float32, step=K, op="mul"):
    acc = zeros(dtype)
    for k in range(0, a.shape[1], step):
        x, y = jm.load(a, (row, k), (M, step), use="a"), jm.load(b, (k, col), (step, N), use="b")
        acc = jm.mad(x, y, acc, op=op)
    return acc


@work_group
def product(a, b, out, step: jm.Const = K, op: jm.Const = "mul"):
    for row, col in jm.tiles(out.shape, (M, N)):
        jm.store(out, (row, col), tile_product(a, b, row, col, out.dtype, step, op))


def first_product(kernel, *args):
    """The M, N and K of the first `mad` after the passes."""
    program = _program(kernel._freeze(Capture(), args, {}), CPU, kernel._options)[0]
    mad = next(op for op in passes.prepare(program, isa.AVX512, 1).body.walk() if "mad" in op.name)
    return (*mad.results[0].type.shape, mad.operands[1].type.shape[0])


def check(kernel, grid, *args, target="cpu"):
    """The checker interprets the kernel as it is written. All the memory under each array must agree."""
    memory = [underlying_bytes(x) for x in args if isinstance(x, np.ndarray)]
    before = [x.copy() for x in memory]
    with jm.emulate(target, check=True):
        kernel[1](*args)
    expected = [x.copy() for x in memory]
    assert any((x != y).any() for x, y in zip(before, expected))
    for x, original in zip(memory, before):
        x[:] = original
    with jm.emulate(target):
        kernel[grid](*args)
    for x, y in zip(memory, expected):
        assert_same(x, y)


def draw(rng, shape, dtype=np.float32):
    if np.dtype(dtype).kind in "iu":
        return random_bits(rng, shape, dtype)
    return rng.standard_normal(shape).astype(dtype)


@pytest.mark.thorough(but="float32")
@pytest.mark.parametrize(
    ("dtype", "sums"),
    [("float32", "float32"), ("int8", "int32"), ("float16", "float16"), ("float64", "float64")],
)
def test_any_sizes_strides_and_grids(rng, dtype, sums):
    cases = [
        ((70, 90, 300), 1, ("row-major", "column-major", "row-major")),
        ((1, 33, 1100), jm.persistent, ("column-major", "strided", "misaligned")),
        ((1030, 5, 7), (2, 3), ("misaligned", "row-major", "column-major")),
        ((20, 1060, 0), 5, ("row-major", "row-major", "strided")),
    ]
    for (m, n, k), grid, layouts in cases:
        a, b = (arranged(draw(rng, x, dtype), y) for x, y in zip([(m, k), (k, n)], layouts))
        check(product, grid, a, b, poisoned((m, n), sums, layouts[2]))
    assert first_product(product, a, b, poisoned((m, n), sums)) == (
        1024,
        1024,
        1024 if dtype == "int8" else 256,
    )


def test_a_negative_zero_lasts_unless_padding_follows():
    for k in 32, 33, 288:
        a, b = np.full((9, k), -1e-30, np.float32), np.full((k, 9), 1e-30, np.float32)
        product[1](a, b, out := poisoned((9, 9), np.float32))
        assert_same(out, 0.0 if k % K else -0.0)


@work_group
def without_negative_zeros(a, b, out):
    for row, col in jm.tiles(out.shape, (M, N)):
        jm.store(out, (row, col), tile_product(a, b, row, col) + 0.0)


def test_the_last_step_adds_a_zero_that_follows():
    a, b = np.full((9, 512), -1e-30, np.float32), np.full((512, 9), 1e-30, np.float32)
    without_negative_zeros[1](a, b, out := poisoned((9, 9), np.float32))
    assert_same(out, 0.0)
    assert "apply" not in without_negative_zeros.compile(a, b, out, target="cpu").ir


@pytest.mark.thorough(but="bit")
@pytest.mark.parametrize("kind", ["bit", "int4", "sparse_int8", "sparse_float16"])
def test_packed_and_sparse_operands(rng, kind):
    (m, n, k), options = (35, 70, 1308), (64,)
    if kind == "bit":
        a, b, options = *(jm.pack(rng.random((x, 9001)) < 0.5, jm.bit) for x in (m, n)), (256, "xor")
    elif kind == "int4":
        a, b = (jm.pack(rng.integers(-8, 8, (x, 2 * k + 1)), jm.int4) for x in (m, n))
    else:
        a, b = (draw(rng, (x, k), kind.removeprefix("sparse_")) for x in (m, n))
        a = jm.compress(jm.prune(a))
    args = a, b.T, poisoned((m, n), np.float32 if "float" in kind else np.int32), *options
    check(product, jm.persistent, *args)
    rows, cols, depth = first_product(product, *args)
    assert min(rows, cols) >= 256 and depth == (64 if "float" in kind else 1024)


def test_tiles_are_merged_along_a_packed_result(rng):
    @work_group
    def signs(a, b, out):
        for row, col in jm.tiles(out.shape, (M, N)):
            jm.store(out, (row, col), tile_product(a, b, row, col) > 0)

    a, b, data = draw(rng, (40, 50)), draw(rng, (50, 1100)), poisoned((40, 137), np.uint8)
    args = a, b, jm.Packed(data, jm.bit, (40, 1096))
    signs[3](*args)
    assert_same(args[2].unpack(), jm.matmul(a, b[:, :1096]) > 0)
    assert first_product(signs, *args)[1] == 1024


@pytest.mark.thorough
def test_a_sparse_b_keeps_its_sums_transposed(rng):
    a, b = draw(rng, (35, 1308), np.int8), jm.compress(jm.prune(draw(rng, (70, 1308), np.int8)))
    args = a, b.T, poisoned((35, 70), np.int32), 64
    check(product, jm.persistent, *args)
    assert first_product(product, *args) == (1024, 1024, 1024)


@pytest.mark.thorough(but="sm_90")
@pytest.mark.parametrize("target", ["sm_90", "sm_75", "gfx90a", "gfx942"])
def test_emulation_keeps_the_bits_of_the_chip(rng, target):
    a, b = draw(rng, (40, 100), np.float16), draw(rng, (100, 70), np.float16)
    check(product, jm.persistent, a, b, poisoned((40, 70), np.float32), target=target)


@pytest.mark.thorough(but="amx")
def test_each_instruction_set(instruction_set, tile_products, rng):
    a, b = draw(rng, (47, 1100), np.int8), draw(rng, (1100, 70), np.uint8)
    product[jm.persistent](a, b, out := poisoned((47, 70), np.int32))
    assert_same(out, a.astype(float) @ b.astype(float))
    assert (tile_products() != 0) or not instruction_set.has_tiles
    a, b = draw(rng, (47, 300), bfloat16), draw(rng, (300, 70), bfloat16)
    product[jm.persistent](a, b, out := poisoned((47, 70), np.float32))
    assert_same(out, jm.matmul(a, b, out_dtype=np.float32))


# Bodies for one kernel. Each takes square arrays, and a tile's corner.


def fused(a, b, out, row, col):
    """Two accumulators, a computed operand, a carried scalar, a broadcast, coordinates and an update."""
    gate, up, turns = zeros(), jm.load(out, (row, col), (M, N)), 0
    for k in range(-3, a.shape[1], K):
        x, y = jm.load(a, (row, k), (M, K), use="a"), jm.load(b, (k, col), (K, N), use="b")
        gate = jm.mad(x, y * jm.load(b, (turns, col), (1, N), use="b"), gate)
        up = jm.mad(x, jm.load(a, (col, k + 1), (N, K), use="a").T, up)
        turns += 1
    masked = jm.apply(lambda x, i, j: x + a[0, col + j] if row + i > j + col else turns, gate, coords=True)
    jm.store(out, (row, col), masked * up)


def backwards(a, b, out, row, col):
    acc = zeros()
    for k in range(a.shape[1], -K, -K):
        acc = jm.mad(jm.load(a, (row, k), (M, K), use="a"), jm.load(b, (k, col), (K, N), use="b"), acc)
    jm.store(out, (row + 3, col - 5), acc)


def reduces_rows(a, b, out, row, col):
    acc = tile_product(a, b, row, col)
    jm.store(out, (row, col), acc - jm.reduce(acc, "max", 1))


def sees_its_place_in_the_tile(a, b, out, row, col):
    jm.store(out, (row, col), jm.apply(lambda x, i, j: x + i, tile_product(a, b, row, col), coords=True))


def counts_its_rows(a, b, out, row, col):
    rows, acc = a.shape[0] - 9 - row, tile_product(a, b, row, col)
    jm.store(out, (row, col), jm.apply(lambda x, i, j: x if i < rows and j < col else 1, acc, coords=True))


def sees_its_corner(a, b, out, row, col):
    jm.store(out, (row, col), tile_product(a, b, row, col) + col)


def repeats_a_tile(a, b, out, row, col):
    jm.store(out, (row, col), tile_product(a, b, row, col) + jm.load(a, (0, col), (M, N)))


def reads_the_tile_above(a, b, out, row, col):
    jm.store(out, (row, col), tile_product(a, b, row, col) + jm.load(out, (row - M, col), (M, N)))


def stops_at_the_diagonal(a, b, out, row, col):
    acc = zeros()
    for k in range(0, row + M, K):
        acc = jm.mad(jm.load(a, (row, k), (M, K), use="a"), jm.load(b, (k, col), (K, N), use="b"), acc)
    jm.store(out, (row, col), acc)


def rescales_its_sums(a, b, out, row, col):
    acc = zeros()
    for k in range(0, a.shape[1], K):
        acc = jm.mad(jm.load(a, (row, k), (M, K), use="a"), jm.load(b, (k, col), (K, N), use="b"), acc * 0.5)
    jm.store(out, (row, col), acc)


def adds_twice_a_turn(a, b, out, row, col):
    acc = zeros()
    for k in range(0, a.shape[1], K):
        for x, y in (a, b), (b, a):
            acc = jm.mad(jm.load(x, (row, k), (M, K), use="a"), jm.load(y, (k, col), (K, N), use="b"), acc)
    jm.store(out, (row, col), acc)


def reads_what_it_wrote(a, b, out, row, col):
    acc = zeros()
    for k in range(0, a.shape[1], K):
        acc = jm.mad(jm.load(a, (row, k), (M, K), use="a"), jm.load(b, (k, col), (K, N), use="b"), acc)
        jm.store(a, (row, k + K), jm.load(b, (row, k), (M, K)))
    jm.store(out, (row, col), acc)


@work_group
def each_tile(body, a, b, out):
    for row, col in jm.tiles(out.shape, (M, N)):
        body(a, b, out, row, col)


GROWS = {
    fused: "mnk",
    backwards: "mnk",
    reduces_rows: "mk",
    sees_its_place_in_the_tile: "nk",
    counts_its_rows: "mk",
    sees_its_corner: "mk",
    repeats_a_tile: "nk",
    reads_the_tile_above: "nk",
    stops_at_the_diagonal: "nk",
    rescales_its_sums: "mn",
    adds_twice_a_turn: "mn",
    reads_what_it_wrote: "m",
}


@pytest.mark.parametrize("body", GROWS, ids=lambda body: body.__name__)
def test_what_grows(body):
    found = first_product(each_tile, body, *[np.zeros((1, 1), np.float32)] * 3)
    assert "".join(name for name, x, y in zip("mnk", found, (M, N, K)) if x > y) == GROWS[body]


@pytest.mark.thorough(but="fused")
@pytest.mark.parametrize("body", GROWS, ids=lambda body: body.__name__)
def test_bodies(rng, body):
    check(each_tile, 1, body, draw(rng, (75, 300)), draw(rng, (300, 90)), draw(rng, (75, 90)))


def test_overlapping_arguments_take_the_tiles_in_order(rng):
    x, w = draw(rng, (300, 70)), draw(rng, (70, 70)) / 8
    check(product, 1, x, w, x)
    check(product, 1, x[:280], w, x[20:])
    check(product, 1, x[::-1][:100], w, x[150:250])
    check(product, 1, x, w, np.lib.stride_tricks.as_strided(draw(rng, 10_000), (300, 70), (4 * N, 4)))
    check(product, jm.persistent, x, w[:, :N], x[:, :N])


@work_group
def update(a, b, c, out):
    for row, col in jm.tiles(out.shape, (M, N)):
        jm.store(out, (row, col), tile_product(a, b, row, col) + jm.load(c, (row, col), (M, N)))


def test_an_addend_may_be_the_result_or_overlap_it(rng):
    a, b, c = draw(rng, (90, 40)), draw(rng, (40, 90)), draw(rng, (100, 100))
    for addend in c[5:95, 5:95], c[:90, 5:95], c[5:95, :90], c[5:95, 5:95].T:
        check(update, 1, a, b, addend, c[5:95, 5:95])
    assert "alike=((3, 2))" in update.compile(a, b, c, c, target="cpu").ir


@work_group
def attention(q, k, v, out):
    for head, row in jm.tiles(q.shape[:2], (M,)):
        queries, acc = jm.load(q[head], (row, 0), (M, K), use="a"), zeros()
        top, total = jm.fill(-np.inf, (M, 1), jm.float32), jm.fill(0, (M, 1), jm.float32)
        for col in range(0, k.shape[1], N):
            scores = jm.mad(queries, jm.load(k[head].T, (0, col), (K, N), use="b"), zeros())
            new_top = max(top, jm.reduce(scores, "max", 1))
            weights, decay = jm.exp2(scores - new_top), jm.exp2(top - new_top)
            top, total = new_top, total * decay + jm.reduce(weights, "sum", 1)
            values = jm.load(v[head], (col, 0), (N, N), use="b")
            acc = jm.mad(jm.convert(weights, v.dtype, use="a"), values, acc * decay)
        jm.store(out[head], (row, 0), acc / total)


@pytest.mark.thorough
def test_rows_of_any_length_are_reduced_in_the_usual_order(rng):
    @jm.kernel
    def sums(x, out):
        for i, cols in enumerate((8, 24, 48, 80, 128, 208)):
            jm.store(out, (0, i), jm.reduce(jm.load(x, (0, 0), (8, cols)), "sum", 1))

    check(sums, 1, draw(rng, (8, 208)), poisoned((8, 6), np.float32))


def test_chained_products_share_their_packed_operands_among_rows(rng):
    args = [draw(rng, (3, length, N)) for length in (70, 96, 96, 70)]
    check(attention, jm.persistent, *args)
    assert first_product(attention, *args)[0] >= 256


def test_many_threads_take_each_element_once(monkeypatch, rng):
    @work_group
    def update(a, b, out):
        for batch, row, col in jm.tiles(out.shape, (M, N)):
            x, y = jm.load(a, (row, 0), (M, K), use="a"), jm.load(b, (0, col), (K, N), use="b")
            jm.store(out[batch], (row, col), jm.mad(x, y, jm.load(out[batch], (row, col), (M, N))))

    monkeypatch.setenv("JOINTMATRIX_THREADS", "12")
    for shape in [(1, 1, 3000), (0, 9, 9), (2, 0, 9), *rng.integers(1, (4, 700, 700), (12, 3))]:
        a, b = whole_numbers(rng, (shape[1], 5), np.float32), whole_numbers(rng, (5, shape[2]), np.float32)
        for grid in jm.persistent, 7:
            update[grid](a, b, out := np.ones(shape, np.float32))
            assert_same(out, a @ b + 1)


def test_a_persistent_grid_is_the_threads_for_a_kernel_that_can_tell(monkeypatch):
    @work_group
    def count(out):
        for _ in jm.tiles(out.shape, (1,)):
            out[0] = jm.group_count(0)

    monkeypatch.setenv("JOINTMATRIX_THREADS", "3")
    count[jm.persistent](out := np.zeros(1, np.int64))
    assert out[0] == 3


def test_a_product_with_few_columns_is_transposed(rng):
    @work_group
    def narrow(a, b, out):
        for row, col in jm.tiles(out.shape, (M, 4)):
            acc = jm.fill(1, (M, 4), jm.float32)
            for k in range(0, a.shape[1], K):
                acc = jm.mad(jm.load(a, (row, k), (M, K), "a"), jm.load(b, (k, col), (K, 4), "b"), acc)
            jm.store(out, (row, col), acc)

    args = draw(rng, (70, 300)), draw(rng, (300, 7)), poisoned((70, 7), np.float32)
    check(narrow, jm.persistent, *args)
    assert first_product(narrow, *args) == (4, 4096, 4096)


@pytest.mark.thorough
def test_a_thin_product_keeps_its_rows(rng):
    @work_group
    def thin(a, b, out):
        for row, col in jm.tiles(out.shape, (8, N)):
            acc = jm.fill(0, (8, N), jm.float32)
            for k in range(0, a.shape[1] - 70, K):
                acc = jm.mad(
                    jm.load(a, (row, k), (8, K), use="a"), jm.load(b, (k, col), (K, N), use="b"), acc
                )
            jm.store(out, (row, col), acc)

    for layout in "row-major", "column-major":
        args = draw(rng, (11, 4300)), arranged(draw(rng, (4300, 70)), layout), poisoned((11, 70), np.float32)
        check(thin, jm.persistent, *args)
    assert first_product(thin, *args) == (8, 4096, 4096)
