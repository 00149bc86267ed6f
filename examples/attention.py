"""Fused attention, softmax(Q Kᵀ / sqrt(width)) V, for any sequence length: `python examples/attention.py`.

The scores never reach memory. Each sub-group takes a band of queries past all the keys, and keeps a running
maximum and sum for each query (an online softmax).
"""

import math

import numpy as np

import jointmatrix as jm

QUERIES = 16  # for each sub-group
KEYS = 64  # for each step


@jm.kernel
def attend(q, k, v, out, scale, width: jm.Const):
    """The arrays are (heads, length, width). Columns past their own width read as zeros, and add nothing."""
    row, head = QUERIES * jm.group_id(0), jm.group_id(1)
    length = k.shape[1]
    queries = jm.load(q[head], (row, 0), (QUERIES, width), use="a")
    peak = jm.fill(-math.inf, (QUERIES, 1), jm.float32)
    total = jm.fill(0, (QUERIES, 1), jm.float32)
    acc = jm.fill(0, (QUERIES, width), jm.float32)

    for start in range(0, length, KEYS):
        keys = jm.load(k[head].T, (0, start), (width, KEYS), use="b")
        scores = jm.mad(queries, keys, jm.fill(0, (QUERIES, KEYS), jm.float32))
        # Keys past the end read as zeros, and a score of zero would still get some weight.
        scores = jm.apply(lambda s, i, j: s * scale if start + j < length else -math.inf, scores, coords=True)

        new_peak = max(peak, jm.reduce(scores, "max", axis=1))
        weights = jm.exp(scores - new_peak)
        fade = jm.exp(peak - new_peak)
        peak = new_peak
        total = total * fade + jm.reduce(weights, "sum", axis=1)

        values = jm.load(v[head], (start, 0), (KEYS, width), use="b")
        acc = jm.mad(jm.convert(weights, v.dtype, use="a"), values, acc * fade)

    jm.store(out[head], (row, 0), acc / total)


def attention(q, k, v, device):
    """Takes and returns NumPy arrays of shape (heads, length, width)."""
    heads, length, width = q.shape
    arrays = [jm.to_device(x, device) for x in (q, k, v, np.empty_like(q))]
    attend[jm.cdiv(length, QUERIES), heads](*arrays, 1 / math.sqrt(width), 16 * jm.cdiv(width, 16))
    return jm.to_device(arrays[-1], "cpu")


def reference(q, k, v):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def best_device():
    try:
        jm.to_device(np.zeros(1), "cuda")
    except jm.DeviceError:
        return "cpu"
    return "cuda"


def main():
    rng = np.random.default_rng(0)
    device = best_device()
    for length in 1, 77, 500:
        q, k, v = rng.standard_normal((3, 4, length, 64)).astype(np.float16)
        result, expected = attention(q, k, v, device), reference(q, k, v)
        np.testing.assert_allclose(result, expected, atol=2e-3, rtol=0)
        print(
            f"4 heads of length {length} on {device}: within {np.abs(result - expected).max():.1e} of NumPy"
        )


if __name__ == "__main__":
    main()
