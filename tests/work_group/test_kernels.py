"""The README's product and the examples, through the passes of each kind of chip."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import BACKENDS, arranged, assert_margin_intact, assert_same, card_target, poisoned, ptxas

import jointmatrix as jm
from jointmatrix.isa.targets import TARGETS
from jointmatrix.runtime.kernel import Kernel

EXAMPLES = Path(__file__).parents[2] / "examples"
LINEAR = runpy.run_path(str(EXAMPLES / "gemm.py"))["linear"]
ATTENTION, FUSED = (runpy.run_path(str(EXAMPLES / f"{name}.py")) for name in ("attention", "fused"))
ATTEND = ATTENTION["attend"]
GPUS = [name for name, target in TARGETS.items() if target.vendor == "nvidia"] + ["gfx90a", "gfx942"]


def normal(rng, *shape, dtype=bfloat16):
    return rng.standard_normal(shape).astype(dtype)


def portable(kernel):
    return Kernel(kernel._function, dataclasses.replace(kernel._options, portable=True))


def emulated(target, kernel, *args, check=False, out=2):
    args = [*args[:out], poisoned(args[out].shape, args[out].dtype), *args[out + 1 :]]
    with jm.emulate(target, check):
        kernel[jm.persistent](*args)
    return args[out]


def on_backend(backend, kernel, *args, out=2):
    """The result, which must have the bits of the back end's chip."""
    backend.run(kernel, jm.persistent, *args)
    chip = {"cpu": "cpu", "ptxas": "cpu", "checker": "sm_90", "gpu": backend.name == "gpu" and card_target()}
    if not backend.name.startswith(("gfx95", "gfx1")):  # whose floats have no model
        assert_same(args[out], emulated(chip.get(backend.name, backend.name), kernel, *args, out=out))
    assert_margin_intact(args[out])
    return args[out].astype(np.float64)


def test_the_product_has_its_emulations_bits(backend, rng):
    x, w = (arranged(normal(rng, rows, 136), "row-major") for rows in (141, 264))
    result = on_backend(backend, LINEAR, x, w, poisoned((141, 264), bfloat16))
    np.testing.assert_allclose(result, x.astype(np.float64) @ w.astype(np.float64).T, rtol=2**-8, atol=1e-3)


@pytest.mark.thorough(but="causal-(checker|cpu)")
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "plain"])
def test_attention_has_its_emulations_bits(causal, backend, rng):
    width = 64 if causal else 128
    q, k, v = normal(rng, 2, 201, width), normal(rng, 1, 267, width), normal(rng, 1, 267, width)
    args = q, k, v, poisoned(q.shape, bfloat16), width**-0.5, width, causal
    result = on_backend(backend, ATTEND, *args, out=3)
    np.testing.assert_allclose(result, ATTENTION["reference"](q, k, v, causal), atol=2e-2)


