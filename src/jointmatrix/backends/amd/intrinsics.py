"""How LLVM names and types the matrix instructions."""

from __future__ import annotations

import re

from jointmatrix.backends.llvm.builder import Builder, Val, vector
from jointmatrix.backends.llvm.scalars import llvm_type
from jointmatrix.dtypes import DType, bfloat16, float16
from jointmatrix.isa.instruction import Instruction


def has_sign_flags(row: Instruction) -> bool:
    """RDNA's integer instructions take either sign. CDNA's are signed."""
    return "_iu" in row.name


def factor_type(row: Instruction, dtype: DType, count: int) -> str:
    """Of a lane's `count` elements of A or B."""
    is_mfma = row.name.startswith("v_mfma")
    if dtype is float16:
        return vector(count, "half")
    if dtype is bfloat16:
        return vector(count, "bfloat" if is_mfma and count == 8 else "i16")
    if dtype.itemsize > 1:
        return llvm_type(dtype)
    return f"i{8 * count}" if is_mfma and count <= 8 else vector(count // 4, "i32")


def _name(row: Instruction, x: Val) -> str:
    """The instructions that gfx90a has keep its spelling on later chips."""
    name = row.name.removeprefix("v_").replace("_", ".")
    if row.name.startswith("v_mfma") and x.type in ("<4 x half>", "<4 x i16>", "float", "double"):
        name = re.sub(r"bf16$", "bf16.1k", re.sub(r"(x\d+)\.", r"\1", name))
    return f"llvm.amdgcn.{name}"


def multiply(code: Builder, row: Instruction, x: Val, y: Val, sums: Val, *indices: Val) -> Val:
    """One instruction, with no modifier but the signs. `indices` places the values of a sparse A."""
    operands = [x, y, sums, *indices]
    if has_sign_flags(row):
        first, second = (code.const("i1", dtype.kind == "int") for dtype in (row.a, row.b))
        operands = [first, x, second, y, sums, *indices, code.const("i1", False)]
    elif row.name.startswith("v_smfmac"):
        operands[3:] = code.cast("zext", indices[0], "i32"), *2 * [code.const("i32", 0)]
    elif row.name.startswith("v_mfma"):
        operands += 3 * [code.const("i32", 0)]
    return code.call(_name(row, x), sums.type, *operands)
