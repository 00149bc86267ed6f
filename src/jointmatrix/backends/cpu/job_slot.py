"""Where a caller posts a launch for the workers, who watch it in native code.

Waking a thread through the kernel and the GIL can cost more than a whole layer of a network. So after a
launch the workers spin for a while, and the next one reaches them through memory alone.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from jointmatrix.backends.cpu import isa
from jointmatrix.backends.cpu.linker import link
from jointmatrix.backends.cpu.vectors import VectorBuilder
from jointmatrix.backends.llvm.builder import Condition, Val
from jointmatrix.backends.llvm.lowering import ScalarVariable

SPIN_US = 2000
FOREVER_US = 1 << 48


class JobSlot(ctypes.Structure):
    """The caller writes the launch's fields only while it is closed and no worker is inside."""

    _fields_ = (
        ("posted", ctypes.c_int64),  # the launch's number; 0 while it is closed
        ("inside", ctypes.c_int64),
        ("helped", ctypes.c_int64),  # how many workers have run it
        ("helpers", ctypes.c_int64),  # how many may, from the first
        ("scratch_bytes", ctypes.c_int64),
        ("entry", ctypes.c_void_p),
        ("block", ctypes.c_char_p),
        ("claimed", ctypes.c_void_p),
    )


class Routines(NamedTuple):
    post: Callable[..., None]  # (slot, number). With 0 it closes, and spins a while for workers to leave.
    # (slot, worker, seen, scratch, its size). `seen` points to the last number that the worker dealt with.
    # It returns when it has spun for nothing, or when a launch needs more scratch memory.
    serve: Callable[..., None]


class _Writer(VectorBuilder):
    slot: Val

    def params(self, *types: str) -> list[Val]:
        self.slot, *others = (Val(self, type, self.name("%p")) for type in ("ptr", *types))
        return [self.slot, *others]

    def field(self, name: str) -> Val:
        return self.offset(self.slot, getattr(JobSlot, name).offset)

    def read(self, name: str, type: str = "i64") -> Val:
        return self.emit(type, f"load atomic {type}, {self.field(name)} seq_cst, align 8")

    def update(self, name: str, how: str, x: Val | int) -> None:
        self.emit("i64", f"atomicrmw {how} {self.field(name)}, {self.value(x)} seq_cst, align 8")

    def clock(self) -> Val:
        return self.call("llvm.readcyclecounter", "i64")

    def patient(self, since: Val) -> Condition:
        if self.isa.architecture == "x86_64":
            self.call("llvm.x86.sse2.pause", "void")
        else:
            self.call("llvm.aarch64.hint", "void", self.const("i32", 1))  # yield
        return self.compare("ult", self.clock() - since, SPIN_US * self.isa.ticks_per_us)


def _write_post(code: _Writer) -> None:
    _, number = params = code.params("i64")
    code.update("posted", "xchg", number)
    started, closing = code.clock(), code.compare("eq", number, 0)
    with code.repeat(
        lambda: code.all(closing, code.compare("ne", code.read("inside"), 0), code.patient(started))
    ):
        pass
    code.define("post", params, linkage="")


def _write_serve(code: _Writer) -> None:
    _, worker, seen, scratch, room = params = code.params("i64", "ptr", "ptr", "i64")
    since, fits = ScalarVariable(code, "i64"), ScalarVariable(code, "i1")
    since.write(code.clock())
    fits.write(True)
    with code.repeat(lambda: code.all(fits.read(), code.patient(since.read()))):
        number = code.read("posted")
        is_new = code.all(code.compare("ne", number, 0), code.compare("ne", number, code.load("i64", seen)))
        with code.when(is_new):
            code.update("inside", "add", 1)
            # If it is still open now, the caller will wait, so its fields and arrays stay as they are.
            is_open = code.compare("eq", code.read("posted"), number)
            with code.when(code.all(is_open, code.compare("slt", worker, code.read("helpers")))):
                fits.write(code.value(code.compare("sle", code.read("scratch_bytes"), room)))
                with code.when(fits.read()):
                    entry, block, claimed = (code.read(name, "ptr") for name in ("entry", "block", "claimed"))
                    code.emit(
                        "void", f"call void {entry.text}({block}, {scratch}, {claimed}, i64 {FOREVER_US})"
                    )
                    code.update("helped", "add", 1)
                    since.write(code.clock())
            with code.when(fits.read()):
                code.store(number, seen)
            code.update("inside", "sub", 1)
    code.define("serve", params, linkage="")


def module(instruction_set: isa.InstructionSet) -> str:
    code = _Writer(instruction_set)
    _write_post(code)
    _write_serve(_Writer(instruction_set, code))
    return code.text()


@cache
def routines() -> Routines:
    # Not AMX, whose registers the process should ask for only if its kernels may use them.
    native = next(x for x in isa.BY_NAME.values() if not x.has_tiles and not isa.missing(x))
    library = link(native.machine().object(module(native)), *Routines._fields)
    slot, number, pointer = ctypes.POINTER(JobSlot), ctypes.c_int64, ctypes.c_void_p
    return Routines(
        library.function("post", ctypes.CFUNCTYPE(None, slot, number)),
        library.function(
            "serve", ctypes.CFUNCTYPE(None, slot, number, ctypes.POINTER(number), pointer, number)
        ),
    )
