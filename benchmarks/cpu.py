"""`jm.matmul` beside NumPy and PyTorch on the CPU: python benchmarks/cpu.py [PART ...] [--threads COUNT]"""

import argparse
import os
import time
from statistics import geometric_mean, median

import numpy as np
import torch
from ml_dtypes import bfloat16
from threadpoolctl import threadpool_limits
from timing import compare, report, wall_seconds

import jointmatrix as jm
from jointmatrix.backends.cpu import isa

TOLERANCES = {np.float64: 1e-13, np.float32: 1e-5, np.float16: 1e-3, bfloat16: 5e-3, np.int8: 0}
SIDES = (256, 512, 1024, 2048, 4096)
THIN = [(m, 4096, 4096) for m in (1, 4, 16, 64)] + [(4096, 1, 4096), (8, 768, 768), (2048, 2048, 16)]


def warm_seconds(function):
    """The other library's threads first go to sleep. The first call wakes this one's, and is left out."""
    if torch.get_num_threads() > 1:
        time.sleep(0.15)
    once = wall_seconds(function)
    if once > 0.5:
        return once
    return median(wall_seconds(function, int(0.005 / once) + 1) for _ in range(1 if once > 0.04 else 5))


def numpy_peer(a, b):
    x, y = (z.astype(np.float64 if z.dtype == np.float64 else np.float32, copy=False) for z in (a, b))
    return f"NumPy {x.dtype}", lambda: x @ y


def torch_peer(a, b):
    if a.dtype == np.int8:
        x, y = torch.from_numpy(a), torch.from_numpy(b)
        return "torch._int_mm", lambda: torch._int_mm(x, y)
    x, y = (torch.from_numpy(z.view(np.int16)).view(torch.bfloat16) for z in (a, b))
    return "torch.mm", lambda: torch.mm(x, y)


def check(a, b, tolerance, rng):
    rows = rng.permutation(len(a))[:64]
    exact = a[rows].astype(np.float64) @ b.astype(np.float64)
    error = np.linalg.norm(jm.matmul(a, b)[rows].astype(np.float64) - exact) / np.linalg.norm(exact)
    if not error <= tolerance:
        raise SystemExit(f"a result is wrong: its relative error is {error}")


def product(shape, dtype, peer=numpy_peer, order="C"):
    """Prints and returns the ratio. `order` is that of B."""
    rng, (m, n, k) = np.random.default_rng(0), shape

    def draw(*size):
        if dtype is np.int8:
            return rng.integers(-128, 128, size, dtype)
        return rng.standard_normal(size, np.float32).astype(dtype)

    a, b = draw(m, k), draw(k, n) if order == "C" else draw(n, k).T
    check(a, b, TOLERANCES[dtype], rng)
    name, theirs = peer(a, b)
    times = compare(lambda: jm.matmul(a, b), theirs, warm_seconds, rounds=5)
    work = f"{a.dtype} {m}x{n}x{k}" + ", B transposed" * (order == "F")
    report(work, name, 2 * m * n * k, times, ("GOP/s", 1e9))
    return times[2]


def squares(dtype):
    return [product((side,) * 3, dtype) for side in SIDES]


PARTS = {
    "float32": lambda: squares(np.float32),
    "float64": lambda: squares(np.float64),
    "halves": lambda: [product((2048,) * 3, dtype) for dtype in (np.float16, bfloat16)],
    "thin": lambda: [product(shape, np.float32, order=order) for shape in THIN for order in "CF"],
    "bfloat16": lambda: [product((2048,) * 3, bfloat16, torch_peer, order) for order in "CF"],
    "amx": lambda: [
        product((4096,) * 3, x, torch_peer, order) for x in (bfloat16, np.int8) for order in "CF"
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all that suit this CPU by default")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    # Without these instructions, PyTorch takes minutes over their parts.
    has = {"amx": isa.selected().has_tiles, "bfloat16": isa.selected().has_bfloat16_dot}
    suitable = [name for name in PARTS if has.get(name, True)]
    os.environ["JOINTMATRIX_THREADS"] = str(arguments.threads)
    torch.set_num_threads(arguments.threads)
    with threadpool_limits(arguments.threads):
        for name in arguments.parts or suitable:
            mean = geometric_mean(PARTS[name]())
            print(f"{name}, threads: {arguments.threads}, geometric mean {mean:.2f}\n")


if __name__ == "__main__":
    main()
