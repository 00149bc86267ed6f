"""The typed IR: structured, in SSA form, and run once for each sub-group.

A work-group kernel starts as a program of one sub-group that holds whole tiles. A CPU can run it so; for a
GPU, the passes spread it over several.

The frontend has already promoted types, so an operation's scalar operands have one type unless its line
below says otherwise. Indices, sizes and coordinates are int64. `[x]` is an attribute.

Scalars. Float arithmetic is on float32, tf32 (as float32) and float64 only. None of these can trap.
    const [value]                   a Python number that the result's type holds exactly
    add sub mul neg abs min max     integers wrap; float min and max pass NaN on, and order -0 below +0
    div sqrt rint fma               floats
    exp2                            float32, on NVIDIA targets; as in `isa/ex2.py`
    floordiv mod                    integers; as in Python, but 0 for a zero divisor
    shl shr                         integers; a count that is negative or too large gives 0, or the sign
    and or xor                      integers and booleans
    popcount                        integers; the result has the operand's type
    lt le eq ne                     to a boolean; with a NaN only `ne` is true
    select(condition, x, y)
    cast                            as `convert`; floats of under 32 bits only to and from float32; never
                                    to a boolean
    bitcast
    group_id [axis], group_count [axis], subgroup_id

Control. Results are the values that the last region to run yields.
    if(condition) then, else
    for(start, stop, step, *carried) body(i, *carried)      no turn if `step` is 0
    while(condition, *carried) body(*carried)               the body yields (condition, *carried)
    tiles(*shape, *carried) body(*corner, *carried) [tile]  as `jm.tiles`; a pass makes it a `for`
    parallel(n) body(i)                                     spread over the work-group's lanes
    barrier [pending]               also completes each `copy` but those since the last `pending` barriers;
                                    with None it completes none, and does not count among them
    stop [by_lane]                  the sub-group ends, after a failed `assert`. By lane, it may go on
A `for` may be marked `rolled`, not to be unrolled, and `independent`, if its turns share no global memory.
A `for` or `if` is marked `divergent` if a pass made sub-groups differ in it.

Arrays. Outside an array, and in all of an `index` view that is out of range, reads give 0 and writes are
dropped; for `index`, `get`, `set` and `atomic` the checker reports it.
    shared [offset]                 the same memory for all sub-groups, and on each turn of a loop
    size(array) [axis]
    index(array, i) [axis]          drops that axis; by default the first, and in a shared array no other
    exists(array)                   false in a view that was indexed out of range
    transpose(array)                reverses the axes
    slice(array, start, stop) [axis]    that part of a global array; the bounds are clipped to it
    aligned(array) [axis]           the same array, with a promise: neighbours along `axis` touch, and the
                                    address and the other strides (of axes longer than 1) are multiples of 16
    patches(array, group, *windows) [facts]     a 2-D view for `load`, as in patches.py; group -1 is zeros
    get(array, *indices), set(array, value, *indices)      with [checked], `get` may be outside
    atomic(array, value, *indices) [kind: add, min, max; on uint8: and, or]   gives the old value. On NVIDIA,
                                    a float32 sum in global memory takes and gives subnormals as zeros
    copy(shared, array, row, col)   by the whole work-group; both are 2-D and of one type. [unit] promises
                                    sizes of 30 bits, and that so many bytes at a time are aligned neighbours,
                                    all inside the array or all outside it
    gather(shared, array) of_row, of_column [run]           a `copy` whose element (i, j) has the int32
                                    indices `of_row(i) + of_column(j)`. So many columns at a time are aligned
                                    neighbours along the last axis, all inside the array or all outside it.
                                    [small] promises the rows and columns of `patches` with a small window;
                                    [through_l1] is a hint
    prefetch(array, row, col) [shape]

Matrices.
    load(array, row, col), store(array, matrix, row, col)   the array is 2-D and of the matrix's type.
                                    With [checked], it may leave a shared array even in an unchecked program.
                                    [whole] promises that an `aligned` array ends on a multiple of 16 bytes
    load_rows(array, rows, col), store_rows(array, matrix, rows, col)       the same, but row i is the
                                    array's row `rows[i, 0]`, an int64. A store's rows differ, or are outside
    fill(scalar)
    element(matrix)                 the scalar in a matrix of one element
    relabel(matrix)                 the same elements for another use
    flip(matrix)                    the transpose
    columns(matrix) [start]         as many columns as the result has
    pack(matrix) [axis]             from bits or 4-bit values to uint8: neighbours along `axis` share a byte,
                                    lowest first, and a last byte's spare bits are 0
    unpack(matrix) [axis]           the reverse. Otherwise such values are only moved, and `bitcast` to and
                                    from the 8-bit type of their sign, which holds the same number
    apply(*matrices) body(*elements, row, col) [shape]      an axis of length 1 broadcasts; any number
                                    of results; the body runs once for each element, in no fixed order
    reduce(matrix) [kind: add, min, max; axis]              while n > 1: h is the largest power of two
                                    below n; x[i] = kind(x[i], x[i + h]) for i + h < n; n = h
    scan(matrix) [kind: add, min, max; axis]                Sklansky's: for h = 1, 2, 4 and so on, and each i
                                    with i & h: x[i] = kind(x[i - i % h - 1], x[i])
    mad(a, b, c) [row, op]          the result has c's type. With a row of the table: that instruction for
                                    each of its K steps, ascending, K padded with zeros. With None: a and b
                                    are cast to c's type, then c = fma(a[i, k], b[k, j], c) for ascending k
                                    (integers wrap). A float16 c is summed in float32, and rounded after
                                    every `HALF_STEP` values of k and at the end.
                                    With `op` "and" or "xor" in place of "mul", a and b are uint8, and each
                                    product is the population count of `x op y`. With a row of 4-bit types
                                    they are uint8 too, and each byte holds two values of K.
    mad(a, b, c, metadata) [row, op, group]
                                    a has half of b's K. The metadata is uint8, XORed with `FIRST_SLOTS` so
                                    that zero padding is valid. Each of its nibbles, low first, serves
                                    `group` rows of b. If 4, its two 2-bit fields, low first, say which of
                                    them meet the next two columns of a. If 2, the next column meets the first
                                    (0x4) or the second (0xE). Then it is as if a were dense, and b had only
                                    those rows: blocks and `HALF_STEP` count the columns of a.

A back end may define more operations, with the functions that emit them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

from jointmatrix.dtypes import DType
from jointmatrix.errors import Location
from jointmatrix.ir.messages import Message
from jointmatrix.isa.targets import Target

HALF_STEP = 16
FIRST_SLOTS = 0x44  # a byte of sparse metadata that is valid for every type

# The operations that only compute a scalar from scalars.
ARITHMETIC = frozenset({
    "const", "add", "sub", "mul", "neg", "abs", "min", "max", "div", "sqrt", "rint", "fma", "floordiv", "mod",
    "shl", "shr", "and", "or", "xor", "popcount", "lt", "le", "eq", "ne", "select", "cast", "bitcast", "exp2",
})  # fmt: skip


@dataclass(frozen=True)
class Scalar:
    dtype: DType
    weak: bool = False  # it stands for a Python number, so it takes the type of what it meets

    def __str__(self) -> str:
        return f"a scalar of {self.dtype}"


@dataclass(frozen=True)
class Matrix:
    dtype: DType
    shape: tuple[int, int]
    use: str

    def __str__(self) -> str:
        return f"a {self.shape} matrix of {self.dtype} with use={self.use!r}"


@dataclass(frozen=True)
class Global:
    """An array that the caller passed, or a view of one. Sizes and strides are run-time values."""

    dtype: DType
    ndim: int

    def __str__(self) -> str:
        return f"a {self.ndim}-D array of {self.dtype}"


@dataclass(frozen=True)
class Shared:
    """A work-group's array, or a view of one."""

    dtype: DType
    storage: tuple[int, ...]  # the shape that was allocated
    axes: tuple[int, ...]  # which of its axes this view has

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.storage[axis] for axis in self.axes)

    @property
    def storage_bytes(self) -> int:
        return prod(self.storage) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"a shared {self.shape} array of {self.dtype}"


