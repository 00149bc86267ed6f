"""A mixture-of-experts layer's product, with ragged experts: `python examples/experts.py`.

The tokens are sorted by expert. A slice of the rows keeps each expert's last tile from reaching the next's.
"""

import numpy as np

import jointmatrix as jm


@jm.kernel(scope="work_group")
def grouped(x, w, ends, out):
    """Expert `e` has the weight `w[e]`, and the rows of `x` from `ends[e]` to `ends[e + 1]`."""
    experts = w.shape[0]
    # Each expert may end in a part of a tile, so there are at most so many rows of tiles.
    for tile, col in jm.tiles((x.shape[0] // 128 + experts, out.shape[1]), (1, 256)):
        expert, row = 0, 128 * tile
        while expert < experts and row >= ends[expert + 1] - ends[expert]:
            row -= 128 * jm.cdiv(ends[expert + 1] - ends[expert], 128)
            expert += 1
        if expert < experts:
            first, last = ends[expert] + row, ends[expert + 1]
            acc = jm.fill(0, (128, 256), jm.float32)
            for k in range(0, x.shape[1], 64):
                a = jm.load(x[first:last], (0, k), (128, 64), use="a")
                acc = jm.mad(a, jm.load(w[expert].T, (k, col), (64, 256), use="b"), acc)
            jm.store(out[first:last], (0, col), acc)


def reference(x, w, ends):
    return np.concatenate([x[a:b].astype(np.float64) @ weight.T for a, b, weight in zip(ends, ends[1:], w)])


def best_device():
    try:
        jm.to_device(np.zeros(1), "cuda")
    except jm.DeviceError:
        return "cpu"
    return "cuda"


def main():
    rng, device, ends = np.random.default_rng(0), best_device(), np.array([0, 130, 130, 135, 391])
    x, w = (rng.standard_normal(shape).astype(np.float16) for shape in [(391, 72), (4, 264, 72)])
    arrays = [jm.to_device(a, device) for a in (x, w, ends, np.full((391, 264), np.nan, np.float32))]
    grouped[jm.persistent](*arrays)
    result, expected = jm.to_device(arrays[-1], "cpu"), reference(x, w, ends)
    np.testing.assert_allclose(result, expected, atol=1e-4, rtol=0)
    error = np.abs(result - expected).max()
    print(f"Experts of {np.diff(ends)} tokens on {device}: within {error:.1e} of NumPy")


if __name__ == "__main__":
    main()
