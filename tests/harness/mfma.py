"""The MFMA instructions as AMD's matrix instruction calculator describes them, apart from our rows."""

from typing import NamedTuple

import numpy as np


class Mfma(NamedTuple):
    side: int
    k: int
    element: str  # of A and B

    def layout(self, operand):
        """`[lane, element] -> (row, col)` for "A", "B" or "D"."""
        count = self.side * (self.side if operand == "D" else self.k) // 64
        lane, i = np.indices((64, count))
        block, across = divmod(lane, self.side)
        if operand != "D":
            k = count * block + i
            return np.stack((across, k) if operand == "A" else (k, across), axis=-1)
        row = 4 * i + block if self.element == "f64" else 8 * (i // 4) + 4 * block + i % 4
        return np.stack((row, across), axis=-1)

    def mnemonic(self, chip):
        result = {"i8": "i32", "f64": "f64"}.get(self.element, "f32")
        element = f"_{self.element}" if chip == "gfx942" else self.element.replace("bf16", "bf16_1k")
        return f"v_mfma_{result}_{self.side}x{self.side}x{self.k}{element}"


_FLOATS = {
    "f32.32x32x8f16": Mfma(32, 8, "f16"),
    "f32.16x16x16f16": Mfma(16, 16, "f16"),
    "f32.32x32x8bf16.1k": Mfma(32, 8, "bf16"),
    "f32.16x16x16bf16.1k": Mfma(16, 16, "bf16"),
    "f32.16x16x4f32": Mfma(16, 4, "f32"),
    "f64.16x16x4f64": Mfma(16, 4, "f64"),
}

# By the end of the name of LLVM's intrinsic.
INSTRUCTIONS = {
    "gfx90a": {**_FLOATS, "i32.32x32x8i8": Mfma(32, 8, "i8"), "i32.16x16x16i8": Mfma(16, 16, "i8")},
    "gfx942": {**_FLOATS, "i32.32x32x16.i8": Mfma(32, 16, "i8"), "i32.16x16x32.i8": Mfma(16, 32, "i8")},
}
