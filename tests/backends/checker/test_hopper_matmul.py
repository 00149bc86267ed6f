"""The real Hopper product is clean, and needs every one of its waits, fences, barriers and arrivals."""

import ast
import inspect
import re
import runpy
from functools import cache
from pathlib import Path
from types import FunctionType
from unittest import mock

import numpy as np
import pytest
from support import arranged, assert_margin_intact, poisoned, whole_numbers

import jointmatrix as jm
from jointmatrix.backends import checker
from jointmatrix.frontend.capture import Known
from jointmatrix.isa.targets import as_target
from jointmatrix.ops import hopper
from jointmatrix.ops.matmul import hopper as product
from jointmatrix.ops.matmul import split_k_cluster
from jointmatrix.ops.matmul.config import hopper_config
from jointmatrix.ops.matmul.problem import MemoryLayout, Problem
from jointmatrix.ops.matmul.tiles import Tail
from jointmatrix.runtime.kernel import Kernel

# The forms of the kernel, each with the module that it tries.
FORMS = {
    "alone": (hopper, {"cluster": 1}),
    "pair": (hopper, {"cluster": 2}),
    "serial": (hopper, {"cluster": 1, "overlap": False, "tile": (64, 128)}),
    "parts": (split_k_cluster, {"cluster": 1, "parts": 3}),
}


def is_synchronisation(node):
    is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    return is_call and re.search("wait|fence|barrier", node.func.id)


SITES = sorted(
    (module.__file__, node.lineno, node.func.id)
    for module in (hopper, split_k_cluster)
    for node in ast.walk(ast.parse(inspect.getsource(module)))
    if is_synchronisation(node)
)


def without(file, line, name, folder):
    """The kernel, less one call. A wait for a product gives back the accumulator that it was passed."""

    class Remove(ast.NodeTransformer):
        def visit_Call(self, node):
            if is_synchronisation(node) and (node.lineno, node.func.id) == (line, name):
                return node.args[0] if name == "wgmma_wait" else ast.Constant(None)
            return self.generic_visit(node)

    path = Path(folder, "mutant.py")
    path.write_text(ast.unparse(Remove().visit(ast.parse(Path(file).read_text()))))
    mutant = runpy.run_path(str(path))
    changed = {name: mutant[name] for name in ("main_loop", "tile_writer", "part_adder") if name in mutant}
    kernel = product.hopper_matmul
    return FunctionType(kernel.__code__, vars(product) | changed, argdefs=kernel.__defaults__)


def multiply(
    function, cluster, parts=1, tile=None, stages=3, k=200, overlap=True, slabs=1, dtype=np.float32, **changes
):
    """One cluster takes four ragged tiles, and laps the ring at a different step in each. With `parts`, each
    tile has a cluster."""
    tile = tile or ((128, 128) if parts == 1 else (64, 64))
    m, n = 2 * cluster * tile[0] - 20, 2 * tile[1] - 24
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, (m, k), np.float16), whole_numbers(rng, (k, n), np.float16)
    d = poisoned((m, n), dtype)
    problem, dense = Problem(1, m, n, k, jm.float16, jm.float16, jm.float32), MemoryLayout(True, True, True)
    config, _ = hopper_config(problem, as_target("sm_90"), cluster, dense, dense, dense, jm.float32)
    assert config.tma_store
    config = config._replace(
        pipeline=hopper.Pipeline(*tile, jm.float32, stages, cluster, overlap, slabs, parts=parts), **changes
    )
    stored = (a if config.a_k_major else a.T, b.T if config.b_k_major else b)
    tail = Tail(None, None, None, None, jm.float32, Known(False), Known(False), Known(()))
    with jm.emulate("sm_90", check=True):
        Kernel(function, config.pipeline.options)[cluster if parts == 1 else 4 * parts](
            *(arranged(x, "row-major") for x in stored), d, None, tail, Known(config)
        )
    np.testing.assert_array_equal(d, a.astype(np.float32) @ b.astype(np.float32))
    assert_margin_intact(d)


@cache
def compiled_sites(form):
    """Runs the intact kernel. Some calls are compiled only for one form."""
    module, options = FORMS[form]
    with mock.patch.object(checker, "load", wraps=checker.load) as load:
        multiply(product.hopper_matmul, **options)
    ops = load.call_args.args[0].body.walk()
    return {(module.__file__, op.location.line, op.name) for op in ops if op.location.file == module.__file__}


def test_the_intact_kernel_is_clean_and_reaches_every_call():
    assert set().union(*map(compiled_sites, FORMS)) >= set(SITES)
    kinds = {
        "cluster_barrier",
        "fence_shared",
        "mbarrier_arrive",
        "mbarrier_wait",
        "tma_store_wait",
        "wgmma_wait",
    }
    assert kinds <= {name for *_, name in SITES}


def test_rewriting_the_source_alone_does_no_harm(tmp_path):
    multiply(without(hopper.__file__, 0, "nothing", tmp_path), 1)
    multiply(without(split_k_cluster.__file__, 0, "nothing", tmp_path), 1, 3)


@pytest.mark.parametrize("site", SITES, ids=lambda site: f"{Path(site[0]).stem}-{site[1]}-{site[2]}")
def test_removing_one_call_is_reported(site, tmp_path):
    mutant = without(*site, tmp_path)
    for form in [form for form in FORMS if site in compiled_sites(form)][:2]:
        with pytest.raises(jm.KernelFault):
            multiply(mutant, **FORMS[form][1])


@pytest.mark.parametrize(
    ("cluster", "changes"),
    [
        (1, {"tile": (64, 64), "stages": 2, "a_k_major": False, "b_k_major": True}),
        (2, {"tile": (128, 64), "stages": 8, "k": 8}),
        (1, {"tile": (192, 64)}),
        (2, {"tile": (256, 64), "slabs": 2}),
        (1, {"tile": (128, 64), "parts": 2}),
        (1, {"tile": (64, 32), "parts": 8, "k": 1000, "tma_store": False, "b_k_major": True}),
        (1, {"tile": (64, 96), "b_k_major": True}),
        (2, {"overlap_epilogue": True, "dtype": np.float16}),
        (1, {"overlap_epilogue": True, "dtype": np.float16, "overlap": False, "k": 72}),
        (2, {"tile": (256, 64), "overlap": False, "slabs": 2}),
        (2, {"tile": (128, 64), "stages": 2, "tma_store": False, "b_k_major": True}),
    ],
)
def test_other_configurations_are_clean(cluster, changes):
    multiply(product.hopper_matmul, cluster, **changes)
