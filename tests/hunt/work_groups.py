"""Writes a random work-group kernel, and its arguments, from a seed.

No kernel has a race: each tile, or each work-group of a plain grid, writes its own part of each output.
Most values are small whole numbers, whose sums are the same in every order. Most kernels are `tidy`: their
arrays and corners are aligned, and their types and sides suit Hopper. Some of those are `lean`: they compute
few operands, as a kernel that is written for speed does. The `ragged` ones also have long rows.
"""

import random
import re
from dataclasses import dataclass, replace
from math import prod

from hunt.generator import FLIPPED, LARGE, NUMBERS, USES, Kernel, Name, Pin, stored
from hunt.reading import T, Type

COSTLY = re.compile(r"jm\.(load|store|mad)")
# The types of A, B and the accumulator.
TENSOR_TYPES = [
    *[(T.float16, T.float16, T.float32)] * 5, *[(T.bfloat16, T.bfloat16, T.float32)] * 2,
    (T.float16, T.float16, T.float16), (T.tf32, T.tf32, T.float32), (T.int8, T.int8, T.int32),
    (T.int8, T.int8, T.int32), (T.uint8, T.int8, T.int32), (T.bit, T.bit, T.int32),
]  # fmt: skip
OTHER_TYPES = [
    (T.int4, T.int4, T.int32), (T.uint4, T.int4, T.int32), (T.int8, T.uint4, T.int32),
    (T.float32, T.float32, T.float32), (T.float64, T.float64, T.float64), (T.int16, T.int32, T.int32),
    (T.float16, T.bfloat16, T.float32), (T.int8, T.int8, T.int64),
]  # fmt: skip


@dataclass(frozen=True)
class Array:
    """An argument. `role` is as an `Operand`'s. `layout` is one of `support.LAYOUTS`, "transposed" or
    "reversed"."""

    dtype: Type
    shape: tuple
    role: str
    layout: str = "row-major"


@dataclass(frozen=True)
class Alias:
    """An argument that is the 3-D argument `of`, without its first `rows` rows, and perhaps transposed."""

    of: str
    rows: int
    transposed: bool

    def view(self, array):
        return array[:, self.rows :].swapaxes(1, 1 + self.transposed)


