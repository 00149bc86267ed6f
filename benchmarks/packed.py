"""Products of bits and of 4-bit integers. It needs PyTorch with CUDA: python benchmarks/packed.py"""

import torch
from gpu import check
from timing import compare, device_seconds, report

import jointmatrix as jm


def bits(m, n, k):
    a, b = (torch.randint(0, 2, (rows, k), device="cuda", dtype=torch.uint8) for rows in (m, n))
    x, y = jm.pack(a, jm.bit), jm.pack(b, jm.bit).T
    signs = 2 * a.half() - 1, 2 * b.half().T - 1
    both = torch._int_mm(a.char(), b.char().T).double()
    for op, exact in ("and", both), ("xor", a.sum(1)[:, None] + b.sum(1) - 2 * both):
        check(jm.matmul(x, y, op=op), exact, torch.int32)
        times = compare(
            lambda: jm.matmul(x, y, op=op), lambda: torch.mm(*signs), lambda f: device_seconds(f, 5)
        )
        report(f"1-bit {op.upper()} {m}x{n}x{k}", "cuBLAS on ±1 float16", 2 * m * n * k, times)


def nibbles(side):
    a, b = (torch.randint(-8, 8, (side, side), device="cuda", dtype=torch.int8) for _ in range(2))
    x, y = jm.pack(a, jm.int4), jm.pack(b, jm.int4).T
    check(jm.matmul(x, y), torch._int_mm(a, b.T).double(), torch.int32)
    times = compare(lambda: jm.matmul(x, y), lambda: jm.matmul(a, b.T), device_seconds)
    report(f"int4 {side}x{side}x{side}, widening included", "our int8", 2 * side**3, times)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    bits(8192, 8192, 16384)
    nibbles(8192)
