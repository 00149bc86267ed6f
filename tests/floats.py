"""Floats that reach every case of a chip's arithmetic."""

import ml_dtypes
import numpy as np
from support import numpy_type, random_bits


def spread(rng, shape, dtype, low, high):
    """Random signs and fractions, with exponents from `low` to `high`."""
    with np.errstate(over="ignore"):
        values = rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)
        values = np.ldexp(values, rng.integers(low, high, shape, endpoint=True))
        if (dtype := numpy_type(dtype)).itemsize == 1:  # or nearly every sum would be NaN
            values = values.clip(*np.float64([-1, 1]) * float(ml_dtypes.finfo(dtype).max))
        return values.astype(dtype)


def sprinkled(rng, x, values, share):
    return np.where(rng.random(x.shape) < share, rng.choice(np.array(values, x.dtype), x.shape), x)


def hard_operands(rng, shapes, dtypes):
    """A, B and C, each as a batch of tiles. A tile's number decides its kind, the same in all three."""

    def batch(shape, dtype, power):
        """`power` is 2 for C, which has the size of a product."""
        if not dtype.is_float:
            x = random_bits(rng, (4, *shape), dtype)
            if power == 2:
                x[:2] = np.iinfo(x.dtype).max + (x[:2] >> 14)  # near both limits, since it wraps
            return x
        operand, own = (ml_dtypes.finfo(numpy_type(x)) for x in (dtypes[0], dtype))
        least, most = own.minexp - own.nmant, own.maxexp - 1
        result = ml_dtypes.finfo(numpy_type(dtypes[2]))
        tiny, huge = max(result.minexp // 2, operand.minexp), min(result.maxexp // 2, operand.maxexp)

        def around(centre, reach):
            low, high = (min(max(power * x, least), most) for x in (centre - reach, centre + reach))
            return spread(rng, shape, dtype, low, high)

        kinds = [
            around(0, 1),
            around(0, 7),
            spread(rng, shape, dtype, least, most),
            around(tiny - 2, 6),  # sums that are subnormal
            around(tiny - 9, 3),
            around(huge - 3, 2),  # sums that overflow
            spread(rng, shape, dtype, least, own.minexp + 1) if rng.random() < 0.5 else around(0, 7),
            sprinkled(rng, around(0, 7), [0.0, -0.0], 0.7),
            sprinkled(rng, around(tiny - 20, 1), [0.0, -0.0], 0.9),
            sprinkled(rng, around(0, 1), [1.0, -1.0], 0.9),  # sums that cancel
            sprinkled(rng, around(0, 7), [np.inf, -np.inf, np.nan, 0.0, own.smallest_subnormal], 0.03),
            random_bits(rng, shape, dtype),
        ]
        return np.stack(kinds)

    return [batch(*operand) for operand in zip(shapes, dtypes, (1, 1, 2))]
