"""Values of the kernel language that are made of several IR values: packed and sparse operands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, NoReturn, Self

from jointmatrix.dtypes import DType
from jointmatrix.errors import CompileError


@dataclass(frozen=True)
class Packing:
    """What is known at compile time: the elements' type, and the axis that is packed or compressed."""

    dtype: DType
    axis: int


@dataclass(frozen=True)
class Compound:
    """Branches and loops carry its fields one by one. The language's functions call its methods."""

    @classmethod
    def _make(cls, parts: Iterable[Any]) -> Self:
        return cls(*parts)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, field.name) for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))

    def refuse(self, what: str) -> NoReturn:
        raise CompileError(f"{what} cannot take {self}")

    def attribute(self, name: str) -> Any:
        if name not in ("shape", "dtype", "ndim", "T") or not hasattr(self, name):
            raise CompileError(f"{self} has no attribute {name!r} that a kernel can use")
        return getattr(self, name)

    def get(self, key: Any) -> Any:
        self.refuse("an index")

    def put(self, key: Any, value: Any) -> None:
        self.refuse("an assignment")

    def load(self, offset: Any, shape: Any, use: str, dtype: DType | None) -> Any:
        self.refuse("load")

    def store(self, offset: Any, m: Any) -> None:
        self.refuse("store")

    def fill_from(self, source: Any, offset: Any) -> None:
        self.refuse("copy")

    def prefetch(self, offset: Any, shape: tuple[int, int]) -> None:
        self.refuse("prefetch")
