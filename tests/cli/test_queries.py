"""`--version`, `info`, `instructions` and `layout`."""

import json
import re
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import jointmatrix as jm
from jointmatrix.backends import devices
from jointmatrix.isa.targets import TARGETS, nvidia_target

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
MMA = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"


def test_version_and_wrong_command_lines(command):
    assert command("--version").stdout == f"jointmatrix {PROJECT['version']}\n"
    for line in "multiply", "info --verbose", "layout", f"layout {MMA} --operand e", "bench --size 100":
        command(line, status=2)


def test_json_may_come_before_the_subcommand(command):
    assert json.loads(command("--json instructions mfma").stdout) == command.json("instructions mfma")


def test_info_without_a_gpu_says_why_and_what_to_do(command, monkeypatch):
    def count(kind):
        raise jm.DeviceError(f"no {kind} [driver]")

    monkeypatch.setattr(devices, "count", count)
    monkeypatch.setenv("JOINTMATRIX_CACHE", "cache")
    monkeypatch.setenv("JOINTMATRIX_THREADS", "3")
    assert command.json("info")["cache"] == {"folder": "cache", "files": 0, "bytes": 0}
    Path("cache").mkdir()
    Path("cache/entry").write_bytes(bytes(2**20))
    text = command("info").stdout
    for words in (
        "threads: 3",
        "no cuda [driver]",
        "no hip [driver]",
        "--emulate",
        "1.0 MiB",
        "gfx942",
        "LLVM",
    ):
        assert words in text
    monkeypatch.setenv("JOINTMATRIX_THREADS", "many")
    assert "JOINTMATRIX_THREADS is 'many'" in command.error("info")


def test_info_goes_on_past_a_gpu_that_is_too_old(command, monkeypatch):
    def gpu(device):
        return SimpleNamespace(name="Card", target=nvidia_target(7 + int(device[-1]), 0), processors=108)

    monkeypatch.setattr(devices, "count", {"cuda": 2, "hip": 0}.get)
    monkeypatch.setattr(devices, "gpu", gpu)
    facts = command.json("info")
    _, old, new = facts["devices"]
    assert "sm_70" in old["error"] and facts["advice"] is None
    assert new == {"device": "cuda:1", "name": "Card", "target": "sm_80", "processors": 108}
    assert "Card; target sm_80; processors: 108" in command("info").stdout


@pytest.mark.gpu
def test_info_names_the_gpu(command):
    gpu = command.json("info")["devices"][1]
    assert gpu["device"] == "cuda:0" and re.fullmatch(r"[\w -]+", gpu["name"]) and gpu["target"] in TARGETS


@pytest.mark.parametrize("target", ["cpu", "sm_75", "gfx942"])
def test_instructions_are_the_tables(command, target):
    found = command.json(f"instructions --target {target}")
    assert [(x["name"], x["k"], x["b"]) for x in found] == [
        (x.name, x.k, x.b.name) for x in jm.instructions(target)
    ]


def test_instructions_are_filtered_and_each_is_one_line(command):
    _, *lines = command("instructions wmma --type bit", env={"COLUMNS": "40"}).stdout.splitlines()
    assert [" ".join(line.split()[:6]) for line in lines] == [
        f"wmma.m8n8k128.s32.b1.b1.s32.{op} 8 8 128 bit bit" for op in ("xor", "and")
    ]
    assert lines[0].endswith("sm_75 sm_80 sm_86 sm_89 sm_90* sm_100* sm_120*")
    assert "No instruction" in command("instructions --target sm_75 --type tf32").stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("instructions --target v100", "the targets are cpu, sm_75"),
        ("instructions --type fp8", "use one of"),
        ("layout m16n8k16", "give more of one"),
        ("layout v_mfma_f32_16x16x16_fp16", "the closest are v_mfma_f32_16x16x16_f16"),
        ("layout ?", "`jointmatrix instructions` lists them"),
        ("layout m64n8k16.f32.f16 --operand b", "holds 'a', 'd' in registers, not 'b'"),
        (f"layout {MMA} -o x.jpg", "must end in .svg or .png"),
        (f"layout {MMA} -o absent/x.svg", "absent/x.svg: No such file"),
    ],
)
def test_bad_queries(command, line, message):
    assert message in command.error(line)


@pytest.mark.parametrize("columns", [30, 200])
@pytest.mark.parametrize(
    ("target", "name", "operand", "cells"),
    [
        ("sm_80", MMA, "a", 256),
        ("sm_80", "wmma.m8n8k128.s32.b1.b1.s32.xor", "b", 32),
        ("sm_80", "mma.sp.sync.aligned.m16n8k128.row.col.s32.s4.s4.s32", "a", 128),
        ("gfx90a", "v_mfma_f32_32x32x8f16", "d", 1024),
    ],
)
def test_each_printed_cell_is_where_the_table_says(command, columns, target, name, operand, cells):
    [places] = [row.layout(operand).tolist() for row in jm.instructions(target) if row.name == name]
    line, seen = f"layout {name} --operand {operand}", set()
    assert command.json(line) == {"name": name, operand: places}
    for words in map(str.split, command(line, env={"COLUMNS": str(columns)}).stdout.splitlines()):
        if words and words[-1].isdigit() and words[0].isdigit():
            heads = words
        elif words and re.fullmatch(r"\d+:\d+", words[-1]):
            for head, cell in zip(heads, words[1:], strict=True):
                lane, element = map(int, cell.split(":"))
                assert places[lane][element] == [int(words[0]), int(head)]
                seen.add(cell)
    assert len(seen) == cells


def test_each_lane_has_a_colour_on_a_terminal(command):
    env = {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm", "NO_COLOR": None}
    pairs = set(re.findall(r"48;2;([\d;]+)m *(\d+):", command(f"layout {MMA}", env=env).stdout))
    assert len(pairs) == len(dict(pairs)) == 32


def test_pictures(command):
    line = "layout mma.sync.aligned.m8n8k4 --operand a -o "
    command(line + "a.svg")
    texts = [x.text for x in ElementTree.parse("a.svg").iterfind(".//{*}text")]
    assert [x for x in texts if re.fullmatch(r"\d+:\d+", x)] == [f"{lane}:0" for lane in range(32)]
    command(line + "a.PNG")
    assert Path("a.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("line", [f"layout {MMA}", "bench"])
def test_a_missing_extra_names_its_command_before_any_work(command, monkeypatch, line):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in command.error(line + " -o x.svg")
    assert PROJECT["optional-dependencies"]["plot"][0].startswith("matplotlib")
    assert not [*Path().iterdir()]


def test_a_name_that_two_families_share(command):
    line = "layout v_wmma_f32_16x16x16_f16 --operand a"
    assert "gfx1100 and on gfx1200; give --target" in command.error(line)
    assert len(command.json(line + " --target gfx1201")["a"][0]) == 8
    text = command(line + " --target gfx1151", env={"COLUMNS": "200"}).stdout
    assert "again from lane 16 on" in text and "15:15" in text and "16:0" not in text
    records = command.json("instructions v_mfma_f32_16x16x32_fp8_fp8")
    assert [(x["a"], x["targets"]) for x in records] == [
        ("float8_e4m3fnuz", ["gfx942"]),
        ("float8_e4m3fn", ["gfx950"]),
    ]
