"""Fits `ops/common/costs.py` to a card. It needs PyTorch with CUDA, and SciPy.

python tools/fit_costs.py measure times.jsonl FIRST_SEED LAST_SEED
python tools/fit_costs.py fit times.jsonl
"""

import json
import math
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np

import jointmatrix as jm
from jointmatrix.cli.timing import device_seconds
from jointmatrix.isa.targets import as_target
from jointmatrix.ops.common import costs
from jointmatrix.ops.common.hopper_tiles import AT_ONCE, candidates, handicap
from jointmatrix.ops.common.problem import PLAIN, MemoryLayout, Problem
from jointmatrix.ops.matmul import launches
from jointmatrix.ops.matmul.split import choose_split
from jointmatrix.runtime.plan import PLANS

sys.path.insert(0, str(Path(__file__).parent.parent / "benchmarks"))

WITHIN = 1.15  # of the best time that the present constants expect
SHARPNESS = 80  # a tile that seems 1% slower is picked about half as often, which smooths the loss
DENSE = MemoryLayout(row_major=True, aligned=True, tma=True)


def problem_of(shape):
    problem = Problem(*shape, jm.float16, jm.float16, jm.float32)
    return problem, choose_split(problem, PLAIN, as_target("sm_90"))


def contenders(shape, k_major):
    problem, split_k = problem_of(shape)
    if split_k.parts > 1 and not split_k.fits_cluster:
        return []
    tiles = candidates(problem, PLAIN, DENSE, DENSE._replace(row_major=not k_major), DENSE, split_k.parts)
    times = {tile: costs.nanoseconds(problem, tile, split_k.parts, AT_ONCE[1]) for tile in tiles}
    return [tile for tile in tiles if times[tile] <= WITHIN * min(times.values())]


def in_tile(tile, a, b):
    """Makes `jm.matmul(a, b)` take that tile from now on."""
    PLANS.clear()
    with mock.patch.object(launches, "candidates", lambda *_: [tile]):
        jm.matmul(a, b)


def measure(path, first, last):
    import torch
    from suite import SUITE, random_set

    shapes = SUITE + [shape for seed in range(int(first), int(last) + 1) for shape in random_set(seed)]
    with open(path, "a") as file:
        for (batch, m, n, k), k_major in shapes:
            a, b = (torch.randn(batch, rows, k, device="cuda").half().squeeze(0) for rows in (m, n))
            b = b.mT if k_major else b.mT.contiguous()
            for tile in contenders((batch, m, n, k), k_major):
                in_tile(tile, a, b)
                seconds = device_seconds(lambda: jm.matmul(a, b), 3)
                print(json.dumps([[batch, m, n, k], k_major, tile, seconds * 1e9]), file=file)


def fit(path):
    """Only the ranking matters, so this minimises the time that is lost by the tiles that are picked."""
    from scipy.optimize import minimize

    groups = defaultdict(dict)
    for shape, k_major, tile, nanoseconds in map(json.loads, Path(path).read_text().splitlines()):
        problem, split_k = problem_of(shape)
        groups[problem, split_k.parts, k_major][*tile,] = nanoseconds

    def expected(constants, problem, parts, tiles):
        times = [costs.nanoseconds(problem, tile, parts, AT_ONCE[1], constants) for tile in tiles]
        return np.array(times) * [handicap(problem, tile) for tile in tiles]

    def scaled(logarithms):
        return costs.Costs._make(x * math.exp(y) for x, y in zip(costs.HOPPER, logarithms))

    def loss(logarithms):
        constants, lost = scaled(logarithms), []
        for (problem, parts, _), times in groups.items():
            guess, measured = expected(constants, problem, parts, times), np.array([*times.values()])
            chances = (guess.min() / guess) ** SHARPNESS
            lost.append(np.average(measured / measured.min() - 1, weights=chances))
        return np.mean(lost) + 2e-4 * logarithms @ logarithms  # what the times leave open stays as it is

    fitted = scaled(minimize(loss, np.zeros(len(costs.HOPPER))).x)
    for constants in costs.HOPPER, fitted:
        shares = [
            min(times.values()) / [*times.values()][expected(constants, problem, parts, times).argmin()]
            for (problem, parts, _), times in groups.items()
        ]
        print(f"Costs({', '.join(f'{x:.3g}' for x in constants)})")
        print(
            f"  has {statistics.geometric_mean(shares):.3f} of the best tile's speed; least {min(shares):.2f}"
        )


if __name__ == "__main__":
    {"measure": measure, "fit": fit}[sys.argv[1]](*sys.argv[2:])
