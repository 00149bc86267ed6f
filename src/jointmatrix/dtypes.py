"""Element types, and how two of them combine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["bool", "uint", "int", "float"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so `is` and `==` agree."""

    name: str
    kind: Kind
    bits: int
    numpy: np.dtype[Any]

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def per_byte(self) -> int:
        """How many elements of an array share a byte."""
        return max(1, 8 // self.bits)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


BY_NAME: dict[str, DType] = {}


def _define(name: str, kind: Kind, storage: Any, bits: int | None = None) -> DType:
    numpy = np.dtype(storage)
    BY_NAME[name] = DType(name, kind, bits or 8 * numpy.itemsize, numpy)
    return BY_NAME[name]


boolean = _define("bool", "bool", np.bool_)
int8 = _define("int8", "int", np.int8)
int16 = _define("int16", "int", np.int16)
int32 = _define("int32", "int", np.int32)
int64 = _define("int64", "int", np.int64)
uint8 = _define("uint8", "uint", np.uint8)
uint16 = _define("uint16", "uint", np.uint16)
uint32 = _define("uint32", "uint", np.uint32)
uint64 = _define("uint64", "uint", np.uint64)
float16 = _define("float16", "float", np.float16)
bfloat16 = _define("bfloat16", "float", ml_dtypes.bfloat16)
float32 = _define("float32", "float", np.float32)
float64 = _define("float64", "float", np.float64)
# All 32 bits of a float32, with leave for `mad` to drop the low 13.
tf32 = _define("tf32", "float", np.float32)
# Arrays of these are packed. Anywhere else, each value has a byte.
bit = _define("bit", "uint", np.uint8, 1)
int4 = _define("int4", "int", np.int8, 4)
uint4 = _define("uint4", "uint", np.uint8, 4)

BY_NUMPY = {dtype.numpy: dtype for dtype in BY_NAME.values() if dtype not in (tf32, bit, int4, uint4)}
_NAMED_BY_NUMPY = BY_NUMPY | {np.dtype(ml_dtypes.int4): int4, np.dtype(ml_dtypes.uint4): uint4}


def find_dtype(value: object) -> DType | None:
    """Our type for a NumPy, ml_dtypes or torch type; None for anything else."""
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype):
        return _NAMED_BY_NUMPY.get(value)
    if isinstance(value, type) and issubclass(value, np.generic):
        return next((dtype for numpy, dtype in _NAMED_BY_NUMPY.items() if numpy.type is value), None)
    if type(value).__name__ == "dtype" and type(value).__module__ == "torch":
        return BY_NAME.get(str(value).removeprefix("torch."))
    return None


def as_dtype(value: object) -> DType:
    dtype = BY_NAME.get(value) if isinstance(value, str) else find_dtype(value)
    if value is bool or value is int or value is float:
        raise TypeError(f"Python's {value.__name__} is no element type; use numpy.{np.dtype(value)}")
    if dtype is None:
        raise TypeError(f"{value!r} is not a supported element type; use one of {', '.join(BY_NAME)}")
    return dtype


def unsigned(bits: int) -> DType:
    return bit if bits == 1 else BY_NAME[f"uint{bits}"]


def sparse_group(dtype: DType) -> int:
    """How many neighbours along K share one nibble of metadata. Half of them are stored."""
    return 2 if dtype is tf32 else 8 if dtype.bits == 4 else 4


def limits(dtype: DType) -> tuple[int, int]:
    """The smallest and largest value of an integer or boolean type."""
    if dtype.kind == "int":
        return -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1
    return 0, 1 if dtype is boolean else (1 << dtype.bits) - 1


def wrap(number: int, dtype: DType) -> int:
    """`number` modulo the range of an integer type."""
    low, high = limits(dtype)
    return (number - low) % (high - low + 1) + low


def rank(dtype: DType) -> int:
    """Booleans promote to integers, and integers to floats."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def promote(x: DType, y: DType) -> DType:
    """PyTorch's promotion. It leaves wide unsigned types open: those mix like uint8, up to int64."""
    if x is y:
        return x
    if rank(x) != rank(y):
        return max(x, y, key=rank)
    if x.is_float:
        return float64 if float64 in (x, y) else float32
    if x.kind == y.kind:
        return max(x, y, key=lambda dtype: dtype.bits)
    signed, other = (x, y) if x.kind == "int" else (y, x)
    return BY_NAME[f"int{min(64, max(signed.bits, 2 * other.bits))}"]
