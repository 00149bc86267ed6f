"""The kernel language as its manual describes it, in NumPy alone. Python itself runs a kernel's source.

Floats are held as float64 and integers in 64 bits. Each result is rounded or wrapped to its type.
"""

import itertools
import operator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, partialmethod
from types import SimpleNamespace

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Type:
    name: str
    kind: str  # "b", "u", "i" or "f"
    bits: int
    numpy: type

    def __repr__(self):
        return "np.bool_" if self.kind == "b" else f"jm.{self.name}"

    @property
    def rank(self):
        return {"b": 0, "f": 2}.get(self.kind, 1)

    @property
    def limits(self):
        low = -(2 ** (self.bits - 1)) if self.kind == "i" else 0
        return low, 1 if self.kind == "b" else low + 2**self.bits - 1


TYPES = {
    x.name: x
    for x in [
        *(Type(f"{s}int{n}", s or "i", n, getattr(np, f"{s}int{max(n, 8)}"))
          for s in ("", "u") for n in (4, 8, 16, 32, 64)),
        *(Type(f"float{n}", "f", n, getattr(np, f"float{n}")) for n in (16, 32, 64)),
        Type("bfloat16", "f", 16, ml_dtypes.bfloat16),
        Type("tf32", "f", 32, np.float32),
        Type("bit", "u", 1, np.uint8),
        Type("bool", "b", 8, np.bool_),
    ]
}  # fmt: skip
T = SimpleNamespace(**TYPES)


class Diverged(Exception):
    """The elements of an `apply` take different paths. Those in `args[0]` take the same one."""


class Value:
    """A scalar, a matrix, or inside `apply` a vector of elements. A weak one stands for a Python number."""

    def __init__(self, data, dtype, weak=False):
        data, dtype = np.asarray(data), T.bool if dtype is np.bool_ else dtype
        if dtype.kind == "f":
            data = nearest(data, dtype)
        elif dtype.kind == "b":
            data = (data != 0).astype(np.uint64)
        else:
            if data.dtype.kind not in "biu":
                data = np.clip(np.nan_to_num(data.astype(np.longdouble)), *map(np.longdouble, dtype.limits))
            wide, spare = np.int64 if dtype.kind == "i" else np.uint64, 64 - dtype.bits
            whole = np.where(
                data < 0, data.astype(np.int64).astype(wide), data.astype(np.uint64).astype(wide)
            )
            data = whole << spare >> spare
        self.data, self.dtype, self.weak = np.asarray(data), dtype, weak

    @property
    def T(self):
        return Value(self.data.T, self.dtype)

    def __getitem__(self, key):
        if not any(isinstance(item, slice) for item in key):
            return Value(self.data[key], self.dtype)
        spans = (item if isinstance(item, slice) else slice(item, item + 1 or None) for item in key)
        return Value(self.data[(*spans,)], self.dtype)

    def __index__(self):
        return int(_agreed(self.data))

    def __bool__(self):
        return bool(_agreed(self.data != 0))

    def __neg__(self):
        return Value(-self.data, self.dtype, self.weak)

    def __abs__(self):
        return Value(abs(self.data), self.dtype, self.weak)

    def __invert__(self):
        return Value(self.data == 0 if self.dtype.kind == "b" else ~self.data, self.dtype, self.weak)


def _agreed(data):
    if (data != data.flat[0]).any():
        raise Diverged(data == data.flat[0])
    return data.flat[0]


def nearest(data, dtype):
    if dtype.numpy is not ml_dtypes.bfloat16:
        return data.astype(dtype.numpy).astype(np.float64)
    exact = data.astype(np.longdouble)  # ml_dtypes would round twice, by way of float32
    unit = np.maximum(np.frexp(exact)[1], -125) - 8
    return np.ldexp(np.rint(np.ldexp(exact, -unit)), unit).astype(np.float32).astype(np.float64)


def lift(x):
    if isinstance(x, Value):
        return x
    return Value(x, T.float64 if isinstance(x, float) else T.uint64 if x >= 2**63 else T.int64, weak=True)


def convert(x, dtype=None, use=None):
    return x if dtype is None else Value(lift(x).data, dtype)


