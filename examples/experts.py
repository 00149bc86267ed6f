"""A mixture-of-experts layer's product, with ragged experts: `python examples/experts.py`.

The results are sorted by expert, and a slice of the rows keeps each expert's last tile from reaching the
next's. The tokens need not be sorted: the kernel gathers their rows.
"""

import torch

import jointmatrix as jm


@jm.kernel(scope="work_group")
def grouped(x, w, ends, out, tokens=None):
    """Expert `e` has the weight `w[e]`, and the rows of `out` from `ends[e]` to `ends[e + 1]`.

    Row i of `out` comes from row `tokens[i, 0]` of `x`, or without `tokens` from row i.
    """
    experts = w.shape[0]
    # Each expert may end in a part of a tile, so there are at most so many rows of tiles.
    for tile, col in jm.tiles((out.shape[0] // 128 + experts, out.shape[1]), (1, 256)):
        expert, row = 0, 128 * tile
        while expert < experts and row >= ends[expert + 1] - ends[expert]:
            row -= 128 * jm.cdiv(ends[expert + 1] - ends[expert], 128)
            expert += 1
        if expert < experts:
            first, last = ends[expert] + row, ends[expert + 1]
            source, rows = (
                (x[first:last], 0) if tokens is None else (x, jm.load(tokens, (first, 0), (128, 1)))
            )
            acc = jm.fill(0, (128, 256), jm.float32)
            for k in range(0, x.shape[1], 64):
                a = jm.load(source, (rows, k), (128, 64), use="a")
                acc = jm.mad(a, jm.load(w[expert].T, (k, col), (64, 256), use="b"), acc)
            jm.store(out[first:last], (0, col), acc)


def experts(x, w, choices):
    """For each token and each of the experts that it chose, `x[token] @ w[expert].T`."""
    chosen, order = choices.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(w) + 1, device=x.device))
    out = x.new_empty(len(order), w.shape[1])
    grouped[jm.persistent](x, w, ends, out, order[:, None] // choices.shape[1])
    return out[order.argsort()].unflatten(0, choices.shape)


def main():
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
        x, w = torch.randn(391, 72).half(), torch.randn(5, 264, 72).half()
        choices = (torch.randn(391, 5) + torch.tensor([1, -9, -2, 0, 1])).topk(2).indices
    expected = torch.einsum("tk,enk->ten", x.double(), w.double()).take_along_dim(choices[..., None], 1)
    result = experts(x, w, choices).double()
    torch.testing.assert_close(result, expected, atol=1e-3, rtol=1e-3)
    error, counts = (result - expected).abs().max(), choices.flatten().bincount().tolist()
    print(f"Experts of {counts} tokens on {device}: within {error:.1e} of PyTorch")


if __name__ == "__main__":
    main()
