"""Records what a card's `wgmma.sp` returns: PYTHONPATH=tests python tools/record_sparse_wgmma.py FILE"""

import sys
from unittest import mock

import numpy as np
from floats import hard_operands
from support import random_pattern

import jointmatrix as jm
from jointmatrix.ops.common import hopper_tiles
from jointmatrix.runtime.plan import Recorder

M, N = 64, 16


def record(rng, dtype):
    """Two instructions along K, so that the second adds to what the first returned."""
    k = 1024 // dtype.bits
    a, b, _ = hard_operands(rng, [(M, k), (N, k), (M, N)], (dtype, dtype, jm.float32))
    keep = random_pattern(rng, a.shape, dtype)
    a, b = np.where(keep, a, a.dtype.type(0)), b.swapaxes(1, 2)
    operands = (jm.to_device(x, "cuda") for x in (jm.compress(a, dtype, keep), b.copy(order="K")))
    with (
        mock.patch.object(hopper_tiles, "_MIN_WORK", 0),
        mock.patch.object(Recorder, "launch", autospec=True, side_effect=Recorder.launch) as launch,
    ):
        d = jm.to_device(jm.matmul(*operands, out_dtype=jm.float32), "cpu")
    _, kernel, _, *arguments = launch.call_args.args
    if "wgmma.mma_async.sp" not in kernel.compile(*arguments, target="sm_90").asm:
        raise SystemExit("the product did not run on wgmma.sp")
    arrays = {"a": a, "b": b, "d": d}
    return {f"{dtype}/{name}": x.view(f"u{x.itemsize}") for name, x in arrays.items()} | {
        f"{dtype}/keep": keep
    }


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    cases = [record(rng, dtype) for dtype in (jm.float16, jm.bfloat16, jm.tf32)]
    np.savez_compressed(sys.argv[1], **{key: x for case in cases for key, x in case.items()})
