"""An ordinary kernel gives the bits that real chips returned."""

import os
from pathlib import Path

import numpy as np
import pytest

import jointmatrix as jm
from jointmatrix.arrays.libraries import find_view
from jointmatrix.runtime.device import device_of

FILES = [Path(__file__).parents[1] / "data" / f"h100_{name}.npz" for name in ("wmma", "bits_and_sparse")]
WMMA = [row for row in jm.instructions("sm_90") if row.name.startswith("wmma.")]
SPARSE = [row for row in jm.instructions("sm_90") if row.name.startswith("mma.sp.")]


def case(row):
    if not row.sparse:
        return row.name
    types = ".".join(row.name.split(".")[-4:])
    return f"sparse.m{row.m}n{row.n}k{row.k}.{types}" + ".sat" * row.saturate


each_row = pytest.mark.parametrize("row", WMMA + SPARSE, ids=case)


def tile_product(a, b, c, d, row: jm.Const):
    tile = jm.group_id(0)
    x = jm.load(a[tile], (0, 0), (row.m, row.k), use="a", dtype=row.a)
    y = jm.load(b[tile], (0, 0), (row.k, row.n), use="b", dtype=row.b)
    z = jm.load(c[tile], (0, 0), (row.m, row.n))
    jm.store(d[tile], (0, 0), jm.mad(x, y, z, out_dtype=row.d, op=row.op, instruction=row))


multiply_tiles, by_work_group = jm.kernel(tile_product), jm.kernel(tile_product, scope="work_group")


def recorded(row):
    with np.load(FILES[row.sparse or row.a is jm.bit]) as file:
        a, b, c, d = (file[f"{case(row)}/{name}"].view(getattr(row, name).numpy) for name in "abcd")
        if row.sparse:
            a = jm.compress(a, row.a, file[f"{case(row)}/keep"])
    if row.a.bits < 8:
        a, b = a if row.sparse else jm.pack(a, row.a), jm.pack(b, row.b, axis=1)
    return a, b, c, d


def bits(x):
    return x.view(f"u{x.itemsize}")


def opposite(x):
    """Differs from `x` in every bit, so that an element that is never written cannot pass."""
    return (~bits(x)).view(x.dtype)


def test_every_wmma_and_sparse_row_is_recorded():
    cases = set()
    for path in FILES:
        with np.load(path) as file:
            cases |= {key.partition("/")[0] for key in file}
    assert cases == set(map(case, WMMA + SPARSE))
    assert (len(WMMA), len(SPARSE)) == (25, 20)


@each_row
@pytest.mark.parametrize("check", [False, True], ids=["compiled", "checked"])
def test_emulation_gives_the_recorded_bits(row, check):
    a, b, c, expected = recorded(row)
    d = opposite(expected)
    with jm.emulate("sm_90", check):
        multiply_tiles[len(d)](a, b, c, d, row)
    if row.d is jm.float64:  # no rule is published for the payload of its NaNs
        d, expected = (np.where(np.isnan(x), np.nan, x) for x in (d, expected))
    np.testing.assert_array_equal(bits(d), bits(expected))


@pytest.mark.gpu
@each_row
def test_hopper_gives_the_recorded_bits(row):
    *inputs, expected = recorded(row)
    a, b, c, d = (jm.to_device(x, "cuda") for x in (*inputs, opposite(expected)))
    if device_of([find_view(d)]).target.name != "sm_90":
        pytest.skip("the recordings are of sm_90")
    multiply_tiles[len(expected)](a, b, c, d, row)
    np.testing.assert_array_equal(bits(jm.to_device(d, "cpu")), bits(expected))


@pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16, jm.tf32])
def test_sparse_wgmma_follows_the_rule_of_sparse_mma(dtype):
    with np.load(FILES[0].with_name("h100_sparse_wgmma.npz")) as file:
        a, b, expected, keep = (file[f"{dtype}/{name}"] for name in ("a", "b", "d", "keep"))
    with jm.emulate("sm_90"):
        d = jm.matmul(
            jm.compress(a.view(dtype.numpy), dtype, keep), b.view(dtype.numpy), out_dtype=jm.float32
        )
    np.testing.assert_array_equal(bits(d), expected)


FLOAT8 = [row for row in jm.instructions("sm_90") if row.a.is_float8 and row.n == 8]