@pytest.mark.parametrize("layouts", ["ccc", "rcr", "mrr", "rrm", "srs"])
@pytest.mark.parametrize("where", ["sm_90", "sm_80", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_no_layout_changes_a_bit(where, layouts, rng):
    names = {"r": "row-major", "c": "column-major", "m": "misaligned", "s": "strided"}
    values = normal(rng, 136, 200), normal(rng, 72, 200), np.zeros((136, 72), bfloat16)
    x, w, out = (arranged(array, names[letter]) for array, letter in zip(values, layouts))
    if where == "gpu":
        BACKENDS["gpu"].run(LINEAR, jm.persistent, x, w, out)
    else:
        with jm.emulate(where, check=True):
            LINEAR[jm.persistent](x, w, out)
    assert_same(out, emulated(card_target() if where == "gpu" else where, LINEAR, *values))
    assert_margin_intact(out)


@pytest.mark.parametrize("depth", [0, 8, 136, 328])
@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
def test_stores_and_copies_that_run_into_the_next_tile(target, depth, rng):
    """Six tiles on four work-groups, in pairs that multicast, with fewer and more turns than stages."""
    args = normal(rng, 136, 328)[:, :depth], normal(rng, 520, 328)[:, :depth], np.empty((136, 520), bfloat16)
    assert_same(emulated(target, LINEAR, *args, check=True), emulated(target, LINEAR, *args))


@pytest.mark.thorough(but="131-gfx942|checker")
@pytest.mark.parametrize("depth", [131, 134, 132])
def test_rows_that_start_on_2_4_or_8_bytes(depth, backend, rng):
    on_backend(backend, LINEAR, normal(rng, 70, depth), normal(rng, 40, depth), poisoned((70, 40), bfloat16))


@jm.kernel(scope="work_group")
def widening(x, w, out, rows: jm.Const):
    for row, col in jm.tiles(out.shape, (rows, 128)):
        acc = jm.fill(0, (rows, 128), jm.float32 if x.dtype == jm.bfloat16 else jm.int32)
        for k in range(0, x.shape[1], 64):
            b = jm.load(w, (k, col), (64, 128), use="b", dtype=None if x.dtype == jm.uint8 else x.dtype)
            acc = jm.mad(jm.load(x, (row, k), (rows, 64), use="a"), b, acc)
        jm.store(out, (row, col), acc)


@pytest.mark.parametrize("where", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("x_type", "w_type", "rows"),
    [(bfloat16, np.int8, 128), (np.uint8, np.int8, 48), (bfloat16, bfloat16, 16)],
)
def test_a_product_is_transposed_where_that_suits_wgmma(x_type, w_type, rows, where, rng):
    x, w = abs(9 * normal(rng, 150, 144)).astype(x_type), (9 * normal(rng, 144, 208)).astype(w_type)
    out = poisoned((150, 208), np.float32 if x_type is bfloat16 else np.int32)
    code = widening.compile(x, w, out, rows, target="sm_90")
    assert f"m64n{rows}k" in code.asm and "barrier() [" not in code.ir
    on_backend(BACKENDS[where], widening, x, w, out, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [LINEAR, portable(LINEAR)], ids=["hopper", "portable"])
@pytest.mark.parametrize("shape", [(4300, 2300, 72), (4070, 2408, 328), (4200, 2409, 131)], ids=str)
def test_many_waves_of_ragged_tiles_on_the_card(kernel, shape, rng):
    m, n, k = shape
    on_backend(BACKENDS["gpu"], kernel, normal(rng, m, k), normal(rng, n, k), poisoned((m, n), bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [ATTEND, portable(ATTEND)], ids=["hopper", "portable"])
@pytest.mark.parametrize(("width", "causal"), [(64, False), (128, True), (80, True), (256, False)])
def test_many_waves_of_attention_on_the_card(kernel, width, causal, rng):
    q, k, v = normal(rng, 96, 399, width), normal(rng, 8, 421, width), normal(rng, 8, 421, width)
    on_backend(
        BACKENDS["gpu"], kernel, q, k, v, poisoned(q.shape, bfloat16), width**-0.5, width, causal, out=3
    )


def compiled(name, target):
    x, big = np.empty((4, 1024, 128), bfloat16), np.empty((4096, 4096), bfloat16)
    if name == "linear":
        return LINEAR.compile(big, big, np.empty_like(big), target=target)
    if name == "attend":
        return ATTEND.compile(x, x, x, np.empty_like(x), 0.1, 128, True, target=target)
    inputs = {"swiglu": 3, "lora": 4, "logsumexp": 2}[name]
    return FUSED[name].compile(*[big] * inputs, np.empty_like(big), target=target)


@pytest.mark.thorough(but="linear|attend")
@pytest.mark.parametrize("name", ["linear", "attend", "swiglu", "lora", "logsumexp"])
def test_hopper_gets_its_own_instructions_and_ptxas_keeps_them_asynchronous(name):
    code = compiled(name, "sm_90")
    assert "wgmma.mma_async" in code.asm and "mma.sync" not in code.asm
    assert {load.path.partition(",")[0] for load in code.report.loads} == {"TMA"}
    assert "C75" not in ptxas(code.asm)
    assert (code.report.local_bytes, code.report.spilled_bytes) == (0, 0)


@pytest.mark.thorough(but="sm_75-linear|gfx942-attend")
@pytest.mark.parametrize("name", ["linear", "attend"])
@pytest.mark.parametrize("target", [name for name in GPUS if name != "sm_90"])
@pytest.mark.filterwarnings("ignore::jointmatrix.PerformanceWarning")  # Turing multiplies bfloat16 by FMAs
def test_every_other_chip_gets_a_ring(target, name):
    report = compiled(name, target).report
    assert report.shared_bytes <= TARGETS[target].shared_bytes and report.registers
    assert [load.path for load in report.loads][-2:] == ["copied ahead"] * 2


def test_the_kernels_are_short():
    def lines(file):
        source = (EXAMPLES / file).read_text()
        return len(source[source.index("@jm.kernel") :].partition("\n\n\n")[0].splitlines())

    assert lines("gemm.py") <= 15 and lines("attention.py") <= 45
