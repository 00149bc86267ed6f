"""2:4 products beside cuSPARSELt and cuBLAS. It needs PyTorch with CUDA: python benchmarks/sparse.py"""

from functools import partial

import torch
from cusparselt import best_product, patient_seconds
from gpu import check, operands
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


def few_tokens(counts, outputs=14336, inputs=4096):
    w, sparse, b = pruned((outputs, max(counts), inputs), torch.float16)
    weights = sparse.T
    for tokens in counts:
        x = b.T[:tokens]
        check(jm.matmul(x, weights), x.double() @ w.double().T, torch.float16)
        times = compare(lambda: jm.matmul(x, weights), lambda: x @ w.T, device_seconds)
        report(f"2:4 float16 {outputs}x{inputs}, {tokens} tokens", "cuBLAS", 2 * tokens * w.numel(), times)


def main():
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    few_tokens((1, 2, 4, 8, 16))
    whole_call(4096)
    for side in 4096, 8192:
        for dtype in torch.float16, torch.int8:
            square(side, dtype)


if __name__ == "__main__":
    main()
