"""What the manual says of the API, the command and the source is true of them."""

import inspect
import re
import runpy
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import typer
from support import ptxas, run_cell
from typer.testing import CliRunner

import jointmatrix as jm
import jointmatrix.torch
from jointmatrix.cli.main import app
from jointmatrix.cli.pictures import ratio_text

ROOT = Path(__file__).parent.parent


def page(name):
    return next(ROOT.glob(f"docs/**/{name}.md")).read_text()


def blocks(name, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.S | re.M)


def parameters(function):
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


def test_the_reference_has_each_public_name_with_its_signature():
    public = {name: getattr(jm, name) for name in jm.__all__}
    public |= {f"torch.{name}": getattr(jointmatrix.torch, name) for name in jointmatrix.torch.__all__}
    listed = {}
    for table in page("api").split("\n\n"):
        if (heads := re.findall(r"\w+", table.partition("\n")[0])) and table.startswith("|"):
            for column in (i for i, head in enumerate(heads) if head.startswith("Name")):
                for row in table.splitlines()[2:]:
                    listed.update(re.findall(r"`([\w.]+)(?:\((.*?)\))?`", row.split("|")[1 + column]))
    assert listed.keys() == public.keys()
    for name, text in listed.items():
        if text or inspect.isfunction(public[name]):
            assert parameters(eval(f"lambda {text}: 0")) == parameters(public[name]), name


def test_the_reference_has_each_environment_variable():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    assert set(re.findall(r"JOINTMATRIX_\w+", source)) == set(re.findall(r"JOINTMATRIX_\w+", page("api")))


def test_the_porting_tables_use_public_names():
    assert set(re.findall(r"\bjm\.(\w+)", page("porting"))) <= set(jm.__all__)


def test_the_files_and_names_that_a_contributor_is_sent_to_exist():
    source = "".join(path.read_text() for path in [*ROOT.glob("src/**/*.py"), *ROOT.glob("tests/**/*.py")])
    for word in re.findall(r"`([\w/.]+)`", page("extending")):
        if "/" in word:
            assert (ROOT / word).exists() or (ROOT / "src/jointmatrix" / word).exists(), word
        else:
            assert re.search(rf"\b{word}\b", source), word


def test_the_commands_page_runs_and_has_each_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        np.save(name, np.eye(2))
    [block] = blocks("command", "sh")
    for line in block.splitlines():
        assert CliRunner().invoke(app, shlex.split(line)[1:]).exit_code == 0, line
    assert (np.load("d.npy") == np.eye(2)).all()
    for name, command in typer.main.get_command(app).commands.items():
        assert f"## {name}\n" in page("command")
        for option in (x for x in command.params if x.opts[0].startswith("-")):
            assert any(flag in page("command") + page("search") for flag in option.opts), option.opts


def test_the_tutorials_last_kernel_is_short_and_compiles_to_fast_code():
    [source] = [x.partition("\n\n\n")[0] for x in blocks("tutorial") if "def linear" in x]
    assert len(source.splitlines()) <= 60
    x = np.zeros((1, 1), np.float16)
    asm = run_cell(source)["linear"].compile(x, x, x, x, lambda v: max(v, 0), target="sm_90").asm
    assert asm.count("ldmatrix") == 32 and "ld.shared" not in asm and "cp.async.cg" in asm
    assert " 0 bytes spill stores" in ptxas(asm)


@pytest.mark.gpu
def test_the_tutorial_on_a_gpu():
    names = {}
    for source in blocks("tutorial"):
        run_cell(source.replace('device = "cpu"', 'device = "cuda"'), names)
    assert isinstance(names["out"], jm.Array)


def test_the_readmes_chart_has_todays_figures():
    tool = runpy.run_path(str(ROOT / "tools/chart.py"))
    works, peers, ratios = zip(*tool["headlines"](page("performance")))
    drawn = "\n".join(x.text for x in ElementTree.parse(tool["CHART"]).iterfind(".//{*}text"))
    for column in works, peers, map(ratio_text, ratios):
        assert "\n".join(column) in drawn, "run python tools/chart.py"
