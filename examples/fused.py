"""Three fused kernels, each a plain loop over large tiles: `python examples/fused.py`.

A weight is (outputs, inputs), as in a linear layer.
"""

import math

import numpy as np

import jointmatrix as jm

LOG2_E = 1 / math.log(2)


@jm.kernel(scope="work_group")
def swiglu(x, gate, up, out):
    """silu(x @ gate.T) * (x @ up.T). Both products read one tile of x, and neither reaches memory."""
    for row, col in jm.tiles(out.shape, (128, 128)):
        g = u = jm.fill(0, (128, 128), jm.float32)
        for k in range(0, x.shape[1], 64):
            a = jm.load(x, (row, k), (128, 64), use="a")
            g = jm.mad(a, jm.load(gate.T, (k, col), (64, 128), use="b"), g)
            u = jm.mad(a, jm.load(up.T, (k, col), (64, 128), use="b"), u)
        jm.store(out, (row, col), g * u / (1 + jm.exp2(-LOG2_E * g)))


@jm.kernel(scope="work_group")
def lora(x, w, down, up, out):
    """x @ w.T + (x @ down.T) @ up.T, for a rank of up to 16. The low-rank product feeds the next directly."""
    for row, col in jm.tiles(out.shape, (128, 256)):
        acc, low = jm.fill(0, (128, 256), jm.float32), jm.fill(0, (128, 16), jm.float32)
        for k in range(0, x.shape[1], 64):
            a = jm.load(x, (row, k), (128, 64), use="a")
            acc = jm.mad(a, jm.load(w.T, (k, col), (64, 256), use="b"), acc)
            low = jm.mad(a, jm.load(down.T, (k, 0), (64, 16), use="b"), low)
        acc = jm.mad(jm.convert(low, x.dtype, use="a"), jm.load(up.T, (0, col), (16, 256), use="b"), acc)
        jm.store(out, (row, col), acc)


@jm.kernel(scope="work_group")
def logsumexp(x, w, out):
    """The log of the sum of exp over each 256 columns of x @ w.T: cross-entropy, with no stored logits."""
    for row, col in jm.tiles((x.shape[0], w.shape[0]), (128, 256)):
        acc = jm.fill(0, (128, 256), jm.float32)
        for k in range(0, x.shape[1], 64):
            a = jm.load(x, (row, k), (128, 64), use="a")
            acc = jm.mad(a, jm.load(w.T, (k, col), (64, 256), use="b"), acc)
        if col + 256 > w.shape[0]:
            acc = jm.apply(lambda v, i, j: v if col + j < w.shape[0] else -math.inf, acc, coords=True)
        peak = jm.reduce(acc, "max", axis=1)
        total = jm.reduce(jm.exp2((acc - peak) * LOG2_E), "sum", axis=1)
        jm.store(out, (row, col // 256), peak + jm.log(total))


def best_device():
    try:
        jm.to_device(np.zeros(1), "cuda")
    except jm.DeviceError:
        return "cpu"
    return "cuda"


def main():
    rng, device = np.random.default_rng(0), best_device()
    x, w, gate, down, up = (
        (rng.standard_normal(shape) / math.sqrt(shape[1])).astype(np.float16)
        for shape in [(200, 136), (300, 136), (300, 136), (16, 136), (300, 16)]
    )
    x *= math.sqrt(136)
    y, g = (x.astype(np.float64) @ weight.T for weight in (w, gate))
    low = (x.astype(np.float64) @ down.T).astype(np.float16).astype(np.float64)
    sums = np.stack([np.log(np.exp(part).sum(1)) for part in (y[:, :256], y[:, 256:])], axis=1)
    for kernel, inputs, expected in [
        (swiglu, (x, gate, w), g * y / (1 + np.exp(-g))),
        (lora, (x, w, down, up), y + low @ up.T),
        (logsumexp, (x, w), sums),
    ]:
        arrays = [jm.to_device(a, device) for a in (*inputs, np.full(expected.shape, np.nan, np.float32))]
        kernel[jm.persistent](*arrays)
        result = jm.to_device(arrays[-1], "cpu")
        np.testing.assert_allclose(result, expected, atol=2e-3, rtol=0)
        print(f"{kernel.__name__} on {device}: within {np.abs(result - expected).max():.1e} of NumPy")


if __name__ == "__main__":
    main()
