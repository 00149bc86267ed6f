"""`exp`, `log`, `tanh` and `erf`: their accuracy, their special values, and one set of bits everywhere."""

import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
from support import assert_same, poisoned, random_bits

import jointmatrix as jm

NAMES = ("exp", "log", "tanh", "erf")
FUNCTIONS = tuple(getattr(jm, name) for name in NAMES)
MOST_ULPS = {"exp": 1.0, "log": 1.25, "tanh": 1.5, "erf": 1.5}

SQRT_PI = Decimal("1.772453850905516027298167483341145182797549456122387128213807789852911")


@jm.kernel
def evaluate(x, out):
    for lane in jm.parallel(64):
        i = 64 * jm.group_id(0) + lane
        if i < x.shape[0]:
            for f, function in enumerate(FUNCTIONS):
                out[f, i] = function(x[i])


def results(x, run=lambda kernel, grid, *args: kernel[grid](*args)):
    out = poisoned((len(NAMES), len(x)), x.dtype)
    run(evaluate, jm.cdiv(len(x), 64), x, out)
    return dict(zip(NAMES, out))


def samples(rng, dtype, count):
    """Dense where the polynomials meet, at the ends of exp's range, and over all exponents."""
    info = np.finfo(dtype)
    top, bottom = math.log(info.max), math.log(info.smallest_subnormal)
    ranges = (-1.5, 1.5), (-7, 7), (-25, 25), (bottom - 2, bottom + 40), (top - 2, top + 1)
    parts = [rng.uniform(*limits, count).astype(dtype) for limits in ranges]
    x = np.concatenate([*parts, random_bits(rng, count, dtype), (rng.random(20) * info.tiny).astype(dtype)])
    return x[np.isfinite(x)]


def true_erf(x):
    if abs(x) > 7:
        return Decimal(1).copy_sign(x)
    term = total = x
    for n in range(1, 300):
        term *= 2 * x * x / (2 * n + 1)
        total += term
        if abs(term) <= abs(total).scaleb(-30):
            break
    return 2 / SQRT_PI * (-x * x).exp() * total


def true_exp(x):
    return min(max(x, Decimal(-1000)), Decimal(1000)).exp()


def true_tanh(x):
    return x if abs(x) < 1e-15 else 1 - 2 / (true_exp(2 * x) + 1)


TRUE = {"exp": true_exp, "log": Decimal.ln, "tanh": true_tanh, "erf": true_erf}


@pytest.mark.parametrize("name", NAMES)
def test_float32_accuracy(rng, name):
    x = samples(rng, np.float32, 40_000)
    x = np.abs(x[x != 0]) if name == "log" else x
    result = results(x)[name]
    with np.errstate(over="ignore"):
        true = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(x.astype(np.float64))
        rounded = true.astype(np.float32)
    finite = np.isfinite(rounded)
    assert_same(result[~finite], rounded[~finite], "results that overflow", (x[~finite],))
    ulps = np.abs(result[finite] - true[finite]) / np.spacing(np.abs(rounded[finite]))
    assert ulps.max() <= MOST_ULPS[name], f"at {x[finite][ulps.argmax()]!r}"


@pytest.mark.parametrize("name", NAMES)
def test_float64_accuracy(rng, name):
    x = samples(rng, np.float64, 500)
    x = np.abs(x) if name == "log" else x
    with localcontext(prec=45):
        for argument, result in zip(x.tolist(), results(x)[name].tolist()):
            true = TRUE[name](Decimal(argument))
            if math.isinf(float(true)):
                assert result == math.inf, argument
            else:
                assert abs(Decimal(result) - true) / Decimal(math.ulp(true)) <= MOST_ULPS[name], argument


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values(backend, dtype):
    inf, nan, largest = np.inf, np.nan, np.finfo(dtype).max
    x = np.array([0.0, -0.0, inf, -inf, nan, -nan, -largest], dtype)
    found = results(x, backend.run)
    assert_same(found["exp"], [1, 1, inf, 0, nan, nan, 0], "exp", (x,))
    assert_same(found["log"], [-inf, -inf, inf, nan, nan, nan, nan], "log", (x,))
    assert_same(found["tanh"], [0.0, -0.0, 1, -1, nan, nan, -1], "tanh", (x,))
    assert_same(found["erf"], [0.0, -0.0, 1, -1, nan, nan, -1], "erf", (x,))
    assert_same(results(np.ones(1, dtype), backend.run)["log"], 0.0, "log(1)")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_back_end_gives_the_same_bits(backend, rng, dtype):
    x = samples(rng, dtype, 40 if backend.name == "checker" else 20_000)
    expected = results(x)
    for name, result in results(x, backend.run).items():
        assert_same(result, expected[name], name, (x,))


@pytest.mark.parametrize("dtype", [jm.float16, jm.bfloat16, jm.float32], ids=str)
def test_matrices_and_narrow_floats_use_the_float32_functions(backend, rng, dtype):
    @jm.kernel
    def on_a_matrix(x, out):
        for f, function in enumerate(FUNCTIONS):
            jm.store(out[f], (0, 0), function(jm.load(x, (0, 0), (8, 8))))

    x, out = rng.uniform(-1, 4, (8, 8)).astype(dtype.numpy), poisoned((4, 8, 8), np.float32)
    backend.run(on_a_matrix, 1, x, out)
    for result, (name, expected) in zip(out, results(x.astype(np.float32).ravel()).items()):
        assert_same(result, expected.astype(dtype.numpy).reshape(8, 8), name, (x,))