Type = Scalar | Matrix | Global | Shared


@dataclass(eq=False, slots=True)
class Value:
    type: Any  # a Type; each operation knows which


@dataclass(eq=False, slots=True)
class Op:
    name: str
    operands: list[Value]
    results: list[Value]
    attrs: dict[str, Any]
    regions: list[Region]
    location: Location
    writes: Value | None = None  # the array that it changes


@dataclass(eq=False, slots=True)
class Region:
    params: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every operation, each before those inside it."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(frozen=True)
class Options:
    """How a kernel is launched. Users set `subgroups`, `work_group` and `stages`."""

    subgroups: int = 1
    cluster: int = 1  # how many work-groups, neighbours on axis 0, run together
    # Matrices may have any shape, and the kernel promises that it stays inside its shared arrays and
    # that its shared tiles start on multiples of 16 bytes. The checker holds it to that.
    unchecked: bool = False
    work_group: bool = False  # its matrices belong to the whole work-group
    workers: int | None = None  # if only the first so many sub-groups take part in barriers
    gathers: bool = False  # those after the workers gather patches
    halved: bool = False  # Hopper's pipeline, with half of a processor's registers and shared memory
    # Hints, which change no result.
    portable: bool = False  # the passes use none of Hopper's instructions
    # An op chose its tiles for the CPU, whatever the target. No GPU's passes see it under emulation, and its
    # threads keep to the ops' workspace.
    for_host: bool = False
    stages: int | None = None  # how many turns of a loop have their tiles in shared memory at once
    row_major: bool = False  # `tiles` go across before they go down, which suits few columns of short tiles
    registers: int = 0  # the most that a lane should use; 0 leaves it to the assembler
    pdl_wait: bool = False  # it may be set up while the kernel before it still runs
    pdl_input: str | None = None  # the only parameter that that kernel writes; then only its loads wait
    pdl_launch: bool = False  # a kernel that follows this one should be set up at once


@dataclass(frozen=True)
class Demand:
    """Each launch must check that an integer parameter is a multiple of `size`, for the sake of `rule`."""

    param: int
    size: int
    rule: str
    location: Location


@dataclass(eq=False)
class Program:
    """A kernel for one target. The body's parameters are scalars and `Global` arrays."""

    name: str
    target: Target
    options: Options
    body: Region
    names: list[str]  # of the parameters, for messages
    location: Location
    shared_bytes: int = 0
    stages: int = 1  # how many turns' tiles the passes keep in shared memory
    written: frozenset[int] = frozenset()  # the parameters that it may write to
    demands: list[Demand] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # if there are any, the last parameter is their log
