"""Sub-groups that are suspended at a barrier, or while they poll memory, as LLVM coroutines."""

from __future__ import annotations

from collections.abc import Sequence

from jointmatrix.backends.cpu.isa import CACHE_LINE
from jointmatrix.backends.cpu.vectors import VectorBuilder, round_up
from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.llvm.lowering import ScalarVariable


class Coroutine:
    """Makes a coroutine of the function that `code` is about to write. It is suspended at once.

    The function gains three parameters: its frame, where to put the frame's size, and a flag that says why
    it is suspended. Only LLVM knows that size, so a call with a null frame reports it and does no more.
    """

    def __init__(self, code: VectorBuilder) -> None:
        self.code = code
        self.frame, self.size, self.polling = (Val(code, "ptr", x) for x in ("%frame", "%size", "%polling"))
        null = Val(code, "ptr", "null")
        identity = code.call("llvm.coro.id", "token", code.const("i32", CACHE_LINE), null, null, null)
        code.store(code.call("llvm.coro.size.i64", "i64"), self.size)
        code.branch(code.compare("eq", self.frame, null), "leave", "begin")
        code.begin("begin")
        self.handle = code.call("llvm.coro.begin", "ptr", identity, self.frame)
        # LLVM takes the frame for a fresh allocation, and drops the writes to it unless the handle escapes.
        code.lines.append(f'call void asm sideeffect "", "r"({self.handle})')
        self.suspend()

    def suspend(self, final: bool = False, polling: bool = False) -> None:
        code, resumed = self.code, self.code.name("resumed")
        code.store(code.const("i1", polling), self.polling)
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
        code.define(
            name, [*params, self.frame, self.size, self.polling], attributes="presplitcoroutine noinline"
        )


class Scheduler:
    """Runs `count` calls of a coroutine in turns. Their frames hold only scalars, and lie on the stack."""

    def __init__(self, code: VectorBuilder, name: str, count: int, sample: Sequence[Val]) -> None:
        self.code, self.name, self.count = code, name, count
        self.size, self.polling = code.alloca("i64"), code.alloca(f"[{count} x i8]")
        code.call(name, "void", *sample, Val(code, "ptr", "null"), self.size, self.polling)
        self.pitch = round_up(code.load("i64", self.size), CACHE_LINE)
        self.frames = code.emit("ptr", f"alloca i8, {self.pitch * count}, align {CACHE_LINE}")

    def frame(self, index: Val) -> Val:
        return self.code.offset(self.frames, index * self.pitch)

    def start(self, index: Val, arguments: Sequence[Val]) -> None:
        polling = self.code.offset(self.polling, index)
        self.code.call(self.name, "void", *arguments, self.frame(index), self.size, polling)

    def finish(self) -> None:
        """Each round takes every call to its next barrier. While some poll, only they get a turn."""
        code = self.code
        unfinished, some_poll = ScalarVariable(code, "i1"), ScalarVariable(code, "i1")
        unfinished.write(True)
        some_poll.write(False)
        with code.repeat(unfinished.read):
            released = some_poll.read() ^ 1
            unfinished.write(False)
            some_poll.write(False)
            with code.range(0, self.count) as index:
                frame, polling = self.frame(index), code.offset(self.polling, index)
                with code.when(code.call("llvm.coro.done", "i1", frame) ^ 1):
                    with code.when(released | code.load("i1", polling)):
                        code.call("llvm.coro.resume", "void", frame)
                    unfinished.write(True)
                    some_poll.write(some_poll.read() | code.load("i1", polling))
