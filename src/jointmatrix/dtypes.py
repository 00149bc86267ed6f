"""Element types, and how two of them combine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["bool", "uint", "int", "float"]
# What a float keeps for specials: its top exponent, as in IEEE 754; only the all-ones NaN ("fn"); or only the
# pattern of -0, which is its NaN ("fnuz"). The last also has a bias that is one larger.
Specials = Literal["ieee", "fn", "fnuz"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so `is` and `==` agree."""

    name: str
    kind: Kind
    bits: int
    numpy: np.dtype[Any]
    exponent_bits: int = 0
    fraction_bits: int = 0
    specials: Specials = "ieee"

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_small_float(self) -> bool:
        """Such a type is held as its bits, and computes in float32."""
        return self.is_float and self.bits < 32

    @property
    def is_float8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - (self.specials != "fnuz")

    @property
    def min_exponent(self) -> int:
        """Of a normal float. A subnormal counts as having it too."""
        return 1 - self.bias

    @property
    def largest(self) -> float:
        """The largest finite float."""
        top = (1 << self.exponent_bits) - 1 - (self.specials == "ieee")
        return (2 - (1 + (self.specials == "fn")) * 2.0**-self.fraction_bits) * 2.0 ** (top - self.bias)

    @property
    def nan_bits(self) -> int:
        """The NaN that a conversion to this type gives."""
        return (1 << self.bits - 1) - (self.specials != "fnuz")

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


def _float(name: str, storage: Any, exponent: int, fraction: int, specials: Specials = "ieee") -> DType:
    BY_NAME[name] = DType(
        name, "float", 1 + exponent + fraction, np.dtype(storage), exponent, fraction, specials
    )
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
float8_e4m3fn = _float("float8_e4m3fn", ml_dtypes.float8_e4m3fn, 4, 3, "fn")
float8_e5m2 = _float("float8_e5m2", ml_dtypes.float8_e5m2, 5, 2)
float8_e4m3fnuz = _float("float8_e4m3fnuz", ml_dtypes.float8_e4m3fnuz, 4, 3, "fnuz")
float8_e5m2fnuz = _float("float8_e5m2fnuz", ml_dtypes.float8_e5m2fnuz, 5, 2, "fnuz")
float16 = _float("float16", np.float16, 5, 10)
bfloat16 = _float("bfloat16", ml_dtypes.bfloat16, 8, 7)
float32 = _float("float32", np.float32, 8, 23)
float64 = _float("float64", np.float64, 11, 52)
# All 32 bits of a float32, with leave for `mad` to drop the low 13.
tf32 = _float("tf32", np.float32, 8, 23)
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
