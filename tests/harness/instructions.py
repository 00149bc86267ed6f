"""The matrix instructions as AMD's calculator describes them, apart from our rows.

It lacks gfx950, whose own instructions follow the formulas of gfx942's.
"""

import re
from typing import NamedTuple

import numpy as np

CDNA2, CDNA3, CDNA4, RDNA3, RDNA4 = "CDNA2", "CDNA3", "CDNA4", "RDNA3", "RDNA4"
FAMILIES = {
    "gfx90a": CDNA2,
    "gfx942": CDNA3,
    "gfx950": CDNA4,
    **{f"gfx11{x:02}": RDNA3 for x in (0, 1, 2, 3, 50, 51, 52, 53)},
    "gfx1200": RDNA4,
    "gfx1201": RDNA4,
}


def wave(family):
    return 32 if family in (RDNA3, RDNA4) else 64


class Product(NamedTuple):
    family: str
    mnemonic: str
    side: int
    k: int
    elements: tuple[str, str]  # of A and of B

    @property
    def sparse(self):
        return self.mnemonic.startswith("v_s")

    def layout(self, operand):
        """`[lane, element] -> (row, col)` for "A", "B" or "D". A sparse A has the places of a dense one:
        each four of them have two stored values, and the next four bits of the indices."""
        lanes, is_half = wave(self.family), self.elements[0] in ("f16", "bf16")
        count = self.side * (self.side if operand == "D" else self.k) // lanes
        count *= 2 if self.family == RDNA3 and operand != "D" else 1
        lane, i = np.indices((lanes, count))
        block, across = divmod(lane, self.side)
        if operand == "D":
            row = {RDNA3: 2 * i + block, RDNA4: 8 * block + i}.get(
                self.family, 8 * (i // 4) + 4 * block + i % 4
            )
            return np.stack((4 * i + block if self.elements[0] == "f64" else row, across), axis=-1)
        k, half = count * block + i, count // 2
        if self.family == RDNA3:
            k = i
        elif self.family == RDNA4 and is_half:
            k = count * (i // half) + half * block + i % half
        return np.stack((across, k) if operand == "A" else (k, across), axis=-1)


# The ends of the names of LLVM's intrinsics.
_HALVES = ("f16", "bf16")
_FLOAT8 = ("fp8.fp8", "fp8.bf8", "bf8.fp8", "bf8.bf8")
_FIRST_FLOATS = [
    *(f"mfma.f32.{shape}{x}" for shape in ("32x32x8", "16x16x16") for x in ("f16", "bf16.1k")),
    "mfma.f32.16x16x4f32",
    "mfma.f64.16x16x4f64",
]
_CDNA3 = [
    *_FIRST_FLOATS,
    *(f"mfma.i32.{shape}.i8" for shape in ("32x32x16", "16x16x32")),
    *(f"smfmac.f32.{shape}.{x}" for shape in ("32x32x16", "16x16x32") for x in _HALVES),
    *(f"smfmac.i32.{shape}.i8" for shape in ("32x32x32", "16x16x64")),
    *(f"mfma.f32.{shape}.{x}" for shape in ("32x32x16", "16x16x32") for x in _FLOAT8),
    *(f"smfmac.f32.{shape}.{x}" for shape in ("32x32x32", "16x16x64") for x in _FLOAT8),
]
_WMMA = [*(f"wmma.f32.16x16x16.{x}" for x in _HALVES), "wmma.i32.16x16x16.iu8"]
_INTRINSICS = {
    CDNA2: [*_FIRST_FLOATS, "mfma.i32.32x32x8i8", "mfma.i32.16x16x16i8"],
    CDNA3: _CDNA3,
    CDNA4: [
        *_CDNA3,
        *(f"mfma.f32.{shape}.{x}" for shape in ("32x32x16", "16x16x32") for x in _HALVES),
        *(f"mfma.i32.{shape}.i8" for shape in ("32x32x32", "16x16x64")),
    ],
    RDNA3: [*_WMMA, "wmma.i32.16x16x16.iu4"],
    RDNA4: [
        *_WMMA,
        "wmma.i32.16x16x32.iu4",
        *(f"wmma.f32.16x16x16.{x}" for x in _FLOAT8),
        *(f"swmmac.f32.16x16x32.{x}" for x in _HALVES + _FLOAT8),
        "swmmac.i32.16x16x32.iu8",
    ],
}


def _product(family, intrinsic):
    start, side, k, types = re.fullmatch(r"(\w+\.\w+\.(\d+)x\d+x(\d+))\.?(.+)", intrinsic).groups()
    types = types.removesuffix(".1k")
    mnemonic = "v_" + (intrinsic if family == CDNA2 else f"{start}.{types}").replace(".", "_")
    return Product(family, mnemonic, int(side), int(k), (*(2 * types.split("."))[:2],))


INSTRUCTIONS = {
    chip: {name: _product(family, name) for name in _INTRINSICS[family]} for chip, family in FAMILIES.items()
}
