"""Records what an H100 returns for 8-bit floats: PYTHONPATH=tests python tools/record_float8.py FILE"""

import sys

import numpy as np
from floats import hard_operands
from support import random_pattern

import jointmatrix as jm


def tile_product(a, b, c, d, row: jm.Const):
    tile = jm.group_id(0)
    x, y = jm.load(a[tile], (0, 0), (row.m, row.k), "a"), jm.load(b[tile], (0, 0), (row.k, row.n), "b")
    jm.store(d[tile], (0, 0), jm.mad(x, y, jm.load(c[tile], (0, 0), (row.m, row.n)), instruction=row))


def record(rng, row):
    a, b, c = hard_operands(rng, [(16, row.k), (row.n, row.k), (16, row.n)], (row.a, row.b, row.c))
    keep = random_pattern(rng, a.shape, row.a) | (not row.sparse)
    a, b = np.where(keep, a, a.dtype.type(0)), b.swapaxes(1, 2)
    placed = [
        jm.to_device(x, "cuda")
        for x in (jm.compress(a, keep=keep) if row.sparse else a, b, c, np.zeros_like(c))
    ]
    kernel = jm.kernel(tile_product, scope="work_group" if row.m == 64 else "sub_group")
    kernel[len(c)](*placed, row)
    arrays = {"a": a, "b": b, "c": c, "d": jm.to_device(placed[3], "cpu"), "keep": keep}
    return {f"{row.name}/{name}": x.view(f"u{x.itemsize}") for name, x in arrays.items()}


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    cases = [record(rng, row) for row in jm.instructions("sm_90") if row.a.is_float8 and row.n == 8]
    np.savez_compressed(sys.argv[1], **{key: x for case in cases for key, x in case.items()})
