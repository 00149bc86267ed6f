"""cuSPARSELt's 2:4 product with its fastest algorithm, which PyTorch does not pick.

In version 0.8 the last of its float16 algorithms end in an illegal instruction, which leaves the process's
context unusable, and so does its own search. So a child process first counts those that work.
"""

import contextlib
import itertools
import multiprocessing
from functools import cache, partial

import torch
from timing import device_seconds


def patient_seconds(function, repeats=5):
    """PyTorch's call takes up to a millisecond on the host, which must not count."""
    return device_seconds(function, repeats, head_start=4_000_000)


def product(compressed, b, transposed, algorithm):
    out_dtype = torch.int32 if b.dtype is torch.int8 else None
    result = torch._cslt_sparse_mm(compressed, b, None, None, out_dtype, transposed, algorithm)
    return result.T if transposed else result


def _count_working(dtype, transposed):
    w, b = torch.randint(-1, 2, (2, 4096, 4096), device="cuda").to(dtype)
    w[:, ::2] = 0
    exact, compressed, count = w.half() @ b.T.half(), torch._cslt_compress(w), 0
    with contextlib.suppress(RuntimeError):
        while torch.equal(product(compressed, b.T, transposed, count).half(), exact):
            count += 1
    return count


@cache
def algorithm_counts():
    """By the type, and by whether the result is transposed."""
    cases = [*itertools.product((torch.float16, torch.int8), (False, True))]
    with multiprocessing.get_context("spawn").Pool(len(cases), maxtasksperchild=1) as pool:
        return dict(zip(cases, pool.starmap(_count_working, cases, chunksize=1)))


def best_product(w, b):
    compressed = torch._cslt_compress(w)
    calls = [
        partial(product, compressed, b, transposed, algorithm)
        for transposed in (False, True)
        for algorithm in range(algorithm_counts()[w.dtype, transposed])
    ]
    for call in calls:
        call()
    finalists = sorted(calls, key=partial(patient_seconds, repeats=1))[:4]
    return min(finalists, key=patient_seconds)
