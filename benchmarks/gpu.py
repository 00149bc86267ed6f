"""`jm.matmul` beside cuBLAS. It needs PyTorch with CUDA: python benchmarks/gpu.py"""

import itertools
from functools import partial

import torch
from cublaslt import best_algorithm
from timing import compare, device_seconds, report, wall_seconds

import jointmatrix as jm

# The largest relative error of a whole result, against float64.
TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 5e-3, torch.float32: 2e-3, torch.float64: 1e-13}
TOLERANCES["tf32x3"] = 3e-5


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


def product(size, dtype, k_major=True, precision=None, best=False):
    """Beside cuBLAS, which for tf32x3 multiplies in float32; or with `best`, beside cuBLASLt."""
    a, b = operands(size, dtype, k_major)
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    exact, name, peer = a.double() @ b.double(), "cuBLAS", lambda: a @ b
    result = jm.matmul(a, b, precision=precision)
    check(result, exact, precision if precision == "tf32x3" else dtype)
    if best:
        out = torch.zeros_like(result)
        name, peer = "cuBLASLt's best", best_algorithm(a, b, out)
        peer()
        check(out, exact, dtype)
    work = f"{precision or str(dtype)[6:]} {'x'.join(map(str, size))}, B {'K' if k_major else 'N'}-major"
    times = compare(lambda: jm.matmul(a, b, precision=precision), peer, device_seconds)
    report(work, name, 2 * size[0] * size[1] * size[2], times)


def bias_and_gelu(size):
    """Beside the faster of eager and compiled PyTorch."""
    a, b = operands(size, torch.float16)
    b, bias = b / size[2] ** 0.5, torch.randn(size[1], device="cuda", dtype=torch.float16)
    functional = torch.nn.functional

    def ours():
        return jm.matmul(a, b, bias, epilogue=lambda x: 0.5 * x * (1 + jm.erf(x * 0.5**0.5)))

    def layer(x, weight, bias):
        return functional.gelu(functional.linear(x, weight, bias))

    exact = functional.gelu(a.double() @ b.double() + bias)
    check(ours(), exact, torch.float16)
    times = {}
    for name, function in ("eager PyTorch", layer), ("torch.compile", torch.compile(layer, dynamic=False)):
        peer = partial(function, a, b.T, bias)
        check(peer(), exact, torch.float16)
        times[name] = compare(ours, peer, device_seconds)
    faster = min(times, key=lambda name: times[name][2])
    work = f"float16 {'x'.join(map(str, size))}, bias and GELU"
    report(work, faster, 2 * size[0] * size[1] * size[2], times[faster])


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
        for dtype in torch.float16, torch.int8:
            product((side,) * 3, dtype, best=True)
    product((4096,) * 3, torch.float32, precision="tf32")
    product((4096,) * 3, torch.float32, precision="tf32x3")
    product((4096,) * 3, torch.float64)
    product((4096,) * 3, torch.float32)
    for size in (1024,) * 3, (2048,) * 3, (4097, 4095, 4099), (16, 14336, 4096):
        product(size, torch.float16)
    bias_and_gelu((4096, 4096, 4096))
    calls(64)
    calls(256)


if __name__ == "__main__":
    main()
