"""Fit the polynomials of `language/elementary.py` and `trigonometry.py`, and print them as they stand.

Run it with `python tools/fit_elementary.py`; it needs mpmath. Each fit is close to minimax: least squares,
with the weights moved towards the worst points (Lawson's iteration). The coefficients are then rounded one
at a time, lowest first, so that the others can make up for each rounding.
"""

import textwrap

import numpy as np
from mpmath import mp, mpf

mp.dps = 100  # the normal equations square the condition number
POINTS = 160
ROUNDS = 40
QUARTER = mp.pi / 4 * 1.01  # the nearest multiple of pi / 2 is found with a rounded factor


def least_squares(xs, ys, weights, powers):
    moments = [mp.fdot(weights, [x**k for x in xs]) for k in range(2 * powers[-1] + 1)]
    gram = mp.matrix([[moments[i + j] for j in powers] for i in powers])
    right = mp.matrix([mp.fdot(weights, [y * x**i for x, y in zip(xs, ys)]) for i in powers])
    return list(mp.lu_solve(gram, right))


def fit(name, dtype, count, interval, function, sensitivity):
    """`sensitivity(x)` is the relative error of the final result for each unit of error in the polynomial."""
    low, high = map(mpf, interval)
    xs = [low + (high - low) * mp.sinpi(mpf(2 * i + 1) / (4 * POINTS)) ** 2 for i in range(POINTS)]
    ys, scales = [function(x) for x in xs], [abs(sensitivity(x)) for x in xs]

    def errors(coefficients):
        return [scale * abs(mp.polyval(coefficients[::-1], x) - y) for x, y, scale in zip(xs, ys, scales)]

    weights = [scale**2 for scale in scales]
    for _ in range(ROUNDS):
        found = errors(least_squares(xs, ys, weights, range(count)))
        worst = max(found)
        weights = [weight * error / worst for weight, error in zip(weights, found)]

    rounded, rest = [], ys
    for power in range(count):
        rounded.append(dtype(float(least_squares(xs, rest, weights, range(power, count))[0])))
        rest = [y - float(rounded[-1]) * x**power for x, y in zip(xs, rest)]

    error = max(errors([float(c) for c in rounded])) * 2 ** (np.finfo(dtype).nmant + 1)
    text = ", ".join(str(c) for c in reversed(rounded))
    print(f"# The fit's own error is at most {float(error):.2f} ulp.")
    print(f"{name} = (\n{textwrap.indent(textwrap.fill(text + ',', 106), '    ')}\n)  # fmt: skip")


def exp(name, dtype, count):
    reach = mp.ln2 / 2 * 1.001
    fit(name, dtype, count, (-reach, reach), lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.exp(r))


def exp2(name, dtype, count):
    fit(name, dtype, count, (-0.5, 0.5), lambda r: mp.powm1(2, r) / r, lambda r: r / 2**r)


def log32(name, count):
    interval = (mp.sqrt(0.5) - 1, mp.sqrt(2) - 1)
    fit(name, np.float32, count, interval, lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2 / mp.log1p(f))


def log64(name, count):
    def series(z):
        return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z

    fit(name, np.float64, count, (0, (3 - mp.sqrt(8)) ** 2), series, lambda z: z / 2)


def tanh_near(name, dtype, count, end):
    def ratio(z):
        return mp.tanh(mp.sqrt(z)) / mp.sqrt(z)

    fit(name, dtype, count, (0, end**2), lambda z: (ratio(z) - 1) / z, lambda z: z / ratio(z))


def tanh_decay(name, count):
    reach = mp.ln2 / 4 * 1.001
    fit(name, np.float32, count, (-reach, reach), lambda r: mp.expm1(-2 * r) / r, lambda r: r * mp.exp(2 * r))


def tanh_far(name, count, start):
    interval = (0, mp.exp(-2 * start))
    fit(name, np.float32, count, interval, lambda u: -2 / (1 + u), lambda u: u * (1 + u) / (1 - u))


def erf_near(name, dtype, count):
    def ratio(z):
        return mp.erf(mp.sqrt(z)) / mp.sqrt(z)

    fit(name, dtype, count, (0, 1), lambda z: ratio(z) - 1, lambda z: 1 / ratio(z))


def erf_far(name, dtype, count, end):
    def root(t):
        return mp.root(mp.erfc(t + 1), 4)

    fit(name, dtype, count, (0, end - 1), root, lambda t: 4 * root(t) ** 3)


def sin(name, dtype, count):
    def ratio(z):
        return mp.sinc(mp.sqrt(z))

    fit(name, dtype, count, (0, QUARTER**2), lambda z: (ratio(z) - 1) / z, lambda z: z / ratio(z))


def cos(name, dtype, count):
    def value(z):
        return mp.cos(mp.sqrt(z))

    fit(name, dtype, count, (0, QUARTER**2), lambda z: (value(z) - 1) / z, lambda z: z / value(z))


def two_over_pi(name, count, zeros):
    with mp.workprec(64 * count + 64):
        bits = int(mp.ldexp(2 / mp.pi, 64 * count - zeros))
    text = ", ".join(f"0x{bits >> 64 * i & 2**64 - 1:016X}" for i in reversed(range(count)))
    print(f"# The bits of 2 / pi, after {zeros} zeros.")
    print(f"{name} = (\n{textwrap.indent(textwrap.fill(text + ',', 106), '    ')}\n)  # fmt: skip")


def main():
    exp("EXP32", np.float32, 5)
    exp("EXP64", np.float64, 10)
    exp2("EXP2_32", np.float32, 6)
    exp2("EXP2_64", np.float64, 11)
    log32("LOG32", 9)
    log64("LOG64", 7)
    tanh_near("TANH32_NEAR", np.float32, 5, 0.6875)
    tanh_decay("TANH32_DECAY", 5)
    tanh_far("TANH32_FAR", 6, 0.6875)
    tanh_near("TANH64_NEAR", np.float64, 12, 0.6875)
    erf_near("ERF32_NEAR", np.float32, 7)
    erf_far("ERF32_FAR", np.float32, 9, 4)
    erf_near("ERF64_NEAR", np.float64, 12)
    erf_far("ERF64_FAR", np.float64, 21, 6)
    sin("SIN32", np.float32, 3)
    sin("SIN64", np.float64, 6)
    cos("COS32", np.float32, 4)
    cos("COS64", np.float64, 7)
    two_over_pi("TWO_OVER_PI_BITS", 19, 24)


if __name__ == "__main__":
    main()
