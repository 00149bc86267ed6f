"""8-bit floats and 4-bit weights beside PyTorch's products. All but `cpu` need PyTorch with CUDA.

python benchmarks/quantized.py [float8] [sparse] [plain_loop] [tokens] [cpu]
"""

import statistics
import sys
from functools import partial

import numpy as np
import torch
from timing import compare, device_seconds, report, rested_seconds

import jointmatrix as jm

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
LLAMA = [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]  # Llama 3 8B's outputs and inputs
LAYERS = 12  # different weights in one graph, so that none stays in L2
ROWS = slice(None, None, 61)  # that are checked
TIMER = partial(device_seconds, repeats=4)


def normal(*shape, device="cuda"):
    return torch.randn(shape, device=device, dtype=BF16)


def check(result, x, w):
    exact = x[ROWS].double() @ w.double().T
    if not (error := ((result[ROWS].double() - exact).norm() / exact.norm()).item()) < 6e-3:
        raise SystemExit(f"a result is wrong: its relative error is {error}")


def scaled_product(side, a_block, b_block):
    """Ours, and PyTorch's on the same arrays. It wants A's scales with M contiguous."""
    p, q = jm.quantize(normal(side, side), E4M3, a_block), jm.quantize(normal(side, side), E4M3, b_block)
    p = jm.Quantized(p.data, p.scales.T.contiguous().T, block=p.block) if a_block[1] else p
    ours = partial(jm.matmul, p, q.T, out_dtype=BF16)
    peer = partial(torch._scaled_mm, p.data, q.data.T, p.scales, q.scales.T, out_dtype=BF16)
    for function in ours, peer:
        check(function(), p.dequantize(), q.dequantize())
    return ours, peer


def float8():
    for name, *blocks in ("by row", (1, None), (1, None)), ("by block", (1, 128), (128, 128)):
        for side in 4096, 8192:
            times = compare(*scaled_product(side, *blocks), TIMER)
            report(f"e4m3 {side}x{side}x{side}, scales {name}", "torch._scaled_mm", 2 * side**3, times)


def sparse(side=8192):
    w, dense, x = (normal(side, side) for _ in range(3))
    w, dense, x = (z.to(E4M3) for z in (jm.prune(w), dense, x))
    ours, peer = (partial(jm.matmul, z, x.T, out_dtype=BF16) for z in (jm.compress(w), dense))
    check(ours(), w, x)
    report(f"2:4 e4m3 {side}x{side}x{side}", "our dense e4m3", 2 * side**3, compare(ours, peer, TIMER))


def plain_loop(side=8192):
    from work_group import any_linear

    x, w, out = normal(side, side).to(E4M3), normal(side, side).to(E4M3), normal(side, side)
    for tile in (128, 128, 128), (128, 256, 128):
        ours = partial(any_linear[jm.persistent], x, w, out, tile, jm.float32)
        ours()
        check(out, x, w)
        times = compare(ours, partial(jm.matmul, x, w.T, out_dtype=BF16), TIMER)
        report(f"a plain e4m3 loop, tile {tile}", "jm.matmul", 2 * side**3, times)


def graphed(function, weights):
    """A replay of `function` of each of the weights."""
    function(weights[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for w in weights:
            function(w)
    return graph.replay


def scales_and_zeros(q):
    """As PyTorch's int4 products take them. Their weight is `(nibble - 8) * scale + zero`."""
    return torch.stack([q.scales.T, torch.zeros_like(q.scales.T)], -1).contiguous()


def tokens(counts=(1, 4, 16, 64, 4096)):
    ratios = {count: [] for count in counts}
    for n, k in LLAMA:
        dense = [normal(n, k) for _ in range(LAYERS)]
        ours = [jm.quantize(w, jm.int4) for w in dense]
        nibbles = ((q.data.data << 4 | q.data.data >> 4) ^ 0x88 for q in ours)
        theirs = [
            (torch._convert_weight_to_int4pack(x, 8), scales_and_zeros(q)) for x, q in zip(nibbles, ours)
        ]
        for count in counts:
            x, work = normal(count, k), f"int4 {n}x{k}, {count} tokens"
            check(jm.matmul(x, ours[0].T), x, ours[0].dequantize())
            mine, operations = graphed(lambda q: jm.matmul(x, q.T), ours), 2 * LAYERS * count * n * k
            times = compare(mine, graphed(lambda w: x @ w.T, dense), TIMER)
            report(f"{work}: {times[0] / LAYERS * 1e6:.1f} µs", "cuBLAS, dense", operations, times)
            ratios[count].append(times[2])
            if count <= 16:
                check(torch._weight_int4pack_mm(x, theirs[0][0], 128, theirs[0][1]), x, ours[0].dequantize())
                peer = graphed(lambda w: torch._weight_int4pack_mm(x, w[0], 128, w[1]), theirs)
                report(work, "_weight_int4pack_mm", operations, compare(mine, peer, TIMER))
    for count, found in ratios.items():
        print(f"{count} tokens: {statistics.geometric_mean(found):.2f} of dense cuBLAS by geometric mean")


def cpu(side=4096):
    x, q = normal(1, side, device="cpu"), jm.quantize(normal(side, side, device="cpu"), jm.int4)
    packed = torch._convert_weight_to_int4pack_for_cpu(q.data.unpack().int() + 8, 1)
    ours, w, row = partial(jm.matmul, x, q.T), q.dequantize(), x.float().numpy()
    peers = {
        "PyTorch's int4": partial(torch._weight_int4pack_mm_for_cpu, x, packed, 128, scales_and_zeros(q)),
        "NumPy's float32": partial(np.matmul, row, w.numpy().T),
    }
    for name, peer in peers.items():
        for function in ours, peer:
            check(torch.as_tensor(function()), x, w)
        times = compare(*(lambda f=f: [f() for _ in range(10)] for f in (ours, peer)), rested_seconds)
        report(f"CPU, int4 {side}x{side}, one token", name, 20 * side**2, times, ("GOP/s", 1e9))


if __name__ == "__main__":
    torch.manual_seed(0)
    print(
        torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "with PyTorch",
        torch.__version__,
    )
    parts = {x.__name__: x for x in (float8, sparse, plain_loop, tokens, cpu)}
    for part in sys.argv[1:] or parts:
        parts[part]()
