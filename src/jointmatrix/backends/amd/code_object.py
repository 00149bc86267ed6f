"""From a program to a code object."""

from __future__ import annotations

from jointmatrix.backends.amd.linker import link
from jointmatrix.backends.amd.lowering import AmdLowering
from jointmatrix.backends.interface import Compiled
from jointmatrix.backends.llvm.codegen import Machine
from jointmatrix.compiler import ir


def _machine(program: ir.Program) -> Machine:
    return Machine("amdgcn-amd-amdhsa", program.target.name, reloc="pic")


def translate(program: ir.Program) -> tuple[str, bytes]:
    """The LLVM IR, and the code object that is made of it."""
    text = AmdLowering(program).module()
    return text, link(_machine(program).object(text))


def inspect(program: ir.Program) -> Compiled:
    text, binary = translate(program)
    return Compiled(text, _machine(program).assembly(text), binary)
