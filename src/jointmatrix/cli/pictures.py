"""Charts and layouts as SVG or PNG. matplotlib is an extra, so it is imported only for a drawing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jointmatrix.cli import files
from jointmatrix.cli.layout_grid import Holders, lane_colour

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = {"font.size": 9, "text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "jointmatrix"}
_FASTER, _SLOWER, _INK = "#2a78b8", "#a9b4be", "#333333"
_MAX_CELLS = 1024  # of a layout, whose columns repeat from there on
_CELL_INCHES = 0.4, 0.22


@contextmanager
def drawing(path: Path) -> Iterator[Figure]:
    """An empty figure, which is saved when the block has ended well. What can fail is tried first."""
    kind = files.suffix(path, ".svg", ".png")[1:]
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "a picture needs matplotlib; install it with: pip install matplotlib"
        ) from None
    files.check_writable(path)
    with rc_context(_STYLE):  # type: ignore[arg-type]
        yield (figure := Figure())
        with files.replacing(path) as file:
            figure.savefig(file, format=kind, dpi=150, bbox_inches="tight", metadata={"Date": None})


def ratio_text(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 10 else 2}f}"


def draw_ratios(figure: Figure, title: str, bars: Sequence[tuple[str, str, float]]) -> None:
    """A bar is the work, the peer and the ratio. It starts at 1, on a scale where 2 and 1/2 are as long."""
    works, peers, ratios = zip(*bars)
    low, high = min(0.5, min(ratios) / 1.5), max(2, 1.5 * max(ratios))
    figure.set_size_inches(5, 0.3 * len(bars) + 0.2)
    axes = figure.add_axes((0, 0, 1, 1), xscale="log", xlim=(low, high), ylim=(len(bars) - 0.4, -0.6))
    colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
    drawn = axes.barh(range(len(bars)), np.subtract(ratios, 1), 0.62, left=1, color=colours)
    axes.bar_label(drawn, [*map(ratio_text, ratios)], padding=4, color=_INK, weight="bold")
    axes.axvline(1, color=_INK, linewidth=0.8)
    ticks = [2.0**power for power in range(-20, 21) if low <= 2.0**power <= high]
    axes.set_xticks(ticks, [f"{x:.0f}×" if x >= 1 else f"1/{1 / x:.0f}" for x in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(bars)), works)
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(bars)), peers, color="#666666")
    for side in axes, right:
        side.spines[:].set_visible(False)
        side.tick_params(length=0)
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.set_title(title, weight="bold", fontsize=10)
    axes.set_xlabel("Speed over that of the peer on the right. Above 1, jointmatrix is faster.")


def draw_layouts(figure: Figure, title: str, grids: Sequence[Holders]) -> None:
    """Side by side, with cells of one size."""
    from matplotlib.colors import ListedColormap

    gap, shapes = 1.5, [grid.lanes[:, : _MAX_CELLS // len(grid.lanes)].shape for grid in grids]
    height, width = max(rows for rows, _ in shapes), sum(cols + gap for _, cols in shapes) - gap
    figure.set_size_inches(width * _CELL_INCHES[0], height * _CELL_INCHES[1])
    left = 0.0
    for grid, (rows, cols) in zip(grids, shapes):
        axes = figure.add_axes((left / width, 1 - rows / height, cols / width, rows / height))
        palette = ListedColormap([lane_colour(lane) for lane in range(grid.lanes.max() + 1)])
        axes.pcolor(grid.lanes[:, :cols], cmap=palette, vmin=0, vmax=palette.N, edgecolors="white")
        for i, line in enumerate(grid.labels()):
            for j, label in enumerate(line[:cols]):
                axes.text(j + 0.5, i + 0.5, label, ha="center", va="center", size=7, in_layout=False)
        for axis, count, step in zip((axes.yaxis, axes.xaxis), (rows, cols), grid.cell):
            axis.set_ticks(np.arange(count) + 0.5, [str(i * step) for i in range(count)], size=7)
        axes.invert_yaxis()
        axes.xaxis.tick_top()
        axes.tick_params(length=0, labelcolor="#666666")
        axes.spines[:].set_visible(False)
        axes.set_title(grid.title + f", the first {cols} columns" * (cols < grid.lanes.shape[1]), size=9)
        left += cols + gap
    figure.text(0.5, 1 + 2.6 / height, title, ha="center", weight="bold", size=11)
    figure.text(0.5, -1.2 / height, Holders.LEGEND, ha="center", color="#666666")
