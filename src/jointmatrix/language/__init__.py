"""The functions of the kernel language. Each is public as `jm.<name>`, and so is `Const`."""

from jointmatrix.frontend.tiles import tiles
from jointmatrix.language.arguments import Array, Const, Matrix, Scalar
from jointmatrix.language.groups import barrier, copy, group_count, group_id, parallel, shared, subgroup_id
from jointmatrix.language.math import (
    ceil,
    cos,
    erf,
    exp,
    exp2,
    floor,
    log,
    log2,
    random,
    rsqrt,
    sin,
    tanh,
    where,
)
from jointmatrix.language.matrices import apply, convert, fill, mad, reduce, scan
from jointmatrix.language.memory import atomic_add, atomic_max, atomic_min, load, prefetch, store
from jointmatrix.language.scalars import bitcast, cdiv, fma, popcount, rint, round_to_tf32, sqrt

__all__ = [
    "Array", "Const", "Matrix", "Scalar",
    "apply", "atomic_add", "atomic_max", "atomic_min", "barrier", "bitcast", "cdiv", "ceil",
    "convert", "copy", "cos", "erf", "exp", "exp2", "fill", "floor", "fma", "group_count", "group_id", "load",
    "log", "log2", "mad", "parallel", "popcount", "prefetch", "random", "reduce", "rint", "round_to_tf32",
    "rsqrt", "scan", "shared", "sin", "sqrt", "store", "subgroup_id", "tanh", "tiles", "where",
]  # fmt: skip
