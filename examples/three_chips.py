"""One dot product that sm_80, sm_90 and gfx90a each round differently: `python examples/three_chips.py`.

It is 1 × 1 plus fifteen small products, each 3/8 of the last bit of a float32 near 1. No GPU is needed.
"""

import numpy as np

import jointmatrix as jm

LAST_BIT = 2.0**-23

REASONS = {
    "sm_80": "keeps 24 bits below the largest term, which leaves nothing of the small ones",
    "sm_90": "keeps 25 bits, so each counts as 1/4, and rounds their sum of 3.75 toward zero",
    "gfx90a": "adds four at a time in float32 and rounds to nearest: 1, then 2.5, 3.5 and 5.5 to even",
}


def dot_product(target):
    a, b = np.full(16, 3 * 2.0**-13, np.float16), np.full(16, 2.0**-13, np.float16)
    a[0] = b[0] = 1
    with jm.emulate(target):
        return jm.matmul(a, b, out_dtype=jm.float32)


def main():
    print(f"exactly            1 + {15 * 3 / 8} last bits")
    for target, reason in REASONS.items():
        result = dot_product(target)
        print(f"{target:7} {result.view(np.uint32):#x} 1 + {(result - 1) / LAST_BIT:g} last bits: {reason}")


if __name__ == "__main__":
    main()
