"""NVIDIA's `ex2.approx.ftz.f32`, bit for bit. The rule was fitted to an H200.

1. x becomes a fixed-point number with 23 bits of fraction: its magnitude is limited to 256 and cut toward
   zero. A negative one with a fraction is the ones' complement of that, and a whole one the two's complement.
2. The fraction's high 6 bits are the segment s, and its low 17 the offset t.
3. q is t * t / 2 ** 19, from a squarer that lacks the partial products below 2 ** 19.
4. The result's fraction is ((C0[s] << 13) + BIAS + C1[s] * t + C2[s] * q) >> 15, and its exponent is the
   whole part. Below the least normal number it is 0, and past the largest it is infinite.
"""

from __future__ import annotations

from typing import Any

BIAS = 6114
C0 = (
    3, 365386, 734750, 1108133, 1485586, 1867145, 2252860, 2642777, 3036940, 3435393, 3838184, 4245365,
    4656977, 5073072, 5493699, 5918905, 6348741, 6783258, 7222505, 7666538, 8115404, 8569160, 9027854,
    9491545, 9960285, 10434129, 10913133, 11397354, 11886846, 12381669, 12881882, 13387539, 13898703,
    14415435, 14937793, 15465837, 15999633, 16539242, 17084727, 17636150, 18193579, 18757078, 19326714,
    19902551, 20484659, 21073106, 21667961, 22269293, 22877175, 23491674, 24112865, 24740822, 25375616,
    26017322, 26666015, 27321773, 27984672, 28654788, 29332202, 30016992, 30709240, 31409026, 32116431,
    32831540,
)  # fmt: skip
C1 = (
    22713, 22960, 23210, 23463, 23718, 23977, 24238, 24502, 24768, 25038, 25311, 25586, 25865, 26147, 26431,
    26719, 27010, 27304, 27602, 27902, 28206, 28513, 28824, 29138, 29455, 29776, 30100, 30428, 30759, 31094,
    31432, 31775, 32121, 32471, 32824, 33182, 33543, 33908, 34277, 34651, 35028, 35409, 35795, 36185, 36579,
    36977, 37380, 37787, 38198, 38614, 39035, 39460, 39889, 40324, 40763, 41207, 41655, 42109, 42568, 43031,
    43500, 43973, 44452, 44936,
)  # fmt: skip
C2 = (
    494, 501, 506, 511, 518, 521, 527, 532, 541, 546, 551, 559, 564, 568, 577, 583, 589, 596, 600, 609, 615,
    622, 627, 633, 641, 647, 655, 661, 670, 677, 686, 691, 699, 705, 715, 721, 730, 739, 748, 753, 763, 773,
    779, 787, 796, 806, 813, 822, 833, 842, 849, 858, 870, 877, 887, 896, 909, 917, 925, 938, 946, 959, 969,
    980,
)  # fmt: skip


def truncated_square(t: Any) -> Any:
    """q, for integers of any kind that have Python's operators. Each term is a row of the squarer."""
    return sum((t >> j & 1) * (((t & 2**j - 1) >> 18 - j) + 2 ** (2 * j - 19)) for j in range(10, 17))
