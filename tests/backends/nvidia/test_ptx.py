"""Each row of the table, in each layout of its operands, becomes its instruction on each chip that has it."""

import itertools

import numpy as np
import pytest
import torch
from support import BACKENDS, arranged, assert_margin_intact, assert_same, poisoned, ptxas, whole_numbers

import jointmatrix as jm
from jointmatrix.isa.nvidia import PTX_NAMES
from jointmatrix.isa.targets import TARGETS, limited, ptx_of_driver

CHIPS = [name for name in TARGETS if name.startswith("sm_")]


def rows_of(target):
    """Those of plain arrays. The others have their tests beside `Packed`'s and `Sparse`'s."""
    rows = (row for row in jm.instructions(target) if not row.name.startswith("wgmma"))
    return [row for row in rows if row.a.bits >= 8 and not row.sparse]


def staged(array, shape, column_major):
    tile = jm.shared(shape[::-1], array.dtype).T if column_major else jm.shared(shape, array.dtype)
    jm.copy(tile, array, (0, 0))
    return tile


def multiply(a, b, c, d, row):
    m, n, k = row.m, row.n, max(row.k, 4 if row.a is jm.float64 else 8)
    x, y = jm.load(a, (0, 0), (m, k), "a", row.a), jm.load(b, (0, 0), (k, n), "b", row.b)
    jm.store(d, (0, 0), jm.mad(x, y, jm.load(c, (0, 0), (m, n)), out_dtype=row.d, op=row.op, instruction=row))


@jm.kernel
def every_layout(a, b, c, d, row: jm.Const):
    """One code serves all strides of a global array. A shared array's layout is compiled in."""
    multiply(a, b, c, d[0], row)
    m, n, k = row.m, row.n, max(row.k, 8)
    for i, column_major in enumerate((False, True)):
        tiles = [staged(x, shape, column_major) for x, shape in ((a, (m, k)), (b, (k, n)), (c, (m, n)))]
        result = jm.shared((n, m), d.dtype).T if column_major else jm.shared((m, n), d.dtype)
        jm.barrier()
        multiply(*tiles, result, row)
        jm.store(d[i + 1], (0, 0), jm.load(result, (0, 0), (m, n)))


def operands(rng, row):
    shapes = (row.m, row.k), (row.k, row.n), (row.m, row.n)
    return [whole_numbers(rng, shape, dtype) for shape, dtype in zip(shapes, (row.a, row.b, row.c))]


def wmma_rows(target):
    return [row for row in rows_of(target) if row.name.startswith("wmma")]


def wmma_cases():
    """By default the chips share out the combinations."""
    for i, name in enumerate(row.name for row in wmma_rows("sm_90")):
        having = [(chip, row) for chip in CHIPS for row in wmma_rows(chip) if row.name == name]
        for j, (chip, row) in enumerate(having):
            marks = [pytest.mark.thorough] * (j != i % len(having))
            yield pytest.param(chip, row, marks=marks, id=f"{chip}-{name}")


def test_each_chip_has_the_wmma_combinations():
    for chip in CHIPS:
        assert len(wmma_rows(chip)) == (18 if chip == "sm_75" else 23)
        assert {row.name for row in wmma_rows(chip)} <= {row.name for row in wmma_rows("sm_90")}


@pytest.mark.parametrize(("target", "row"), [*wmma_cases()])
def test_each_wmma_combination_compiles_in_each_layout(rng, target, row):
    asm = every_layout.compile(*operands(rng, row), np.empty((3, 1, 1), row.d.numpy), row, target=target).asm
    issued = [line for line in asm.splitlines() if "mma.sync.aligned" in line]
    assert len(issued) >= 3 and all(f".{PTX_NAMES[row.a]}.{PTX_NAMES[row.b]}." in line for line in issued)
    ptxas(asm)


