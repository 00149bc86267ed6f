"""From a program to a code object."""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.backends.amd.linker import link
from jointmatrix.backends.amd.lowering import AmdLowering
from jointmatrix.backends.interface import Compiled
from jointmatrix.backends.llvm.codegen import Machine


def machine(chip: str) -> Machine:
    """With the mixed FMAs, LLVM would round a product to float16 as `x * y + 0`, which has no -0."""
    return Machine("amdgcn-amd-amdhsa", chip, "-fma-mix-insts", reloc="pic")


def translate(program: ir.Program) -> tuple[str, bytes]:
    """The LLVM IR, and the code object that is made of it."""
    text = AmdLowering(program).module()
    return text, link(machine(program.target.name).object(text))


def inspect(program: ir.Program) -> Compiled:
    text, binary = translate(program)
    return Compiled(text, machine(program.target.name).assembly(text), binary, program)