def promoted(x, y):
    if x.weak != y.weak:
        weak, strong = (x.dtype, y.dtype) if x.weak else (y.dtype, x.dtype)
        return strong if weak.rank <= strong.rank else T.float32 if weak.kind == "f" else weak
    x, y = sorted((x.dtype, y.dtype), key=lambda z: (z.rank, z.bits))
    if x == y or x.rank < y.rank:
        return y
    if y.kind == "f":
        return y if y.bits == 64 else T.float32
    if x.kind == y.kind or (y.kind == "i" and y.bits > x.bits):
        return y
    return TYPES[f"int{min(64, 2 * y.bits)}"]


def is_exact(function, x, y):
    """Whether a narrow integer meets a Python integer, so that the result is Python's own."""
    x, number = (x, y) if lift(y).weak else (y, x)
    x, (low, high) = lift(x), lift(x).dtype.limits
    if function in BIT_OPERATORS.values() or x.weak or x.dtype.kind not in "iu" or x.dtype.bits >= 32:
        return False
    if isinstance(number, int):
        return x.data.ndim < 2 or not low <= number <= high
    return lift(number).weak and lift(number).dtype.kind == "i"


def arithmetic(function, x, y):
    exact, x, y = is_exact(function, x, y), lift(x), lift(y)
    dtype = T.int64 if exact else promoted(x, y)
    if function is np.divide and dtype.kind != "f":
        dtype = T.float32
    wide = at_least_single(dtype)
    result = Value(function(convert(x, wide).data, convert(y, wide).data), wide)
    return Value(result.data, dtype, x.weak and y.weak)


def at_least_single(dtype):
    return T.float32 if dtype.kind == "f" and dtype.bits == 16 else dtype


def compare(x, function, y):
    x, y = lift(x), lift(y)
    if (dtype := promoted(x, y)).kind == "f":
        x, y = (convert(z, at_least_single(dtype)) for z in (x, y))
    return Value(function(x.data, y.data), T.bool)


def least(x, y):
    return np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y))


def greatest(x, y):
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))


BIT_OPERATORS = {
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift,
    "rshift": np.right_shift,
}  # fmt: skip
for _name, _function in {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.mod, **BIT_OPERATORS,
}.items():  # fmt: skip
    setattr(Value, f"__{_name}__", lambda x, y, f=_function: arithmetic(f, x, y))
    setattr(Value, f"__r{_name}__", lambda x, y, f=_function: arithmetic(f, y, x))
for _name in "lt", "le", "gt", "ge", "eq", "ne":
    setattr(Value, f"__{_name}__", partialmethod(compare, getattr(operator, _name)))


def fma(x, y, z):
    info = ml_dtypes.finfo(x.dtype.numpy)

    def one(a, b, c):
        rough = np.longdouble(a) * b + c
        if not np.isfinite(rough) or not (exact := Fraction(a) * Fraction(b) + Fraction(c)):
            return float(rough)
        exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
        unit = max(exponent, int(info.minexp)) - int(info.nmant)
        return np.ldexp(float(round(abs(exact) / Fraction(2) ** unit)), unit) * (1 if exact > 0 else -1)

    return Value(np.asarray(np.frompyfunc(one, 3, 1)(x.data, y.data, z.data), np.float64), x.dtype)


def rsqrt(x):
    return convert(1.0 / Value(np.sqrt(x.data), at_least_single(x.dtype)), x.dtype)


def random(seed, counter):
    seed, counter = (convert(x, T.uint64).data for x in (seed, counter))
    low, keys, words = 2**32 - 1, (seed, seed >> 32), (counter, counter >> 32, 0, 0)
    for turn in range(10):
        p, q = (words[0] & low) * 0xD2511F53, np.uint64(words[2] & low) * 0xCD9E8D57
        first, second = keys[0] + turn * 0x9E3779B9, keys[1] + turn * 0xBB67AE85
        words = q >> 32 ^ words[1] ^ first, q, p >> 32 ^ words[3] ^ second, p
    return Value(words[0], T.uint32)


def where(condition, x, y):
    return Value(
        np.where(condition.data if isinstance(condition, Value) else condition, x.data, y.data), x.dtype
    )


def _folding(m, op, axis):
    """The elements with `axis` first, what combines two lines of them, and the result's type."""
    dtype = T.int32 if op == "sum" and m.dtype.kind != "f" and m.dtype.bits < 32 else m.dtype
    wide, function = at_least_single(dtype), {"sum": np.add, "min": least, "max": greatest}[op]
    x = np.moveaxis(convert(m, wide).data, axis, 0).copy()
    return x, lambda a, b: Value(function(a, b), wide).data, dtype


