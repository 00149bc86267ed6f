"""The Python blocks of each page run, in order, and the links between pages lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import run_cell

import jointmatrix as jm

ROOT = Path(__file__).parent.parent
README, PAGES = ROOT / "README.md", sorted(ROOT.glob("docs/**/*.md"))
# A block, and the error that it must raise if the next block shows one.
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```\n(\w+(?:Error|Fault): [^\n]*))?", re.S | re.M)


def name(page):
    return page.name


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_readmes_kernel(device):
    names = {}
    for source, _ in BLOCK.findall(README.read_text()):
        run_cell(source.replace('device = "cpu"', f"device = {device!r}"), names)
    assert names["device"] == device
    x, w, out, relu = (jm.to_device(names[x], "cpu").astype(np.float64) for x in ("x", "w", "out", "relu"))
    np.testing.assert_allclose(out, x @ w.T, atol=1e-4)
    np.testing.assert_allclose(relu, np.maximum(x @ w.T, 0), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name)
def test_a_pages_code(page):
    names = {"jm": jm, "np": np}
    for source, shown in BLOCK.findall(page.read_text()):
        if not shown:
            run_cell(source, names)
            continue
        with pytest.raises(Exception) as raised:
            run_cell(source, names)
        assert f"{raised.typename}: {raised.value}".splitlines()[0] == shown


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=name)
def test_links(page):
    for path, anchor in re.findall(
        r"\]\(([\w/.]*)(?:#([\w-]+))?\)", re.sub("`[^`]+`", "", BLOCK.sub("", page.read_text()))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert anchor in ["", *(re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings)]
    assert page not in PAGES or f"({page.relative_to(ROOT)})" in README.read_text()


def test_the_passes_page_shows_lines_of_todays_ir():
    text, names = (ROOT / "docs/internals/passes.md").read_text(), {"jm": jm, "np": np}
    run_cell(BLOCK.search(text)[1], names)
    for shown, program in zip(
        re.findall(r"^```text\n(.*?)^```", text, re.S | re.M), ("before", "after"), strict=True
    ):
        lines = iter(re.sub(r"%\w+", "%", names[program]).splitlines())
        for wanted in re.sub(r"%\w+", "%", shown).splitlines():
            assert any(wanted.partition("  #")[0].strip() in line for line in lines), wanted
