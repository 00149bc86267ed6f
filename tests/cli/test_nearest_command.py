"""`jointmatrix nearest` and `cluster`, on files as users save them."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from search_reference import assert_nearest, random_rows
from typer.testing import CliRunner

from jointmatrix.cli import searching
from jointmatrix.cli.files import as_text
from jointmatrix.cli.main import app

FPS = '#FPS1\n#num_bits=12\n#type=test/1\n0f0a\tethanol\nff0f\tcafé, "bitter"\n0e0a\t=1+1\n0000\t007\n'
EXPECTED = [
    ["query", "query_id", "rank", "index", "id", "tanimoto"],
    ["0", "ethanol", "1", "0", "ethanol", "1.0"],
    ["0", "ethanol", "2", "2", "'=1+1", "0.8333333"],
    ["1", 'café, "bitter"', "1", "1", 'café, "bitter"', "1.0"],
    ["1", 'café, "bitter"', "2", "0", "ethanol", "0.5"],
    ["2", "'=1+1", "1", "2", "'=1+1", "1.0"],
    ["2", "'=1+1", "2", "0", "ethanol", "0.8333333"],
    ["3", "007", "1", "0", "ethanol", "0.0"],
    ["3", "007", "2", "1", 'café, "bitter"', "0.0"],
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clean.fps").write_bytes(FPS.encode())


def run(*args, status=0, command="nearest -k 2"):
    result = CliRunner().invoke(app, [*command.split(), *args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def table(data):
    return [*csv.reader(io.StringIO(data.decode()))]


def saved_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.fps", FPS.encode()),
        ("windows.txt", FPS.replace("\n", "\r\n").encode("utf-8-sig")),
        ("upper.FPS", FPS.replace("0f0a", "0F0A").replace("ff0f", "FF0F").encode()),
        ("blank.fps", ("\n" + FPS.replace("\n", "\n \t\n")).rstrip().encode()),
        ("columns.fps", FPS.replace("ethanol", "ethanol\tCCO\t46.07").encode()),
        ("spare.fps", FPS.replace("0f0a", "0ffa").encode()),
        ("headless.fps", FPS[FPS.index("0f0a") :].replace("0f0a", "0ffa").encode()),
        ("joined.fps", FPS.replace("0e0a", "\ufeff#FPS1\n#num_bits=12\n0e0a").encode()),
        ("small.fps.gz", gzip.compress(FPS.encode("utf-8-sig"), mtime=0)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_fps_gives_the_clean_files_result(name, content):
    Path(name).write_bytes(content)
    for paths in (name, "clean.fps"), ("clean.fps", name):
        assert table(run(*paths, "--metric", "tanimoto").stdout_bytes) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "x.fps",
            FPS.replace("ff0f", "fg0f").encode(),
            "x.fps, line 5: a line is pairs of hex digits, a tab and an id, but character 2 is 'g'",
        ),
        ("x.fps", FPS.replace("ff0f\t", "ff0f ").encode(), "character 5 is ' '"),
        ("x.fps", FPS.replace("ff0f", "ff0").encode(), "it has 3 digits"),
        (
            "x.fps",
            FPS.replace("ff0f", "ff0f00").encode(),
            "line 5: the fingerprint has 6 hex digits, but this file's 12 bits need 4",
        ),
        ("x.fps", FPS.replace("\tethanol", "").encode(), "line 4: the fingerprint has no id"),
        ("x.fps", FPS.replace("=12", "=twelve").encode(), "line 2: num_bits must be"),
        ("x.fps", (FPS + "#num_bits=13\n").encode(), "line 8: num_bits is 13, but the lines above have 12"),
        ("x.fps", FPS.replace("=12", "=16").encode(), "clean.fps have 12 bits and those of x.fps have 16"),
        ("x.fps", FPS.encode("cp1252"), "line 5: this is not UTF-8"),
        ("x.fps", FPS.encode("utf-16"), "line 1: this is not UTF-8"),
        ("x.fps", b"#FPS1\n", "x.fps has no fingerprints"),
        ("x.fps.gz", gzip.compress(b"0" * 2**23), "line 1: a line must have fewer than"),
        ("x.fps.gz", gzip.compress(FPS.encode())[:-12], "x.fps.gz is not a whole gzip file"),
        (
            "x.npy",
            saved_npy(np.zeros((3, 2))),
            "x.npy must hold booleans, or bits packed into unsigned words, but it holds float64",
        ),
        ("x.npy", saved_npy(np.zeros((3, 2), np.uint8))[:-1], "x.npy is not a whole .npy file"),
        ("x.npy", saved_npy(np.array([{}])), "x.npy is not a whole .npy file"),
        ("x.npy", saved_npy(np.zeros((3, 2), np.uint8)), "x.npy does not say which it has; add --bit-order"),
        ("x.npy", saved_npy(np.zeros((3, 1), np.uint16)), "x.npy holds uint16, whose bit order may differ"),
        ("x.npy", b"", "x.npy is not a whole .npy file"),
        ("[red]x.fps", None, "[red]x.fps: No such file"),
    ],
    ids=lambda x: x[-40:] if isinstance(x, str) else "",
)
def test_a_bad_file_is_named_and_the_output_is_left_whole(name, content, message):
    if content is not None:
        Path(name).write_bytes(content)
    Path("out.csv").write_text("earlier")
    before = sorted(os.listdir())
    assert message in run("clean.fps", name, "-o", "out.csv", status=1).stderr
    assert (Path("out.csv").read_text(), sorted(os.listdir())) == ("earlier", before)


def test_a_failure_while_writing_leaves_the_output_whole(monkeypatch):
    def fill_the_disk(file, result):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(searching, "_write_npz", fill_the_disk)
    Path("out.npz").write_text("earlier")
    assert "No space" in run("clean.fps", "clean.fps", "-o", "out.npz", status=1).stderr
    assert (Path("out.npz").read_text(), sorted(os.listdir())) == ("earlier", ["clean.fps", "out.npz"])


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("out.xlsx", ".csv or .npz"),
        ("missing/out.csv", "missing/out.csv: No such"),
        ("in.csv", "is an input"),
    ],
)
def test_a_bad_output_is_refused_before_the_search(output, message):
    Path("in.csv").write_bytes(FPS.encode())
    errors = run("in.csv", "clean.fps", "-o", output, status=1).stderr
    assert message in errors and "Searched" not in errors


@pytest.mark.parametrize(
    ("device", "words"), [("cpu", "the CPU"), pytest.param("auto", "the GPU", marks=pytest.mark.gpu)]
)
def test_npy_to_npz_and_csv(rng, device, words):
    queries, rows = random_rows(rng, 9, 21), random_rows(rng, 500, 21)
    np.save("queries.npy", queries)
    np.save("rows.npy", np.asfortranarray(rows))
    for output in "out.npz", "out.csv":
        assert words in run("queries.npy", "rows.npy", "-o", output, "--device", device).stderr
    with np.load("out.npz") as found:
        assert_nearest((found["scores"], found["indices"]), queries, rows, 2, "hamming")
        header, *lines = table(Path("out.csv").read_bytes())
        assert header == ["query", "rank", "index", "hamming"]
        assert np.array(lines, int)[:, 2:].T.tolist() == [
            found[x].ravel().tolist() for x in ("indices", "scores")
        ]


@pytest.mark.parametrize("order", ["big", "little"])
def test_npy_meets_fps_in_the_stated_bit_order(order):
    np.save("query.npy", np.packbits([[0, 1, 1, 1, 0, 0, 0, 0, 0, 1, 0, 1]], axis=1, bitorder=order))
    run("query.npy", "clean.fps", "--bit-order", order, "-o", "out.npz")
    with np.load("out.npz") as found:
        assert (found["scores"].tolist(), found["ids"].tolist()) == ([[0, 1]], [["=1+1", "ethanol"]])


def test_different_types_get_a_warning():
    Path("other.fps").write_bytes(FPS.replace("test/1", "other/2").encode())
    assert "'test/1', but other.fps has 'other/2'" in run("clean.fps", "other.fps").stderr


def test_ids_stay_text():
    changed = ["=1+1", "+A1", "-2+3", "-1-", "-", "@SUM(1)", " =1", "\u00a0=1", "'a", "-1\n+2"]
    kept = ["50-00-0", "007", "1E5", "-5", "-1.50", "1/2", "SEPT1", "#N/A", "TRUE", "a=b", "(+)-camphor", ""]
    assert [as_text(x) for x in changed + kept] == ["'" + x for x in changed] + kept


def test_the_command_shows_progress_on_a_terminal():
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "jointmatrix",
            "nearest",
            "clean.fps",
            "clean.fps",
            "-k",
            "2",
            "--metric",
            "tanimoto",
        ],
        env={**os.environ, "TTY_COMPATIBLE": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=True,
    )
    assert table(done.stdout) == EXPECTED
    assert b"Searching" in done.stderr and b"100%" in done.stderr and b"Using the" in done.stderr


def test_json_has_the_ids_unchanged():
    found = json.loads(run("clean.fps", "clean.fps", "--json", "--device", "cpu").stdout)
    assert found["ids"][0] == ["ethanol", "=1+1"] and found["query_ids"][3] == "007"
    assert found["indices"][0] == [0, 2] and found["scores"][0] == [0, 1]


def test_a_threshold_among_one_files_rows():
    search = "nearest clean.fps --metric tanimoto --threshold 0.5"
    assert table(run(command=search).stdout_bytes) == [
        EXPECTED[0],
        ["0", "ethanol", "1", "2", "'=1+1", "0.8333333"],
        ["0", "ethanol", "2", "1", 'café, "bitter"', "0.5"],
        ["1", 'café, "bitter"', "1", "0", "ethanol", "0.5"],
        ["2", "'=1+1", "1", "0", "ethanol", "0.8333333"],
    ]
    run("-k", "1", "-o", "out.npz", command=search)
    with np.load("out.npz") as found:
        assert found["offsets"].tolist() == [0, 1, 2, 3, 3] and found["indices"].tolist() == [2, 0, 0]
        assert found["ids"].tolist() == ["=1+1", "ethanol", "ethanol"] and len(found["query_ids"]) == 4
    run("-o", "none.npz", command=search.replace("0.5", "1"))
    with np.load("none.npz") as found:
        assert found["offsets"].tolist() == [0] * 5 and not found["ids"].size


def test_a_file_with_fewer_than_k_rows_gives_them_all():
    Path("one.fps").write_text("0f0a\tonly\n")
    for files, shape in ("clean.fps clean.fps", (4, 4)), ("clean.fps", (4, 3)), ("one.fps", (1, 0)):
        assert np.shape(json.loads(run("--json", command=f"nearest {files}").stdout)["indices"]) == shape


def test_one_query_of_booleans_meets_fps():
    np.save("query.npy", np.array([0, 1, 1, 1, 0, 0, 0, 0, 0, 1, 0, 1], bool))
    found = json.loads(run("query.npy", "clean.fps", "--json").stdout)
    assert (found["scores"], found["ids"]) == ([[0, 1]], [["=1+1", "ethanol"]])
    Path("cut.fps").write_text("0efa\tno header, and spare bits\n")
    assert json.loads(run("query.npy", "cut.fps", "--json").stdout)["scores"] == [[0]]


@pytest.mark.thorough
def test_tversky_weighs_the_query_by_alpha():
    found = run("--json", command="nearest clean.fps --metric tversky --alpha 1 --beta 0 --threshold 1")
    assert json.loads(found.stdout)["indices"] == [1, 0, 1]


def test_clusters():
    command = "cluster clean.fps --threshold 0.65"
    assert table(run(command=command).stdout_bytes) == [
        ["index", "id", "cluster", "size", "centroid", "centroid_id"],
        ["0", "ethanol", "0", "2", "2", "'=1+1"],
        ["1", 'café, "bitter"', "2", "1", "1", 'café, "bitter"'],
        ["2", "'=1+1", "0", "2", "2", "'=1+1"],
        ["3", "007", "1", "1", "3", "007"],
    ]
    assert "4 rows of 12 bits into 3 clusters" in run("-o", "out.npz", command=command).stderr
    with np.load("out.npz") as found:
        assert (found["labels"].tolist(), found["centroids"].tolist()) == ([0, 2, 0, 1], [2, 3, 1])
        assert found["ids"][2] == "=1+1"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("nearest clean.fps --threshold 0.7", "not 0.7; for a similarity, add --metric tanimoto"),
        ("nearest clean.fps --threshold 99", "16 bits, not 99"),
        ("cluster clean.fps --threshold 0.7 --metric hamming", "--metric"),
        ("cluster clean.fps --threshold 65", "from 0 to 1, not 65"),
        ("cluster missing.fps --threshold 0.5", "missing.fps: No such file"),
        ("nearest clean.fps --metric tversky --alpha 1", "--beta"),
        ("nearest clean.fps --metric tversky --alpha 1 --beta -2", "not -2"),
        ("nearest clean.fps --alpha 1", "are for --metric tversky"),
    ],
)
def test_a_bad_option_leaves_the_output_whole(command, message):
    Path("out.csv").write_text("earlier")
    assert message in run("-o", "out.csv", command=command, status=1).stderr
    assert (Path("out.csv").read_text(), sorted(os.listdir())) == ("earlier", ["clean.fps", "out.csv"])
