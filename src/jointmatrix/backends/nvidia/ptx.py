"""From a program to PTX."""

from __future__ import annotations

import re
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.backends.interface import Compiled
from jointmatrix.backends.llvm.codegen import Machine
from jointmatrix.backends.nvidia.hopper.lowering import OPERATIONS, HopperLowering
from jointmatrix.backends.nvidia.hopper.tma import TensorMap
from jointmatrix.backends.nvidia.lowering import FLOAT8_CONVERSIONS_PTX, NvidiaLowering
from jointmatrix.errors import CompileError, DeviceError
from jointmatrix.passes.split_k import SEND_PTX

# The oldest PTX that has the chip and what we use of it. CUDA 12.0's driver (525) reads PTX 8.0.
_PTX_VERSIONS = {100: 86, 120: 87}
_ORDERED_METADATA = 85
# ptxas 13 does not wrap the result of these two, so that -32768 becomes +32768 once it is widened or
# compared. LLVM chooses them wherever it can, so they are replaced in its output.
_SHORT_SIGN_CHANGE = re.compile(r"\b(neg|abs)\.s16\s+(%\w+), (%\w+);")
_THROUGH_32_BITS = r"{ .reg .b32 wide; cvt.s32.s16 wide, \3; \1.s32 wide, wide; cvt.u16.u32 \2, wide; }"
_LOCAL_MEMORY, _MAX_LOCAL_BYTES = re.compile(r"__local_depot\d+\[(\d+)\]"), 512 << 10


class Module(NamedTuple):
    llvm: str
    ptx: str
    tensor_maps: list[TensorMap]


def translate(program: ir.Program) -> Module:
    """In the oldest PTX that has what the program uses. The target says what its driver reads."""
    newest = program.target.ptx
    ops, chip = [*program.body.walk()], program.target.name
    version = _PTX_VERSIONS.get(program.target.generation, 80)
    if any(op.name in OPERATIONS for op in ops):
        hopper = HopperLowering(program)
        text, tensor_maps, chip = hopper.module(), hopper.tma.tensor_maps, chip + "a"
    else:
        text, tensor_maps = NvidiaLowering(program).module(), []
    version = max([version, *(op.attrs["row"]._ptx for op in ops if op.attrs.get("row"))])
    if chip == "sm_89" and re.search(r"e\dm\dx2", text):
        version = max(version, FLOAT8_CONVERSIONS_PTX)
    if any(op.name == "send" for op in ops):
        version = max(version, SEND_PTX)
    if version > newest:
        raise DeviceError(
            f"{program.name} needs PTX {version / 10}, but the driver reads only {newest / 10}; update it"
        )
    if '"mma.sp.' in text and newest >= _ORDERED_METADATA:
        text, version = (
            text.replace('"mma.sp.', '"mma.sp::ordered_metadata.'),
            max(version, _ORDERED_METADATA),
        )
    ptx = Machine("nvptx64-nvidia-cuda", chip, f"+ptx{version}").assembly(text)
    if (local := max(map(int, _LOCAL_MEMORY.findall(ptx)), default=0)) > _MAX_LOCAL_BYTES:
        raise CompileError(
            f"the kernel's matrices take {local:,} bytes of each lane's local memory, but "
            f"{program.target.name} has {_MAX_LOCAL_BYTES:,}; use smaller or fewer matrices",
            program.location,
        )
    return Module(text, _SHORT_SIGN_CHANGE.sub(_THROUGH_32_BITS, ptx), tensor_maps)


def inspect(program: ir.Program) -> Compiled:
    module = translate(program)
    return Compiled(module.llvm, module.ptx, module.ptx.encode() + b"\0", program)
