"""`where`, `log2`, `rsqrt`, `sin`, `cos`, `floor`, `ceil`, `random` and `argmax`."""

import math

import numpy as np
import pytest
from support import BACKENDS, assert_same, card_target, poisoned, ptxas, random_bits

import jointmatrix as jm
from jointmatrix.language.philox import philox

NAMES = ("log2", "rsqrt", "sin", "cos", "floor", "ceil")
FUNCTIONS = tuple(getattr(jm, name) for name in NAMES)
MOST_ULPS = {"log2": 1.25, "rsqrt": 1.5, "sin": 2, "cos": 2, "floor": 0, "ceil": 0}
SCOPES = ("sub_group", "work_group")

# The numbers that are nearest to a multiple of pi / 2.
HARDEST = {np.float32: 16367173 * 2.0**72, np.float64: 6381956970095103 * 2.0**797}


@jm.kernel
def evaluate(x, out):
    for lane in jm.parallel(64):
        i = 64 * jm.group_id(0) + lane
        if i < x.shape[0]:
            for f, function in enumerate(FUNCTIONS):
                out[f, i] = function(x[i])


def results(x, backend=BACKENDS["cpu"]):
    out = poisoned((len(NAMES), len(x)), x.dtype)
    backend.run(evaluate, jm.cdiv(len(x), 64), x, out)
    return dict(zip(NAMES, out))


def samples(rng, dtype, count):
    """Of every size, on both sides of the change of reduction, and next to multiples of pi / 2."""
    inf, info = np.inf, np.finfo(dtype)
    edges = [
        0,
        inf,
        np.nan,
        0.3,
        0.5,
        0.7,
        1.5,
        2**17,
        2**30,
        info.max,
        info.smallest_subnormal,
        HARDEST[dtype],
    ]
    parts = (
        edges,
        np.negative(edges),
        rng.uniform(-7, 7, count),
        2 ** rng.uniform(0, 54, count),
        np.rint(2 ** rng.uniform(0, 32, count)) * (np.pi / 2),
        random_bits(rng, count, dtype),
    )
    return np.concatenate([np.asarray(part, dtype) for part in parts])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_accuracy_and_special_values(rng, dtype):
    if dtype is np.float64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("needs a long double that is wider than float64")
    x = samples(rng, dtype, 20_000)
    for name, result in results(x).items():
        with np.errstate(all="ignore"):
            wide = x.astype(np.longdouble)
            true = 1 / np.sqrt(wide) if name == "rsqrt" else getattr(np, name)(wide)
        exact = ~np.isfinite(true) | (true == 0) | (MOST_ULPS[name] == 0)
        assert_same(result[exact], true[exact], name, (x[exact],))
        ulps = np.abs(result[~exact] - true[~exact]) / np.spacing(np.abs(true[~exact].astype(dtype)))
        assert (ulps <= MOST_ULPS[name]).all(), f"{name} at {x[~exact][ulps.argmax()]!r}"


@pytest.mark.parametrize(("dtype", "powers"), [(np.float32, (-149, 128)), (np.float64, (-1074, 1024))])
def test_log2_of_a_power_of_two_is_exact(dtype, powers):
    assert_same(results(np.ldexp(dtype(1), np.arange(*powers)))["log2"], np.arange(*powers))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_back_end_gives_the_same_bits(backend, rng, dtype):
    x = samples(rng, dtype, 10 if backend.name == "checker" else 5000)
    expected = results(x)
    for name, result in results(x, backend).items():
        assert_same(result, expected[name], name, (x,))


def test_a_large_angle_takes_a_branch_of_its_own():
    @jm.kernel
    def sine(x):
        x[0] = jm.sin(x[0])

    assert " if(" in sine.compile(np.ones(1, np.float32), target="sm_90").ir.replace(" (", "(")


@pytest.mark.thorough
def test_the_sine_of_a_whole_accumulator_spills_nothing():
    @jm.kernel(scope="work_group")
    def kernel(x, out):
        a, b = jm.load(x, (0, 0), (128, 64), use="a"), jm.load(x, (0, 0), (64, 128), use="b")
        jm.store(out, (0, 0), jm.sin(jm.mad(a, b, jm.fill(0, (128, 128), jm.float32))))

    x = np.ones((128, 128), np.float16)
    assert " 0 bytes spill stores" in ptxas(kernel.compile(x, x.astype(np.float32), target="sm_90").asm)


