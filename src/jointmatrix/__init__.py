"""Program matrix hardware from Python: one kernel for tensor cores and CPUs."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from jointmatrix import torch_hooks as _torch_hooks  # noqa: F401
from jointmatrix.dtypes import (
    bfloat16,
    bit,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float16,
    float32,
    float64,
    int4,
    int8,
    int16,
    int32,
    int64,
    tf32,
    uint4,
    uint8,
    uint16,
    uint32,
    uint64,
)
from jointmatrix.errors import CompileError, DeviceError, KernelFault, PerformanceWarning
from jointmatrix.isa.table import instructions
from jointmatrix.language import (
    Const,
    apply,
    atomic_add,
    atomic_max,
    atomic_min,
    barrier,
    bitcast,
    cdiv,
    ceil,
    convert,
    copy,
    cos,
    erf,
    exp,
    exp2,
    fill,
    floor,
    fma,
    group_count,
    group_id,
    load,
    log,
    log2,
    mad,
    parallel,
    popcount,
    prefetch,
    random,
    reduce,
    rint,
    round_to_tf32,
    rsqrt,
    scan,
    shared,
    sin,
    sqrt,
    store,
    subgroup_id,
    tanh,
    tiles,
    where,
)
from jointmatrix.operands.packed import Packed, pack
from jointmatrix.operands.patches import Patches
from jointmatrix.operands.pruning import compress, prune
from jointmatrix.operands.quantization import quantize
from jointmatrix.operands.quantized import Quantized
from jointmatrix.operands.sparse import Sparse
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.ops.conv.api import conv2d
from jointmatrix.ops.matmul.api import matmul
from jointmatrix.ops.search.api import butina, nearest, pairwise, within
from jointmatrix.ops.search.metrics import Tversky
from jointmatrix.runtime.array import Array, to_device
from jointmatrix.runtime.benchmark import benchmark
from jointmatrix.runtime.device import emulate
from jointmatrix.runtime.kernel import kernel, persistent

__all__ = [
    "Array", "BitMask", "CompileError", "Const", "DeviceError", "KernelFault", "Packed", "Patches",
    "PerformanceWarning", "Quantized", "Sparse", "Tversky", "apply", "atomic_add", "atomic_max", "atomic_min",
    "barrier", "benchmark", "bfloat16", "bit", "bitcast", "butina", "cdiv", "ceil", "compress", "conv2d",
    "convert", "copy", "cos", "emulate", "erf", "exp", "exp2", "fill", "float8_e4m3fn", "float8_e4m3fnuz",
    "float8_e5m2", "float8_e5m2fnuz", "float16", "float32", "float64", "floor", "fma", "group_count",
    "group_id", "instructions", "int4", "int8", "int16", "int32", "int64", "kernel", "load", "log", "log2",
    "mad", "matmul", "nearest", "pack", "pairwise", "parallel", "persistent", "popcount", "prefetch", "prune",
    "quantize", "random", "reduce", "rint", "round_to_tf32", "rsqrt", "scan", "shared", "sin", "sqrt",
    "store", "subgroup_id", "tanh", "tf32", "tiles", "to_device", "uint4", "uint8", "uint16", "uint32",
    "uint64", "where", "within",
]  # fmt: skip

if not _TYPE_CHECKING:  # to a type checker, it would make every name valid

    def __getattr__(name: str) -> object:
        """`jm.torch` is imported on first use."""
        if name == "torch":
            import jointmatrix.torch

            return jointmatrix.torch
        raise AttributeError(f"module 'jointmatrix' has no attribute {name!r}")
