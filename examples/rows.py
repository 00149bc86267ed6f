"""RMSNorm, softmax and dropout, with a work-group for each row: `python examples/rows.py`.

`width` is at least the length of a row, and at most 65,536.
"""

import math

import torch
import torch.nn.functional as F

import jointmatrix as jm


@jm.kernel(scope="work_group")
def rms_norm(x, weight, out, eps, width: jm.Const):
    row = jm.load(x, (jm.group_id(0), 0), (1, width), dtype=jm.float32)
    scale = jm.rsqrt(jm.reduce(row * row, "sum", axis=1) / x.shape[1] + eps)
    jm.store(out, (jm.group_id(0), 0), row * scale * jm.load(weight, (0, 0), (1, width)))


@jm.kernel(scope="work_group")
def softmax(x, out, width: jm.Const):
    row = jm.load(x, (jm.group_id(0), 0), (1, width), dtype=jm.float32, other=-math.inf)
    weights = jm.exp2((row - jm.reduce(row, "max", axis=1)) * math.log2(math.e))
    jm.store(out, (jm.group_id(0), 0), weights * (1 / jm.reduce(weights, "sum", axis=1)))


@jm.kernel(scope="work_group")
def dropout(x, out, p, seed, width: jm.Const):
    """The mask depends only on the seed and an element's place, so the backward pass is the same call."""
    first, threshold, scale = jm.group_id(0) * x.shape[1], jm.uint32(p * 2**32), 1 / (1 - p)
    row = jm.load(x, (jm.group_id(0), 0), (1, width))
    kept = jm.apply(lambda v, _, j: jm.random(seed, first + j) >= threshold, row, coords=True)
    jm.store(out, (jm.group_id(0), 0), jm.where(kept, row * scale, 0))


def main():
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
        x, weight, out = torch.randn(64, 3000), torch.randn(1, 3000), torch.empty(64, 3000)

    def check(name, expected):
        torch.testing.assert_close(out, expected)
        print(f"{name} of 64 x 3000 on {device}: within {(out - expected).abs().max():.1e} of PyTorch")

    rms_norm[len(x)](x, weight, out, 1e-6, 4096)
    check("RMSNorm", F.rms_norm(x, [3000], weight[0], 1e-6))
    softmax[len(x)](x, out, 4096)
    check("Softmax", x.softmax(1))
    dropout[len(x)](x, out, 0.25, 2026, 4096)
    torch.testing.assert_close((out == 0).double().mean().item(), 0.25, atol=0.005, rtol=0)
    check("Dropout", x * (out != 0) / 0.75)


if __name__ == "__main__":
    main()
