"""Random calls of the ops, each compared with the exact result in Python's integers or in float64.

A seed fixes the types and options, and so what is compiled. It then makes calls of several sizes, and each
twice with new values, since a repeated call takes another path. Floats are whole numbers: small
ones, or for a result of more than float32's digits, ones whose sums need those.
"""

import random
from functools import partial

import numpy as np
import support
from search_reference import assert_nearest, assert_within, exact_scores, random_rows, rounded

import jointmatrix as jm
from hunt.generator import BYTES, FLOATS, INTEGERS, NIBBLES, stored
from hunt.reading import T, Value, bitcast, promoted
from hunt.trial import find_backend, random_values, unpacked

SIDES = (1, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65, 100, 129)
LONG_SIDES = (256, 257, 300, 384, 520)  # enough for the Hopper kernels
METRICS = ("hamming", "hamming", "tanimoto", "tanimoto", "dice", "cosine", jm.Tversky(0.8, 0.1))
WIDE_RESULTS = (T.float64, T.int32, T.uint32, T.int64, T.uint64)  # they have more digits than float32


def own(dtype):
    return getattr(jm, dtype.name)


def thinned(x, *at):
    return x if sum([i * (axis + 1) for axis, i in enumerate(at)]) % 3 else jm.convert(0, x.dtype)


def thinned_array(values):
    at = np.indices(values.shape)
    return np.where(sum(i * (axis + 1) for axis, i in enumerate(at)) % 3, values, np.zeros_like(values))


def is_odd(x):
    return jm.convert(x, jm.int32) % 2 == 1


def meeting(number):
    """A hook in which a number that no 16-bit type holds meets the element."""
    return (lambda x: x / number * number) if type(number) is float else lambda x: min(x, number)


def exact_product(product, x, y):
    """`product(x, y)` of whole numbers, and of their magnitudes. It takes float64 limbs of 16 bits."""

    def limbs(z):
        z = z.astype(np.uint64 if z.dtype == np.uint64 else np.int64)
        size = np.where(z < 0, -z, z).astype(np.uint64)
        shifts = range(0, max(int(size.max(initial=1)).bit_length(), 1), 16)
        return [(size >> np.uint64(i) & np.uint64(0xFFFF)) * np.where(z < 0, -1.0, 1.0) for i in shifts]

    terms = ((product(p, q), 16 * (i + j)) for i, p in enumerate(limbs(x)) for j, q in enumerate(limbs(y)))
    total = sum(np.array(term).astype(np.int64).astype(object) << shift for term, shift in terms)
    return np.array(total, object), product(abs(x.astype(np.float64)), abs(y.astype(np.float64)))


def whole(values):
    return (values.astype(np.float64) if values.dtype.kind in "fV" else values).astype(object)


def default_result(types, c):
    """The first of int32, int64 and uint64 that holds the operands and c. None if none does."""
    if types[0].kind == "f":
        return stored(promoted(*(Value(0, x) for x in types)))
    types = [*types, c] if c and c.kind != "f" else types
    low, high = min(x.limits[0] for x in types), max(x.limits[1] for x in types)
    return next((x for x in (T.int32, T.int64, T.uint64) if x.limits[0] <= low and high <= x.limits[1]), None)


