"""Sides of any length, long rows, parts of matrices, and `scan`."""

import re

import numpy as np
import pytest
from support import BACKENDS, arranged, assert_margin_intact, assert_same, poisoned, whole_numbers

import jointmatrix as jm

SHORT = [(1, 1), (3, 5), (13, 100), (250, 1), (1, 255), (72, 200)]
LONG = [(1, 4096), (3, 5000), (2500, 2), (1, 257), (70, 300), (1, 65536), (16, 2048), (8, 8192)]
CASES = [("sub_group", x) for x in SHORT[:-1]] + [("work_group", x) for x in SHORT + LONG]
each_case = pytest.mark.parametrize(("scope", "shape"), CASES, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::jointmatrix.PerformanceWarning")
USUAL = r"checker-(sub.*\(3, 5\)|work.*\((3, 5000|2500, 2)\))|(cpu|ptxas)-work.*\(3, 5000\)"


def folded(x, axis, function=np.add):
    x = x.swapaxes(0, axis).copy()
    while (n := len(x)) > 1:
        half = 1 << (n - 1).bit_length() - 1
        x[: n - half] = function(x[: n - half], x[half:])
        x = x[:half]
    return x.swapaxes(0, axis)


def scanned(x):
    """Down the rows: each half on its own, and then the first's total is added to the second."""
    if len(x) == 1:
        return x
    half = 1 << (len(x) - 1).bit_length() - 1
    first = scanned(x[:half])
    return np.concatenate([first, first[-1] + scanned(x[half:])])


def reductions(x, sums, peaks, places, axis: jm.Const, shape: jm.Const):
    m = jm.load(x, (0, 0), shape)
    jm.store(sums, (0, 0), m - jm.reduce(m, "sum", axis))
    jm.store(peaks, (0, 0), jm.reduce(m, "max", axis))
    jm.store(places, (0, 0), jm.reduce(m, "argmin", axis))


@pytest.mark.thorough(but=USUAL)
@each_case
def test_reductions_keep_their_order(backend, rng, scope, shape):
    x = rng.standard_normal(shape, np.float32) - 6
    for axis in 0, 1:
        small = tuple(1 if i == axis else n for i, n in enumerate(shape))
        outs = poisoned(shape, np.float32), poisoned(small, np.float32), poisoned(small, np.int32)
        backend.run(jm.kernel(scope=scope)(reductions), 1, arranged(x, "row-major"), *outs, axis, shape)
        expected = x - folded(x, axis), x.max(axis, keepdims=True), x.argmin(axis, keepdims=True)
        for out, wanted in zip(outs, expected):
            assert_same(out, wanted, f"along axis {axis}")
            assert_margin_intact(out)


def scans(x, counts, down, across, running, shape: jm.Const):
    m = jm.load(x, (0, 0), shape)
    jm.store(down, (0, 0), jm.scan(m, "sum", 0))
    jm.store(across, (0, 0), jm.scan(m, "sum", -1))
    jm.store(running, (0, 0), jm.scan(m, "max", int(shape[1] > shape[0])))
    jm.store(counts, (0, 0), jm.scan(m > 0, "sum", int(shape[1] > shape[0])))


@pytest.mark.thorough(but=USUAL)
@each_case
def test_scan_has_one_order(backend, rng, scope, shape):
    x, axis = rng.standard_normal(shape, np.float32), int(shape[1] > shape[0])
    outs = [poisoned(shape, dtype) for dtype in (np.int32, *3 * [np.float32])]
    backend.run(jm.kernel(scope=scope)(scans), 1, x, *outs, shape)
    for out, wanted in zip(outs, [(x > 0).cumsum(axis), scanned(x), scanned(x.T).T]):
        assert_same(out, wanted)
    assert_same(outs[3], np.maximum.accumulate(x, axis))


def test_a_scan_of_halves_is_summed_in_float32(backend):
    @jm.kernel
    def total(x, out):
        jm.store(out, (0, 0), jm.scan(jm.load(x, (0, 0), (1, 200)), "sum", 1))

    x, out = np.full((1, 200), 17, np.float16), poisoned((1, 200), np.float32)
    backend.run(total, 1, x, out)
    assert_same(out, (17.0 * np.arange(1, 201)).astype(np.float16))


def parts(x, out, corners, shape: jm.Const):
    m = jm.load(x, (0, 0), shape) * 3
    rows, cols = shape
    jm.store(out[0], (0, 0), m[rows // 3 :, cols // 3 :])
    jm.store(out[1], (0, 0), m[: -(rows // 2) or None, : -(cols // 2) or None] + m[rows // 2 :, cols // 2 :])
    jm.store(out[2], (0, 0), m - m[-1] - m[:, cols // 2])
    corners[0], corners[1] = m[0, 0], m[rows - 1, -1]


@pytest.mark.thorough(but=USUAL)
@each_case
def test_parts_of_a_matrix(backend, rng, scope, shape):
    (rows, cols), x = shape, whole_numbers(rng, shape, np.int16, 999)
    out, corners = np.zeros((3, *shape), np.int16), np.zeros(2, np.int16)
    backend.run(jm.kernel(scope=scope)(parts), 1, x, out, corners, shape)
    m = 3 * x
    halves = m[: rows - rows // 2, : cols - cols // 2] + m[rows // 2 :, cols // 2 :]
    for result, wanted in zip(out, [m[rows // 3 :, cols // 3 :], halves, m - m[-1] - m[:, [cols // 2]]]):
        assert_same(result, np.pad(wanted, [(0, n - k) for n, k in zip(shape, wanted.shape)]))
    assert_same(corners, [m[0, 0], m[-1, -1]])


def product(a, b, out, last, sizes: jm.Const, total: jm.Const):
    m, n, depth = sizes
    acc = jm.fill(1, (m, n), total)
    for k in range(0, 2 * depth, depth):
        acc = jm.mad(jm.load(a, (0, k), (m, depth), "a"), jm.load(b, (k, 0), (depth, n), "b"), acc)
    jm.store(out, (0, 0), acc)
    if acc[0, 0] > -1e6:
        jm.store(last, (0, 0), jm.scan(acc[m // 2 :, n // 2 :], "sum", 1))


@pytest.mark.thorough(but=r"checker-.*\(5, 9, 19\)-float16|cpu-work.*\(1, 1, 1\)-int8")
@pytest.mark.parametrize("dtype", ["float16", "int8", "float32", "float64"])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (5, 9, 19), (1, 64, 64), (64, 1, 32), (70, 72, 1), (100, 128, 32)], ids=str
)
@pytest.mark.parametrize("scope", ["sub_group", "work_group"])
def test_products_of_any_shape_see_nothing_beyond_their_tiles(backend, rng, scope, sizes, dtype):
    (m, n, depth), total = sizes, {"int8": np.int32, "float64": np.float64}.get(dtype, np.float32)
    a, b = (whole_numbers(rng, (256, 256), dtype) for _ in range(2))
    if dtype != "int8":
        a[m:], a[:, 2 * depth :], b[2 * depth :], b[:, n:] = 4 * [np.nan]
    out, last = np.zeros((2, 128, 144), total)
    backend.run(jm.kernel(scope=scope)(product), 1, a, b, out, last, sizes, total)
    exact = a[:m, : 2 * depth].astype(np.float64) @ b[: 2 * depth, :n] + 1
    for result, wanted in (out, exact), (last, exact[m // 2 :, n // 2 :].cumsum(1)):
        assert_same(result, np.pad(wanted, [(0, n - k) for n, k in zip(out.shape, wanted.shape)]))


def doubled(x, out, shape: jm.Const):
    m = jm.load(x, (jm.group_id(0), 0), shape)
    jm.store(out, (jm.group_id(0), 0), m * m + m)


@pytest.mark.parametrize(("scope", "shape"), [("sub_group", (1, 256)), ("work_group", (1, 4096))])
def test_a_row_moves_16_bytes_a_lane_and_is_held_once(scope, shape):
    x, out = np.zeros((2, 4, 4096), jm.bfloat16.numpy)
    compiled = jm.kernel(scope=scope)(doubled).compile(x, out, shape, target="sm_90")
    each = shape[1] // 32 // compiled.report.subgroups
    assert len(re.findall(r"ld\.global\S*\.v4", compiled.asm)) == each // 8
    assert len(re.findall(r"st\.global\S*\.v4", compiled.asm)) == each // 8
    assert "shfl.sync.bfly" not in compiled.asm and compiled.report.spilled_bytes in (0, None)


@pytest.mark.parametrize("width", [4096, 4088, 4091, 8])
@pytest.mark.parametrize("on", ["checker", "gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_long_tile_may_leave_its_array(rng, on, width):
    x, out = (
        arranged(whole_numbers(rng, (3, width), np.float16), "row-major"),
        poisoned((3, width), np.float16),
    )
    BACKENDS[on].run(jm.kernel(scope="work_group")(doubled), 3, x, out, (1, 4096))
    assert_same(out, x * x + x)
    assert_margin_intact(out)


@pytest.mark.parametrize(
    ("scope", "use", "words"),
    [
        ("sub_group", lambda x: jm.load(x, (0, 0), (1, 4096)), "use @jm.kernel.scope='work_group'., or loop"),
        ("work_group", lambda x: jm.load(x, (0, 0), (2, 65536)), "65,536 elements; loop over smaller tiles"),
        ("work_group", lambda x: jm.load(x, (0, 0), (1, 4096)) + jm.fill(0, (4096, 1), x.dtype), "65,536"),
        ("work_group", lambda x: jm.load(x, (0, 0), (1, 300)) + jm.fill(0, (300, 1), x.dtype), "65,536"),
        ("work_group", lambda x: jm.fill(0, (0, 8), x.dtype), "at least 1"),
        (
            "work_group",
            lambda x: jm.mad(
                *[
                    jm.fill(0, *y)
                    for y in [((8, 8), x.dtype, "a"), ((8, 512), x.dtype, "b"), ((8, 512), x.dtype)]
                ]
            ),
            "M and N up to 256",
        ),
        ("sub_group", lambda x: jm.load(x, (0, 0), (8, 8))[::2], "no step"),
        ("sub_group", lambda x: jm.load(x, (0, 0), (8, 8))[8, 0], "index 8 is out of range"),
        ("sub_group", lambda x: jm.load(x, (0, 0), (8, 8))[:, 5:5], "picks nothing"),
        ("sub_group", lambda x: jm.load(x, (0, 0), (8, 8))[len(x), 0], "known at compile time"),
        ("sub_group", lambda x: jm.scan(jm.load(x, (0, 0), (8, 8)), "argmax", 0), "'sum' or 'max' or 'min'"),
    ],
)
def test_errors_say_what_to_write(scope, use, words):
    @jm.kernel(scope=scope)
    def wrong(x):
        use(x)

    with pytest.raises(jm.CompileError, match=words):
        wrong[1](np.zeros((8, 8), np.float32))


def test_storing_a_matrix_as_an_element_names_the_way():
    @jm.kernel
    def wrong(x):
        x[0, 0] = jm.load(x, (0, 0), (1, 1))

    with pytest.raises(jm.CompileError, match=r"assign m\[0, 0\], or write the tile with jm.store"):
        wrong[1](np.zeros((8, 8), np.float32))