class WorkGroupKernel(Kernel):
    """`grid` is None for `jm.persistent`."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        first = self.pick(*[self.accumulate] * 5, *[self.chain] * 7, self.define, self.spill, self.loop)
        large, self.source = seed % LARGE == 0, ""
        self.tidy, limit = self.chance(0.65), 20 if large else self.pick(5, 7, 9)
        self.lean = self.tidy and self.chance(0.35)
        more = self.pick(1, 2, 3) if large else self.pick(0, 1, 1)
        while not self.source or len(COSTLY.findall(self.source)) > limit:
            self.draft(first, more)
            limit += 0.1

    def draft(self, first, more):
        pick = self.pick
        self.family = pick(
            *TENSOR_TYPES, *OTHER_TYPES * self.chance(0 if self.lean else 0.3 if self.tidy else 1)
        )
        self.types = [*self.family, pick(*NUMBERS, T.bool)]
        if self.family not in TENSOR_TYPES:
            self.sides = [pick(8, 16, 24, 32, 40, 64, 64, 96) for _ in range(3)]
        elif self.lean and self.chance(0.8):
            self.sides = [pick(64, 128, 128, 192), pick(32, 64, 64, 128), pick(32, 64)]
        elif self.lean or self.chance(0.7 if self.tidy else 0.4):
            self.sides = [pick(64, 64, 64, 128, 128, 192, 256), pick(16, 32, 64, 64, 128, 256), pick(32, 64)]
        else:
            self.sides = [pick(8, 16, 24, 40, 64, 72, 96, 128, 200) for _ in range(3)]
        if self.is_ragged and self.untidy(0.7):
            self.sides = [self.pick(side, *[self.odd_side(side)] * 2) for side in self.sides]
        self.tile, self.stages = (*self.sides[:2],), pick(None, None, None, None, 1, 2, 3, 5)
        self.rough, self.strays, self.uniform = self.chance(0.04), False, True
        self.arguments = {"n": self.random.randrange(5)}
        self.lines, self.depth, self.count, self.in_loop, self.by_lane = [], 1, 0, False, False
        self.names, self.along = [Name("n", "uniform")], []
        last = self.share_out()
        (pick(*self.ragged_statements()) if self.is_ragged and self.untidy(0.7) else first)()
        self.statements(more)
        self.show(self.names)
        self.depth = 1
        for line in last:
            self.write(line)
        self.source = "\n".join([f"def kernel({', '.join(self.arguments)}):", *self.lines])

    def share_out(self):
        """Defines `row`, `col` and `me`, the tile's number. Returns the lines that follow the tiles."""
        pick, (rows, cols), last = self.pick, self.tile, []
        counts = pick((1, 1), (1, 1), (2, 1), (1, 2), (3, 1))
        is_paired = self.tidy and rows * cols <= 128 * 128 and self.chance(0.3)
        counts = pick((2, 3), (6, 1), (3, 2, 1)) if is_paired else (2,) * self.chance(0.1) + counts
        *batch, down, across = counts
        self.owners, self.extent = prod(counts), (down * rows, across * cols)
        if self.chance(0.15):
            self.resident()
        if is_paired or self.chance(0.6):
            self.grid = None if is_paired or self.chance(0.5) else pick((1, 1, 1), (2, 1, 1), (1, 2, 2))
            shape = *batch, *(side - pick(0, 0, 1, 5) % size for side, size in zip(self.extent, self.tile))
            domain = self.argument("x", Array(T.int8, shape, "small"))
            if counts_tiles := self.chance(0.1):
                self.write("taken = 0")
                last = [f"jm.atomic_add({self.argument('y', Array(T.int64, (1,), 'counters'))}, 0, taken)"]
            self.write(f"for {'z, ' * len(batch)}row, col in jm.tiles({domain}.shape, {self.tile}):")
            self.depth, self.in_loop = 2, True
            if counts_tiles:
                self.write("taken += row + 1")
        else:
            self.grid = down, across, *(batch or [1])
            self.write(f"row, col, z = {rows} * jm.group_id(0), {cols} * jm.group_id(1), jm.group_id(2)")
        self.write(f"me = row // {rows} * {across} + col // {cols}" + f" + {down * across} * z" * len(batch))
        self.names += [Name(x, "uniform") for x in (f"(col // {cols})", *["me"] * (not is_paired))]
        return last

    def resident(self):
        """An operand that is loaded once, for all the tiles."""
        use, depth = self.pick("a", "b"), self.some_depth(self.family[0])
        kind = self.family[use == "b"], (self.tile[0], depth) if use == "a" else (depth, self.tile[1]), use
        array = self.argument("x", self.array(stored(kind[0]), self.around(kind[1]), "small"))
        self.keep(f"jm.load({array}, (0, 0), {kind[1]}, use={use!r}, dtype={kind[0]})", *kind, shown=False)

    def keep(self, text, dtype, shape, use, shown=True):
        """Names a matrix of whole numbers."""
        name = Name(self.fresh("v" if shown else "w"), "value", dtype, shape, use, small=True)
        self.write(f"{name.text} = {text}")
        self.names.append(name)
        return name

    def untidy(self, share):
        return not self.lean and self.chance(share / 8 if self.tidy else share)

    def some_shape(self):
        return self.tile if self.chance(0.6) else super().some_shape()

    def some_depth(self, dtype):
        if self.untidy(0.5):
            return self.odd_side(200) if self.if_ragged(0.6) else self.pick(8, 16, 24, 40, 72, 96, 200)
        return min(1024, self.pick(32, 32, 64, 64, 128, 128, 96, 256, 512, 640) * 8 // dtype.bits)

    # Arrays and corners

    def around(self, shape):
        changes = (0, 0, 0, 0, 16, -16, 32) if self.tidy and self.chance(0.7) else (0, 8, -1, -5, 3, 13)
        return tuple(max(1, side + self.pick(*changes)) for side in shape)

    def array(self, dtype, shape, role):
        layouts = (
            ("strided", "misaligned", "column-major", "reversed")
            if self.untidy(0.4)
            else ("row-major", "transposed")
        )
        return Array(dtype, shape, role, self.pick(*layouts))

    def table(self, dtype, shape):
        return self.array(dtype, shape, "any")

    def start(self, side, dtype, unit=1):
        """A coordinate of a tile's corner, and about how far the tiles there reach."""
        pick, chunk = self.pick, 128 // dtype.bits
        steps = [(text, reach) for text, size, reach in self.along if size == side]
        steps += steps + [(x, self.extent[i]) for i, x in enumerate(("row", "col")) if self.tile[i] == side]
        if unit > 1:
            steps = [(f"{text} // {unit} * {unit}", reach) for text, reach in steps]
        if self.untidy(0.25):
            return pick(
                -3 * unit, unit, 4 * unit, f"({self.index()} % 5 - 1) * {unit * pick(1, 3)}"
            ), side + 8
        if self.chance(0.02):
            return f"({self.index()} % 3 - 1) * 2**{pick(31, 32, 40)}", side
        if steps and self.chance(0.85):
            return pick(*steps)
        if self.chance(0.2):
            table = self.argument("x", Array(T.int32, (1, 3), "small"))
            return f"{table}[0, {self.index()} % 3] * {chunk}", side + chunk
        return pick(0, 0, f"({self.index()} % 3 - {pick(0, 0, 1)}) * {chunk}"), side + chunk

    def offset(self, uniform=False, unit=1):
        if self.untidy(0.5):
            return super().offset(uniform, unit)
        return tuple(self.pick(0, 0, 16, f"({self.index()} % 3 - 1) * 16") for _ in range(2))

    def readable(self, dtype, shape, small=False):
        arrays = self.known("array", dtype=dtype, **({"small": True} if small else {}))
        if arrays and self.chance(0.5):
            return self.pick(*arrays).text + self.pick("", "", ".T")
        role, shape, flip = "small" if small else "any", self.around(shape), self.pick("", ".T")
        shape = shape[::-1] if flip else shape
        if self.chance(0.2):
            return (
                self.argument("x", self.array(dtype, (2, *shape), role)) + f"[{self.index(True)} % 2]{flip}"
            )
        if self.untidy(0.1) and dtype.bits >= 8:
            x, y = (self.argument("x", self.array(dtype, shape, role)) for _ in range(2))
            return f"({x} if {self.index(True)} % 2 else {y}){flip}"
        return self.argument("x", self.array(dtype, shape, role)) + flip

    def output(self, dtype, shape):
        return self.argument("y", self.array(stored(dtype), (self.owners, *shape), "output")) + "[me]"

    def load(self, dtype, shape, use, small=False):
        if self.chance(0.08):
            return self.load(dtype, shape[::-1], FLIPPED[use], small) + ".T"
        source = stored(dtype)
        if dtype is not T.bit and self.chance(0.03 if self.lean else 0.12):
            source = self.pick(T.int8, T.int4, T.float16, T.float32)
        (row, rows), (col, cols) = (self.start(side, source) for side in shape)
        array = self.readable(source, (rows, cols), small)
        return self.tile_of(array, source, (rows, cols), (row, col), shape, use, dtype)

    def sparse(self, dtype, shape):
        (row, rows), (col, cols) = self.start(shape[0], dtype), self.start(shape[1], dtype, 8)
        array = self.argument("x", Array(dtype, (rows, cols + -cols % 128 * self.tidy), "sparse"))
        return f"jm.load({array}, ({row}, {col}), {shape}, use='a')"

    # Matrices of whole numbers

    def recast(self, text, source, dtype, use):
        """A sum would soon grow past what a float holds exactly, so most are cut down."""
        if dtype is T.bit:
            text = f"{text} > 0"
        elif dtype.kind == "f" and (source.kind != "f" or self.chance(0.2)):
            text = f"(jm.convert({text}, jm.int32) & 3) - 1"
        return f"jm.convert({text}, {dtype}, use={use!r})"

    def reused(self, dtype, shape, use):
        names = [(x.text, x) for x in self.known("value", shape=shape, small=True)] * 2
        names += [(x.text + ".T", x) for x in self.known("value", shape=shape[::-1], small=True)]
        if not names:
            return None
        text, name = self.pick(*names)
        fits = (text, name.dtype, name.use) == (name.text, dtype, use)
        return text if fits else self.recast(text, name.dtype, dtype, use)

    def whole(self, dtype, shape, use, depth):
        pick = self.pick
        if depth <= 0:
            reused = self.chance(0.6) and self.reused(dtype, shape, use)
            if not reused and self.chance(0.1):
                return self.ramp(dtype, shape, use, 4)
            return reused or self.load(dtype, shape, use, small=not self.rough)
        wide = T.int32 if dtype.kind != "f" else dtype if dtype is not T.tf32 else T.float32
        if 1 in shape:
            axis = shape.index(1)
            fitting = [
                x.shape
                for x in self.known("value", small=True)
                if x.shape[1 - axis] == shape[1 - axis] and x.shape[axis] <= 256
            ]
            other = self.unreduced(shape, axis)
            matrix = self.whole(wide, pick(*fitting * 4, other), use, 0)
            text = f"jm.reduce({matrix}, {pick('sum', 'max', 'min')!r}, {axis})"
        elif self.chance(0.25) and max(shape) <= 256 and not any(side % 8 for side in shape):
            wide = self.family[2]
            text = self.product(wide, shape, "accumulator", depth - 1)
        else:
            text = self.mixed(self.whole(wide, shape, use, depth - 1), wide, shape, use)
        return self.recast(text, wide, dtype, use)

    def mixed(self, text, dtype, shape, use):
        """Elementwise work on a matrix."""
        if self.chance(0.25) or max(shape) > 256:
            element = self.pick(f"e if i + {self.index()} >= j else 1", "e + (i - j) % 3", "abs(e)")
            return f"jm.apply(lambda e, i, j: jm.convert({element}, {dtype}), {text}, coords=True)"
        other = self.pick(shape, (1, shape[1]), (shape[0], 1), (shape[0], 1))
        second = self.whole(dtype, other, use, int(other != shape and self.chance(0.6)))
        return self.combined(self.pick("+", "-", "max", "min"), [text, second])

    def changed(self, text, dtype):
        """The least work that keeps an operand in registers."""
        return f"jm.convert({f'{text} < 1' if dtype is T.bit else f'abs({text})'}, {dtype})"

    def factor(self, dtype, shape, use, depth):
        if use == "accumulator" and self.chance(0.8):
            return f"jm.fill({self.pick(0, 0, 0, 'n')}, {shape}, {dtype})"
        if self.chance(0.97 if self.lean else 0.3 if depth else 0.9):
            is_made_for_it = self.known("value", dtype=dtype, shape=shape, use=use, small=True)
            if is_made_for_it and self.chance(0.8):
                text = is_made_for_it[-1].text
                return self.changed(text, dtype) if use == "a" and self.chance(0.2) else text
            reused = not self.lean and self.chance(0.2) and self.reused(dtype, shape, use)
            return reused or self.load(dtype, shape, use, small=not self.rough)
        return self.whole(dtype, shape, use, depth)

    def product(self, dtype, shape, use, depth, onto=None, k=None, given=(None, None)):
        """`given` is names for A and B."""
        others = [x for x in TENSOR_TYPES + OTHER_TYPES[:3] if x[2] is self.family[2]]
        a, b, c = self.pick(*others) if others and self.chance(0.1) else self.family
        (m, n), k = shape, k or self.some_depth(a)
        x, y = (name and self.recast(name[0], name[1], *to) for name, to in zip(given, [(a, "a"), (b, "b")]))
        sparse = self.chance(0.12) and not (x and y) and a is b is not T.bit and a.bits < 64 and k % 8 == 0
        hoisted = self.known("sparse", dtype=a, shape=(m, k))
        if hoisted and not x and a is b:
            x, sparse = hoisted[-1].text, True
        elif sparse and not y and (x or self.chance(0.3)):
            y = self.sparse(b, (n, k)) + ".T"
        elif sparse:
            x = self.sparse(a, (m, k))
        x = x or self.factor(a, (m, k), "a", self.pick(0, depth))
        y = y or self.factor(b, (k, n), "b", self.pick(0, depth))
        options = [f"op={self.pick('xor', 'and')!r}"] * (a is T.bit)
        if a.bits == 8 and c is T.int32 and self.chance(0.08):
            options.append("saturate=True")
        elif self.chance(0.12):
            pin = Pin((a, b, c, c), "op='xor'" in options, sparse, self.random.randrange(1000))
            options.append(f"instruction={self.argument('row', pin)}")
        text = f"jm.mad({', '.join([x, y, onto or self.factor(c, shape, 'accumulator', 0), *options])})"
        return text if (c, "accumulator") == (dtype, use) else f"jm.convert({text}, {dtype}, use={use!r})"

    # Statements

    def statements(self, count):
        if self.by_lane:
            return super().statements(count)
        for _ in range(count):
            forms = [self.define, self.fold, self.fold, self.spill, self.count_up, self.function, self.take]
            forms += [self.assign] * 5 * bool(self.changeable()) + [self.add_product] * 3 * bool(self.sums())
            forms += [self.branch, self.loop, self.accumulate, self.chain] * (self.depth < 4)
            self.pick(*forms, *self.ragged_statements())()

    def ragged_statements(self):
        return super().ragged_statements() + [self.long_rows] * 6 * (self.is_ragged and not self.by_lane)

    def long_rows(self):
        """Matrices that meet no product, and no matrix from before."""
        short = self.pick(1, 1, 1, 2, 3, 8, 13, 70)
        long = self.pick(257, 512, 1000, 2048, 4096, self.random.randint(257, 9000))
        shape = (short, min(long, max(300, 12000 // short)))[:: self.pick(1, 1, 1, -1)]
        types, names = [self.pick(T.float32, T.float32, *NUMBERS)], self.known("uniform")
        with self.scope(sides=[*shape], tile=shape, types=types, along=[], some_shape=lambda: shape):
            self.names = names
            self.pick(self.cut, self.cut, self.define, self.update)()
            for _ in range(self.pick(0, 1, 2)):
                self.pick(self.cut, self.fold)()
            Kernel.show(self, self.names)

    def sums(self):
        sums = self.known("value", dtype=self.family[2], use="accumulator", small=True)
        return [x for x in sums if 1 not in x.shape and x.text[0] == "v"]

    def changeable(self):
        return [x for x in super().changeable() if x.text[0] != "w"]

    def define(self, depth=1):
        if self.by_lane or self.chance(0.5):
            return super().define(depth)
        kind = self.some_type(NUMBERS), self.some_shape(), self.pick(*USES)
        self.keep(self.whole(*kind, depth), *kind)

    def fold(self):
        """A reduction whose bits depend on its order."""
        if not (names := [x for x in self.known("value") if x.shape and x.dtype in NUMBERS]):
            return super().fold()
        x, axis = self.pick(*names), self.pick(0, 1)
        text = (
            f"jm.reduce(jm.convert({x.text}, jm.float32) * 0.37, {self.pick('sum', 'sum', 'max')!r}, {axis})"
        )
        shape = tuple(1 if i == axis else x.shape[i] for i in (0, 1))
        self.bind(text, T.float32, shape, x.use)
        if self.if_ragged(0.5):
            self.bind(
                f"jm.reduce({x.text}, {self.pick('argmax', 'argmin')!r}, {axis})", T.int32, shape, x.use
            )

    def assign(self):
        if self.by_lane:
            return super().assign()
        x = self.pick(*self.changeable())
        if not x.small:
            text = self.value(x.dtype, x.shape, x.use, 1)
        elif x.dtype in (T.float16, T.float32, T.float64, T.int32, T.int64):
            text = self.mixed(x.text, x.dtype, x.shape, x.use)
        else:
            text = self.whole(x.dtype, x.shape, x.use, 0)
        self.write(f"{x.text} = {text}")

    def add_product(self, x=None, depth=0, **more):
        x = x or self.pick(*self.sums())
        onto = self.mixed(x.text, x.dtype, x.shape, x.use) if self.chance(0.1) else x.text
        self.write(f"{x.text} = {self.product(x.dtype, x.shape, x.use, depth, onto, **more)}")

    def over_k(self, side, body):
        """A loop whose turns step by `side`. Sometimes the body is in a branch, or in a second loop."""
        pick, k = self.pick, self.fresh("k")
        turns = pick(1, 2, 3, 3, 5, "n", "n", f"{self.index()} % 3", *[11] * (side <= 64 and self.owners < 3))
        stop, form = f"{turns} * {side}", pick(*["up"] * 6, "down", "while", "carried")
        if form in ("while", "carried"):
            self.write(f"{k} = 0")
        self.write({
            "up": f"for {k} in range(0, {stop} - {pick(0, 3)}, {side}):",
            "down": f"for {k} in range({stop} - {side}, -1, -{side}):",
            "while": f"while {k} < {stop}:",
            "carried": f"for _ in range({turns}):",
        }[form])  # fmt: skip
        along = [(k, side, side * (turns if isinstance(turns, int) else 3))]
        names = [Name(f"({k} // {side})", "uniform")]
        with self.scope(names, depth=self.depth + 1, along=along, in_loop=True):
            start = len(self.names)
            if form in ("up", "down") and self.if_ragged(0.3):
                self.jump(names[0].text)
            if self.chance(0.07 if self.lean else 0.2):
                self.write(pick(f"if {self.condition()}:", f"for _ in range({pick(2, 'n % 3')}):"))
                with self.scope(depth=self.depth + 1):
                    body()
            else:
                body()
            self.statements(self.chance(0.35))
            self.show(self.names[start:])
            if form in ("while", "carried"):
                self.write(f"{k} += {side}")

    def accumulator(self, shape):
        kind = self.family[2], shape, "accumulator"
        return self.keep(self.factor(*kind, 0), *kind)

    def accumulate(self):
        """The usual loop over K, with one product or several, which may share an operand."""
        pick, (a, b, _), (m, n) = self.pick, self.family, self.some_shape()
        shapes = [(m, n), *pick([], [], [], [(m, n)], [(m, pick(*self.sides))], [(pick(*self.sides), n)])]
        totals, k = [*map(self.accumulator, shapes)], self.some_depth(a)

        ahead = None
        if self.chance(0.12):  # each turn loads an operand for the next
            ahead = pick((a, (m, k), "a"), (b, (k, n), "b"))
            carried = self.keep(self.load(*ahead, small=True), *ahead, shown=False)

        def body():
            if len(totals) > 1 and self.chance(0.7):
                kind = (a, (m, k), "a") if shapes[1][0] == m else (b, (k, n), "b")
                self.keep(self.load(*kind, small=True), *kind, shown=False)
            for total in totals + totals[:1] * self.chance(0.1):
                self.add_product(total, pick(0, 0, 1), k=k)
            if ahead:
                self.write(f"{carried.text} = {self.load(*ahead, small=True)}")

        self.over_k(k, body)

    def chain(self):
        """A product's result is an operand of the next, in each turn of a loop or just once."""
        pick, (a, _, c), (m, n) = self.pick, self.family, self.some_shape()
        k = pick(*self.sides, 32, 64, 64)
        total, inner = self.accumulator((m, n)), min(256, self.some_depth(a))
        form = pick(*["a"] * (20 if self.lean else 4), "c", "c", "b", "a.T", "b.T")
        shape = {"a": (m, k), "b": (k, n), "c": (m, n)}[form[0]]
        if form == "a" and self.chance(0.25):  # both products may then take the same B
            inner, k, shape = n, n, (m, n)
        inner = k if form == "c" else inner
        shape = shape[::-1] if form[1:] else shape
        if a is not T.bit and a.bits < 64 and self.chance(0.1) and inner % 8 == 0:
            name = Name(self.fresh("s"), "sparse", a, (shape[0], inner))
            self.write(f"{name.text} = {self.sparse(a, name.shape)}")
            self.names.append(name)
        elif self.chance(0.65):
            kind = a, (shape[0], inner), "a"
            turned = a, kind[1][::-1], "accumulator"
            computed = self.chance(0.15) and f"jm.convert(({self.whole(*turned, 1)}).T, use='a')"
            computed = computed or (self.chance(0.3) and self.changed(self.load(*kind, small=True), a))
            self.keep(computed or self.load(*kind, small=True), *kind, shown=False)
        peak = self.chance(0.5) and self.keep(f"jm.fill(0, {shape[0], 1}, {c})", c, (shape[0], 1), total.use)

        def body():
            if inner == k and shape[1] == n and self.chance(0.7):
                kind = self.family[1], (k, n), "b"
                self.keep(self.load(*kind, small=True), *kind, shown=False)
            first = self.keep(self.product(c, shape, total.use, 0, k=inner), c, shape, total.use, shown=False)
            if peak:
                self.write(f"{peak.text} = max({peak.text}, jm.reduce({first.text}, 'max', 1))")
                self.write(f"{first.text} = {first.text} - {peak.text}")
                if shape[0] == m and self.chance(0.7):
                    self.write(f"{total.text} = {total.text} + {peak.text}")
            self.statements(self.chance(0.1))
            if form == "c":
                self.write(f"{total.text} = max({total.text}, {first.text})")
            given = [(first.text + form[1:], c) if form[0] == use else None for use in "ab"]
            self.add_product(total, k=k, given=given)

        self.over_k(k, body) if self.chance(0.8) else body()

    def take(self):
        """A scalar that the kernel has just written, or that an atomic gives, steers what follows."""
        cell, name = self.output(T.int32, (1, 2)), self.fresh("t")
        self.write(f"{cell}[0, 1] = {self.index()} % 3")
        self.write(f"{name} = int({self.pick(f'{cell}[0, 1]', f'jm.atomic_add({cell}, (0, 1), 1)')})")
        self.names += [Name(name, "uniform")] * 3

    def spill(self):
        """The work-group reads what it wrote, perhaps through another argument."""
        use, shape = self.pick(*USES), self.some_shape()
        dtype = stored(self.pick(*self.family))
        array = self.output(dtype, shape)
        name = array.removesuffix("[me]")
        self.arguments[name] = replace(self.arguments[name], role="small")
        self.write(f"jm.store({array}, (0, 0), {self.whole(dtype, shape, use, 0)})")
        if self.chance(0.3):
            self.write(f"{self.place(array)} = 1")
        if self.chance(0.2):
            self.write(f"jm.store({array}, {self.corner()}, {self.whole(dtype, self.some_shape(), use, 0)})")
        if dtype.bits >= 8 and self.chance(0.5):
            alias = Alias(name, self.pick(0, 0, 4), self.chance(0.3))
            array = self.argument("x", alias) + "[me]"
        self.names.append(Name(array, "array", dtype, shape, small=True))
        if self.chance(0.5):
            kind = dtype, self.some_shape(), self.pick(*USES)
            self.keep(f"jm.load({array}, {self.corner()}, {kind[1]}, use={kind[2]!r})", *kind)
        else:
            self.accumulate()

    def show(self, names):
        for x in (x for x in names if x.role == "value" and x.text[0] != "w"):
            is_batched = self.owners * prod(self.tile) > prod(self.extent)
            if x.shape != self.tile or x.dtype.bits < 8 or is_batched or self.chance(0.4):
                super().show([x])
                continue
            dtype = stored(self.pick(x.dtype, x.dtype, T.float16, T.int8))
            array = self.argument("y", self.array(dtype, self.around(self.extent), "output"))
            self.write(f"jm.store({array}, (row, col), {x.text})")

    def count_up(self):
        dtype, kind = self.pick(T.int32, T.uint64), self.pick("add", "add", "min", "max")
        counters = self.argument("y", Array(dtype, (5,), "counters"))
        self.write(f"jm.atomic_{kind}({counters}, {self.index()} % 5, {self.value(dtype, depth=0)})")