@pytest.mark.thorough(but="sm_75|sm_90")
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_each_mma_row_is_issued_by_its_name(target):
    rows = [row for row in jm.instructions(target) if row.name.startswith("mma")]
    rows = [row for row in rows if row.native or row.name.endswith(("s4.u4.s32", "popc"))]
    arrays = {dtype: np.zeros((1, 1), dtype.numpy) for dtype in PTX_NAMES}
    sparse = {row.a: jm.compress(arrays[row.a], row.a) for row in rows if row.sparse}
    arrays |= {dtype: jm.pack(x, dtype) for dtype, x in arrays.items() if dtype.bits < 8}

    @jm.kernel
    def all_rows(arrays, sparse):
        for row in rows:
            b = arrays[row.b].T if row.b.bits < 8 else arrays[row.b]
            multiply((sparse if row.sparse else arrays)[row.a], b, arrays[row.c], arrays[row.d], row)

    asm = all_rows.compile(arrays, sparse, target=target).asm.replace("::ordered_metadata", "")
    assert [row.name for row in rows if row.name + " " not in asm] == []
    ptxas(asm)


@pytest.mark.gpu
@pytest.mark.parametrize("row", rows_of("sm_90"), ids=lambda row: row.name)
def test_each_row_multiplies_on_the_card(rng, row):
    if row not in jm.instructions("sm_{}{}".format(*torch.cuda.get_device_capability())):
        pytest.skip("this card lacks the row")
    values = operands(rng, row)
    expected = values[0].astype(np.float64) @ values[1].astype(np.float64) + values[2]
    for layouts in itertools.product(("row-major", "column-major"), repeat=4):
        d = (
            poisoned((3, row.n, row.m), row.d).swapaxes(1, 2)
            if layouts[3] != "row-major"
            else poisoned((3, row.m, row.n), row.d)
        )
        BACKENDS["gpu"].run(every_layout, 1, *map(arranged, values, layouts), d, row)
        assert_same(d, expected, str(layouts))
        assert_margin_intact(d)


def test_too_many_arguments_are_refused():
    @jm.kernel
    def first(arrays):
        arrays[0][0, 0] = 1

    with pytest.raises(jm.CompileError, match="limit on sm_90 is 3,584"):
        first.compile([np.empty((1, 1))] * 100, target="sm_90")


def test_too_much_local_memory_is_refused():
    @jm.kernel
    def large(x):
        tiles = [jm.load(x, (i, 0), (256, 1024), "a") for i in range(9)]
        for tile in tiles:
            jm.store(x, (0, 0), tile)

    with pytest.raises(jm.CompileError, match="local memory, but sm_90 has 524,288"):
        large.compile(np.empty((1, 1)), target="sm_90")


def test_an_old_driver_gets_the_plain_sparse_instruction(monkeypatch):
    arrays = (
        jm.compress(np.zeros((1, 1), np.float16)),
        np.zeros((1, 1), np.float16),
        np.zeros((1, 1), np.float32),
    )
    row = next(row for row in jm.instructions("sm_80") if row.sparse and row.c is jm.float32)
    kernel, chip = jm.kernel(multiply), TARGETS["sm_80"]
    for driver, name, version in (
        (12040, "mma.sp.sync", "8.0"),
        (12050, "mma.sp::ordered_metadata.sync", "8.5"),
    ):
        monkeypatch.setitem(TARGETS, "sm_80", limited(chip, ptx_of_driver(driver)))
        asm = kernel.compile(*arrays, arrays[2], row, target="sm_80").asm
        assert name in asm and f".version {version}" in asm
        ptxas(asm)


def test_float_operations_are_never_fused():
    @jm.kernel
    def separate(x):
        x[0] = jm.sqrt(x[1] * x[2] + x[3]) / x[4]

    for dtype, name in (np.float32, "f32"), (np.float64, "f64"):
        asm = separate.compile(np.zeros(5, dtype), target="sm_90").asm
        assert all(f"{op}.rn.{name}" in asm for op in ("mul", "add", "sqrt", "div"))