class Calls:
    exact = True

    def __init__(self, seed):
        self.seed = seed

    def check(self, name):
        self.random, self.rng = random.Random(self.seed), np.random.default_rng(self.seed)
        self.backend, self.roomy = find_backend(name, False)[0], name.startswith(("cpu", "gpu", "emulate"))
        self.choose_form()
        for _ in range(4 if self.roomy else 2):
            state = self.random.getstate()
            for _ in range(2):
                self.random.setstate(state)
                with np.errstate(all="ignore"):
                    self.call()

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, share):
        return self.random.random() < share

    def side(self):
        return 0 if self.chance(0.03) else self.pick(*SIDES[: None if self.roomy else -2])

    def values(self, shape, dtype):
        if dtype.kind == "f" and self.result in WIDE_RESULTS:
            return np.asarray(support.whole_numbers(self.rng, shape, dtype, 1000))
        return np.asarray(random_values(self.rng, shape, dtype, small=dtype.kind == "f"))

    def addend(self, shape, dtype):
        values = self.values(shape, dtype)
        is_large = dtype is T.float64 and self.result in WIDE_RESULTS
        return np.asarray(values * self.pick(1, 10**6 + 1, 2**37 + 1)) if is_large else values

    def laid_out(self, values):
        """In any order of the axes, with gaps, misaligned or reversed."""
        if values.size == 0 or values.ndim == 0 or self.chance(0.3):
            return values.copy()
        order = self.random.sample(range(values.ndim), values.ndim)
        flip = partial(np.flip, axis=self.random.randrange(values.ndim) if self.chance(0.15) else ())
        layout = self.pick("row-major", "row-major", "row-major", "strided", "misaligned")
        return flip(support.arranged(flip(values).transpose(order), layout).transpose(np.argsort(order)))

    def packed(self, values, dtype, axis):
        whole = support.packed(values, own(dtype), axis)
        return jm.Packed(self.laid_out(whole.data), whole.dtype, whole.shape, axis)

    def hook(self, kind, values, dtype, seen=True):
        """A hook, and what it makes of the values that it sees."""
        if kind == "number" and dtype is not T.bit:
            if dtype.kind == "f":
                return meeting(2.0**17), values
            return meeting(70_000), np.minimum(values, min(70_000, dtype.limits[1]))
        if kind == "mask":
            flip, word = 1 << dtype.bits - 1, getattr(T, f"uint{dtype.bits}", T.bit)
            changed = bitcast(bitcast(Value(values, dtype), word) ^ Value(np.uint64(flip), word), dtype)
            return jm.BitMask(flip=flip), np.where(seen, changed.data.astype(values.dtype), values)
        return (thinned, thinned_array(values)) if kind else (None, values)

    def compare(self, result, total, size, has_floats, dtype, what):
        """Integers wrap. Floats are exact until `size`, the sum of magnitudes, nears the result's digits."""
        result, total = jm.to_device(result, "cpu"), np.array(total, object)
        wanted = own(dtype) if dtype.bits < 8 else dtype.numpy
        assert (result.shape, result.dtype) == (total.shape, wanted), (result.shape, result.dtype, what)
        found = unpacked(result).astype(dtype.numpy)
        if not has_floats and dtype.kind != "f":
            return support.assert_same(found, Value(np.array(total % 2**64, np.uint64), dtype).data, what)
        digits = 53 if dtype in WIDE_RESULTS else 24
        slack = np.where(size < 2.0 ** (digits - 2), 0, size * 2.0 ** (10 - digits))
        if self.epilogue and not has_floats:  # it is given integers, of which none is wider
            slack = np.where(size < 2.0**63, slack, np.inf)
        low, high = (
            Value(total.astype(np.float64) + x, dtype).data.astype(dtype.numpy) for x in (-slack, slack)
        )
        support.assert_same(found, np.where((low <= found) & (found <= high), found, low), what)