@pytest.mark.thorough(but=r"compiled|wgmma.*e4m3\.e5m2")
@pytest.mark.parametrize("row", FLOAT8, ids=lambda row: row.name)
@pytest.mark.parametrize("check", [False, True], ids=["compiled", "checked"])
def test_emulation_gives_the_recorded_bits_of_8_bit_floats(row, check):
    with np.load(FILES[0].with_name("h100_float8.npz")) as file:
        a, b, c, expected = (file[f"{row.name}/{name}"].view(getattr(row, name).numpy) for name in "abcd")
        a = jm.compress(a, keep=file[f"{row.name}/keep"].view(bool)) if row.sparse else a
    d = opposite(expected)
    with jm.emulate("sm_90", check):
        (by_work_group if row.m == 64 else multiply_tiles)[len(d)](a, b, c, d, row)
    np.testing.assert_array_equal(bits(d), bits(expected))


CHIPS = {"A100": "sm_80", "A2": "sm_86", "Ada": "sm_89", "L40S": "sm_89"}
CHIPS |= {"H100": "sm_90", "H200": "sm_90", "B200": "sm_100"}
FORMATS = [
    ("fp16", "d_fp32", "f32.f16.f16.f32"),
    ("fp16", "d_fp16", "f16.f16.f16.f16"),
    ("bf16", "d_fp32", "f32.bf16.bf16.f32"),
    ("tf32", "d_fp32", "f32.tf32.tf32.f32"),
]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("inputs", "output", "types"), FORMATS)
def test_emulation_gives_the_dot_products_of_other_chips(chip, inputs, output, types):
    """Khattak and Mikaitis recorded these (north-numerical-computing/MATLAB-tensor-core)."""
    if not (folder := os.environ.get("JOINTMATRIX_TEST_DATA")):
        pytest.skip("JOINTMATRIX_TEST_DATA does not name the folder with nvidia_dot_products.npz")
    row = next(row for row in WMMA if row.m == row.n == 16 and row.name.endswith(types))
    with np.load(Path(folder, "nvidia_dot_products.npz")) as file:
        count = len(file[f"{chip}.{inputs}.c"]) // 16 * 16
        a, b, c, expected = (
            file[f"{chip}.{inputs}.{name}"][:count].view(np.float32).reshape(count // 16, 16, -1)
            for name in ("a", "b", "c", output)
        )
    # Sixteen dot products lie on the diagonal of one tile.
    c = (c * np.eye(16)).astype(row.c.numpy)
    d = np.zeros_like(c)
    with jm.emulate(CHIPS[chip]):
        multiply_tiles[len(d)](a, b.swapaxes(1, 2), c, d, row)
    np.testing.assert_array_equal(bits(d.diagonal(0, 1, 2).astype(np.float32)), bits(expected[..., 0]))


@pytest.mark.parametrize("inputs", ["E4M3", "E5M2"])
@pytest.mark.parametrize(
    ("chip", "output"),
    [
        (x, y)
        for x in ("Ada", "L40S", "H100", "H200", "B200")
        for y in ("32", "16")
        if (x, y) != ("L40S", "16")
    ],
)
def test_emulation_gives_the_8_bit_dot_products_of_other_chips(chip, inputs, output):
    """Hopper's float32 results are of `wgmma`, recorded without their c. The rest are of `mma.sync`."""
    if not (folder := os.environ.get("JOINTMATRIX_TEST_DATA")):
        pytest.skip("JOINTMATRIX_TEST_DATA does not name the folder with nvidia_dot_products.npz")
    is_wgmma, types = chip[0] == "H" and output == "32", f"f{output}" + 2 * f".{inputs.lower()}"
    ending = f"m64n8k32.{types}" if is_wgmma else f"m16n8k32.row.col.{types}.f{output}"
    row = next(row for row in jm.instructions(CHIPS[chip]) if row.name.endswith(ending))
    with np.load(Path(folder, "nvidia_dot_products.npz")) as file:
        a, b, c, expected = (
            file[f"{chip}.{inputs}.{name}"].view(np.float32).reshape(625, 8, -1)
            for name in ("a", "b", "c", f"d_fp{output}")
        )
    c = (c * np.eye(8) * (not is_wgmma)).astype(row.c.numpy)
    d = np.zeros_like(c)
    with jm.emulate(CHIPS[chip]):
        (by_work_group if is_wgmma else multiply_tiles)[len(d)](a, b.swapaxes(1, 2), c, d, row)
    np.testing.assert_array_equal(bits(d.diagonal(0, 1, 2).astype(np.float32)), bits(expected[..., 0]))
