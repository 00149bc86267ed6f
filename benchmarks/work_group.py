"""Users' work-group kernels beside the vendor's libraries. It needs PyTorch with CUDA.

python benchmarks/work_group.py [gemm] [types] [portable] [attention] [fused] [first_call]
"""

import dataclasses
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from gpu import check
from timing import compare, device_seconds, report
from torch.nn.attention import SDPBackend, sdpa_kernel

import jointmatrix as jm
from jointmatrix.runtime.kernel import Kernel

EXAMPLES = Path(__file__).parent.parent / "examples"
LINEAR, ATTEND = (
    runpy.run_path(str(EXAMPLES / f"{file}.py"))[name]
    for file, name in [("gemm", "linear"), ("attention", "attend")]
)
# Two squares, and Llama 3 8B's layers at 8,192 tokens.
SIZES = [
    (4096,) * 3,
    (8192,) * 3,
    (8192, 6144, 4096),
    (8192, 4096, 4096),
    (8192, 14336, 4096),
    (8192, 4096, 14336),
]
ROWS = slice(None, None, 61)  # that are checked
TIMER = partial(device_seconds, repeats=4)


@jm.kernel(scope="work_group")
def any_linear(x, w, out, tile: jm.Const, sum_type: jm.Const):
    """The README's kernel, with its tile and its accumulator's type as arguments."""
    m, n, depth = tile
    for row, col in jm.tiles(out.shape, (m, n)):
        acc = jm.fill(0, (m, n), sum_type)
        for k in range(0, x.shape[1], depth):
            a = jm.load(x, (row, k), (m, depth), use="a")
            b = jm.load(w.T, (k, col), (depth, n), use="b")
            acc = jm.mad(a, b, acc)
        jm.store(out, (row, col), acc)


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def timed(work, peer_name, operations, ours, peer):
    times = compare(ours, peer, TIMER)
    report(work, peer_name, operations, times)
    return times[2]


def summary(work, ratios):
    print(f"{work}: geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}\n")


def gemm(kernel=LINEAR, name="GEMM"):
    ratios = []
    for m, n, k in SIZES:
        x, w, out = normal(m, k), normal(n, k), normal(m, n)
        ours = partial(kernel[jm.persistent], x, w, out)
        ours()
        check(out[ROWS], x[ROWS].double() @ w.double().T, torch.bfloat16)
        ratios.append(timed(f"{name}, bfloat16 {m}x{n}x{k}", "cuBLAS", 2 * m * n * k, ours, lambda: x @ w.T))
    summary(name, ratios)


def portable():
    """The passes of every other chip, as a stand-in for those."""
    gemm(
        Kernel(LINEAR._function, dataclasses.replace(LINEAR._options, portable=True)), "Without TMA or wgmma"
    )


def types():
    def product(name, x, w, tile):
        (m, k), n, expected = x.shape, w.shape[0], jm.matmul(x, w.T)
        out, sum_type = torch.zeros_like(expected), jm.float32 if expected.is_floating_point() else jm.int32
        ours = partial(any_linear[jm.persistent], x, w, out, tile, sum_type)
        ours()
        check(out[ROWS], expected[ROWS].double(), out.dtype)
        timed(f"{name} {m}x{n}x{k}", "jm.matmul", 2 * m * n * k, ours, lambda: jm.matmul(x, w.T))

    for side in 4096, 8192:
        product(
            "int8",
            *torch.randint(-128, 128, (2, side, side), device="cuda", dtype=torch.int8),
            (128, 256, 128),
        )
        bits = torch.randint(0, 256, (2, side, 2048), device="cuda", dtype=torch.uint8)
        product("1-bit AND", *(jm.Packed(x, jm.bit, (side, 16384)) for x in bits), (128, 256, 1024))
        product(
            "2:4 bfloat16", jm.compress(jm.prune(normal(side, side))), normal(side, side), (128, 256, 128)
        )


def attention():
    """16,384 tokens of 2,048 features, in heads of each width."""
    ratios = []
    for length, width, causal in ((n, d, c) for n in (4096, 8192) for d in (64, 128) for c in (False, True)):
        q, k, v, out = normal(4, 16384 // length * 2048 // width, length, width)
        ours = partial(ATTEND[jm.persistent], q, k, v, out, width**-0.5, width, causal)
        ours()
        exact = F.scaled_dot_product_attention(*(x[None, -1:].double() for x in (q, k, v)), is_causal=causal)
        check(out[-1], exact[0, 0], torch.bfloat16)
        peer = partial(F.scaled_dot_product_attention, q[None], k[None], v[None], is_causal=causal)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            work = f"attention, length {length}, width {width}" + ", causal" * causal
            ratios.append(timed(work, "cuDNN", 4 * q.numel() * length / (1 + causal), ours, peer))
    summary("attention", ratios)


def fused():
    """The peer does only the products."""
    kernels, (m, k) = runpy.run_path(str(EXAMPLES / "fused.py")), (8192, 4096)
    x, weights, down, up = normal(m, k), normal(32768, k) / 64, normal(16, k) / 64, normal(4096, 16) / 4
    y, both = x[ROWS].double() @ weights.double().T, weights[: 2 * 14336]
    low = (x[ROWS].double() @ down.double().T).bfloat16().double()

    def measure(name, inputs, exact, columns, peer):
        out = normal(m, exact.shape[1])
        ours = partial(kernels[name][jm.persistent], x, *inputs, out)
        ours()
        check(out[ROWS], exact, out.dtype)
        timed(name, "cuBLAS, products alone", 2 * m * k * columns, ours, peer)

    gated, w = F.silu(y[:, :14336]) * y[:, 14336 : len(both)], weights[:4096]
    measure("swiglu", both.chunk(2), gated, len(both), lambda: x @ both.T)
    measure(
        "lora", (w, down, up), y[:, :4096] + low @ up.double().T, 4128, lambda: (x @ w.T, x @ down.T @ up.T)
    )
    measure("logsumexp", [weights], y.view(-1, 128, 256).logsumexp(2), len(weights), lambda: x @ weights.T)


FIRST_CALL = """
import runpy, sys, time, torch, jointmatrix as jm
kernel = runpy.run_path(sys.argv[1])[sys.argv[2]]
x = torch.zeros(4, 4096, 4096, device="cuda", dtype=torch.bfloat16)
args = x[:3] if sys.argv[2] == "linear" else (*x.view(4, 32, 4096, 128), 0.1, 128, True)
torch.cuda.synchronize()
start = time.perf_counter()
kernel[jm.persistent](*args)
torch.cuda.synchronize()
print(f"first call of {sys.argv[2]}, with empty caches: {time.perf_counter() - start:.2f} s")
"""


def first_call():
    for file, name in ("gemm", "linear"), ("attention", "attend"):
        with tempfile.TemporaryDirectory() as folder:
            caches = {"JOINTMATRIX_CACHE": folder, "CUDA_CACHE_DISABLE": "1"}
            command = [sys.executable, "-c", FIRST_CALL, EXAMPLES / f"{file}.py", name]
            subprocess.run(command, env=os.environ | caches, check=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    parts = {x.__name__: x for x in (gemm, types, attention, fused, portable, first_call)}
    for part in sys.argv[1:] or parts:
        parts[part]()
