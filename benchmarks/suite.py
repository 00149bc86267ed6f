"""`jm.matmul` beside cuBLAS on the shapes that people run: python benchmarks/suite.py [float16] [SEED]

A second set of shapes is drawn at random, to show that the configuration rule holds beyond the first.
"""

import argparse
import math
import random
import statistics

import torch
from gpu import check
from timing import compare, device_seconds, report

import jointmatrix as jm

# (outputs, inputs) of the linear layers of Llama-3-8B and BERT-base.
LAYERS = [
    (6144, 4096),
    (4096, 4096),
    (14336, 4096),
    (4096, 14336),
    (2304, 768),
    (768, 768),
    (3072, 768),
    (768, 3072),
]
# Each is (batch, M, N, K), and whether B is K-major.
SUITE = [
    *(((1, tokens, n, k), True) for n, k in LAYERS for tokens in (1, 16, 128, 1024, 8192)),
    *(((1, side, side, side), True) for side in (512, 1024, 2048, 4096, 8192, 16384)),
    *(((heads, length, length, width), True) for heads, length, width in ((32, 2048, 128), (384, 512, 64))),
    *(((heads, length, width, length), False) for heads, length, width in ((32, 2048, 128), (384, 512, 64))),
    *(((1, *size), True) for size in ((64, 64, 65536), (256, 256, 32768), (1000, 1000, 1000))),
    *(((1, *size), True) for size in ((777, 3001, 1025), (4097, 4095, 4099))),
]


def random_set(seed, count=24):
    """Sizes are even on a log scale. N and K are multiples of 64, as in most models."""
    rng = random.Random(seed)

    def size(low, high, unit):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))) / unit) * unit

    return [
        ((1, size(1, 8192, 1), size(256, 16384, 64), size(256, 16384, 64)), rng.random() < 0.75)
        for _ in range(count)
    ]


def ratio(shape, k_major, dtype, rounds):
    batch, m, n, k = shape
    a = torch.randn(batch, m, k, device="cuda", dtype=dtype).squeeze(0)
    b = torch.randn(batch, n, k, device="cuda", dtype=dtype).squeeze(0).mT
    b = b if k_major else b.contiguous()
    rows = slice(None, None, max(1, m // 256))
    check(jm.matmul(a, b)[..., rows, :], a[..., rows, :].double() @ b.double(), dtype)
    repeats = 10 if math.prod(shape) < 2**37 else 2
    times = compare(lambda: jm.matmul(a, b), lambda: a @ b, lambda f: device_seconds(f, repeats), rounds)
    work = f"{'x'.join(map(str, shape[batch == 1 :]))}, {'NK'[k_major]}-major, {1e6 * times[0]:.1f} µs"
    report(work, "cuBLAS", 2 * math.prod(shape), times)
    return times[2]


def main(dtype, seed, rounds):
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__, dtype)
    for name, shapes in ("the suite", SUITE), (f"the random set of seed {seed}", random_set(seed)):
        ratios = [ratio(shape, k_major, dtype, rounds) for shape, k_major in shapes]
        print(f"{name}: geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype", nargs="?", default="float16", choices=["float16", "bfloat16"])
    parser.add_argument("seed", nargs="?", type=int, default=random.randrange(10**6))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    main(getattr(torch, arguments.dtype), arguments.seed, arguments.rounds)
