"""Attention over a batch of different lengths, with no padding: `python examples/ragged_attention.py`.

The sequences lie end to end. Each is a slice, so its tiles neither read nor write its neighbours.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from attention import attend_tile, tile_sides

import jointmatrix as jm


@jm.kernel(scope="work_group")
def attend_ragged(q, k, v, out, ends, longest, scale, width: jm.Const, causal: jm.Const):
    """The arrays are (tokens, heads, width). Sequence `i` is the tokens from `ends[i]` to `ends[i + 1]`."""
    for i, head, row in jm.tiles((len(ends) - 1, q.shape[1], longest), tile_sides(width)[:1]):
        first, last = ends[i], ends[i + 1]
        if row < last - first:
            views = [x[first:last, head] for x in (q, k, v)]
            result, _ = attend_tile(*views, row, scale, width, causal)
            jm.store(out[first:last, head], (row, 0), result)


def reference(q, k, v, ends, causal):
    sequences = ([x[a:b].double().transpose(0, 1) for x in (q, k, v)] for a, b in pairwise(ends))
    return torch.cat(
        [F.scaled_dot_product_attention(*x, is_causal=causal).transpose(0, 1) for x in sequences]
    )


def main():
    torch.manual_seed(0)
    lengths = [1, 300, 0, 77, 200]
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
        q, k, v, out = torch.randn(4, sum(lengths), 3, 64).half()
        ends = torch.tensor([0, *lengths]).cumsum(0)
    attend_ragged[jm.persistent](q, k, v, out, ends, max(lengths), 64**-0.5, 64, True)
    expected = reference(q, k, v, ends.tolist(), True)
    torch.testing.assert_close(out.double(), expected, atol=3e-3, rtol=0)
    print(f"Lengths {lengths} on {device}: within {(out - expected).abs().max():.1e} of PyTorch")


if __name__ == "__main__":
    main()
