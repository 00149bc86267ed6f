"""The GPU kernels: their code for each chip, and each configuration on a card."""

import itertools
import math
import re
from functools import cache

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support import assert_same, ptxas, whole_numbers

import jointmatrix as jm
from jointmatrix.isa.targets import TARGETS
from jointmatrix.ops.common import hopper_tiles
from jointmatrix.ops.common.problem import PLAIN, MemoryLayout, Problem
from jointmatrix.ops.matmul import split
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.plan import PLANS, Recorder

CHIPS = [name for name in TARGETS if name.startswith("sm_")]


class Compiled(Exception):
    pass


def ptx_of(monkeypatch, target, dtype, side, b_order="F", operands=lambda *x: x, **options):
    """The code that `matmul` runs for a square product on a card of 132 processors."""

    def compile_instead(plan, kernel, groups, *args):
        if "matmul" in kernel.__name__:
            raise Compiled(kernel.compile(*args, target=target).asm)

    monkeypatch.setattr(Recorder, "launch", compile_instead)
    PLANS.clear()
    monkeypatch.setattr(Device, "processors", lambda device: 132)
    a, b = operands(np.zeros((side, side), dtype), np.empty((side, side), dtype, order=b_order))
    with jm.emulate(target, check=True), pytest.raises(Compiled) as caught:
        jm.matmul(a, b, **options)
    return caught.value.args[0]


@pytest.mark.parametrize(
    ("op", "instruction"),
    [("mul", "sp.sync.aligned.m64n256k32"), ("and", "k256.s32.b1"), ("xor", "k256.s32.b1.b1.and")],
)
def test_sparse_and_bit_products_assemble_cleanly(monkeypatch, op, instruction):
    def operands(a, b):
        return (jm.compress(a[:1024]), b) if op == "mul" else (x := jm.Packed(a, jm.bit, (4096, 32768)), x.T)

    asm = ptx_of(monkeypatch, "sm_90", np.float16 if op == "mul" else np.uint8, 4096, "F", operands, op=op)
    assert instruction in asm
    assert_fast(asm, spilled=8 if op == "xor" else 0)  # a word or two, read once for each tile


@pytest.mark.thorough(but="16-4096-4096|6039")
@pytest.mark.parametrize(
    "size",
    [(1, 768, 3072), (16, 4096, 4096), (927, 448, 11904), (6039, 1152, 10688)],
    ids=lambda x: "-".join(map(str, x)),
)
def test_split_and_transposed_tiles_assemble_cleanly(monkeypatch, size):
    def operands(a, b):
        return np.empty(size[::2], np.float16), np.empty(size[1:], np.float16).T

    asm = ptx_of(monkeypatch, "sm_90", np.float16, 1, operands=operands)
    assert ("st.async" in asm) == (size[0] < 1000)
    assert_fast(asm)


def assert_fast(asm, spilled=0):
    report = ptxas(asm)
    assert "C75" not in report, report  # a serialised wgmma, or an ignored setmaxnreg
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= spilled, report


@pytest.mark.parametrize(
    ("dtype", "options", "instruction"),
    [
        (np.float16, {}, "m64n256k16.f32.f16.f16"),
        (bfloat16, {"b_order": "C"}, "m64n256k16.f32.bf16.bf16"),
        (np.int8, {}, "m64n256k32.s32.s8.s8"),
        (np.float32, {"precision": "tf32"}, "m64n256k8.f32.tf32.tf32"),
        (np.float16, {"c": np.zeros(4096, np.float32), "epilogue": lambda x: x * jm.erf(x)}, "m64n256k16"),
    ],
)
def test_the_hopper_kernel_assembles_cleanly(monkeypatch, dtype, options, instruction):
    asm = ptx_of(monkeypatch, "sm_90", dtype, 4096, **options)
    for expected in f"wgmma.mma_async.sync.aligned.{instruction}", "multicast::cluster", "setmaxnreg":
        assert expected in asm
    assert_fast(asm)


@pytest.mark.thorough(but="sm_75|sm_80|sm_120")
@pytest.mark.parametrize("target", [chip for chip in CHIPS if chip != "sm_90"])
def test_the_portable_kernel_assembles_cleanly(monkeypatch, target):
    for dtype in np.float16, np.int8:
        asm = ptx_of(monkeypatch, target, dtype, 4096)
        assert "mma.sync" in asm and "ldmatrix" in asm
        assert ("cp.async" in asm) == (target != "sm_75")
        assert_fast(asm)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("sm_90", np.float64, "mma.sync.aligned.m16n8k16.row.col.f64"),
        ("sm_80", np.float64, "mma.sync.aligned.m8n8k4.row.col.f64"),
        ("sm_90", np.float32, "fma.rn.f32"),
        ("sm_75", np.float64, "fma.rn.f64"),
        ("sm_75", bfloat16, "fma.rn.f32"),
    ],
)
def test_the_other_types_assemble_cleanly(monkeypatch, target, dtype, instruction):
    asm = ptx_of(monkeypatch, target, dtype, 4096)
    assert instruction in asm
    assert_fast(asm)


