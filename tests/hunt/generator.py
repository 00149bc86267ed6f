"""Writes a random kernel, and its arguments, from a seed.

No kernel has a race: a sub-group writes its own slice of each output, a shared array is written between
two barriers, and an array of counters takes one kind of atomic, whose result is not used.
Five in nine are `ragged`: they also have odd sides, slices, gathered rows, parts, scans and assertions.
"""

import random
import re
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import gcd, prod
from operator import sub

from hunt.reading import TYPES, T, Type

FLOATS = [x for x in TYPES.values() if x.kind == "f"]
INTEGERS = [x for x in TYPES.values() if x.kind in "iu" and x is not T.bit]
NUMBERS = FLOATS + INTEGERS
NARROW = [x for x in NUMBERS if x.bits < 32]
BYTES, NIBBLES = [T.int8, T.uint8], [T.int4, T.uint4]
USES = ("a", "b", "accumulator")
FLIPPED = {"a": "b", "b": "a", "accumulator": "accumulator"}
# LLVM takes most of a kernel's time, and much of that for each tile that is moved. So only the
# kernels whose seed is a multiple of `LARGE` may move many.
LARGE, COSTLY = 25, re.compile(r"jm\.(load|store|copy)")
MOST_ELEMENTS = 65536
CONSTANTS = (0.0, -0.0, 1.0, -1.0, 0.5, 0.1, 3.0, -2.5, 1e-6, 1e-40, 65520.0, 3e9, 1e38)


@dataclass(frozen=True)
class Operand:
    """An array argument. `role` is "any", "small" (whole numbers), "sparse", "output" or "counters"."""

    dtype: Type
    shape: tuple
    role: str


@dataclass(frozen=True)
class Pin:
    """An argument that is some instruction of the target with these properties, or None."""

    types: tuple
    xor: bool
    sparse: bool
    number: int


@dataclass(frozen=True)
class Name:
    text: str
    role: str  # "index", "uniform" (an index that all sub-groups share), "value" or "array"
    dtype: Type = None
    shape: tuple = ()
    use: str = None
    small: bool = False


def stored(dtype):
    return T.float32 if dtype is T.tf32 else dtype


