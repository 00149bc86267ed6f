"""What the passes make is clean, and needs every one of its waits, releases, fences and barriers."""

import inspect
from unittest import mock

import numpy as np
import pytest
from hunt import reading
from hunt.reading import T
from support import arranged, assert_same, poisoned, whole_numbers

import jointmatrix as jm
from jointmatrix.arrays.libraries import NUMPY
from jointmatrix.backends import checker
from jointmatrix.ir.rewriting import Rewriter

# `take_turn` and `pass_turn` are not among them: they order only the issue of products.
SYNCHRONISATION = {
    "barrier", "cluster_barrier", "cluster_wait", "fence_shared", "mbarrier_arrive", "mbarrier_wait",
    "tma_store_wait", "wgmma_wait",
}  # fmt: skip


def gemm(x, w, out, depth):
    for row, col in jm.tiles(out.shape, (64, 32)):
        acc = jm.fill(0, (64, 32), jm.float32)
        for k in range(0, depth, 16):
            a, b = jm.load(x, (row, k), (64, 16), use="a"), jm.load(w, (k, col), (16, 32), use="b")
            acc = jm.mad(a, b, acc)
        jm.store(out, (row, col), acc)


def attention(x, w, out, depth):
    """With differences from the peak in the place of a softmax, so that every sum is exact."""
    for (row,) in jm.tiles(out.shape[:1], (128,)):
        queries = jm.load(x, (row, 0), (128, 32), use="a")
        peak, acc = jm.fill(0, (128, 1), jm.float32), jm.fill(0, (128, 32), jm.float32)
        for k in range(0, depth, 16):
            keys = jm.load(w.T, (0, k), (32, 16), use="b")
            scores = jm.mad(queries, keys, jm.fill(0, (128, 16), jm.float32))
            peak = max(peak, jm.reduce(scores, "max", axis=1))
            weights = jm.convert(scores - peak, w.dtype, use="a")
            acc = jm.mad(weights, jm.load(w, (k, 0), (16, 32), use="b"), acc + peak)
        jm.store(out, (row, 0), acc)


def computed_b(x, w, out, depth):
    for row, col in jm.tiles(out.shape, (64, 32)):
        acc = jm.fill(0, (64, 32), jm.float32)
        for k in range(0, depth, 32):
            b = jm.load(w, (k, col), (32, 32))
            b = jm.convert(b - jm.reduce(b, "max", axis=1), use="b")
            acc = jm.mad(jm.load(x, (row, k), (64, 32), use="a"), b, acc)
        jm.store(out, (row, col), acc)


def column_sums(x, w, out, depth):
    for row, col in jm.tiles(out.shape, (64, 32)):
        a, b = jm.load(x, (row, 0), (64, 16), use="a"), jm.load(w, (0, col), (16, 32), use="b")
        acc = jm.mad(a, b, jm.fill(0, (64, 32), jm.float32))
        jm.store(out, (row, col), acc - jm.reduce(acc, "sum", axis=0))


def split_k(x, w, out, depth):
    for row, col in jm.tiles(out.shape, (64, 32)):
        total = jm.fill(0, (64, 32), jm.float32)
        for part in range(3):
            acc = jm.fill(0, (64, 32), jm.float32)
            for k in range(part * depth, (part + 1) * depth, 16):
                a, b = jm.load(x, (row, k), (64, 16), use="a"), jm.load(w, (k, col), (16, 32), use="b")
                acc = jm.mad(a, b, acc)
            total = 2 * acc + total
        jm.store(out, (row, col), total)


def row_minima(x, w, out, depth):
    """The warpgroups take turns, and a row that is loaded after the product shares its slot."""
    for (row,) in jm.tiles(out.shape[:1], (128,)):
        queries, least = jm.load(x, (row, 0), (128, 16), use="a"), jm.fill(0, (128, 1), jm.float32)
        for k in range(0, depth, 16):
            scores = jm.mad(queries, jm.load(w, (0, k), (16, 16), use="b"), jm.fill(0, (128, 16), jm.float32))
            least = min(least, jm.reduce(scores - jm.load(w, (1, k), (1, 16)), "min", axis=1))
        jm.store(out, (row, 0), least)


# Each with its grid, its arrays' shapes and some depths. Every work-group but those of `split_k` takes three
# tiles. The depths make loops lap their rings, end on either slot, and have no turn.
KERNELS = {
    gemm: (jm.persistent, [(128, 64), (64, 192), (128, 192)], [48, 64, 0]),
    split_k: (jm.persistent, [(64, 144), (144, 64), (64, 64)], [48, 0]),
    attention: (1, [(384, 32), (64, 32), (384, 32)], [48, 64]),
    computed_b: (1, [(192, 96), (96, 32), (192, 32)], [96, 64, 0]),
    column_sums: (1, [(192, 16), (16, 32), (192, 32)], [0]),
    row_minima: (1, [(384, 16), (16, 64), (384, 1)], [48, 0]),
}


class Without(Rewriter):
    """A wait for a product gives back the matrix that it was passed."""

    def __init__(self, program, removed):
        super().__init__(program)
        self.removed = removed

    def visit(self, op):
        return [self[x] for x in op.operands[: len(op.results)]] if op is self.removed else self.copy(op)


def plain_reading(function, x, w, out, depth):
    run, source = reading.Run(), inspect.getsource(function).replace(function.__name__, "kernel")
    arrays = [run.array(x, T.float16), run.array(w, T.float16), run.array(out, T.float32)]
    run.launch(source, (1, 1, 1), 1, [*arrays, depth])
    return arrays[-1].data


@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
@pytest.mark.parametrize("function", KERNELS)
def test_removing_any_one_is_reported(rng, function, target):
    grid, shapes, depths = KERNELS[function]
    x, w = (arranged(whole_numbers(rng, shape, np.float16, 2), "row-major") for shape in shapes[:2])
    kernel = jm.kernel(scope="work_group", stages=2)(function)
    with jm.emulate(target, check=True), mock.patch.object(checker, "load", wraps=checker.load) as load:
        for depth in depths:
            kernel[grid](x, w, out := poisoned(shapes[2], np.float32), depth)
            assert_same(out, plain_reading(function, x, w, poisoned(shapes[2], np.float32), depth))
    (program,), arrays = load.call_args.args, (x, w, out)
    assert program.options.cluster == {(gemm, "sm_90"): 2, (split_k, "sm_90"): 3}.get((function, target), 1)
    takes_turns = any(op.name == "take_turn" for op in program.body.walk())
    assert takes_turns == (function in (attention, row_minima) and target == "sm_90")

    def is_reported(site):
        mutant = checker.load(Without(program, site).rewrite())
        groups = (mutant.resident() if grid is jm.persistent else grid, 1, 1)
        groups = (program.options.cluster, 1, 2) if function is split_k else groups
        launch = mutant.bind(groups, [NUMPY.view(array).geometry for array in arrays])
        try:
            for depth in depths:
                launch([*(array.ctypes.data for array in arrays), depth], 0)
        except jm.KernelFault:
            return True
        return False

    sites = [op for op in program.body.walk() if op.name in SYNCHRONISATION]
    if function is split_k and target == "sm_90":  # after a work-group's only tile, no buffer is used again
        sites = [op for op in sites if op.attrs.get("expect_bytes") != 0 and op.name != "tma_store_wait"]
    assert sites
    assert [(i, op.name, op.location.line) for i, op in enumerate(sites) if not is_reported(op)] == []