@pytest.mark.filterwarnings("error::jointmatrix.PerformanceWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sparse_product_without_an_instruction_stays_in_registers(monkeypatch, dtype):
    asm = ptx_of(monkeypatch, "sm_80", dtype, 256, operands=lambda a, b: (jm.compress(a), b))
    assert "fma.rn" in asm and "__local_depot" not in asm


@pytest.mark.thorough(but="float16-sm_75|float64-sm_80|int8")
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_120"])
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8])
def test_the_large_portable_tile_has_no_race(rng, target, dtype):
    a, b = (
        whole_numbers(rng, (136, 520 // np.dtype(dtype).itemsize), dtype),
        whole_numbers(rng, (520, 144), dtype),
    )
    b = b[: a.shape[1]]
    with jm.emulate(target, check=True):
        assert_same(jm.matmul(a, b), a.astype(np.float64) @ b.astype(np.float64))


@cache
def variants(a_row_major=True, b_row_major=False, d_row_major=True):
    """Each tile and split of float16 on Hopper in this layout, with the smallest size found that takes it."""
    found, target, rng = {}, TARGETS["sm_90"], np.random.default_rng(0)
    sizes = (2 ** rng.uniform(0, (14, 11, 11), (1500, 3))).astype(int) * (1, 8, 8)
    for size in sorted(sizes.tolist(), key=math.prod):
        problem = Problem(1, *size, jm.float16, jm.float16, jm.float32)
        a, b, d = (MemoryLayout(flag, True, True) for flag in (a_row_major, b_row_major, d_row_major))
        parts, _, fits_cluster = split.choose_split(problem, PLAIN, target)
        if (fits_cluster or parts == 1) and hopper_tiles.hopper_repacks(problem, target, a, b):
            choices = hopper_tiles.candidates(problem, PLAIN, a, b, d, parts)
            found.setdefault((hopper_tiles.hopper_tile(problem, PLAIN, choices, parts, 132), parts), size)
    return found


@pytest.mark.parametrize("layout", [*itertools.product((True, False), repeat=3)], ids=str)
def test_sizes_choose_among_few_tiles(layout):
    assert 8 < len(variants(*layout)) <= 80


def on_gpu(rng, shape, dtype, transposed=False):
    generator = torch.Generator("cuda").manual_seed(int(rng.integers(2**31)))
    x = torch.randint(
        -3, 4, shape[::-1] if transposed else shape, generator=generator, device="cuda", dtype=dtype
    )
    return x.T if transposed else x


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.int8, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize(
    "size",
    [
        (4096, 4096, 1024),
        (4000, 4104, 1000),
        (4097, 2047, 515),
        (1400, 1408, 80),
        (16, 14336, 4096),
        (6144, 640, 64),
    ],
    ids=str,
)
def test_sizes_that_fill_the_card(rng, dtype, size):
    m, n, k = size
    for a_transposed, b_transposed in (False, True), (False, False), (True, False):
        a, b = on_gpu(rng, (m, k), dtype, a_transposed), on_gpu(rng, (k, n), dtype, b_transposed)
        out = torch.full((m, n), 77, device="cuda", dtype=torch.int32 if dtype is torch.int8 else dtype)
        jm.matmul(a, b, out=out, precision="tf32" if b_transposed else None)
        assert torch.equal(out, (a.double() @ b.double()).to(out.dtype)), (a_transposed, b_transposed)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("side", [48, 168])
def test_the_card_gives_the_emulators_bits(rng, dtype, side):
    a, b = (rng.standard_normal((side, side)).astype(dtype) for _ in range(2))
    options = {
        "precision": "tf32",
        "out_dtype": np.promote_types(dtype, np.float32),
        "epilogue": lambda x: x + jm.tanh(x),
    }
    with jm.emulate("sm_{}{}".format(*torch.cuda.get_device_capability())):
        expected = jm.matmul(a, b.T, **options)
    result = jm.matmul(jm.to_device(a, "cuda"), jm.to_device(b.T, "cuda"), **options)
    assert_same(jm.to_device(result, "cpu"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2], ids=["aligned", "strided"])
def test_past_two_to_the_31_elements(rng, step):
    """Both A and the result are that large."""
    rows = 2**31 // 64 + 1000
    a, b = on_gpu(rng, (rows, 64 * step), torch.float16)[:, ::step], on_gpu(rng, (64, 64), torch.float16)
    result = jm.matmul(a, b)
    for part, expected in zip(result.split(2**22), a.split(2**22)):
        assert torch.equal(part, expected @ b)


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("b_row_major", [False, True])
def test_each_variant(rng, b_row_major, ragged, share):
    def operand(rows, cols):
        return on_gpu(rng, (rows, cols + (8 * ragged - cols) % 16), torch.float16)[:, :cols]

    for m, n, k in [*variants(True, b_row_major, True).values()][share::4]:
        a, b = operand(m, k), operand(k, n) if b_row_major else operand(n, k).T
        assert torch.equal(jm.matmul(a, b), (a.float() @ b.float()).half()), (m, n, k)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.float32], ids=str)
@pytest.mark.parametrize("epilogue", [None, lambda x, i, j: max(x + i - j, 0)], ids=["plain", "hook"])
def test_a_deep_sparse_product(rng, dtype, epilogue):
    m, n, k, kind = 5600, 2296, 8200, jm.tf32 if dtype is torch.float32 else None
    w, x = jm.prune(on_gpu(rng, (m, k), dtype), kind), on_gpu(rng, (n, k), dtype)
    sparse, exact = jm.compress(w, kind), w.double() @ x.double().T
    for operands, expected in ((sparse, x.T), exact), ((x, sparse.T), exact.T):
        if epilogue:
            down, across = (torch.arange(size, device="cuda") for size in expected.shape)
            expected = (expected + down[:, None] - across).clamp(min=0)
        result = jm.matmul(*operands, epilogue=epilogue)
        assert torch.equal(result, expected.to(result.dtype))
