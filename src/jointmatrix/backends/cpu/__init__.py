"""The CPU back end: vector code for the host, run on a pool of threads."""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.backends.cpu import entry, isa, passes, unmodelled
from jointmatrix.backends.cpu.executable import CpuExecutable
from jointmatrix.backends.cpu.threads import thread_count
from jointmatrix.backends.interface import Compiled, Executable

__all__ = ["inspect", "load", "thread_count"]


def load(program: ir.Program) -> Executable:
    unmodelled.refuse(program)
    instruction_set = isa.selected()
    isa.require(instruction_set)
    module = entry.build(passes.prepare(program, instruction_set, thread_count()), instruction_set)
    return CpuExecutable(program, instruction_set.machine().object(module.text), module.scratch_bytes)


def inspect(program: ir.Program) -> Compiled:
    """The code for the selected instruction set, which this processor need not have."""
    instruction_set = isa.selected()
    program = passes.prepare(program, instruction_set, thread_count())
    text, machine = entry.build(program, instruction_set).text, instruction_set.machine()
    return Compiled(text, machine.assembly(text), machine.object(text), program)