def reduce(m, op, axis):
    if op.startswith("arg"):
        return Value(getattr(np, op)(m.data, axis, keepdims=True), T.int32)
    x, combine, dtype = _folding(m, op, axis)
    while (n := len(x)) > 1:
        h = 1 << (n - 1).bit_length() - 1
        x[: n - h] = combine(x[: n - h], x[h:])
        x = x[:h]
    return Value(np.moveaxis(x, 0, axis), dtype)


def scan(m, op, axis):
    x, combine, dtype = _folding(m, op, axis)
    for h in (1 << bit for bit in range((len(x) - 1).bit_length())):
        at = np.flatnonzero(np.arange(len(x)) & h)
        x[at] = combine(x[at // h * h - 1], x[at])
    return Value(np.moveaxis(x, 0, axis), dtype)


def bitcast(x, dtype):
    return Value(x.data.astype(x.dtype.numpy).view(dtype.numpy), dtype)


def round_to_tf32(x):
    unit = np.maximum(np.frexp(x.data)[1], -125) - 11
    return Value(np.ldexp(np.rint(np.ldexp(x.data, -unit)), unit), x.dtype)


class Array:
    def __init__(self, data, dtype, run):
        self.data, self.dtype, self.run, self.shape = data, dtype, run, data.shape

    @property
    def T(self):
        return Array(self.data.T, self.dtype, self.run)

    def places(self, key, tile=False):
        """Which of the indices lie inside, and those indices."""
        at = np.broadcast_arrays(*(np.asarray(getattr(i, "data", i), np.int64) for i in key))
        inside = np.logical_and.reduce([(i >= 0) & (i < size) for i, size in zip(at, self.shape)])
        self.run.strayed |= not (tile or inside.all())
        return inside, tuple(i[inside] for i in at)

    def __getitem__(self, key, tile=False):
        key = key if isinstance(key, tuple) else (key,)
        if len(key) < self.data.ndim or any(isinstance(item, slice) for item in key):
            return Array(self.data[(*map(_clipped, key),)], self.dtype, self.run)
        inside, at = self.places(key, tile)
        result = np.zeros(inside.shape, self.data.dtype)
        result[inside] = self.data[at]
        return Value(result, self.dtype)

    def __setitem__(self, key, value, tile=False):
        inside, at = self.places(key, tile)
        self.data[at] = np.broadcast_to(convert(value, self.dtype).data, inside.shape)[inside]


def _clipped(item):
    if not isinstance(item, slice):
        return operator.index(item)
    return slice(*(x if x is None else max(operator.index(x), 0) for x in (item.start, item.stop)))


def _tile(offset, shape):
    (row, col), (i, j) = offset, np.indices(shape)
    return convert(row, T.int64).data if lift(row).data.ndim else int(row) + i, int(col) + j


def load(array, offset, shape, use=None, dtype=None, other=0):
    at = _tile(offset, shape)
    m = convert(array.__getitem__(at, tile=True), dtype)
    return where(array.places(at, tile=True)[0], m, convert(other, m.dtype))


def store(array, offset, m):
    array.__setitem__(_tile(offset, m.data.shape), m, tile=True)


class Run:
    """One launch. It is the `jm` that the source sees."""

    exact = True  # whether the manual fixes every bit: no product depends on its order of summation
    strayed = False  # whether an element outside an array was read or written
    elements = 0  # inside `apply`, those that are taking the present path

    def __init__(self):
        vars(self).update(
            TYPES,
            **{f.__name__: f for f in (convert, fma, bitcast, round_to_tf32, rsqrt, where, random)},
            **{f.__name__: f for f in (load, store, reduce, scan)},
            **{f.__name__: partial(self.approximate, f) for f in (np.exp2, np.log2, np.sin, np.cos)},
            fill=lambda x, shape, dtype, use=None: Value(np.broadcast_to(lift(x).data, shape), dtype),
            copy=lambda target, source, offset: store(target, (0, 0), load(source, offset, target.shape)),
            prefetch=lambda *_: None,
            sqrt=lambda x: Value(np.sqrt(x.data), x.dtype),
            rint=lambda x: Value(np.rint(x.data), x.dtype),
            floor=lambda x: Value(np.floor(x.data), x.dtype),
            ceil=lambda x: Value(np.ceil(x.data), x.dtype),
            popcount=lambda x: Value(np.bitwise_count(x.data.astype("u8") << 64 - x.dtype.bits), x.dtype),
            atomic_add=partial(self.atomic, np.add),
            atomic_min=partial(self.atomic, np.minimum),
            atomic_max=partial(self.atomic, np.maximum),
            group_id=lambda axis: self.group[axis],
            group_count=lambda axis: self.grid[axis],
            subgroup_id=lambda: self.subgroup,
            parallel=lambda n: range(n if self.subgroup == 0 else 0),
        )

    def approximate(self, function, x):
        self.exact = False
        return Value(function(x.data), x.dtype)

    def shared(self, shape, dtype):
        fresh = self.array(np.zeros(shape), dtype)
        return self.memory.setdefault(next(self.allocations[self.subgroup]), fresh)

    def tiles(self, shape, tile):
        steps = (1,) * (len(shape) - len(tile)) + tile
        corners = [*itertools.product(*(range(0, size, step) for size, step in zip(shape, steps)))]
        return corners[np.ravel_multi_index(self.group, self.grid) :: np.prod(self.grid)]

    def array(self, values, dtype):
        return Array(Value(values, dtype).data, dtype, self)

    def apply(self, function, *matrices, coords=False):
        data = np.broadcast_arrays(*(m.data for m in matrices))
        shape = data[0].shape
        kinds = [(m.dtype, False) for m in matrices] + [(T.int64, True)] * 2 * coords
        data = [x.ravel() for x in (*data, *np.indices(shape))]
        pending, result = [np.arange(data[0].size)], None
        while pending:
            self.elements = at = pending.pop()
            try:
                part = function(*(Value(x[at], *kind) for x, kind in zip(data, kinds)))
            except Diverged as split:
                pending += [at[split.args[0]], at[~split.args[0]]]
                continue
            result = np.empty(data[0].size, part.data.dtype) if result is None else result
            result[at] = part.data
        self.elements = 0
        return Value(result.reshape(shape), part.dtype)

    def atomic(self, function, array, index, value):
        if lift(value).data.ndim == 2:
            inside, at = array.places(_tile(index, value.data.shape), tile=True)
            function.at(array.data, at, convert(value, array.dtype).data[inside])
            array.data[...] = Value(array.data, array.dtype).data
            return None
        if isinstance(index, tuple):  # only a scalar's old value is ever used
            old = array[index]
            array[index] = arithmetic(function, old, value)
            return old
        index, value, _ = np.broadcast_arrays(
            lift(index).data, convert(value, array.dtype).data, self.elements
        )
        function.at(array.data, index, value)
        array.data[...] = Value(array.data, array.dtype).data

    def mad(self, a, b, c, out_dtype=None, op="mul", saturate=False, instruction=None):
        types = a.dtype, b.dtype, c.dtype, out_dtype or c.dtype
        wide = any(x.bits == 64 for x in types)
        if c.dtype.kind == "f":
            x, y, z = a.data, b.data, c.data
            limit = 2**11 if {*types} == {T.float16} else 2**24
            self.exact &= bool(
                all((v == np.rint(v)).all() for v in (x, y, z))
                and max(abs(x).max(), abs(y).max()) < 2**11
                and (abs(x) @ abs(y) + abs(z) < limit).all()
                and not np.signbit(z[z == 0]).any()
            )
            return Value(x @ y + z, types[3])
        x, y, z = (v.data.astype(np.int64) for v in (a, b, c))
        total = z + (x @ (1 - y) + (1 - x) @ y if op == "xor" else x @ y)
        total = np.clip(total, *T.int32.limits) if saturate else total
        return convert(Value(total, T.int64 if wide else T.int32), types[3])

    def launch(self, source, grid, subgroups, arguments):
        """The sub-groups take turns, each as a generator that stops at barriers."""
        names = {
            "jm": self,
            "np": np,
            "int": lift,
            "min": partial(arithmetic, least),
            "max": partial(arithmetic, greatest),
        }
        exec(source.replace("jm.barrier()", "yield") + "\n    yield", names)
        self.grid = grid
        for self.group in itertools.product(*map(range, grid)):
            self.memory, self.allocations = {}, [itertools.count() for _ in range(subgroups)]
            running = {number: names["kernel"](*arguments) for number in range(subgroups)}
            while running:
                for self.subgroup, body in [*running.items()]:
                    with np.errstate(all="ignore"):
                        if next(body, "ended"):
                            del running[self.subgroup]
