"""Users' kernels beside the ops and other libraries: python benchmarks/work_group_cpu.py [--threads COUNT]"""

import argparse
import os

import numpy as np
import torch
from cpu import numpy_peer, warm_seconds
from ml_dtypes import bfloat16
from threadpoolctl import threadpool_limits
from timing import compare, report

import jointmatrix as jm


@jm.kernel(scope="work_group")
def product(a, b, out, tile: jm.Const):
    m, n, step = tile
    for row, col in jm.tiles(out.shape, (m, n)):
        acc = jm.fill(0, (m, n), jm.int32 if out.dtype == jm.int32 else jm.float32)
        for k in range(0, a.shape[1], step):
            x = jm.load(a, (row, k), (m, step), use="a")
            y = jm.load(b, (k, col), (step, n), use="b")
            acc = jm.mad(x, y, acc)
        jm.store(out, (row, col), acc)


@jm.kernel(scope="work_group")
def attention(q, k, v, out, causal: jm.Const):
    """The length is a multiple of 128, and so is the width."""
    for head, row in jm.tiles(q.shape[:2], (128,)):
        queries = jm.load(q[head], (row, 0), (128, 128), use="a")
        acc = jm.fill(0, (128, 128), jm.float32)
        top, total = jm.fill(-np.inf, (128, 1), jm.float32), jm.fill(0, (128, 1), jm.float32)
        for col in range(0, row + 128 if causal else k.shape[1], 128):
            keys = jm.load(k[head].T, (0, col), (128, 128), use="b")
            scores = jm.mad(queries, keys, jm.fill(0, (128, 128), jm.float32)) * (1.442695 / 128**0.5)
            if causal and col == row:
                scores = jm.apply(lambda x, i, j: x if j <= i else -np.inf, scores, coords=True)
            new_top = max(top, jm.reduce(scores, "max", 1))
            weights, decay = jm.exp2(scores - new_top), jm.exp2(top - new_top)
            top, total = new_top, total * decay + jm.reduce(weights, "sum", 1)
            values = jm.load(v[head], (col, 0), (128, 128), use="b")
            acc = jm.mad(jm.convert(weights, v.dtype, use="a"), values, acc * decay)
        jm.store(out[head], (row, 0), acc / total)


def check(found, exact, tolerance):
    error = np.linalg.norm(found.astype(np.float64) - exact) / np.linalg.norm(exact)
    if not error <= tolerance:
        raise SystemExit(f"a result is wrong: its relative error is {error}")


def draw(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    if dtype is np.int8:
        return rng.integers(-128, 128, shape, dtype)
    return rng.standard_normal(shape, np.float32).astype(dtype)


def time_product(side, dtype, order, tile=(128, 256, 64)):
    """`order` is that of B."""
    a, b = draw((side, side), dtype, 0), draw((side, side), dtype, 1)
    b, out = b if order == "C" else b.T, np.empty((side, side), np.int32 if dtype is np.int8 else dtype)

    def ours():
        product[jm.persistent](a, b, out, tile)

    ours()
    exact = a[::67].astype(np.float64) @ b.astype(np.float64)
    check(out[::67], exact, {np.float32: 1e-5, bfloat16: 5e-3, np.int8: 0}[dtype])
    name, theirs = numpy_peer(a, b) if dtype is np.float32 else ("jm.matmul", lambda: jm.matmul(a, b))
    work = f"{a.dtype} {side}³ {tile}" + ", B transposed" * (order == "F")
    report(work, name, 2 * side**3, compare(ours, theirs, warm_seconds, rounds=5), ("GOP/s", 1e9))


def time_attention(heads, length, dtype, causal):
    q, k, v, out = arrays = [draw((heads, length, 128), dtype, seed) for seed in range(4)]
    kind = torch.float32 if dtype is np.float32 else torch.bfloat16
    tensors = [torch.from_numpy(x[None].astype(np.float32)).to(kind) for x in arrays[:3]]

    def ours():
        attention[jm.persistent](q, k, v, out, causal)

    def theirs():
        return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal)

    ours()
    check(out, theirs()[0].double().numpy(), 1e-5 if dtype is np.float32 else 1e-2)
    work = f"attention, {q.dtype}, {heads} x {length}" + ", causal" * causal
    operations = 4 * heads * length**2 * 128 // (1 + causal)
    report(work, "PyTorch", operations, compare(ours, theirs, warm_seconds, rounds=3), ("GOP/s", 1e9))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    threads = parser.parse_args().threads
    os.environ["JOINTMATRIX_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    side = 4096 if threads >= 8 else 2048
    with threadpool_limits(threads):
        for dtype in np.float32, bfloat16, np.int8:
            for order in "FC":
                time_product(side, dtype, order)
        time_product(side // 2, bfloat16, "F")
        time_product(side, bfloat16, "F", (64, 64, 32))
        # Without AMX, PyTorch is very slow on bfloat16.
        for dtype in [np.float32, bfloat16][: 1 + torch.cpu._is_amx_tile_supported()]:
            for causal in False, True:
                time_attention(2 * threads, 2048, dtype, causal)


if __name__ == "__main__":
    main()
