"""The CPU product's tiles cover the result, fit the workspace, and never change a bit."""

import numpy as np
import pytest
from support import arranged, assert_margin_intact, assert_same, poisoned

import jointmatrix as jm
from jointmatrix.backends.cpu import entry, isa, passes
from jointmatrix.backends.cpu.executable import WORKSPACE_BYTES
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.plan import PLANS


@pytest.fixture
def use_threads(monkeypatch):
    def use(count):
        monkeypatch.setenv("JOINTMATRIX_THREADS", str(count))
        PLANS.clear()

    yield use
    PLANS.clear()


@pytest.mark.parametrize("shape", [(301, 263, 270), (1, 1100, 300), (1100, 3, 300)])
def test_threads_and_strides_change_no_bit(use_threads, rng, shape):
    m, n, k = shape
    a, b, c = (rng.standard_normal(size, np.float32) for size in [(m, k), (k, n), (m, n)])
    with jm.emulate("cpu", check=True):
        expected = jm.matmul(a[:70], b[:, :70], c[:70, :70], beta=0.5)
    results = []
    for threads, layout in (1, "row-major"), (2, "column-major"), (3, "strided"):
        use_threads(threads)
        results.append(poisoned((m, n), np.float32, layout))
        jm.matmul(arranged(a, layout), arranged(b, layout), c, beta=0.5, out=results[-1])
        assert_margin_intact(results[-1])
        assert_same(results[-1], results[0])
    assert_same(results[0][:70, :70], expected)
    np.testing.assert_allclose(results[0], a @ b + 0.5 * c, atol=1e-3)


@pytest.mark.parametrize("threads", [1, 4, 16, 48])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8])
def test_every_thread_fits_in_the_workspace(monkeypatch, use_threads, dtype, threads):
    class Measured(Exception):
        pass

    def measure(device, program, facts):
        raise Measured(
            max(
                entry.build(passes.prepare(program, x, threads), x).scratch_bytes
                for x in (isa.AVX2, isa.AVX512_VNNI)
            )
        )

    use_threads(threads)
    monkeypatch.setattr(Device, "load", measure)
    x = np.zeros((100, 100), dtype)
    for c in None, x:
        with pytest.raises(Measured) as measured:
            jm.matmul(x, x, c, epilogue=lambda value: value + value)
        assert threads * measured.value.args[0] <= WORKSPACE_BYTES
