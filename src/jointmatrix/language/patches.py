"""`jm.Patches` inside a kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import DType, int64
from jointmatrix.errors import CompileError
from jointmatrix.frontend import arrays, matrices, scalars
from jointmatrix.frontend.compound import Compound
from jointmatrix.frontend.tracing import emit
from jointmatrix.ir.patches import WindowFacts, Windows


@dataclass(frozen=True)
class PatchesArray(Compound):
    image: ir.Value  # (n, h, w, c)
    windows: Windows
    facts: WindowFacts
    groups: Any  # how many; None if there is no such axis
    group: Any = 0  # the one that an index has picked
    transposed: Any = False

    def __str__(self) -> str:
        return f"a {self.ndim}-D jm.Patches of {self.dtype}"

    @property
    def dtype(self) -> DType:
        dtype: DType = self.image.type.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return 2 if self.groups is None else 3

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = [scalars.convert(x, int64, weak=True) for x in self.windows.size]
        if self.groups is not None:
            return self.groups, *sizes
        return tuple(sizes[::-1] if self.transposed else sizes)

    @property
    def T(self) -> PatchesArray:
        self._need_two_axes(".T")
        return replace(self, transposed=not self.transposed)

    def get(self, key: Any) -> PatchesArray:
        if self.groups is None or isinstance(key, tuple | slice):
            raise CompileError(f"the only index of {self} is that of a group; jm.load reads its elements")
        group = scalars.index(key)
        exists = scalars.binary(
            "and", scalars.compare("le", 0, group), scalars.compare("lt", group, self.groups)
        )
        return replace(self, groups=None, group=scalars.select(exists, group, -1))

    def load(self, offset: Any, shape: Any, use: str, dtype: DType | None) -> ir.Value:
        self._need_two_axes("load")
        operands = self.image, scalars.index(self.group), *self.windows.flattened()
        view = emit("patches", ir.Global(self.dtype, 2), *operands, facts=self.facts)
        view = arrays.transpose(view) if self.transposed else view
        kind = matrices.checked_type(dtype or self.dtype, shape, use)
        loaded = arrays.load(view, arrays.corner(view, offset, "load"), replace(kind, dtype=self.dtype))
        return matrices.convert(loaded, kind.dtype)

    def _need_two_axes(self, what: str) -> None:
        if self.groups is not None:
            raise CompileError(f"{what} needs a 2-D array, not {self}; pick a group with x[i]")
