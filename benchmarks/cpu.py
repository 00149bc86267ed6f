"""`jm.matmul` beside NumPy and PyTorch on the CPU: python benchmarks/cpu.py [THREADS]"""

import os
import sys

import numpy as np
import torch
from ml_dtypes import bfloat16
from threadpoolctl import threadpool_limits
from timing import compare, report, rested_seconds

import jointmatrix as jm

TOLERANCES = {np.float64: 1e-13, np.float32: 1e-5, np.float16: 1e-3, bfloat16: 5e-3, np.int8: 0}


def product(side, dtype, threads):
    rng = np.random.default_rng(0)
    if dtype is np.int8:
        a, b = rng.integers(-128, 128, (2, side, side), dtype)
        x, y = torch.from_numpy(a), torch.from_numpy(b)
        name, peer = "torch._int_mm", lambda: torch._int_mm(x, y)
    else:
        a, b = rng.standard_normal((2, side, side)).astype(dtype)
        x, y = (z.astype(np.float64 if dtype is np.float64 else np.float32) for z in (a, b))
        name, peer = f"NumPy {x.dtype}", lambda: x @ y
    exact = a.astype(np.float64) @ b.astype(np.float64)
    error = np.linalg.norm(jm.matmul(a, b).astype(np.float64) - exact) / np.linalg.norm(exact)
    if not error <= TOLERANCES[dtype]:
        raise SystemExit(f"a result is wrong: its relative error is {error}")
    times = compare(lambda: jm.matmul(a, b), peer, rested_seconds, rounds=5)
    report(f"{a.dtype} {side}x{side}x{side}, threads: {threads}", name, 2 * side**3, times, ("GOP/s", 1e9))


def main(threads, dtypes=tuple(TOLERANCES)):
    os.environ["JOINTMATRIX_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    with threadpool_limits(threads):
        for dtype in dtypes:
            product(2048, dtype, threads)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else torch.get_num_threads())
