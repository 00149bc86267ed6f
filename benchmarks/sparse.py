"""2:4 products beside cuSPARSELt and cuBLAS. It needs PyTorch with CUDA: python benchmarks/sparse.py"""

import statistics
from functools import partial

import torch
from cusparselt import best_product, patient_seconds
from gpu import check, operands
from quantized import LAYERS, LLAMA, graphed
from timing import compare, device_seconds, report, wall_seconds

import jointmatrix as jm


def pruned(size, dtype):
    a, b = operands(size, dtype)
    w = jm.prune(a)
    sparse = jm.compress(w)
    check(jm.matmul(sparse, b), w.double() @ b.double(), dtype)
    return w, sparse, b


def square(side, dtype):
    w, sparse, b = pruned((side,) * 3, dtype)
    work, ours = f"2:4 {str(dtype)[6:]} {side}x{side}x{side}", lambda: jm.matmul(sparse, b)
    best = best_product(w, b)
    check(best(), w.double() @ b.double(), dtype)
    peers = {"cuSPARSELt's best": best}
    if dtype is torch.float16:
        dense = torch.randn_like(w)
        peers |= {"cuBLAS, same weights": lambda: w @ b, "cuBLAS, dense weights": lambda: dense @ b}
    for name, peer in peers.items():
        report(work, name, 2 * side**3, compare(ours, peer, patient_seconds))


def whole_call(side):
    w, sparse, b = pruned((side,) * 3, torch.float16)
    theirs = torch.sparse.to_sparse_semi_structured(w)
    check(theirs @ b, w.double() @ b.double(), torch.float16)

    def finished(function):
        for _ in range(20):
            function()
        torch.cuda.synchronize()

    calls = (partial(finished, f) for f in (lambda: jm.matmul(sparse, b), lambda: theirs @ b))
    report(
        f"2:4 float16 {side}x{side}x{side}, wall time",
        "PyTorch's 2:4",
        40 * side**3,
        compare(*calls, wall_seconds),
    )


def few_tokens(counts):
    """Llama 3 8B's layers, in a CUDA graph."""
    ratios = []
    for n, k in LLAMA:
        dense = [jm.prune(torch.randn(n, k, device="cuda", dtype=torch.float16)) for _ in range(LAYERS)]
        sparse = [jm.compress(w).T for w in dense]
        for count in counts:
            x = torch.randn(count, k, device="cuda", dtype=torch.float16)
            check(jm.matmul(x, sparse[0]), x.double() @ dense[0].double().T, torch.float16)
            ours, peer = graphed(partial(jm.matmul, x), sparse), graphed(lambda w: x @ w.T, dense)
            times = compare(ours, peer, partial(device_seconds, repeats=3))
            report(f"2:4 float16 {n}x{k}, {count} tokens", "cuBLAS", 2 * LAYERS * count * n * k, times)
            ratios.append(times[2])
    print(f"By geometric mean {statistics.geometric_mean(ratios):.2f}; least {min(ratios):.2f}")


def main():
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    few_tokens((1, 4, 16))
    whole_call(4096)
    for side in 4096, 8192:
        for dtype in torch.float16, torch.int8:
            square(side, dtype)


if __name__ == "__main__":
    main()
