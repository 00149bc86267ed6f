"""Emulated `jm.matmul` on one thread, beside MMA-Sim: python benchmarks/emulation.py"""

import os
import tracemalloc

import numpy as np
import torch
from mmasim.arithmetic import fdpa, ftz_mul_add
from timing import compare, report, wall_seconds

import jointmatrix as jm

SIDE = 1024
PEER_SIDE = 64  # MMA-Sim holds every product of a call at once, so it is given one corner of the result

MODELS = {
    "sm_80": fdpa.MMA_T_FDPA(24, "RZ-FP32", 8, -132, "f16", "f16"),
    "sm_90": fdpa.MMA_T_FDPA(25, "RZ-FP32", 16, -133, "f16", "f16"),
    "gfx90a": ftz_mul_add.MMA_FTZ_MUL_ADD(4),
    "gfx942": fdpa.MMA_TR_FDPA(24, 31, "RNE-FP32", 8),
}


def product(target, a, b):
    def ours():
        with jm.emulate(target):
            return jm.matmul(a, b, out_dtype=jm.float32)

    def peer():
        x, y = torch.from_numpy(a[:PEER_SIDE]), torch.from_numpy(b[:, :PEER_SIDE])
        return MODELS[target](x, y, torch.zeros(PEER_SIDE, PEER_SIDE)).numpy()

    tracemalloc.start()
    corner = ours()[:PEER_SIDE, :PEER_SIDE]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if corner.tobytes() != peer().tobytes():
        raise SystemExit(f"{target}: the emulator and MMA-Sim differ")
    mine, theirs, ratio = compare(ours, peer, wall_seconds, rounds=3)
    share = (PEER_SIDE / SIDE) ** 2
    work = f"{target} float16 {SIDE}³, peak {peak / 2**20:.0f} MiB"
    report(work, "MMA-Sim", SIDE**3, (mine, theirs / share, ratio / share), ("M products/s", 1e6))


def main():
    os.environ["JOINTMATRIX_THREADS"] = "1"
    torch.set_num_threads(1)
    a, b = np.random.default_rng(0).standard_normal((2, SIDE, SIDE)).astype(np.float16)
    for target in MODELS:
        product(target, a, b)


if __name__ == "__main__":
    main()
