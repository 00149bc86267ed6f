"""Sub-groups that are suspended at a barrier and resumed after it, as LLVM coroutines."""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix.backends.cpu.isa import CACHE_LINE
from jointmatrix.backends.cpu.vectors import VectorBuilder, round_up
from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.llvm.lowering import ScalarVariable


class Coroutine:
    """Makes a coroutine of the function that `code` is about to write. It is suspended at once.

    The function gains two parameters: its frame, and where to put the frame's size. Only LLVM knows that
    size, so a call with a null frame reports it and does no more.
    """

    def __init__(self, code: VectorBuilder) -> None:
        self.code = code
        self.frame, self.size = Val(code, "ptr", "%frame"), Val(code, "ptr", "%frame_size")
        null = Val(code, "ptr", "null")
        identity = code.call("llvm.coro.id", "token", code.const("i32", CACHE_LINE), null, null, null)
        code.store(code.call("llvm.coro.size.i64", "i64"), self.size)
        code.branch(code.compare("eq", self.frame, null), "leave", "begin")
        code.begin("begin")
        self.handle = code.call("llvm.coro.begin", "ptr", identity, self.frame)
        # LLVM takes the frame for a fresh allocation, and drops the writes to it unless the handle escapes.
        code.lines.append(f'call void asm sideeffect "", "r"({self.handle})')
        self.suspend()

    def suspend(self, final: bool = False) -> None:
        code, resumed = self.code, self.code.name("resumed")
        way = code.call("llvm.coro.suspend", "i8", Val(code, "token", "none"), code.const("i1", final))
        code.lines.append(f"switch {way}, label %suspended [i8 0, label %{resumed}]")
        code.begin(resumed)

    def define(self, name: str, params: Sequence[Val]) -> None:
        code = self.code
        self.suspend(final=True)
        code.lines.append("unreachable")
        code.begin("suspended")
        code.call("llvm.coro.end", "void", self.handle, code.const("i1", 0), Val(code, "token", "none"))
        code.jump("leave")
        code.begin("leave")
        code.define(name, [*params, self.frame, self.size], attributes="presplitcoroutine noinline")


class Scheduler:
    """Runs `count` calls of a coroutine in turns. Their frames hold only scalars, and lie on the stack."""

    def __init__(self, code: VectorBuilder, name: str, count: int, sample: Sequence[Val]) -> None:
        self.code, self.name, self.count = code, name, count
        self.size = code.alloca("i64")
        code.call(name, "void", *sample, Val(code, "ptr", "null"), self.size)
        self.pitch = round_up(code.load("i64", self.size), CACHE_LINE)
        self.frames = code.emit("ptr", f"alloca i8, {self.pitch * count}, align {CACHE_LINE}")

    def frame(self, index: Val) -> Val:
        return self.code.offset(self.frames, index * self.pitch)

    def start(self, index: Val, arguments: Sequence[Val]) -> None:
        self.code.call(self.name, "void", *arguments, self.frame(index), self.size)

    def finish(self) -> None:
        """Each round takes every call to its next barrier."""
        code, unfinished = self.code, ScalarVariable(self.code, "i1")
        unfinished.write(True)
        with code.repeat(unfinished.read):
            unfinished.write(False)
            with code.range(0, self.count) as index:
                frame = self.frame(index)
                with code.when(code.call("llvm.coro.done", "i1", frame) ^ 1):
                    code.call("llvm.coro.resume", "void", frame)
                    unfinished.write(True)
