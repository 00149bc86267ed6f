"""From a program to a code object."""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.backends.amd.linker import link
from jointmatrix.backends.amd.lowering import AmdLowering
from jointmatrix.backends.amd.rematerialize import RematerializingLowering
from jointmatrix.backends.interface import Compiled
from jointmatrix.backends.llvm.codegen import Machine

_NO_SPILLS = b".vgpr_spill_count\0"  # in the metadata's MessagePack


def machine(chip: str) -> Machine:
    """With RDNA's 16-bit registers, LLVM ends the process on some operations on bytes."""
    return Machine("amdgcn-amd-amdhsa", chip, "-real-true16", reloc="pic")


def _reduces_beside_products(program: ir.Program) -> bool:
    """Such a loop nearly always spills, which is slow to compile, and does not notice a few more integer
    operations."""
    loops = (op for op in program.body.walk() if op.name in ("for", "while"))
    return any({"mad", "reduce"} <= {x.name for x in loop.regions[-1].ops} for loop in loops)


def translate(program: ir.Program) -> tuple[str, bytes]:
    """The LLVM IR, and the code object that is made of it."""
    lowerings = AmdLowering, RematerializingLowering
    for lowering in lowerings[_reduces_beside_products(program) :]:
        text = lowering(program).module()
        if _NO_SPILLS in (image := machine(program.target.name).object(text)):
            break
    return text, link(image)


def inspect(program: ir.Program) -> Compiled:
    text, binary = translate(program)
    return Compiled(text, machine(program.target.name).assembly(text), binary, program)