def test_the_math_module_has_pythons_types():
    @jm.kernel
    def kernel(x, table, out):
        out[0], out[1] = table[math.floor(x)], table[math.ceil(x)]
        out[2], out[3], out[4] = math.sin(x), math.cos(x), math.log2(x)
        out[5] = jm.floor(2**60 + table.shape[0]) - jm.ceil(2**60)

    out = np.zeros(6)
    kernel[1](2.5, 10 * np.arange(5), out)
    assert out == pytest.approx([20, 30, math.sin(2.5), math.cos(2.5), math.log2(2.5), 5], rel=1e-15)


def test_other_functions_of_math_take_the_index_of_a_loop_that_can_be_unrolled():
    @jm.kernel
    def kernel(out):
        for i in range(3):
            out[i] = math.tan(i)

    kernel[1](out := np.ones(3))
    assert out.tolist() == [math.tan(i) for i in range(3)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: math.tan(x), "math.tan works only on constants in a kernel.*cos, erf"),
        (lambda x: jm.random(1, x), "the counter of random must be an integer, not a scalar of float32"),
        (lambda x: jm.random(0.5, 1), "the seed of random must be an integer, not 0.5"),
        (lambda x: jm.where("yes", x, x), "a number is needed here, not 'yes'"),
        (lambda x: jm.floor((x, x)), "a number is needed here"),
    ],
)
def test_bad_arguments(function, message):
    @jm.kernel
    def kernel(x):
        x[0] = function(x[0])

    with pytest.raises(jm.CompileError, match=message):
        kernel[1](np.ones(1, np.float32))


def test_where_promotes_and_broadcasts(rng):
    @jm.kernel
    def kernel(x, n, out, types):
        h = jm.load(x, (0, 0), (8, 8), use="a")
        small, rows = jm.convert(h, jm.int8), jm.load(x, (0, 0), (8, 1)) > 0
        chosen = (
            jm.where(rows, h, -math.inf),
            jm.where(h > 0, small, 0),
            jm.where(h, small, n),
            jm.where(h > 0, 1.5, small),
            jm.where(n < 0, h, -h),
            jm.where(True, small, h),
        )
        for i, (m, dtype) in enumerate(zip(chosen, types)):
            jm.store(out[i], (0, 0), m if m.dtype is dtype else jm.fill(99, (8, 8), dtype))
        out[6, 0, 0] = jm.where(n > 0, n, 0.5)

    x, out = rng.integers(-2, 3, (8, 8)).astype(np.float16), np.zeros((7, 8, 8))
    kernel[1](x, 1030, out, (jm.float16, jm.int8, jm.int64, jm.float32, jm.float16, jm.float16))
    expected = [np.where(x[:, :1] > 0, x, -np.inf), np.maximum(x, 0), np.where(x, x, 1030)]
    assert (out[:6] == [*expected, np.where(x > 0, 1.5, x), -x, x]).all()
    assert out[6, 0, 0] == 1030


# Random123's known answers for philox4x32 with 10 rounds: the counter, the key and the result.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@jm.kernel
def block(counter, key, out):
    for i, word in enumerate(philox([counter[j] for j in range(4)], (key[0], key[1]))):
        out[i] = word


def four_words(counter, key):
    block[1](np.array(counter, np.uint32), np.array(key, np.uint32), out := np.zeros(4, np.uint32))
    return tuple(out.tolist())


def first_word(seed, counter):
    return four_words((*divmod(counter % 2**64, 2**32)[::-1], 0, 0), divmod(seed % 2**64, 2**32)[::-1])[0]


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_philox_gives_the_published_values(counter, key, answer):
    assert four_words(counter, key) == answer