class Kernel:
    """`source` defines `kernel`, whose parameters are the keys of `arguments`."""

    in_lambda = False

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        first, limit = self.pick(
            (self.accumulate, self.pick(1, 2, 3)), (self.accumulate, 2), (self.share, 3), (self.spill, 3),
            (self.function, 1), (self.fold, 1), (self.define, 2), (self.define, 1), (self.loop, 2),
            (self.branch, 1), (self.loop, 0), (self.spread, 0),
        )  # fmt: skip
        large, self.source = seed % LARGE == 0, ""
        while not self.source or len(COSTLY.findall(self.source)) > (24 if large else limit):
            self.draft(first, self.pick(1, 2, 3) if large else self.pick(0, 0, 1))

    def draft(self, first, more):
        pick = self.pick
        self.subgroups, self.grid = pick(1, 1, 1, 2, 3, 4), pick((1, 1, 1), (1, 1, 1), (2, 1, 1), (1, 2, 2))
        self.types = self.random.sample([*TYPES.values(), T.float16, T.float32, T.int32, T.int8], 3)
        self.sides = [pick(8, 8, 16, 16, 16, 24, 32, 40) for _ in range(2)]
        if self.if_ragged(0.6):
            self.sides[: self.pick(1, 2)] = self.odd_side(40), self.odd_side(12)
        self.rough = self.chance(0.15)  # float products take any values
        self.strays = self.chance(0.1)  # elements may lie outside their arrays
        self.arguments = {"n": self.random.randrange(5)}
        self.head, self.lines, self.depth, self.count = [], [], 1, 0
        self.uniform, self.in_loop, self.by_lane = True, False, False
        self.names = [Name(x, "uniform") for x in ("n", "group")] + [Name("me", "index")]
        (self.pick(*self.ragged_statements()) if self.if_ragged(0.4) else first)()
        self.statements(more)
        self.show(self.names)
        self.source = "\n".join([
            f"def kernel({', '.join(self.arguments)}):",
            "    group = jm.group_id(0) + jm.group_id(1) + jm.group_count(1) * jm.group_id(2)",
            f"    me = {self.subgroups} * group + jm.subgroup_id()",
            *self.head,
            *self.lines,
        ])  # fmt: skip

    def pick(self, *options):
        return self.random.choice(options)

    @cached_property
    def variants(self):
        return random.Random(f"variants {self.seed}")

    def variant(self, *options):
        """As `pick`, but the choice changes nothing else in the seed's kernel."""
        return self.variants.choice(options)

    def chance(self, share):
        return self.random.random() < share

    @property
    def is_ragged(self):
        return self.seed % 9 < 5

    def if_ragged(self, share):
        return self.is_ragged and self.chance(share)

    def untidy(self, share):
        return self.chance(share)

    def odd_side(self, most):
        return self.pick(1, 2, 3, 7, 20, *(self.random.randint(1, most) for _ in range(5)))

    def fresh(self, letter):
        self.count += 1
        return f"{letter}{self.count}"

    def write(self, line):
        self.lines.append("    " * self.depth + line)

    def argument(self, letter, value):
        self.arguments[name := self.fresh(letter)] = value
        return name

    def known(self, role, **properties):
        return [
            x for x in self.names if x.role == role and all(getattr(x, k) == v for k, v in properties.items())
        ]

    @contextmanager
    def scope(self, names=(), **state):
        before = {key: getattr(self, key) for key in ("names", *state)}
        vars(self).update(state, names=[*self.names, *names])
        yield
        vars(self).update(before)

    def some_type(self, among=None):
        among = among or [*TYPES.values()]
        usual = [x for x in self.types if x in among]
        return self.pick(*(usual if usual and self.chance(0.8) else among))

    def some_shape(self):
        return self.pick(*self.sides), self.pick(*self.sides)

    # Indices and conditions

    def index(self, uniform=False):
        names = [x.text for x in self.known("uniform") + ([] if uniform else self.known("index") * 2)]
        x, y = self.pick(*names), self.pick(*names)
        return self.pick(x, x, f"({x} + {y})", f"({x} * 3 - {y})", f"({x} // 2)", f"({x} ^ {y})")

    def offset(self, uniform=False, unit=1):
        def one():
            step, index = self.pick(1, 3, 8, 16), self.index(uniform)
            return self.pick(
                0, 0, 0, self.pick(-3, -8, 1, 2, 4, 8), f"{index} % 3 * {step}", f"({index} % 4 - 1)"
            )

        return one(), one() if unit == 1 else f"{unit} * {self.pick(0, 0, 1, f'({self.index()} % 4 - 1)')}"

    def corner(self, uniform=False):
        return "({}, {})".format(*self.offset(uniform))

    def condition(self, uniform=False, depth=1):
        if depth and self.chance(0.2):
            x, y = (self.condition(uniform, 0) for _ in range(2))
            return self.pick(f"({x} and {y})", f"({x} or not {y})")
        if uniform or self.chance(0.5):
            return f"{self.index(uniform)} % {self.pick(2, 3)} {self.pick('==', '!=', '<')} 1"
        return self.value(T.bool, depth=1)

    # Arrays

    def around(self, shape):
        return tuple(max(1, side + self.pick(0, 0, 8, 16, 32, -1, -5, 3, 13)) for side in shape)

    def readable(self, dtype, shape, small=False):
        arrays = self.known("array", dtype=dtype, **({"small": True} if small else {}))
        if arrays and self.chance(0.75):
            return self.pick(*arrays).text + self.pick("", "", ".T")
        role = "small" if small else "any"
        if self.chance(0.15):
            return self.argument("x", Operand(dtype, (2, *self.around(shape)), role)) + "[n % 2]"
        return self.argument("x", Operand(dtype, self.around(shape), role))

    def output(self, dtype, shape):
        owners = self.subgroups * prod(self.grid)
        return self.argument("y", Operand(stored(dtype), (owners, *shape), "output")) + "[me]"

    def place(self, array):
        at = (self.index() + ("" if self.strays else f" % {array}.shape[{axis}]") for axis in (0, 1))
        return f"{array}[{', '.join(at)}]"

    def sliced(self, array, dtype, shape):
        """Perhaps a view of an array of about that shape. Shared and packed arrays stay whole."""
        if array[0] == "s" or dtype.bits < 8 or not self.if_ragged(0.3):
            return array

        def bounds(size):
            index, step = self.index(), self.pick(1, 5) if self.untidy(0.7) else 16
            start = self.pick("", "", step, f"({index} % 4 - 1) * {step}")
            stop = self.pick(
                "", size + 99, f"{size} - {index} % 3 * {step}", f"n * {size // 3 // step * step}"
            )
            return self.pick(":", *[f"{start}:{stop}"] * 2)

        key = ", ".join(map(bounds, shape))
        return f"{array[:-1]}, {key}]" if array[-1] == "]" else f"{array}[{key}]"

    def row_numbers(self, height, reach, distinct=False):
        """A column of numbers from about -1 to `reach`."""
        dtype, use = self.pick(T.int32, T.int32, T.int64, T.int16, T.uint32, T.uint64), self.pick(*USES)
        if distinct:
            count = max(height, reach) + self.pick(0, 3)
            step = self.pick(*(x for x in (1, 3, 7, count - 1) if gcd(x, count) == 1))
            number = f"jm.convert((i * {step} + {self.index()}) % {count} - 1, {dtype})"
            return (
                f"jm.apply(lambda _, i, j: {number}, jm.fill(0, {height, 1}, jm.int8, {use!r}), coords=True)"
            )
        if self.chance(0.15):
            return f"({self.value(dtype, (height, 1), use, 1)} % {reach + 2} - 1)"
        table = self.argument("x", self.table(dtype, (max(1, height - self.pick(0, 0, 3)), 1)))
        other = self.pick("", ", other=1", ", other=-1" * (dtype.kind == "i"))
        numbers = f"jm.load({table}, ({self.pick(0, f'{self.index()} % 2')}, 0), {height, 1}{other})"
        return self.pick(numbers, *[f"({numbers} % {reach + 2} - 1)"] * 4)

    def table(self, dtype, shape):
        return Operand(dtype, shape, "any")

    def tile_of(self, array, source, reach, corner, shape, use, dtype):
        """A load from an array of `source`, whose shape is about `reach`."""
        (row, col), options = corner, f", dtype={dtype}" * (source is not dtype)
        if source.bits >= 8 and self.if_ragged(0.2):
            row = self.row_numbers(shape[0], reach[0])
        if self.is_ragged and self.untidy(0.6 if use == "accumulator" else 0.25):
            exact = dtype.kind == "f" and use == "accumulator" and self.chance(0.2)
            options += f", other={self.constant(dtype) if exact else self.pick(1, 'n > 1')}"
        return f"jm.load({self.sliced(array, source, reach)}, ({row}, {col}), {shape}, use={use!r}{options})"

    # Expressions. A shape of () is a scalar's.

    def constant(self, dtype):
        if dtype.kind == "f":
            return f"({self.pick(*CONSTANTS)})"
        low, high = dtype.limits
        return f"({min(max(self.pick(0, 1, 2, 3, 7, -1, -2, 31, 64, 255, low, high), low), high)})"

    def converted(self, text, source, dtype):
        if dtype is T.bit and source is not T.bool:
            text = f"{text} > {int(source is not T.bit)}"
        return f"jm.convert({text}, {dtype})"

    def leaf(self, dtype, shape, use):
        names = self.known("value", shape=shape)
        if names and self.chance(0.85):
            name = self.pick(*([x for x in names if x.dtype is dtype] * 3 + names))
            text = name.text if name.use == use else f"jm.convert({name.text}, use={use!r})"
            return text if name.dtype is dtype else self.converted(text, name.dtype, dtype)
        if shape and self.chance(0.1):
            return self.ramp(dtype, shape, use, self.pick(4, 7, 300))
        if shape and self.chance(0.05):
            return f"jm.fill({self.leaf(dtype, (), None)}, {shape}, {dtype}, use={use!r})"
        if shape:
            return self.load(dtype, shape, use)
        if self.chance(0.3):
            return self.converted(self.index(), T.int64, dtype)
        text = self.place(self.readable(stored(dtype), (8, 8)))
        return f"jm.convert({text}, {dtype})" if dtype is T.tf32 else text

    def ramp(self, dtype, shape, use, count):
        number = f"(i * {self.pick(1, 3, 37)} + j * {self.pick(1, 5, 11)} + n) % 13 * 23 % {count} - 1"
        element = self.converted(number, T.int64, dtype)
        return f"jm.apply(lambda _, i, j: {element}, jm.fill(0, {shape}, jm.int8, use={use!r}), coords=True)"

    def load(self, dtype, shape, use, small=False):
        if self.chance(0.15):
            return self.load(dtype, shape[::-1], FLIPPED[use], small) + ".T"
        source = stored(dtype if dtype is T.bit or self.chance(0.8) else self.some_type())
        return self.tile_of(
            self.readable(source, shape, small), source, shape, self.offset(), shape, use, dtype
        )

    def value(self, dtype, shape=(), use=None, depth=2):
        if depth <= 0:
            return self.leaf(dtype, shape, use)
        forms = [self.operation] * 4 + [self.conversion, self.choice] + [self.meeting] * 2
        if shape:
            forms += [self.applied] * 3 + [self.relabelled] + [self.reduced] * 8 * (1 in shape)
            fits = max(shape) <= 256 and (self.is_ragged or 1 not in shape)
            forms += [self.product] * 4 * (fits and dtype in NUMBERS and dtype is not T.tf32)
            forms += [self.part, self.part, self.scanned, self.called, self.masked] * self.is_ragged
        elif self.is_ragged and not (self.by_lane or self.in_lambda):
            forms += [self.element] * 3
        return self.pick(*forms)(dtype, shape, use, depth - self.pick(1, 1, 2))

    def beside(self, dtype, shape, use, depth):
        """A second operand, which may broadcast."""
        if shape and self.chance(0.35):
            shape = self.pick((), (1, shape[1]), (shape[0], 1))
            return self.value(dtype, shape, use if shape else None, self.pick(0, 1) if shape else 0)
        return self.value(dtype, shape, use, depth - 1)

    def operation(self, dtype, shape, use, depth):
        pick, same = self.pick, partial(self.value, shape=shape, use=use, depth=depth)
        other = partial(self.beside, shape=shape, use=use, depth=depth)
        if dtype is T.bit:
            return f"jm.convert({same(dtype)} {pick(*'&|^')} {other(dtype)}, jm.bit)"
        if dtype is T.bool:
            if self.chance(0.2):
                return f"({pick('', '~')}{same(dtype)} {pick(*'&|^')} {other(dtype)})"
            x = self.some_type(NUMBERS)
            y = self.constant(x) if self.chance(0.3) else other(self.some_type(NUMBERS))
            return f"({same(x)} {pick('<', '<=', '>', '>=', '==', '!=')} {y})"
        floats = dtype.kind == "f"
        if self.chance(0.25):
            own = [self.variant("jm.sqrt", "jm.rsqrt"), self.variant("jm.rint", "jm.floor", "jm.ceil")]
            own += ["jm.round_to_tf32"] * (dtype.bits == 32)
            function, operand = pick("-", "abs", *(own if floats else ["~", "jm.popcount"])), same(dtype)
            if function == "jm.popcount" and self.variant(False, True):
                return f"jm.convert(jm.random(n * 2**31 - 1, {operand}), {dtype})"
            return f"{function}({operand})"
        if floats and self.chance(0.08):
            return f"jm.fma({same(dtype)}, {other(dtype)}, {other(dtype)})"
        mixed = self.chance(0.2)
        second = self.some_type(NUMBERS if floats else INTEGERS) if mixed else dtype
        operands = [same(dtype), self.constant(dtype) if self.chance(0.3) else other(second)]
        if not shape:
            self.random.shuffle(operands)
        symbol = pick(*"++--**", "min", "max", *("//" if floats else ["//", "<<", ">>", *"%&|^"]))
        text, widens = self.combined(symbol, operands), not (floats or shape) and dtype in NARROW
        return f"jm.convert({text}, {dtype})" if mixed or widens else text

    def meeting(self, dtype, shape, use, depth):
        """A narrow value and a Python number, which its type need not hold."""
        pick, source = self.pick, self.some_type(NARROW)
        floats, size = source.kind == "f", pick(4, 200, 1030, 2049, 70000, -3, -40000, 2**33)
        constant = pick(size, 1e5, 1e-9, 0.1) if floats else size
        number = pick(f"({constant})", f"int((n + {self.index()}) * {size} + 1)")
        operands = [self.value(source, shape, use, depth), number]
        if not shape:
            self.random.shuffle(operands)
        symbol = pick(*"+-**<", "min", "max", *("//" if floats else ["//", "%"]))
        return self.converted(self.combined(symbol, operands), T.bool if symbol == "<" else source, dtype)

    def combined(self, symbol, operands):
        return f"{symbol}({', '.join(operands)})" if symbol.isalpha() else f"({f' {symbol} '.join(operands)})"

    def conversion(self, dtype, shape, use, depth):
        if dtype in NUMBERS and dtype.bits >= 8 and self.chance(0.3):
            source = self.pick(*(x for x in NUMBERS if x.bits == dtype.bits))
            text = self.value(source, shape, use, depth)
            if source.kind == "f":  # a NaN's bits are not promised
                settle = f"lambda e: e if e == e else jm.convert(1, {source})"
                text = f"jm.apply({settle}, {text})" if shape else f"({settle})({text})"
            return f"jm.bitcast({text}, {dtype})"
        source = self.some_type()
        return self.converted(self.value(source, shape, use, depth), source, dtype)

    def choice(self, dtype, shape, use, depth):
        yes, no = (self.value(dtype, shape, use, depth - less) for less in (0, 1))
        condition = self.condition(depth=0)
        return self.variant(f"({yes} if {condition} else {no})", f"jm.where({condition}, {yes}, {no})")

    def masked(self, dtype, shape, use, depth):
        operands = (self.beside(x, shape, use, depth) for x in (T.bool, dtype))
        return "jm.where({}, {}, {})".format(*operands, self.value(dtype, shape, use, depth))

    def called(self, dtype, shape, use, depth):
        """One of the functions that `operation` draws seldom or never."""
        if dtype.kind == "f":
            function = self.pick("exp2", "log2", "sin", "cos", "rsqrt", "floor", "ceil")
            return f"jm.{function}({self.value(dtype, shape, use, depth)})"
        counter = self.value(self.some_type(INTEGERS), shape, use, depth)
        return self.converted(f"jm.random({self.index()} * 3**30, {counter})", T.uint32, dtype)

    def part(self, dtype, shape, use, depth):
        def larger(size):
            limit = 256 if size <= 256 else 2 * size
            return max(
                size, min(limit, self.pick(size, size + 1, size + 8, 2 * size, self.pick(*self.sides)))
            )

        def bounds(size, whole):
            start = self.pick(0, whole - size, self.random.randint(0, whole - size))
            forms = [f"{start}:{start + size}", f"{start - whole}:{start + size - whole or ''}"]
            return self.pick(*forms, *[f"{start}", f"{start - whole}"] * (size == 1 < max(shape)))

        known = [x.shape for x in self.known("value") if x.shape and min(map(sub, x.shape, shape)) >= 0]
        whole = self.pick((*map(larger, shape),), *known)
        whole = whole if prod(whole) <= MOST_ELEMENTS else shape
        return f"({self.value(dtype, whole, use, depth)})[{', '.join(map(bounds, shape, whole))}]"

    def element(self, dtype, _, use, depth):
        shape = self.pick(self.some_shape(), *(x.shape for x in self.known("value") if x.shape))
        i, j = (self.random.randrange(-size, size) for size in shape)
        return f"({self.value(dtype, shape, self.pick(*USES), depth)})[{i}, {j}]"

    def scanned(self, dtype, shape, use, depth):
        op = self.pick("sum", "sum", "max", "min")
        text = f"jm.scan({self.value(dtype, shape, use, depth)}, {op!r}, {self.pick(0, 1)})"
        return text if dtype.kind == "f" or dtype.bits >= 32 else self.converted(text, T.int32, dtype)

    def relabelled(self, dtype, shape, use, depth):
        if self.chance(0.5):
            return f"({self.value(dtype, shape[::-1], FLIPPED[use], depth)}).T"
        return f"jm.convert({self.value(dtype, shape, self.pick(*USES), depth)}, use={use!r})"

    def unreduced(self, shape, axis):
        sides = [side for side in self.sides if side * prod(shape) <= MOST_ELEMENTS] or [2]
        return tuple(self.pick(*sides) if i == axis else shape[i] for i in (0, 1))

    def reduced(self, dtype, shape, use, depth):
        axis, op = self.pick(*(i for i in (0, 1) if shape[i] == 1)), self.pick("sum", "sum", "max", "min")
        whole = self.unreduced(shape, axis)
        op = op if op == "sum" else self.variant(op, "arg" + op)
        text = f"jm.reduce({self.value(dtype, whole, use, depth)}, {op!r}, {axis})"
        keeps_type = "arg" not in op and (dtype.kind == "f" or dtype.bits >= 32)
        return text if keeps_type else self.converted(text, T.int32, dtype)

    def elements(self, shape, use, depth):
        """The operands of an `apply`, and the names of its function's parameters."""
        types = [self.some_type() for _ in range(self.pick(1, 1, 2))]
        shapes = [shape, self.pick(shape, shape, (1, shape[1]), (shape[0], 1))]
        operands = ", ".join(self.value(*kind, use, depth) for kind in zip(types, shapes))
        names = [Name(self.fresh("e"), "value", x) for x in types]
        return operands, names + [Name(self.fresh(letter), "index") for letter in "ij"]

    def applied(self, dtype, shape, use, depth):
        operands, names = self.elements(shape, use, depth)
        with self.scope(names, in_lambda=True):
            body = self.value(dtype)
        return f"jm.apply(lambda {', '.join(x.text for x in names)}: {body}, {operands}, coords=True)"

    def factor(self, dtype, shape, use, depth):
        """An operand of `mad`. Floats are small whole numbers, so that every order of summation agrees."""
        small = dtype.kind == "f" and not self.rough
        if use == "accumulator" and self.chance(0.5):
            value = "n" if small else self.constant(dtype)
            return f"jm.fill({value}, {shape}, {dtype})"
        if self.chance(0.15):
            return self.ramp(dtype, shape, use, 4 if small else 300)
        if depth <= 0 or max(shape) > 40 or self.chance(0.5):
            return self.load(dtype, shape, use, small)
        if not small:
            return self.value(dtype, shape, use, depth - 1)
        text = self.value(self.some_type(), shape, use, depth - 1)
        return f"jm.convert(jm.convert({text}, jm.int8) % 4 - 1, {dtype})"

    def sparse(self, dtype, shape):
        array = self.argument("x", Operand(dtype, self.around(shape), "sparse"))
        row, col = self.offset(unit=2 if dtype is T.tf32 else 8 if dtype.bits == 4 else 4)
        if self.chance(0.5):
            return f"jm.load({array}.T, ({col}, {row}), {shape[::-1]}, use='b').T"
        return f"jm.load({array}, ({row}, {col}), {shape}, use='a')"

    def product(self, dtype, shape, use, depth, onto=None):
        pick = self.pick
        if dtype.kind == "f":
            a = pick(*FLOATS, T.float16, T.float16, T.bfloat16)
            b = a if a is T.tf32 or self.chance(0.9) else pick(T.float16, T.bfloat16, T.float32)
            usual = a if a is T.float64 or (a is T.float16 and self.chance(0.3)) else T.float32
        else:
            family = pick(BYTES, BYTES, NIBBLES, NIBBLES, [T.bit], [T.bit], [*INTEGERS, T.bit])
            a, b, usual = pick(*family), pick(*family), T.int32
        c = dtype if onto or self.chance(0.2) else usual
        d = dtype if onto or self.chance(0.2) else c
        (m, n), k = shape, pick(*self.sides, 16, 32, 64 if a.bits <= 8 else 8, 256 // a.bits + 7 & -8)
        sparse = self.chance(0.25) and T.bit not in (a, b) and (a.bits == 4) == (b.bits == 4)
        sparse &= k % 8 == 0
        if sparse and self.chance(0.3):
            x, y = self.factor(a, (m, k), "a", depth), self.sparse(b, (n, k)) + ".T"
            a, b = b, a
        else:
            x = self.sparse(a, (m, k)) if sparse else self.factor(a, (m, k), "a", depth)
            y = self.factor(b, (k, n), "b", depth)
        options = [f"out_dtype={d}"] * (d is not c)
        if a is b is T.bit:
            options.append(f"op={pick('xor', 'xor', 'and', 'mul')!r}")
        if max(a.bits, b.bits) <= 8 and c is d is T.int32 and self.chance(0.3):
            options.append("saturate=True")
        elif self.chance(0.5):
            pin = Pin((a, b, c, d), "op='xor'" in options, sparse, self.random.randrange(1000))
            options.append(f"instruction={self.argument('row', pin)}")
        text = f"jm.mad({', '.join([x, y, onto or self.factor(c, shape, 'accumulator', depth), *options])})"
        return text if (d, use) == (dtype, "accumulator") else f"jm.convert({text}, {dtype}, use={use!r})"

    # Statements

    def statements(self, count):
        for _ in range(count):
            forms = [self.define] * 3 + [self.assign] * 6 * bool(self.changeable())
            if self.depth < (4 if self.by_lane else 3):
                forms += [self.branch, self.loop, self.loop]
            if not self.by_lane:
                forms += [self.accumulate, self.accumulate, self.function, self.spill, self.count_up]
                forms += [self.share, self.share, self.spread] * self.uniform
            self.pick(*forms, *self.ragged_statements())()

    def ragged_statements(self):
        if not self.is_ragged:
            return []
        return [self.assertion, *[self.update, self.update, self.cut, self.cut] * (not self.by_lane)]

    def cut(self):
        dtype, shape, use = self.some_type(), self.some_shape(), self.pick(*USES)
        form = self.pick(self.part, self.part, self.scanned, self.scanned, self.called, self.masked)
        self.bind(form(dtype, shape, use, self.pick(0, 1)), dtype, shape, use)
        if self.chance(0.2):
            self.bind(self.element(dtype, (), None, 0), dtype)

    def assertion(self):
        """It holds, though the compiler cannot know."""
        test = self.pick("n < 5", f"{self.condition(depth=0)} or n < 5", f"{self.index()} > -999")
        self.write(f"assert {test}" + self.pick("", ', "never"', ', f"n is {n}"'))
        self.define(depth=1)

    def update(self):
        """An atomic on a matrix. Floats are small whole numbers, and 16-bit ones take few of them."""
        dtype = self.pick(T.int32, T.uint32, T.int64, T.float32, T.float32, T.float64, T.float16, T.bfloat16)
        shape, kind = self.some_shape(), self.pick("add", "add", "add", "min", "max")
        if dtype.bits == 16:
            array = self.output(dtype, self.around(shape))
        else:
            array = self.argument("y", self.table(dtype, self.around(shape)))
        name, (row, col) = array.removesuffix("[me]"), self.offset()
        self.arguments[name] = replace(self.arguments[name], role="small")
        if self.chance(0.5):
            row = self.row_numbers(shape[0], shape[0], distinct=dtype.bits == 16)
        matrix = self.value(self.some_type(NUMBERS), shape, self.pick(*USES), self.pick(0, 1))
        matrix = f"jm.convert({matrix}, jm.int8) % 3 - 1" if dtype.kind == "f" else matrix
        self.write(f"jm.atomic_{kind}({self.sliced(array, dtype, shape)}, ({row}, {col}), {matrix})")

    def changeable(self):
        return [x for x in self.known("value") if not self.by_lane or x.text[0] == "e"]

    def bind(self, text, dtype, shape=(), use=None):
        name = Name(self.fresh("e" if self.by_lane else "v"), "value", dtype, shape, use)
        self.write(f"{name.text} = {text}")
        self.names.append(name)
        return name.text

    def some_kind(self):
        if self.by_lane or self.chance(0.2):
            return self.some_type(), (), None
        rows, cols = self.some_shape()
        return self.some_type(), self.pick(*[(rows, cols)] * 5, (1, cols), (rows, 1)), self.pick(*USES)

    def define(self, depth=2):
        kind = self.some_kind()
        self.bind(self.value(*kind, depth), *kind)

    def fold(self):
        rows, cols = self.some_shape()
        kind = self.some_type(), self.pick((1, cols), (rows, 1)), self.pick(*USES)
        self.bind(self.reduced(*kind, self.pick(0, 1)), *kind)

    def assign(self):
        x = self.pick(*self.changeable())
        y = self.pick(
            *(y for y in self.changeable() if (y.dtype, y.shape, y.use) == (x.dtype, x.shape, x.use))
        )
        text = self.value(x.dtype, x.shape, x.use, self.pick(1, 2))
        self.write(f"{x.text} = {text}" if x is y else f"{x.text}, {y.text} = {y.text}, {text}")

    def show(self, names):
        """Stores each value, so that none is dead code."""
        for x in (x for x in names if x.role == "value" and not self.by_lane):
            dtype = x.dtype if self.chance(0.85) else self.some_type(NUMBERS)
            if not x.shape:
                self.write(f"{self.place(self.output(dtype, (2, 3)))} = {x.text}")
            elif dtype.bits >= 8 and self.if_ragged(0.3):
                (row, col), array = self.offset(), self.output(dtype, self.around(x.shape))
                row = self.pick(row, self.row_numbers(x.shape[0], x.shape[0], distinct=True))
                self.write(f"jm.store({self.sliced(array, dtype, x.shape)}, ({row}, {col}), {x.text})")
            elif self.chance(0.15):
                self.write(f"def {(name := self.fresh('f'))}(e, i, j):")
                self.write(f"    {self.output(dtype, x.shape)}[i, j] = e")
                self.write("    return e")
                self.write(f"jm.apply({name}, {x.text}, coords=True)")
            elif self.chance(0.6):
                self.write(f"jm.store({self.output(dtype, x.shape)}, (0, 0), {x.text})")
            else:
                self.write(f"jm.store({self.output(dtype, self.around(x.shape))}, {self.corner()}, {x.text})")

    def jump(self, turn):
        """Perhaps leaves a turn or its loop, in all sub-groups alike if `turn` is the same in all."""
        jump, test = self.variant("break", "continue"), f"({turn} + n) % {self.variant(2, 3)} == 1"
        nested = [f"if n != {self.variant(0, 1, 2)}:", f"    if {test}:", f"        {jump}"]
        for line in self.variant([], [], [], [f"if {test}:", f"    {jump}"], nested):
            self.write(line)

    def block(self, header, names=(), turn=None, **state):
        self.write(header)
        with self.scope(names, depth=self.depth + 1, **state):
            start = len(self.names)
            if turn:
                self.jump(turn)
            self.statements(self.pick(1, 1, 2))
            if turn:
                self.jump(turn)
            self.show(self.names[start:])

    def before_block(self):
        """Makes sure of a variable to carry, and says whether all sub-groups are to take one path."""
        if not self.changeable():
            self.define(depth=0)
        return self.uniform and not self.by_lane and self.chance(0.5)

    def branch(self):
        uniform = self.before_block()
        self.block(f"if {self.condition(uniform)}:", uniform=uniform)
        if self.chance(0.4):
            self.block("else:", uniform=uniform)
        elif uniform and not self.in_loop and self.chance(0.1):
            self.write("    return")

    def loop(self):
        uniform = self.before_block()
        name = Name(self.fresh("t"), "uniform" if uniform else "index")
        turns, t = self.pick(2, 3, f"{self.index(uniform)} % 4", f"{self.index(uniform)} % 3 + 1"), name.text
        if self.chance(0.3):
            self.write(f"{t} = 0")
            also = f" and {self.condition(uniform)}" * self.chance(0.4)
            self.block(f"while {t} < {turns}{also}:", [name], uniform=uniform, in_loop=True)
            self.write(f"    {t} += 1")
        else:
            turns = self.pick(
                f"range({turns})", f"range({turns}, -1, -2)", f"range(1, 3 * ({turns}), 3)", (0, 5)
            )
            self.block(f"for {t} in {turns}:", [name], t, uniform=uniform, in_loop=True)

    def accumulate(self):
        """The usual loop over K."""
        dtype = self.pick(T.float32, T.float32, T.int32, T.int32, T.int32, T.float16, T.float64)
        kind = dtype, self.some_shape(), "accumulator"
        total, turn = self.bind(self.factor(*kind, 0), *kind), Name(self.fresh("t"), "index")
        if self.chance(0.2):
            self.write(f"jm.prefetch({self.readable(dtype, kind[1])}, {self.corner()}, {kind[1]})")
        self.write(f"for {turn.text} in range({self.pick(2, 'n', 'n % 2 + 1')}):")
        with self.scope([turn]):
            self.write(f"    {total} = {self.product(*kind, self.pick(0, 0, 1), onto=total)}")

    def function(self):
        """An `apply` whose elements take paths of their own, and which writes to an array last."""
        dtype, shape, use, name = self.some_type(), self.some_shape(), self.pick(*USES), self.fresh("f")
        operands, names = self.elements(shape, use, 0)
        self.write(f"def {name}({', '.join(x.text for x in names)}):")
        with self.scope(names, depth=self.depth + 1, by_lane=True, in_loop=True):
            self.pick(self.branch, self.loop)()
            result = self.bind(self.value(dtype, depth=1), dtype)
            if self.chance(0.4):
                self.count_up()
            elif self.chance(0.5):
                self.write(f"{self.output(dtype, shape)}[{names[-2].text}, {names[-1].text}] = {result}")
            self.write(f"return {result}")
        self.bind(f"jm.apply({name}, {operands}, coords=True)", dtype, shape, use)

    def count_up(self):
        dtype = self.pick(T.int32, T.uint32, T.int64, T.uint64)
        counters, kind = (
            self.argument("y", Operand(dtype, (5,), "counters")),
            self.pick("add", "add", "min", "max"),
        )
        self.write(f"jm.atomic_{kind}({counters}, {self.index()} % 5, {self.value(dtype, depth=1)})")

    def allocate(self, dtype, shape):
        name = self.fresh("s")
        self.head.append(f"    {name} = jm.shared({shape}, {dtype})")
        return name

    def spill(self):
        """A sub-group reads what it wrote, with no barrier, in whatever lanes the next use has."""
        dtype, shape, use = stored(self.some_type()), self.some_shape(), self.pick(*USES)
        if self.chance(0.5):
            array = self.output(dtype, shape)
        else:
            array = self.allocate(dtype, (self.subgroups, *shape)) + "[jm.subgroup_id()]"
        self.write(f"jm.store({array}, (0, 0), {self.value(dtype, shape, use, 1)})")
        if self.chance(0.3):
            self.write(f"{self.place(array)} = {self.value(dtype, depth=0)}")
        if self.chance(0.3):
            self.write(f"jm.store({array}, {self.corner()}, {self.value(dtype, self.some_shape(), use, 0)})")
        self.read_back(Name(array, "array", dtype, shape))

    def read_back(self, array):
        shape, use, flip = self.some_shape(), self.pick(*USES), self.pick("", ".T")
        self.bind(
            f"jm.load({array.text}{flip}, {self.corner()}, {shape}, use={use!r})", array.dtype, shape, use
        )
        self.names.append(array)

    def share(self):
        dtype, (rows, cols), form = stored(self.some_type()), self.some_shape(), self.pick(0, 0, 1, 2)
        shape = [self.around((rows, cols)), (rows * self.subgroups, cols), (self.pick(3, 8), 9)][form]
        array, small = self.allocate(dtype, shape), form == 0 and self.chance(0.5)
        self.write("jm.barrier()")
        if form == 0:
            with self.scope():
                self.names = self.known("uniform")
                source = self.readable(dtype, shape, small)
            self.write(f"jm.copy({array}, {source}, {self.corner(uniform=True)})")
        elif form == 1:
            tile = self.value(dtype, (rows, cols), self.pick(*USES), 1)
            self.write(f"jm.store({array}, ({rows} * jm.subgroup_id(), 0), {tile})")
        else:
            self.each_element(array, dtype, shape)
        self.write("jm.barrier()")
        self.read_back(Name(array, "array", dtype, shape, small=small))

    def spread(self):
        dtype, shape = stored(self.some_type()), (self.pick(1, 5, 11), self.pick(3, 7))
        self.write("jm.barrier()")
        self.each_element(self.output(dtype, shape).replace("[me]", "[group]"), dtype, shape)

    def each_element(self, array, dtype, shape):
        """Any sub-group may take a turn of `parallel`, so its body uses only what they all agree on."""
        turn = Name(self.fresh("p"), "index")
        self.write(f"for {turn.text} in jm.parallel({prod(shape)}):")
        with self.scope(depth=self.depth + 1, by_lane=True, in_loop=True):
            self.names = [*self.known("uniform"), turn]
            if self.chance(0.3):
                self.statements(1)
            self.write(f"{array}[{turn.text} // {shape[1]}, {turn.text} % {shape[1]}] = {self.value(dtype)}")
