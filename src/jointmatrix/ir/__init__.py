"""The typed IR. The docstring of `nodes.py` specifies it."""

from jointmatrix.ir.nodes import (
    ARITHMETIC,
    FIRST_SLOTS,
    HALF_STEP,
    Demand,
    Global,
    Matrix,
    Op,
    Options,
    Program,
    Region,
    Scalar,
    Shared,
    Type,
    Value,
)

__all__ = [
    "ARITHMETIC",
    "FIRST_SLOTS",
    "HALF_STEP",
    "Demand",
    "Global",
    "Matrix",
    "Op",
    "Options",
    "Program",
    "Region",
    "Scalar",
    "Shared",
    "Type",
    "Value",
]
