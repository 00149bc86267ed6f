"""An operand's layout as a grid of cells, for the terminal and for pictures."""

from __future__ import annotations

import colorsys
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jointmatrix.isa.instruction import Instruction

_REGISTER_BITS = 32


@dataclass(frozen=True)
class Holders:
    LEGEND: ClassVar = "A cell is lane:element. A lane's elements count in the order of its registers."

    title: str
    lanes: np.ndarray[Any, Any]
    elements: np.ndarray[Any, Any]
    cell: tuple[int, int]  # its rows and columns: bits and 4-bit values are shown a register at a time

    @staticmethod
    def of(row: Instruction, operand: str) -> Holders:
        places, dtype = row.layout(operand), getattr(row, operand)
        rows, cols = places.max((0, 1)) + 1
        holders = np.empty((2, rows, cols), int)
        distinct = int(rows * cols) // places.shape[1]  # later lanes may repeat these
        repeats, places = len(places) > distinct, places[:distinct]
        holders[:, places[..., 0], places[..., 1]] = np.indices(places.shape[:2])
        run = _REGISTER_BITS // dtype.bits if dtype.per_byte > 1 else 1
        cell = (1, run) if operand == "a" else (run, 1)
        title = f"{'C and D' if operand == 'd' else operand.upper()}: {rows} × {cols}"
        title += " stored values" * (row.sparse and operand == "a") + f", {run} in a cell" * (run > 1)
        title += f", and again from lane {distinct} on" * repeats
        lanes, elements = holders[:, :: cell[0], :: cell[1]]
        return Holders(title, lanes, elements, cell)

    def labels(self) -> list[list[str]]:
        return [[f"{i}:{j}" for i, j in zip(*line)] for line in zip(self.lanes, self.elements)]


def lane_colour(lane: int) -> str:
    """Four lanes share a hue. Steps of the golden ratio keep neighbouring hues apart."""
    channels = colorsys.hls_to_rgb((0.58 + lane // 4 * 0.618) % 1, 0.88 - 0.06 * (lane % 4), 0.7)
    return "#" + "".join(f"{round(255 * x):02x}" for x in channels)
