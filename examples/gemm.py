"""`x @ w.T` in nine lines: `python examples/gemm.py`.

The same kernel runs on a GPU's tensor cores and on a CPU, for any sizes and strides.
"""

import numpy as np

import jointmatrix as jm


@jm.kernel(scope="work_group")
def linear(x, w, out):
    for row, col in jm.tiles(out.shape, (128, 256)):
        acc = jm.fill(0, (128, 256), jm.float32)
        for k in range(0, x.shape[1], 64):
            a = jm.load(x, (row, k), (128, 64), use="a")
            b = jm.load(w.T, (k, col), (64, 256), use="b")
            acc = jm.mad(a, b, acc)
        jm.store(out, (row, col), acc)


def best_device():
    try:
        jm.to_device(np.zeros(1), "cuda")
    except jm.DeviceError:
        return "cpu"
    return "cuda"


def main():
    m, n, k = 300, 200, 104
    rng = np.random.default_rng(0)
    x = rng.standard_normal((m, k)).astype(np.float16)
    w = rng.standard_normal((n, k)).astype(np.float16)

    device = best_device()
    out = jm.to_device(np.full((m, n), np.nan, np.float32), device)
    linear[jm.persistent](jm.to_device(x, device), jm.to_device(w, device), out)

    result, expected = jm.to_device(out, "cpu"), x.astype(np.float64) @ w.T
    np.testing.assert_allclose(result, expected, atol=1e-4, rtol=0)
    print(f"({m}, {k}) @ ({k}, {n}) on {device}: within {np.abs(result - expected).max():.1e} of NumPy")


if __name__ == "__main__":
    main()
