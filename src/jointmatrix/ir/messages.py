"""What `print` and `assert` write to a kernel's log, and how the host reads it.

The log is the kernel's last parameter, an array of uint64. Its first word counts the words that were asked
for, and its second is 1 + the number of a failed assertion. A record is its message's number + 1, and then
one word for each element of each `Field`: an integer, or the bits of a float64.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import prod

import numpy as np

from jointmatrix.dtypes import DType
from jointmatrix.errors import Location

USED, FAILED, HEADER_WORDS = range(3)


@dataclass(frozen=True)
class Field:
    """The place of a run-time scalar or matrix."""

    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Replacement:
    """`{value!conversion:spec}` in an f-string."""

    value: object
    conversion: bool
    spec: str


@dataclass(frozen=True)
class FString:
    parts: tuple[object, ...]


@dataclass(frozen=True)
class Message:
    text: FString
    words: int  # of a record
    location: Location
    is_assertion: bool


def filled(template: object, words: Iterator[int], exact: bool = False) -> object:
    """The Python value of a template. A narrow float has its shortest digits, unless `exact`."""
    match template:
        case Field(dtype, shape):
            raw = np.fromiter(islice(words, prod(shape)), np.uint64)
            values = (raw.view(np.float64) if dtype.is_float else raw).astype(dtype.numpy)
            if shape:
                return values.reshape(shape)
            return float(values[0] if exact else str(values[0])) if dtype.is_float else values[0].item()
        case Replacement(value, conversion, spec):
            item = filled(value, words, exact=bool(spec))
            if spec and not conversion and isinstance(item, np.ndarray):
                numbers = item.astype(np.float64) if item.dtype.kind not in "biu" else item
                texts = np.array([[format(x, spec) for x in row] for row in numbers.tolist()])
                return np.array2string(texts, formatter={"all": str})
            return format(repr(item) if conversion else item, spec)
        case FString(parts):
            return "".join(str(filled(part, words)) for part in parts)
        case tuple() | list():
            return type(template)(filled(item, words) for item in template)
    return template
