"""A matrix product in ten lines: `python examples/gemm.py`.

The same kernel runs on a GPU's tensor cores and on a CPU, for any sizes and strides.
"""

import numpy as np

import jointmatrix as jm


@jm.kernel
def gemm(a, b, d):
    row, col = 32 * jm.group_id(0), 32 * jm.group_id(1)
    acc = jm.fill(0, (32, 32), jm.float32)
    for k in range(0, a.shape[1], 16):
        x = jm.load(a, (row, k), (32, 16), use="a")
        y = jm.load(b, (k, col), (16, 32), use="b")
        acc = jm.mad(x, y, acc)
    jm.store(d, (row, col), acc)


def best_device():
    try:
        jm.to_device(np.zeros(1), "cuda")
    except jm.DeviceError:
        return "cpu"
    return "cuda"


def main():
    m, n, k = 300, 200, 100
    rng = np.random.default_rng(0)
    a = rng.standard_normal((m, k)).astype(np.float16)
    b = rng.standard_normal((k, n)).astype(np.float16)

    device = best_device()
    d = jm.to_device(np.full((m, n), np.nan, np.float32), device)
    gemm[jm.cdiv(m, 32), jm.cdiv(n, 32)](jm.to_device(a, device), jm.to_device(b, device), d)

    result, expected = jm.to_device(d, "cpu"), a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(result, expected, atol=1e-4, rtol=0)
    print(f"({m}, {k}) @ ({k}, {n}) on {device}: within {np.abs(result - expected).max():.1e} of NumPy")


if __name__ == "__main__":
    main()
