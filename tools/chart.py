"""Draws the README's chart from the ratios that are bold in docs/performance.md: python tools/chart.py

A bar is named by its section and by its row's cells up to the column "Peer".
"""

import re
from pathlib import Path

from jointmatrix.cli import pictures

DOCS = Path(__file__).parent.parent / "docs"
PAGE, CHART = DOCS / "performance.md", DOCS / "images/speed.svg"


def headlines(text):
    """The work, the peer and the ratio of each bar."""
    section, place, heads = "", "", []
    for line in text.replace("`", "").splitlines():
        if line.startswith("## "):
            section, place = line[3:], ""
        elif line.startswith("### "):
            place = " on the CPU" * ("CPU" in line)
        cells = [cell.strip() for cell in line.split("|")[1:-1]] if line.startswith("|") else []
        heads = cells and (heads or cells)
        if cells and (ratio := re.search(r"\*\*(\d+(?:\.\d+)?)\*\*", line)):
            if "Peer" not in heads:
                raise SystemExit(f"a bold ratio needs a column named Peer, but this row has none: {line}")
            peer = heads.index("Peer")
            yield f"{section}{place}: {', '.join(cells[:peer])}", cells[peer], float(ratio[1])


if __name__ == "__main__":
    with pictures.drawing(CHART) as figure:
        pictures.draw_ratios(figure, "jointmatrix beside other libraries", [*headlines(PAGE.read_text())])
