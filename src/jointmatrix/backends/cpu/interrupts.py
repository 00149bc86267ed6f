"""Lets Ctrl-C end a work-group that is in a long loop.

Each turn of such a loop burns fuel. When that runs out, the sub-group looks whether its launch was stopped,
and if so it ends. Only the main thread handles signals, so that thread also calls into Python now and then.
"""

from __future__ import annotations

import ctypes
from collections.abc import Generator
from math import prod
from typing import Any

from jointmatrix import ir
from jointmatrix.backends.cpu.isa import CACHE_LINE
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.llvm.lowering import ScalarVariable

STOPPED = 3 << 61  # as the count of claimed work-groups, it is past the end of every grid
ASK_US = 100_000  # between calls into Python, each of which may have to wait for the GIL
FUEL = 4096  # in turns of a scalar loop
FEW_TURNS = 64  # a scalar loop that is known to be this short is left as it is
# The words that lie before a thread's scratch memory.
ASK, _CLAIMED, _DUE = (8 * i - CACHE_LINE for i in range(3))


class Listener:
    """A C function that runs Python's signal handlers, and says whether one has raised an exception."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        # Handlers run as soon as Python code does, and only a generator can begin inside a `try`.
        self.turns: Any = self._listen()
        next(self.turns)
        self._function = ctypes.CFUNCTYPE(ctypes.c_int32)(self.turns.__next__)
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value

    def _listen(self) -> Generator[bool, None, None]:
        while True:
            try:
                yield bool(self.errors)
                while True:
                    yield bool(self.errors)
            except GeneratorExit:
                return
            except BaseException as error:
                self.errors[:] = [error]


def enter(code: VectorBuilder, scratch: Val, claimed: Val, now: Val) -> None:
    code.store(claimed, code.offset(scratch, _CLAIMED), 8)
    code.store(now + ASK_US * code.isa.ticks_per_us, code.offset(scratch, _DUE), 8)


def _look(code: VectorBuilder, scratch: Val, fuel: Val) -> None:
    """Refills the fuel, unless the launch was stopped."""
    ask, claimed = (code.load("ptr", code.offset(scratch, word), 8) for word in (ASK, _CLAIMED))
    now = code.call("llvm.readcyclecounter", "i64")
    is_due = code.compare("ugt", now, code.load("i64", code.offset(scratch, _DUE), 8))
    with code.when(code.all(is_due, code.emit("i1", f"icmp ne {ask}, null"))):
        enter(code, scratch, claimed, now)
        with code.when(code.compare("ne", code.emit("i32", f"call i32 {ask.text}()"), 0)):
            code.lines.append(f"store atomic i64 {STOPPED}, {claimed} monotonic, align 8")
    count = code.emit("i64", f"load atomic i64, {claimed} monotonic, align 8")
    code.store(code.select(code.compare("slt", count, STOPPED), code.const("i64", FUEL), 0), fuel, 8)


class Watch:
    """Writes the looks into a sub-group's function."""

    def __init__(self, code: VectorBuilder, program: ir.Program, scratch: Val) -> None:
        self.code, self.scratch, self.costs = code, scratch, _costs(program)

    def start(self) -> None:
        self.exit = self.code.name("stopped")
        if self.costs:
            self.fuel = ScalarVariable(self.code, "i64")
            self.fuel.write(FUEL)

    def turn(self, body: ir.Region) -> None:
        if body not in self.costs:
            return
        code, (empty, goes_on) = self.code, map(self.code.name, ("empty", "fuelled"))
        self.fuel.write(left := self.fuel.read() - self.costs[body])
        is_empty = code.value(code.compare("slt", left, 0))
        code.branch(code.intrinsic("expect", is_empty, code.const("i1", 0)), empty, goes_on)
        code.begin(empty)
        code.routine(_look, self.scratch, answer := code.alloca("i64"))
        self.fuel.write(left := code.load("i64", answer, 8))
        code.branch(code.compare("eq", left, 0), self.exit, goes_on)
        code.begin(goes_on)

    def finish(self) -> None:
        self.code.jump(self.exit)
        self.code.begin(self.exit)

    def leave(self) -> None:
        """Ends the sub-group here."""
        self.code.jump(self.exit)
        self.code.begin(self.code.name("unreached"))


def _costs(program: ir.Program) -> dict[ir.Region, int]:
    """The fuel for a turn of each loop that may be long. The library's scalar loops are short."""
    ops = [*program.body.walk()]
    known = {op.results[0]: op.attrs["value"] for op in ops if op.name == "const"}
    costs = {}
    for op in (op for op in ops if op.name in ("for", "while")):
        inner = [*op.regions[0].walk()]
        elements = sum(prod(x.type.shape) for y in inner for x in y.results if isinstance(x.type, ir.Matrix))
        start, stop = (known.get(x) for x in op.operands[:2]) if op.name == "for" else (None, None)
        is_short = start is not None and stop is not None and abs(stop - start) <= FEW_TURNS
        if any(x.name in ("mad", "mad_step") for x in inner) or not (program.options.for_host or is_short):
            costs[op.regions[0]] = 1 + elements // 16
    return costs