@pytest.mark.parametrize("seed", [0, -3, 0x299F31D0A4093822, 2**64 - 2])
def test_random_is_the_first_word(seed):
    @jm.kernel
    def kernel(seed, counters, out):
        jm.store(out, (0, 0), jm.random(seed, jm.load(counters, (0, 0), (1, 8))))
        out[0, 8], out[0, 9] = jm.random(seed, jm.int8(-1)), jm.random(0, 0)

    counters, out = [0, 1, 2, -1, 2**32, 2**40 + 7, -(2**63), 2**63 - 1], np.zeros((1, 10), np.int64)
    kernel[1](seed, np.array([counters]), out)
    assert out[0].tolist() == [first_word(seed, x) for x in (*counters, -1)] + [0x6627E8D5]


def places(x, rows, cols, shape: jm.Const):
    m = jm.load(x, (0, 0), shape)
    for i, op in enumerate(("argmax", "argmin")):
        jm.store(rows, (0, i), jm.reduce(m, op, -1))
        jm.store(cols, (i, 0), jm.reduce(m, op, 0))


@pytest.mark.parametrize(
    ("scope", "shape", "dtype"),
    [
        ("sub_group", (16, 24), np.float16),
        ("work_group", (72, 40), np.float32),
        pytest.param("sub_group", (8, 1), np.bool_, marks=pytest.mark.thorough),
        pytest.param("work_group", (24, 136), np.int64, marks=pytest.mark.thorough),
    ],
)
def test_argmax_takes_the_first_best_or_the_first_nan(backend, rng, scope, shape, dtype):
    x = rng.integers(-9, 9, shape).astype(dtype)
    if x.dtype.kind == "f":
        x[1], x[2], x[3], x[3, 5:] = np.inf, -np.inf, -0.0, 0.0
        x[4, 7] = x[4, 19] = x[9, 7] = np.nan
    rows, cols = poisoned((shape[0], 2), np.int32), poisoned((2, shape[1]), np.int32)
    backend.run(jm.kernel(scope=scope)(places), 1, x, rows, cols, shape)
    assert_same(rows.T, [x.argmax(1), x.argmin(1)])
    assert_same(cols, [x.argmax(0), x.argmin(0)])


def on_a_matrix(x, seed, out, words):
    m = jm.load(x, (0, 0), (16, 8))
    for f, function in enumerate(FUNCTIONS):
        jm.store(out[f], (0, 0), jm.where(m == m, function(m), 7))
    jm.store(words, (0, 0), jm.random(seed, jm.apply(lambda _, i, j: 2**31 * i + j, m, coords=True)))


@pytest.mark.parametrize(
    ("scope", "dtype"),
    [("work_group", jm.bfloat16), ("sub_group", jm.float32)],
    ids=str,
)
@pytest.mark.thorough(but="checker-work_group")
def test_matrices_get_what_scalars_do(backend, rng, scope, dtype):
    with np.errstate(all="ignore"):
        x = samples(rng, np.float32, 26).astype(dtype.numpy).reshape(16, 8)
        is_number = x == x
    out, words = poisoned((len(NAMES), 16, 8), np.float32), poisoned((16, 8), np.uint32)
    backend.run(jm.kernel(scope=scope)(on_a_matrix), 1, x, 2**40 + 5, out, words)
    for result, (name, expected) in zip(out, results(x.astype(np.float32).ravel()).items()):
        with np.errstate(all="ignore"):
            expected = expected.astype(dtype.numpy).astype(np.float32).reshape(16, 8)
        assert_same(result, np.where(is_number, expected, 7), name, (x,))
    assert words.tolist() == [[first_word(2**40 + 5, 2**31 * i + j) for j in range(8)] for i in range(16)]


@pytest.mark.gpu
@pytest.mark.parametrize("scope", SCOPES)
def test_the_card_equals_its_emulation(rng, scope):
    x, kernel = samples(rng, np.float32, 26).reshape(16, 8), jm.kernel(scope=scope)(on_a_matrix)
    real, emulated = ([poisoned((len(NAMES), 16, 8), np.float32), poisoned((16, 8), np.uint32)] for _ in "ab")
    BACKENDS["gpu"].run(kernel, 1, x, -1, *real)
    with jm.emulate(card_target()):
        kernel[1](x, -1, *emulated)
    for result, expected in zip(real, emulated):
        assert_same(result, expected)
