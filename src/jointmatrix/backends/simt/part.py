"""A GPU's lowering is made of parts, each with the `op_<name>` methods of one kind of operation."""

from __future__ import annotations

from abc import ABC
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jointmatrix.backends.simt.lowering import GpuLowering


class Part(ABC):  # noqa: B024
    def __init__(self, gpu: GpuLowering) -> None:
        self.gpu, self.program, self.code, self.scalars = gpu, gpu.program, gpu.code, gpu.scalars
