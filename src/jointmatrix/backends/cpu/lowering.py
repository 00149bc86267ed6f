"""Lowers a program to the function that runs one sub-group on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.cpu import (
    bit_gemv,
    blockwise,
    elementwise,
    first_last_k,
    gather,
    overlap,
    packing,
    product,
    rules,
    subbyte,
    transfer,
)
from jointmatrix.backends.cpu.coroutine import Coroutine
from jointmatrix.backends.cpu.interrupts import Watch
from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.lanes import can_vectorise
from jointmatrix.backends.cpu.liveness import Liveness
from jointmatrix.backends.cpu.matrices import (
    ArrayRows,
    Buffer,
    Extent,
    Formula,
    Matrix,
    Tile,
    Window,
    buffers,
)
from jointmatrix.backends.cpu.storage import MatrixVariable, Storage
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Index, Val
from jointmatrix.backends.llvm.lowering import Lowering, Variable
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.dtypes import DType, int8, uint8
from jointmatrix.isa.arithmetic import Chain, has_one_nan
from jointmatrix.isa.targets import CPU

SUBGROUP = "subgroup"
MAX_FUSED = 16  # `apply`s in a chain; it bounds the recursion, and the tiles that are held for them


class CpuLowering(Lowering):
    """The function takes the argument block; the work-group's shared arrays; room to pack operands in;
    the sub-group's tiles; three group ids and the sub-group's id; and, if it suspends, its frame."""

    code: VectorBuilder

    def __init__(self, program: ir.Program, isa: InstructionSet) -> None:
        super().__init__(program)
        self.code = code = VectorBuilder(isa)
        self.scalars = code.scalars
        code.scalars.one_nan = has_one_nan(program.target)
        names = {op.name for op in program.body.walk()}
        self.trimmed = not names.isdisjoint(("fill_part", "empty_part", "part"))
        # An atomic in a `while` may be waiting for another sub-group, which must then get its turn.
        loops = (op.regions[0] for op in program.body.walk() if op.name == "while")
        self.polls = {body for body in loops if any(op.name == "atomic" for op in body.walk())}
        self.suspends = program.options.subgroups > 1 and ("barrier" in names or bool(self.polls))
        self.liveness = Liveness(program.body)
        self.block, self.shared, self.packed, tiles = (Val(code, "ptr", code.name("%p")) for _ in range(4))
        self.ids = [Val(code, "i64", code.name("%p")) for _ in range(4)]
        self.storage = Storage(code, tiles)
        self.watch = Watch(code, program, self.shared)
        self.packed_bytes = 0
        self.coroutine: Coroutine | None = None
        self.enclosing: list[set[Buffer | None]] = []  # what each branch or loop round this place holds

    def define(self) -> None:
        params = [self.block, self.shared, self.packed, self.storage.base, *self.ids]
        if self.suspends:
            self.coroutine = Coroutine(self.code)
        self.watch.start()
        self.run(self.program.body, *self.read_arguments(self.block))
        self.watch.finish()
        if self.coroutine:
            self.coroutine.define(SUBGROUP, params)
        else:
            self.code.define(SUBGROUP, params, attributes="alwaysinline")

    # Places for matrices

    def outliving(self, op: ir.Op) -> set[Buffer | None]:
        return buffers(self.values[value] for value in self.liveness.after[op])

    def lower(self, op: ir.Op, *operands: Any) -> Any:
        if not op.regions and not any(isinstance(x.type, ir.Matrix) for x in (*op.operands, *op.results)):
            return super().lower(op, *operands)
        if op.name in ("if", "for", "while"):
            return self.lower_control(op, *operands)
        self.storage.busy = self.outliving(op).union(buffers(operands), *self.enclosing)
        result = super().lower(op, *operands)
        if isinstance(result, Window) and op.results[0] not in self.liveness.deferrable:
            return self.tile(result, op.results[0])
        return result

    def lower_control(self, op: ir.Op, *operands: Any) -> Any:
        if not any(isinstance(result.type, ir.Matrix) for result in op.results):
            return super().lower(op, *operands)
        taken = self.outliving(op)
        self.storage.busy = taken.union(buffers(operands), *self.enclosing)
        tiles = [
            self.tile(x, value) if isinstance(x, Window) else x for x, value in zip(operands, op.operands)
        ]
        self.enclosing.append(taken)
        results = super().lower(op, *tiles)
        self.enclosing.pop()
        return results

    def tile(self, matrix: Matrix, value: ir.Value) -> Tile:
        if isinstance(matrix, Formula):
            return self.evaluate(matrix, buffers([matrix]))[0]
        return matrix if isinstance(matrix, Tile) else self.storage.read(matrix, value.type)

    def window(self, matrix: Matrix) -> Window:
        assert not isinstance(matrix, Formula)
        return matrix if isinstance(matrix, Window) else matrix.window()

    def writable(self, op: ir.Op, matrix: Matrix, value: ir.Value, *others: Matrix) -> Tile:
        """A tile with the matrix's elements that `op` may overwrite while it reads `others`."""
        if isinstance(matrix, Tile) and matrix.buffer not in self.outliving(op) | buffers(others):
            return matrix
        return self.storage.read(self.window(matrix), value.type)

    def matrix_variable(self, value: ir.Value) -> Variable:
        return MatrixVariable(self.storage, self.enclosing[-1], self.trimmed)

    def assign(self, variables: Sequence[Variable], values: Sequence[Any]) -> None:
        matrices = []
        if held := buffers(values):
            self.storage.busy = held.union(*self.enclosing)
        for variable, value in zip(variables, values, strict=True):
            if isinstance(variable, MatrixVariable):
                variable.settle(value)
                matrices.append((variable, value))
            else:
                variable.write(value)
        self.storage.assign(matrices)

    # Work-groups

    def op_group_id(self, op: ir.Op) -> Val:
        return self.ids[int(op.attrs["axis"])]

    def op_subgroup_id(self, op: ir.Op) -> Val:
        return self.ids[3]

    def shared_array(self, kind: ir.Shared, offset: int) -> Strided:
        strides = tuple(kind.dtype.itemsize * prod(kind.storage[axis + 1 :]) for axis in kind.axes)
        return Strided(kind.dtype, self.code.offset(self.shared, offset), kind.shape, strides)

    def op_barrier(self, op: ir.Op) -> None:
        if self.coroutine:
            self.coroutine.suspend()

    def op_stop(self, op: ir.Op) -> None:
        self.watch.leave()

    def run(self, region: ir.Region, *arguments: Any) -> list[Any]:
        if self.coroutine and region in self.polls:
            self.coroutine.suspend(polling=True)
        self.watch.turn(region)
        return super().run(region, *arguments)

    def op_parallel(self, op: ir.Op, count: Val) -> None:
        with self.code.loop(self.ids[3], count, self.program.options.subgroups) as i:
            self.run(op.regions[0], i)

    def op_copy(self, op: ir.Op, target: Strided, source: Strided, row: Val, col: Val) -> None:
        with self.code.when(self.code.compare("eq", self.ids[3], 0)):
            transfer.copy(self.code, target, source, (row, col))

    def op_prefetch(self, op: ir.Op, array: Strided, row: Val, col: Val) -> None:
        """Does nothing: a load fetches its own rows ahead."""

    def op_disjoint(self, op: ir.Op, *arrays: Strided) -> Val:
        holds = overlap.disjoint(self.code, arrays, op.attrs["written"], op.attrs["alike"])
        return self.code.cast("zext", self.code.value(holds, "i1"), "i8")

    # Matrices

    def op_load(self, op: ir.Op, array: Strided, row: Val, col: Val) -> Window:
        return Window(array, (row, col), op.results[0].type.shape)

    def op_store(self, op: ir.Op, array: Strided, matrix: Matrix, row: Val, col: Val) -> None:
        code, corner = self.code, (row, col)
        if not isinstance(matrix, Formula):
            transfer.write(code, self.tile(matrix, op.operands[1]), array, corner)
            return
        # The results go straight to the array if it has room for their whole vectors.
        ready, [tile] = self.prepared(matrix, self.outliving(op))
        fits = not matrix.reads_arrays and first_last_k.takes_vectors(
            code, tile, array, corner, transfer.vector_width(code, tile.shape[1])
        )
        base, pitch = first_last_k.either(
            code, fits, (array.address(*corner), array.strides[0]), (tile.base, tile.pitch)
        )
        elementwise.apply(self, code, ready, [(base, pitch)])
        with code.when(code.compare("eq", fits, 0)):
            transfer.write(code, tile, array, corner)

    def op_load_rows(self, op: ir.Op, array: Strided, rows: Matrix, col: Val) -> Tile:
        kind, numbers = op.results[0].type, self.tile(rows, op.operands[1])
        tile = self.storage.new(kind.dtype, kind.shape, (numbers.extent[0], kind.shape[1]))
        for row, line in transfer.lines(self.code, tile, numbers):
            self.storage.fill(line, Window(array, (row, col), line.extent))
        return tile

    def op_store_rows(self, op: ir.Op, array: Strided, matrix: Matrix, rows: Matrix, col: Val) -> None:
        for row, line in transfer.lines(self.code, *map(self.tile, (matrix, rows), op.operands[1:])):
            transfer.write(self.code, line, array, (row, col))

    def op_element(self, op: ir.Op, matrix: Matrix) -> Val:
        tile = self.tile(matrix, op.operands[0])
        return self.code.load(llvm_type(tile.dtype), tile.base)

    def op_fill(self, op: ir.Op, value: Val) -> Tile:
        return self.op_fill_part(op, value, *op.results[0].type.shape)

    def op_fill_part(self, op: ir.Op, value: Val, rows: Index, cols: Index, skip: Val | None = None) -> Tile:
        tile = self.op_empty_part(op, rows, cols)
        with self.code.when(skip is None or self.code.compare("eq", skip, 0)):
            elementwise.fill(self.code, tile, value)
        return tile

    def op_empty_part(self, op: ir.Op, rows: Index, cols: Index) -> Tile:
        kind = op.results[0].type
        extent = self.code.clamp(rows, 0, kind.shape[0]), self.code.clamp(cols, 0, kind.shape[1])
        return self.storage.new(kind.dtype, kind.shape, extent)

    def op_gather_part(self, op: ir.Op, array: Strided, rows: Val, cols: Val, inside: Val) -> Matrix:
        """Columns from `inside` on are left outside the tile, and so read as zeros."""
        code, extent = self.code, self.code.clamp(cols, 0, op.results[0].type.shape[1])
        tile = self.op_empty_part(op, rows, code.least(inside, extent))
        gather.fill(self, code, op, array, tile)
        return replace(tile.window(), extent=(tile.extent[0], extent))

    def op_part(self, op: ir.Op, matrix: Matrix, count: Val) -> Window:
        axis = op.attrs["axis"]
        extent = subbyte.along(matrix.extent, axis, self.code.clamp(count, 0, matrix.extent[axis]))
        return replace(self.window(matrix), extent=extent)

    def op_append(self, op: ir.Op, matrix: Matrix, more: Matrix, start: Val) -> Tile:
        axis, whole = op.attrs["axis"], self.writable(op, matrix, op.operands[0], more)
        rest = replace(whole, base=whole.address(*subbyte.along((0, 0), axis, start)))
        if isinstance(more, Formula):
            elementwise.apply(self, self.code, self.prepared(more, set())[0], [(rest.base, rest.pitch)])
        else:
            self.storage.fill(replace(rest, shape=op.operands[1].type.shape), self.window(more))
        return replace(whole, extent=subbyte.along(more.extent, axis, start + more.extent[axis]))

    def op_relabel(self, op: ir.Op, matrix: Matrix) -> Matrix:
        return matrix

    def op_flip(self, op: ir.Op, matrix: Matrix) -> Window:
        return self.window(matrix).flip()

    def op_columns(self, op: ir.Op, matrix: Matrix) -> Window:
        (rows, cols), start = matrix.extent, op.attrs["start"]
        count = self.code.clamp(cols - start, 0, op.results[0].type.shape[1])
        return self.window(matrix).part(0, start, (rows, count))

    def op_apply(self, op: ir.Op, *matrices: Matrix) -> Matrix | list[Tile]:
        if isinstance(matrices[0], Window) and (steps := elementwise.window_steps(op)) is not None:
            return matrices[0].then(*steps)

        def common(axis: int) -> Index:
            size = op.attrs["shape"][axis]
            spanning = (x for x, value in zip(matrices, op.operands) if value.type.shape[axis] == size)
            return reduce(self.code.least, (x.extent[axis] for x in spanning))

        formula = Formula(op, matrices, (common(0), common(1)))
        users = self.liveness.deferrable.get(op.results[0], []) if len(op.results) == 1 else []
        can_wait = [user.name for user in users] in (["apply"], ["store"], ["append"])
        if can_wait and formula.depth < MAX_FUSED and can_vectorise(op.regions[0]):
            return formula
        return self.evaluate(formula, self.outliving(op))

    def evaluate(self, formula: Formula, kept: set[Buffer | None]) -> list[Tile]:
        """Runs an `apply`, whose results may overwrite the operands that are not in `kept`."""
        ready, outs = self.prepared(formula, kept, in_place=True)
        elementwise.apply(self, self.code, ready, [(tile.base, tile.pitch) for tile in outs])
        return outs

    def prepared(
        self, formula: Formula, kept: set[Buffer | None], in_place: bool = False
    ) -> tuple[Formula, list[Tile]]:
        """The formula with tiles for leaves, and tiles for its results. With `in_place`, no array changes
        while it runs, and so its leaves may be read where they lie."""
        shape, extent = formula.op.attrs["shape"], formula.extent
        fuses = can_vectorise(formula.op.regions[0])
        leaves: list[Tile] = []

        def prepare(x: Matrix, value: ir.Value) -> Matrix:
            if isinstance(x, Formula) and fuses and value.type.shape == shape:
                return replace(x, operands=tuple(map(prepare, x.operands, x.op.operands)))
            needed: Extent = (
                self.code.least(x.extent[0], extent[0]),
                self.code.least(x.extent[1], extent[1]),
            )
            x, is_whole = replace(x, extent=needed), value.type.shape == shape
            if in_place and fuses and is_whole and isinstance(x, Window) and x.is_as_stored:
                leaves.append(self.storage.new(value.type.dtype, shape, needed))
                return self.where_it_lies(x, leaves[-1])
            leaves.append(self.tile(x, value))
            return leaves[-1]

        ready = replace(formula, operands=tuple(map(prepare, formula.operands, formula.op.operands)))
        dead = {x.buffer: x for x in leaves if x.shape == shape and x.buffer not in kept}
        outs = []
        for dtype in (result.type.dtype for result in formula.op.results):
            spare = next((x for x in dead.values() if x.dtype.itemsize == dtype.itemsize), None)
            if spare:
                outs.append(replace(dead.pop(spare.buffer), dtype=dtype, extent=extent))
            else:
                outs.append(self.storage.new(dtype, shape, extent))
        return ready, outs

    def where_it_lies(self, window: Window, spare: Tile) -> ArrayRows:
        """The window's own rows if they are whole vectors inside its array; else `spare`, filled from it."""
        code, array = self.code, window.array
        width = transfer.vector_width(code, spare.shape[1])
        fits = first_last_k.takes_vectors(code, spare, array, window.corner, width)
        with code.when(code.compare("eq", fits, 0)):
            self.storage.fill(spare, window)
        rows = array.address(*window.corner), array.strides[0]
        return ArrayRows.of(spare, first_last_k.either(code, fits, rows, (spare.base, spare.pitch)))

    def op_reduce(self, op: ir.Op, matrix: Matrix) -> Tile:
        code, kind, axis = self.code, op.attrs["kind"], op.attrs["axis"]
        tile = self.tile(matrix, op.operands[0])
        out = self.storage.new(tile.dtype, op.results[0].type.shape, subbyte.along(tile.extent, axis, 1))

        def in_memory() -> None:
            folded = self.writable(op, tile, op.operands[0])
            elementwise.reduce(code, folded, kind, axis)
            self.storage.fill(out, folded.window().part(0, 0, out.extent))

        fits = axis == 1 and elementwise.fits_registers(code, tile)
        code.choose(fits, lambda: elementwise.reduce_rows(code, tile, kind, out), in_memory)
        return out

    def op_scan(self, op: ir.Op, matrix: Matrix) -> Tile:
        tile = self.writable(op, matrix, op.operands[0])
        elementwise.scan(self.code, tile, op.attrs["kind"], op.attrs["axis"])
        return tile

    def op_pack(self, op: ir.Op, matrix: Matrix) -> Tile:
        values, axis = self.tile(matrix, op.operands[0]), op.attrs["axis"]
        count = values.dtype.per_byte
        extent = subbyte.along(values.extent, axis, (values.extent[axis] + count - 1) // count)
        out = self.storage.new(uint8, op.results[0].type.shape, extent)
        subbyte.pack(self.code, values, out, axis)
        return out

    def op_unpack(self, op: ir.Op, matrix: Matrix) -> Tile:
        return self.unpacked(self.tile(matrix, op.operands[0]), op.results[0].type, op.attrs["axis"])

    def unpacked(self, packed: Tile, kind: ir.Matrix, axis: int) -> Tile:
        size = self.code.least(packed.extent[axis] * kind.dtype.per_byte, kind.shape[axis])
        out = self.storage.new(kind.dtype, kind.shape, subbyte.along(packed.extent, axis, size))
        subbyte.unpack(self.code, packed, out, axis)
        return out

    def op_mad(self, op: ir.Op, a: Matrix, b: Matrix, c: Matrix, *metadata: Matrix) -> Tile:
        total = self.writable(op, c, op.operands[2], a, b, *metadata)
        code, row, (a_type, b_type) = self.code, op.attrs["row"], (x.type for x in op.operands[:2])
        if op.attrs["op"] != "mul" and a_type.shape[0] == 1:
            depth = a_type.shape[1]
            bit_gemv.multiply(code, op.attrs["op"], self.window(a), self.window(b), total, self.packed, depth)
            self.packed_bytes = max(self.packed_bytes, bit_gemv.packed_bytes(code.isa, depth))
            return total
        if total.dtype.is_integer and metadata:
            a, metadata = self.expanded(op, a, metadata[0], total.extent[0]), ()
            a_type = replace(a_type, shape=a.shape)
        if row and row.a.bits == 4:
            a, a_type = self.as_bytes(a, a_type, row.a, axis=1)
            b, b_type = self.as_bytes(b, b_type, row.b, axis=0)
        steps = blockwise.steps_of(
            row, self.program.target, total.dtype, op.attrs["group"] if metadata else 0
        )
        plan: packing.Plan | blockwise.Plan
        if isinstance(steps.rule, Chain) and not metadata:
            padded = steps.padded and a_type.shape[1] % steps.length > 0
            is_large = self.program.options.work_group and min(total.shape) > packing.THIN_ROWS
            isa = code.isa if self.program.target is CPU else code.isa.with_fma_bits()
            plan = packing.plan(isa, a_type, b_type, total, op.attrs["op"], padded, is_large)
            x, y = (self.window(x).then(*rules.used_bits(a_type.dtype)) for x in (a, b))
            product.multiply(code, plan, x, y, total, self.packed, first_last_k.Ends())
        else:
            plan = blockwise.plan(code.isa, steps, a_type, b_type.dtype, total)
            blockwise.multiply(code, plan, total, self.packed, *map(self.window, (a, b, *metadata)))
        self.packed_bytes = max(self.packed_bytes, plan.packed_bytes)
        return total

    def op_mad_step(self, op: ir.Op, a: Matrix, b: Matrix, c: Matrix, first: Val, *last: Any) -> Tile:
        code, total = self.code, self.writable(op, c, op.operands[2], a, b)
        a_type, b_type = (x.type for x in op.operands[:2])
        plan = packing.plan(code.isa, a_type, b_type, total, padded=op.attrs["padded"], is_large=True)
        self.packed_bytes = max(self.packed_bytes, plan.packed_bytes)
        x, y = (self.window(x).then(*rules.used_bits(a_type.dtype)) for x in (a, b))
        is_first = self.scalars.truth(first)
        if not last:
            product.multiply(code, plan, x, y, total, self.packed, first_last_k.Ends(is_first))
            return total
        is_last, array, corner = self.scalars.truth(last[0]), last[1], last[2:]
        direct = first_last_k.direct_part(code, plan, total, is_last, array, corner)
        product.multiply(code, plan, x, y, total, self.packed, direct._replace(is_first=is_first))
        with code.when(is_last):
            first_last_k.write_rest(code, total, direct, array, corner)
        return total

    def expanded(self, op: ir.Op, a: Matrix, metadata: Matrix, rows: Index) -> Tile:
        """The first `rows` of a sparse integer A, as a dense matrix."""
        values, fields = (
            self.tile(replace(x, extent=(self.code.least(rows, x.extent[0]), x.extent[1])), value)
            for x, value in ((a, op.operands[0]), (metadata, op.operands[3]))
        )
        shape, extent = (values.shape[0], 2 * values.shape[1]), (values.extent[0], 2 * values.extent[1])
        out = self.storage.new(values.dtype, shape, extent)
        subbyte.expand(self.code, values, fields, out)
        return out

    def as_bytes(self, matrix: Matrix, kind: ir.Matrix, dtype: DType, axis: int) -> tuple[Tile, ir.Matrix]:
        """The 4-bit values in a matrix of bytes, as int8."""
        rows, cols = kind.shape
        wide = replace(kind, dtype=dtype, shape=(rows, 2 * cols) if axis else (2 * rows, cols))
        values = self.unpacked(self.tile(matrix, ir.Value(kind)), wide, axis)
        return replace(values, dtype=int8), replace(wide, dtype=int8)
