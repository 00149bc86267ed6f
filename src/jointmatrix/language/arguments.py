"""What the language's functions take beside values: constants and element types."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

from jointmatrix import dtypes
from jointmatrix.dtypes import DType
from jointmatrix.errors import CompileError
from jointmatrix.frontend.tracing import describe

Const: TypeAlias = Annotated[Any, "Const"]
"""Annotates a kernel's parameter as a compile-time constant."""

# These only tell the reader what a kernel's value is. The compiler infers the types.
Array: TypeAlias = Annotated[Any, "Array"]  # global or shared; plain, packed or sparse
Matrix: TypeAlias = Annotated[Any, "Matrix"]
Scalar: TypeAlias = Annotated[Any, "Scalar"]


def element_type(x: Any) -> DType:
    if not isinstance(x, DType | str):
        raise CompileError(f"an element type such as jm.float32 is needed here, not {describe(x)}")
    return dtypes.as_dtype(x)
