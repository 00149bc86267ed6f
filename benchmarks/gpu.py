"""`jm.matmul` beside cuBLAS. It needs PyTorch with CUDA: python benchmarks/gpu.py"""

import itertools

import torch
from cublaslt import best_int8
from timing import compare, device_seconds, report, wall_seconds

import jointmatrix as jm

# The largest relative error of a whole result, against float64.
TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 5e-3, torch.float32: 2e-3, torch.float64: 1e-13}


def operands(size, dtype, k_major=True):
    m, n, k = size

    def draw(*shape):
        if dtype is torch.int8:
            return torch.randint(-128, 128, shape, device="cuda", dtype=dtype)
        return torch.randn(shape, device="cuda", dtype=dtype)

    return draw(m, k), draw(n, k).T if k_major else draw(k, n)


def check(result, exact, dtype):
    error = ((result.double() - exact).norm() / exact.norm()).item()
    if not error <= TOLERANCES.get(dtype, 0):
        raise SystemExit(f"a result is wrong: its relative error is {error}")


def product(size, dtype, k_major=True, precision=None):
    a, b = operands(size, dtype, k_major)
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    exact, name, peer = a.double() @ b.double(), "cuBLAS", lambda: a @ b
    check(jm.matmul(a, b, precision=precision), exact, dtype)
    if dtype is torch.int8:
        out = torch.empty(size[:2], device="cuda", dtype=torch.int32)
        name, peer = "cuBLASLt's best", best_int8(a, b, out)
        peer()
        check(out, exact, dtype)
    work = f"{precision or str(dtype)[6:]} {'x'.join(map(str, size))}, B {'K' if k_major else 'N'}-major"
    times = compare(lambda: jm.matmul(a, b, precision=precision), peer, device_seconds)
    report(work, name, 2 * size[0] * size[1] * size[2], times)


def bias_and_gelu(size):
    a, b = operands(size, torch.float16)
    b, bias = b / size[2] ** 0.5, torch.randn(size[1], device="cuda", dtype=torch.float16)
    functional = torch.nn.functional

    def ours():
        return jm.matmul(a, b, bias, epilogue=lambda x: 0.5 * x * (1 + jm.erf(x * 0.5**0.5)))

    check(ours(), functional.gelu(a.double() @ b.double() + bias), torch.float16)
    times = compare(ours, lambda: functional.gelu(functional.linear(a, b.T, bias)), device_seconds)
    report(
        f"float16 {'x'.join(map(str, size))}, bias and GELU",
        "eager PyTorch",
        2 * size[0] * size[1] * size[2],
        times,
    )


def calls(side):
    """The operands move, so that nothing that is cached by address can help."""
    pairs = [operands((side,) * 3, torch.float16) for _ in range(64)]
    check(jm.matmul(*pairs[0]), pairs[0][0].double() @ pairs[0][1].double(), torch.float16)

    def many(function):
        for a, b in pairs * 32:
            function(a, b)
        torch.cuda.synchronize()

    times = compare(lambda: many(jm.matmul), lambda: many(torch.mm), wall_seconds)
    report(f"calls on float16 {side}x{side}x{side}", "torch.mm", 32 * len(pairs), times, ("k / s", 1e3))


def main():
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    for side in 4096, 8192:
        for dtype, k_major in itertools.product((torch.float16, torch.bfloat16), (True, False)):
            product((side,) * 3, dtype, k_major)
        product((side,) * 3, torch.int8)
    product((4096,) * 3, torch.float32, precision="tf32")
    product((4096,) * 3, torch.float64)
    product((4096,) * 3, torch.float32)
    for size in (1024,) * 3, (2048,) * 3, (4097, 4095, 4099), (16, 14336, 4096):
        product(size, torch.float16)
    bias_and_gelu((4096, 4096, 4096))
    calls(64)
    calls(256)


if __name__ == "__main__":
    main()
