"""The examples and the ops on each chip: right in the harness, with no local memory in their main loops."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from harness import loops, tools
from harness.backend import stand_in
from harness.instructions import FAMILIES
from ml_dtypes import bfloat16
from support import BACKENDS, assert_same, poisoned, random_bits, random_pattern, whole_numbers

import jointmatrix as jm
from jointmatrix.backends.amd import code_object

hip = pytest.importorskip("harness.hip")
EXAMPLES = Path(__file__).parents[3] / "examples"
LINEAR = runpy.run_path(str(EXAMPLES / "gemm.py"))["linear"]
ATTENTION = runpy.run_path(str(EXAMPLES / "attention.py"))


def local_accesses(asm):
    """In each main loop."""
    is_local = ("scratch_", "buffer_load", "buffer_store")
    return [sum(x.startswith(is_local) for x in loop) for loop in loops.main_loops(asm)]


@pytest.fixture(params=FAMILIES)
def chip(request, tmp_path):
    """Afterwards, it inspects each kernel with a product that the test launched."""
    sources, name = stand_in().sources, request.param
    stand_in().launched.clear()
    yield BACKENDS[name]
    launched = {binary: sources[binary] for binary in stand_in().launched}
    products = {binary: llvm for binary, llvm in launched.items() if "mfma" in llvm or "wmma" in llvm}
    is_scalar = "sparse" in request.node.name and not any(row.sparse for row in jm.instructions(name))
    assert products or is_scalar
    for binary, llvm in products.items():
        tools.disassembly(binary, name, tmp_path)
        if hip.metadata(binary)["amdhsa.kernels"][0][".private_segment_fixed_size"]:
            assert {*local_accesses(code_object.machine(name).assembly(llvm))} == {0}


def on(chip, op, *args, **options):
    with chip.holding(*args) as placed:
        results = op(*placed, **options)
        return (
            [jm.to_device(x, "cpu") for x in results]
            if type(results) is tuple
            else jm.to_device(results, "cpu")
        )


@pytest.mark.thorough(but="gfx1100")
def test_the_readmes_kernel(chip, rng):
    x, w = whole_numbers(rng, (300, 104), np.float16), whole_numbers(rng, (200, 104), np.float16)
    chip.run(LINEAR, jm.persistent, x, w, out := poisoned((300, 200), np.float32))
    assert_same(out, x.astype(float) @ w.T.astype(float))


@pytest.mark.thorough(but="gfx1201-128")
@pytest.mark.parametrize("width", [64, 128])
def test_attention(chip, rng, width):
    q, k, v = (rng.standard_normal((heads, 200, width)).astype(bfloat16) for heads in (2, 1, 1))
    out = poisoned(q.shape, bfloat16)
    chip.run(ATTENTION["attend"], jm.persistent, q, k, v, out, width**-0.5, width, True)
    np.testing.assert_allclose(out.astype(float), ATTENTION["reference"](q, k, v, True), atol=0.02)


@pytest.mark.thorough(but="gfx1201-float16-sparse")
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_matmul(chip, rng, kind, factor):
    a, b = whole_numbers(rng, (264, 208), factor), whole_numbers(rng, (208, 272), factor)
    if kind == "sparse":
        a = np.where(random_pattern(rng, a.shape, factor), a, np.zeros_like(a))
    total = jm.float32 if factor.is_float else jm.int32
    result = on(chip, jm.matmul, jm.compress(a) if kind == "sparse" else a, b, out_dtype=total)
    assert_same(result, a.astype(float) @ b.astype(float))


@pytest.fixture(params=[jm.float16, jm.int8], ids=str)
def factor(request):
    return request.param


@pytest.mark.thorough(but="gfx1151-int8")
def test_conv2d(chip, rng, factor):
    x, w = whole_numbers(rng, (2, 18, 18, 32), factor, 2), whole_numbers(rng, (136, 3, 3, 32), factor, 2)
    x, w = x.transpose(0, 3, 1, 2), w.transpose(0, 3, 1, 2)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
    expected = np.einsum("ncpqrs,kcrs->nkpq", windows, w.astype(float), optimize=True)
    assert_same(on(chip, jm.conv2d, x, w), expected)


@pytest.mark.thorough
def test_nearest(chip, rng):
    queries, rows = random_bits(rng, (70, 256), np.uint8), random_bits(rng, (3000, 256), np.uint8)
    for actual, expected in zip(on(chip, jm.nearest, queries, rows, k=5), jm.nearest(queries, rows, k=5)):
        assert_same(actual, expected)


def test_floats_are_narrowed_in_rdnas_upper_registers(rng):
    """The short form of the instruction reaches only the first 128."""

    @jm.kernel
    def scaled(x, out):
        tile = jm.load(x, (0, 0), (64, 64))
        jm.barrier()
        jm.store(out, (0, 0), tile * -0.5)

    x = whole_numbers(rng, (64, 64), np.float32)
    BACKENDS["gfx1201"].run(scaled, 1, x, out := poisoned(x.shape, np.float16))
    assert_same(out, x * -0.5)


@pytest.mark.thorough
@pytest.mark.filterwarnings("error::jointmatrix.PerformanceWarning")
def test_an_operand_that_rdna3_would_hold_twice_is_sliced(rng):
    @jm.kernel
    def product(a, b, d):
        x, y = jm.load(a, (0, 0), (32, 256), use="a"), jm.load(b, (0, 0), (256, 32), use="b")
        jm.store(d, (0, 0), jm.mad(x, y, jm.fill(0, (32, 32), jm.float32)))

    a = whole_numbers(rng, (32, 256), np.float16)
    BACKENDS["gfx1100"].run(product, 1, a, a.T, d := poisoned((32, 32), np.float32))
    assert_same(d, a.astype(float) @ a.T)


def test_a_persistent_grid_of_the_largest_work_groups_is_not_empty():
    @jm.kernel(subgroups=32)
    def count(out):
        jm.atomic_add(out, 0, 1)

    BACKENDS["gfx1100"].run(count, jm.persistent, out := np.zeros(1, np.int32))
    assert out[0] == 32 * hip.COMPUTE_UNITS


def test_local_memory_is_found_in_a_main_loop_and_only_there():
    asm = """
        scratch_store_b32; .LBB0_1:; scratch_load_b32; s_branch .LBB0_3
        .LBB0_2:; {}; s_cbranch_scc0 .LBB0_4; .LBB0_3:; v_wmma_f32_16x16x16_f16; s_branch .LBB0_2
        .LBB0_4:; s_cbranch_scc0 .LBB0_1; s_endpgm
    """
    for line, count in ("s_nop", 0), ("scratch_load_b32", 1):
        lines = (x.strip() for x in asm.format(line).replace("\n", ";").split(";"))
        assert local_accesses("\n".join(x if x.endswith(":") else f"\t{x}" for x in lines)) == [count]