class Matmul(Calls):
    def choose_form(self):
        pick, chance = self.pick, self.chance
        family = pick(FLOATS, FLOATS, BYTES, NIBBLES, NIBBLES, [T.bit], [T.bit], [*INTEGERS, T.bit])
        a, b = pick(*family), pick(*family)
        self.types = a, b = (a, a) if family is FLOATS and (T.tf32 in (a, b) or chance(0.8)) else (a, b)
        may_be_sparse = [i for i in (0, 1) if self.types[i] is not T.bit and self.types[i].bits != 4]
        self.sparse = pick(None, *((0, 1) if a.bits == b.bits == 4 else may_be_sparse))
        self.options, self.floats = {}, family is FLOATS
        if a is T.tf32:
            self.options["precision"] = "tf32"
        if a is b is T.bit:
            self.options["op"] = pick("xor", "xor", "and", "mul")
        if max(a.bits, b.bits) <= 8 and chance(0.2):
            self.options["saturate"] = True
        self.hooks = [pick(*[None] * 5, "mask", "thin", "number") for _ in "ab"]
        self.epilogue = pick(None, None, None, thinned, is_odd)
        results = [T.float32, T.float16, T.int8, T.int4, T.uint4, *WIDE_RESULTS]
        self.result = T.bit if self.epilogue is is_odd else pick(None, pick(*results), pick(*results))
        factors, addends = (
            [2, -3, 1, 0],
            [T.float32, T.float64, stored(a)] if self.floats else [T.int32, T.int8],
        )
        if "saturate" not in self.options and not self.floats:
            factors, addends = [*factors, 300, 2**33 + 1], [*addends, T.uint32, T.int64, T.uint64]
            if self.epilogue is not is_odd and chance(0.3):
                factors, addends = [1.0, 0.5, -3.0, 0.0, 2], [*addends, T.float16, T.float64]
        if chance(0.4):
            self.options.update(alpha=pick(*factors), beta=pick(*factors))
        self.c = pick(None, pick(*addends))
        self.result = self.result or (None if default_result(self.types, self.c) else T.int64)
        self.ranks = pick(
            (2, 2), (2, 2), (2, 2), (3, 2), (3, 3), (2, 3), (4, 3), (1, 2), (2, 1), (3, 1), (1, 3)
        )
        if self.sparse == 1:
            self.ranks = self.ranks[0], min(2, self.ranks[1])
        if self.ranks == (3, 1) and self.result and self.result.bits < 8:
            self.ranks = 3, 2
        self.has_out = chance(0.3)

    def compressed(self, shape, dtype):
        """The dense values, which of them are stored, and a `Sparse` whose padding holds numbers too."""
        width = 2 if dtype.bits == 4 else 1
        slots, (*outer, k) = 2 if dtype is T.tf32 else 4, shape
        groups = jm.cdiv(k, slots * width)
        keep = support.random_pattern(self.rng, (*outer, groups * slots * width), own(dtype))
        dense = np.where(keep, self.values(keep.shape, dtype), np.zeros((), dtype.numpy))
        chosen = np.nonzero(keep[..., ::width].reshape(-1, slots))[1].reshape(*outer, groups, slots // 2)
        nibbles = chosen @ [1, 4] if slots == 4 else 4 + 10 * chosen[..., 0]
        values = dense[keep].reshape(*outer, keep.shape[-1] // 2)
        values = self.packed(values, dtype, -1) if width == 2 else self.laid_out(values)
        metadata = support.packed(nibbles, jm.uint4).data
        return dense[..., :k], keep[..., :k], jm.Sparse(values, metadata, shape, own(dtype))

    def operand(self, which, shape):
        dtype, seen = self.types[which], True
        if self.sparse == which:
            parts = self.compressed(shape[::-1] if which else shape, dtype)
            values, seen, array = (x.T if which else x for x in parts)
        else:
            values = self.values(shape, dtype)
            k_axis = -2 if which and len(shape) > 1 else -1
            axis = self.pick(k_axis, k_axis, k_axis, self.random.randrange(len(shape)))
            array = self.packed(values, dtype, axis) if dtype.bits < 8 else self.laid_out(values)
        return array, *self.hook(self.hooks[which], values, dtype, seen)

    def call(self):
        pick, options = self.pick, dict(self.options)
        m, n, k = self.side(), self.side(), self.side()
        if self.roomy and self.chance(0.3):
            m, n, k = (pick(*LONG_SIDES, *[side] * 2) for side in (m, n, 1024))
        elif self.roomy and self.chance(0.3):
            n, k = pick(n, n, 1024), pick(2048, 3072, 4096, 4099)  # a GPU may split K, or transpose
        batch = [pick(2, 3), pick(1, 2, 3)]
        shapes = [
            (*(pick(x, x, 1) for x in batch[4 - rank :]), *core) if rank > 1 else (k,)
            for rank, core in zip(self.ranks, [(m, k), (k, n)])
        ]
        (a, options["on_a"], x), (b, options["on_b"], y) = map(self.operand, (0, 1), shapes)
        product = (lambda x, y: x @ (1 - y) + (1 - x) @ y) if options.get("op") == "xor" else np.matmul
        total, size = exact_product(product, x, y)
        alpha, beta, c = options.get("alpha", 1), options.get("beta", 1), None
        has_floats = self.floats or float in (type(alpha), type(beta)) or bool(self.c and self.c.kind == "f")
        default = T.float32 if has_floats and not self.floats else default_result(self.types, self.c)
        dtype = self.result or default
        if dtype.bits == 64 and dtype.kind != "f" and not self.epilogue and alpha % 1 == beta % 1 == 0:
            alpha, beta = int(alpha), int(beta)  # no float holds such a result
            has_floats = self.floats or bool(self.c and self.c.kind == "f")
        total, size = np.array(total * alpha, object), size * abs(alpha)
        if self.c:
            shape = [pick(side, side, 1) for side in total.shape][self.random.randrange(total.ndim + 1) :]
            c = self.laid_out(self.addend(tuple(shape), self.c))
            total, size = total + beta * whole(c), size + abs(beta * c.astype(np.float64))
            if beta == 0 and self.c.kind == "f":
                c[...] = np.nan
        if "saturate" in options:
            total = np.clip(np.array(total, object), *T.int32.limits)
            if dtype.kind != "f" and not self.epilogue:
                total = np.clip(np.array(total, object), *dtype.limits)
        total = np.array(total, object)
        total = {None: total, thinned: thinned_array(total), is_odd: total % 2}[self.epilogue]
        total, out = np.array(total, object), None
        if self.has_out:
            before = self.values(total.shape, dtype)
            out = self.packed(before, dtype, -1) if dtype.bits < 8 else self.laid_out(before)
        elif self.result:
            options["out_dtype"] = own(dtype)
        what = f"{self.types} {shapes} sparse {self.sparse}, c {self.c}, {self.epilogue}, {options}"
        with self.backend.holding(a, b, c, out) as (a, b, c, out):
            result = jm.matmul(a, b, c, out=out, epilogue=self.epilogue, **options)
            self.compare(result, total, size, has_floats, dtype, what)


class Conv2d(Calls):
    def choose_form(self):
        pick = self.pick
        family = pick(
            [T.float16], [T.bfloat16], [*map(stored, FLOATS)], BYTES, [x for x in INTEGERS if x.bits >= 8]
        )
        self.types, self.floats = (pick(*family), pick(*family)), family[0].kind == "f"
        self.bias = pick(None, self.types[0] if self.floats else T.int32, pick(T.float64, T.int64))
        self.hooks = [pick(*[None] * 4, "mask", "thin", "number") for _ in "xw"]
        self.epilogue = pick(None, None, thinned)
        self.result = pick(None, T.float32, T.int8, pick(*WIDE_RESULTS), pick(*WIDE_RESULTS))
        self.result = self.result or (None if default_result(self.types, self.bias) else T.int64)
        self.groups, self.channels = pick(1, 1, 1, 2, 5, 16), pick(1, 1, 2, 3, 8, 16, 24, 33, 64)

    def call(self):
        pick, groups, channels = self.pick, self.groups, self.channels
        filters = pick(1, 1, 1, 2) if channels == 1 or groups > 2 else pick(1, 3, 8, 17, 64, 72)
        taps, stride, dilation, padding = (
            np.array([pick(*options), pick(*options)])
            for options in ((1, 1, 2, 3, 3, 5, 7), (1, 1, 2, 3, 9), (1, 1, 1, 2, 4), (0, 0, 1, 2, 6))
        )
        reach = (taps - 1) * dilation + 1
        size = np.maximum(reach - 2 * padding, 1) + [pick(0, 1, 5, 14, 30 if self.roomy else 2) for _ in "hw"]
        shapes = (pick(1, 1, 2, 3), groups * channels, *size), (groups * filters, channels, *taps)
        given = [*map(self.values, shapes, self.types)]
        (on_input, x), (on_weight, w) = map(self.hook, self.hooks, given, self.types)

        def convolve(x, w):
            x = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding)])
            x = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
            x = x[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
            x, w = x.reshape(len(x), groups, channels, *x.shape[2:]), w.reshape(groups, filters, *w.shape[1:])
            sums = np.einsum("ngcpqrs,gkcrs->ngkpq", x, w, optimize=True)
            return sums.reshape(len(x), groups * filters, *sums.shape[3:])

        total, size = exact_product(convolve, x, w)
        bias = self.bias and self.addend((groups * filters,), self.bias)
        if bias is not None:
            total, size = total + whole(bias)[:, None, None], size + abs(bias.astype(float))[:, None, None]
        has_floats = self.floats or bool(self.bias and self.bias.kind == "f")
        default = T.float32 if has_floats and not self.floats else default_result(self.types, self.bias)
        dtype = self.result or default
        total = thinned_array(total) if self.epilogue else total
        arrays = [
            np.moveaxis(np.moveaxis(z, 1, 3).copy(), 3, 1) if self.chance(0.5) else self.laid_out(z)
            for z in given
        ]
        options = [tuple(pair.tolist()) for pair in (stride, padding, dilation)]
        more = {"on_input": on_input, "on_weight": on_weight, "epilogue": self.epilogue}
        with self.backend.holding(*arrays, self.bias and self.laid_out(bias)) as placed:
            result = jm.conv2d(*placed, *options, groups, out_dtype=self.result and own(dtype), **more)
            what = f"{self.types} {shapes} bias {self.bias}, {options} {more}"
            self.compare(result, total, size, has_floats, dtype, what)


class Search(Calls):
    def choose_form(self):
        self.metric, self.is_packed = self.pick(*METRICS), self.chance(0.4)
        self.bits = 8 * self.pick(
            1, 3, 16, 17, 24, 32, 48, 111, 128, 130, 256, 600
        ) - self.is_packed * self.pick(0, 1, 7)

    def call(self):
        counts = self.side(), self.pick(1, 9, 64, 130, *(1025, 3000, 9001) * self.roomy)
        where = self.rng.random(counts[1]) < self.pick(0.05, 0.7) if self.chance(0.4) else None
        if where is not None:
            where[-1] = True
        k = min(
            counts[1] if where is None else where.sum(), self.pick(1, 1, 2, 10, 16, 17, 33, 100, 1024, 2000)
        )
        threshold = (
            int(self.bits * self.pick(0, 0.3, 0.45))
            if self.metric == "hamming"
            else self.pick(0, 0.35, 0.5, 1)
        )
        queries, rows = (random_rows(self.rng, count, jm.cdiv(self.bits, 8)) for count in counts)
        if self.chance(0.3):
            rows = rows[self.rng.integers(0, min(3, len(rows)), len(rows))]
        given = [*map(self.laid_out, (queries, rows))]
        if self.is_packed:
            given = [jm.Packed(x, jm.bit, (len(x), self.bits)) for x in given]
            for x in queries, rows:
                x[:, -1] &= 255 >> -self.bits % 8
        with self.backend.holding(*given) as placed:
            found = [jm.to_device(x, "cpu") for x in jm.nearest(*placed, k, self.metric, where=where)]
            hits = [jm.to_device(x, "cpu") for x in jm.within(*placed, threshold, self.metric, where=where)]
            scores = jm.to_device(jm.pairwise(*placed, self.metric), "cpu")
        assert_nearest(found, queries, rows, k, self.metric, where)
        assert_within(hits, queries, rows, threshold, self.metric, where)
        np.testing.assert_array_equal(scores, rounded(exact_scores(queries, rows, self.metric)), strict=True)
