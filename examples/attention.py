"""Fused attention, softmax(Q Kᵀ / sqrt(width)) V, for any lengths: `python examples/attention.py`.

The scores never reach memory. Each work-group takes a tile of queries past all the keys, and keeps a running
maximum and sum for each query (an online softmax). Several query heads may share one head of keys and values.
"""

import math

import numpy as np

import jointmatrix as jm


def tile_sides(width):
    """How many queries and keys suit Hopper's registers."""
    return (192, 128) if width <= 64 else (128, 128) if width <= 128 else (128, 64)


def attend_tile(q, k, v, row, scale, width, causal):
    """The results of the queries from `row` on, and the logarithms to base 2 of their softmax's divisors.

    The arrays are (length, width). Columns past their own width read as zeros, and add nothing.
    """
    m, n = tile_sides(width)
    scale = scale * math.log2(math.e)  # it is positive, so it keeps the maximum in its place
    queries = jm.load(q, (row, 0), (m, width), use="a")
    peak = jm.fill(-math.inf, (m, 1), jm.float32)
    total = jm.fill(0, (m, 1), jm.float32)
    acc = jm.fill(0, (m, width), jm.float32)

    def seen(i):
        """How many keys the tile's query `i` attends to."""
        return min(row + i + 1, len(k)) if causal else len(k)

    for start in range(0, seen(m - 1), n):
        keys = jm.load(k.T, (0, start), (width, n), use="b")
        scores = jm.mad(queries, keys, jm.fill(0, (m, n), jm.float32))
        scores = jm.apply(lambda s, i, j: s if start + j < seen(i) else -math.inf, scores, coords=True)

        new_peak = max(peak, jm.reduce(scores, "max", axis=1) * scale)
        weights = jm.exp2(jm.fma(scores, scale, -new_peak))
        fade = jm.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + jm.reduce(weights, "sum", axis=1)

        values = jm.load(v, (start, 0), (n, width), use="b")
        acc = jm.mad(jm.convert(weights, v.dtype, use="a"), values, acc * fade)
    return acc * (1 / total), peak + jm.log2(total)


@jm.kernel(scope="work_group")
def attend(q, k, v, out, scale, width: jm.Const, causal: jm.Const = False):
    """The arrays are (heads, length, width)."""
    for head, row in jm.tiles(q.shape[:2], tile_sides(width)[:1]):
        shared = head // (q.shape[0] // k.shape[0])
        result, _ = attend_tile(q[head], k[shared], v[shared], row, scale, width, causal)
        jm.store(out[head], (row, 0), result)


def attention(q, k, v, device, causal=False):
    """Takes and returns NumPy arrays of shape (heads, length, width)."""
    width = q.shape[-1]
    arrays = [jm.to_device(x, device) for x in (q, k, v, np.empty_like(q))]
    attend[jm.persistent](*arrays, 1 / math.sqrt(width), 16 * jm.cdiv(width, 16), causal)
    return jm.to_device(arrays[-1], "cpu")


def reference(q, k, v, causal=False):
    k, v = (x.astype(np.float64).repeat(len(q) // len(x), axis=0) for x in (k, v))
    scores = q.astype(np.float64) @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(*scores.shape[1:], dtype=bool), scores, -math.inf)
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
    for length, causal in (1, False), (77, False), (500, True):
        q = rng.standard_normal((4, length, 64)).astype(np.float16)
        k, v = rng.standard_normal((2, 2, length, 64)).astype(np.float16)
        result, expected = attention(q, k, v, device, causal), reference(q, k, v, causal)
        np.testing.assert_allclose(result, expected, atol=3e-3, rtol=0)
        error, kind = np.abs(result - expected).max(), "causal, " * causal
        print(f"4 heads on 2, {kind}length {length}, on {device}: within {error:.1e} of NumPy")


if __name__ == "__main__":
    main()
