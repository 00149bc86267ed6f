"""From a program to PTX."""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix.backends.interface import Compiled
from jointmatrix.backends.llvm.codegen import Machine
from jointmatrix.backends.nvidia.hopper.lowering import OPERATIONS, HopperLowering, TensorMap
from jointmatrix.backends.nvidia.lowering import NvidiaLowering
from jointmatrix.compiler import ir

# The oldest PTX that has the chip and what we use of it. CUDA 12.0's driver (525) reads PTX 8.0.
_PTX_VERSIONS = {100: 86, 120: 87}
_MIXED_SIGN_WGMMA = 84


class Module(NamedTuple):
    llvm: str
    ptx: str
    tensor_maps: list[TensorMap]


def translate(program: ir.Program) -> Module:
    ops, chip = [*program.body.walk()], program.target.name
    version = _PTX_VERSIONS.get(program.target.generation, 80)
    if any(op.name in OPERATIONS for op in ops):
        hopper = HopperLowering(program)
        text, tensor_maps, chip = hopper.module(), hopper.tensor_maps, chip + "a"
        if any(op.name == "wgmma" and op.attrs["row"].a is not op.attrs["row"].b for op in ops):
            version = _MIXED_SIGN_WGMMA
    else:
        text, tensor_maps = NvidiaLowering(program).module(), []
    return Module(text, Machine("nvptx64-nvidia-cuda", chip, f"+ptx{version}").assembly(text), tensor_maps)


def inspect(program: ir.Program) -> Compiled:
    module = translate(program)
    return Compiled(module.llvm, module.ptx, module.ptx.encode() + b"\0")
