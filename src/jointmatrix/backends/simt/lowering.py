"""What every GPU's lowering shares: lanes, work-groups, and the parts that lower the other operations."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.llvm.builder import Index, Val, vector
from jointmatrix.backends.llvm.lowering import Lowering, Variable
from jointmatrix.backends.llvm.memory import Strided
from jointmatrix.backends.simt.copies import Copies
from jointmatrix.backends.simt.fragments import ROLLED, Fragment
from jointmatrix.backends.simt.gather import Gather
from jointmatrix.backends.simt.layouts import Layouts
from jointmatrix.backends.simt.matrices import Matrices, MatrixVariable
from jointmatrix.backends.simt.products import Products
from jointmatrix.backends.simt.reductions import Reductions
from jointmatrix.backends.simt.shared import SharedArray
from jointmatrix.backends.simt.tiles import Tiles
from jointmatrix.dtypes import DType
from jointmatrix.errors import CompileError, PerformanceWarning
from jointmatrix.isa.layouts import Layout

_MAX_ARGUMENT_BYTES = 3584  # of a driver's 4,096; the rest is for what a back end adds


class GpuLowering(Lowering):
    """A sub-group's operations take effect in program order, so its lanes meet round each write."""

    global_pointer = "ptr addrspace(1)"
    thread: Val  # i32, within the work-group
    lane: Val  # i32
    shared_base: Val  # i32
    # A vendor's lowering makes these.
    layouts: Layouts
    matrices: Matrices
    products: Products
    tiles: Tiles
    copies: Copies

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.threads = program.options.subgroups * program.target.lanes
        self.by_lane = False
        self._may_warn = True
        self._sources: dict[str, tuple[Val, int]] = {}  # the word and place that an element was taken from

    @cached_property
    def gather(self) -> Gather:
        return Gather(self)

    def parts(self) -> list[object]:
        return [self, self.matrices, Reductions(self), self.products, self.tiles, self.copies, self.gather]

    @abstractmethod
    def opaque(self, x: Val) -> Val:
        """`x`, of which LLVM knows nothing."""

    @abstractmethod
    def shuffle_word(self, word: Val, lane: Index) -> Val:
        """The i32 that `lane` holds."""

    @abstractmethod
    def sync_lanes(self) -> None:
        """Orders the memory accesses of a sub-group's lanes."""

    def argument_words(self) -> int:
        """The length of the block that `read_arguments` reads."""
        program = self.program
        words = 3 + sum(1 + 2 * getattr(param.type, "ndim", 0) for param in program.body.params)
        if 8 * words > _MAX_ARGUMENT_BYTES:
            raise CompileError(
                f"the arguments take {8 * words:,} bytes (8 for each, and 16 for each axis of an array), but "
                f"the limit on {program.target.name} is {_MAX_ARGUMENT_BYTES:,}; stack them in fewer arrays",
                program.location,
            )
        return words

    def loop_hint(self, op: ir.Op) -> str:
        return ROLLED if op.attrs.get("rolled") else ""

    def alignment(self, dtype: DType) -> int:
        return dtype.itemsize

    def shared_array(self, kind: ir.Shared, offset: int) -> Strided:
        return SharedArray.of(kind, self.shared_base + offset, self.program.options.unchecked)

    def origin(self, layout: Layout) -> list[Index]:
        """This lane's row and column, as i32."""
        position: list[Index] = [0, 0]
        for index, place in enumerate(layout.lane_bits):
            if place:
                position[place[0]] |= (self.lane >> index & 1) << place[1]
        return position

    def wide(self, x: Index) -> Index:
        return self.code.resize(x, "i64")

    def shuffle(self, x: Val, lane: Index) -> Val:
        code = self.code
        if x.type in ("i8", "i16"):
            return code.cast("trunc", self.shuffle_word(code.cast("zext", x, "i32"), lane), x.type)
        words = [self.shuffle_word(word, lane) for word in self.split(x, "i32")]
        return self.join(words, x.type)

    def split(self, x: Val, element: str) -> list[Val]:
        """The bits of `x` as smaller values, lowest first."""
        count = _bits(x.type) // _bits(element)
        if count == 1:
            return [self.code.cast("bitcast", x, element)]
        whole = self.code.cast("bitcast", x, vector(count, element))
        parts = [self.code.extract(whole, index) for index in range(count)]
        self._sources.update((part.text, (x, index)) for index, part in enumerate(parts))
        return parts

    def join(self, parts: Sequence[Val], type: str) -> Val:
        """The reverse of `split`."""
        whole = self._sources.get(parts[0].text, (parts[0],))[0]
        intact = all(self._sources.get(part.text) == (whole, index) for index, part in enumerate(parts))
        if not intact or _bits(whole.type) != _bits(type):
            whole = parts[0] if len(parts) == 1 else self.code.pack(parts)
        return self.code.cast("bitcast", whole, type)

    def words(self, elements: Sequence[Val]) -> list[Val]:
        """Narrow elements packed into i32; others as they are."""
        count = 32 // _bits(elements[0].type)
        if count < 2 or len(elements) % count:
            return [*elements]
        return [self.join(elements[i : i + count], "i32") for i in range(0, len(elements), count)]

    def elements(self, words: Sequence[Val], type: str) -> list[Val]:
        return [part for word in words for part in self.split(word, type)]

    @contextmanager
    def writing(self, writes: bool = True) -> Iterator[None]:
        if writes:
            self.sync_lanes()
        yield
        if writes:
            self.sync_lanes()

    @contextmanager
    def each_lane(self) -> Iterator[None]:
        self.by_lane = True
        yield
        self.by_lane = False

    @contextmanager
    def once(self) -> Iterator[None]:
        with (
            self.writing(not self.by_lane),
            self.code.when(self.by_lane or self.code.compare("eq", self.lane, 0)),
        ):
            yield

    def op_atomic(self, op: ir.Op, array: Strided, value: Val, *indices: Val) -> Val:
        atomic = super().op_atomic
        if self.by_lane:
            return atomic(op, array, value, *indices)
        with self.writing():
            first = self.code.compare("eq", self.lane, 0)
            [old] = self.code.choose(first, lambda: [atomic(op, array, value, *indices)], lambda: [value])
        return self.shuffle(old, 0)

    def op_subgroup_id(self, op: ir.Op) -> Val:
        # The shuffle shows the assembler that all lanes agree, and the mask shows LLVM the range.
        number = self.thread // self.program.target.lanes
        if not self.by_lane:  # there, some lanes may not come to a shuffle
            number = self.shuffle_word(number, 0)
        mask = (1 << (self.program.options.subgroups - 1).bit_length()) - 1
        return self.code.cast("zext", number & mask, "i64")

    def op_stop(self, op: ir.Op) -> None:
        """Barriers do not wait for a sub-group that has ended. A lane that fails alone must go on."""
        if not op.attrs["by_lane"]:
            self.code.lines.append("ret void")
            self.code.begin(self.code.name("unreached"))

    def op_parallel(self, op: ir.Op, count: Val) -> None:
        with (
            self.writing(),
            self.each_lane(),
            self.code.loop(self.wide(self.thread), count, self.threads) as i,
        ):
            self.run(op.regions[0], i)

    def lower(self, op: ir.Op, *operands: Any) -> Any:
        """Warns of the first matrix of a user's kernel that does not fit in registers."""
        before = len(self.code.allocas)
        results = super().lower(op, *operands)
        if self._may_warn and (
            any("alloca [" in text for text in self.code.allocas[before:])
            or (isinstance(results, Fragment) and self._overfills(results))
        ):
            self._may_warn = False
            message = (
                f"a matrix of {self.program.name} does not fit in {self.program.target.name}'s registers, "
                f"and so lies in local memory, which is slow; use smaller tiles\n{op.location}"
            )
            warnings.warn_explicit(message, PerformanceWarning, *op.location.of_user()[:2])
        return results

    def _overfills(self, matrix: Fragment) -> bool:
        """A lane of a 32-lane chip has 255 registers, and the assembler spills what is left."""
        return self.program.target.lanes == 32 and len(matrix.registers) * matrix.dtype.itemsize >= 4 * 256

    def matrix_variable(self, value: ir.Value) -> Variable:
        return MatrixVariable(self.matrices, self.layouts.variable_fragment(value))

    def op_for(self, op: ir.Op, start: Val, stop: Val, step: Val, *carried: Any) -> list[Any]:
        with self.copies.rows_found_before(op), self.gather.rows_found_before(op):
            return super().op_for(op, start, stop, step, *carried)


def _bits(type: str) -> int:
    if type.startswith("<"):
        count, element = type[1:-1].split(" x ")
        return int(count) * _bits(element)
    return {"half": 16, "bfloat": 16, "float": 32, "double": 64}.get(type) or int(type[1:])
