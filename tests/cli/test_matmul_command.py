"""`jointmatrix matmul`, on files as users save them."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import jointmatrix as jm

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
LINE = "matmul a.npy b.npy --device cpu"


def saved(array, save=np.save):
    save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture(autouse=True)
def operands(command):
    np.save("a.npy", A)
    np.save("b.npy", B)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_form_of_output(command, device):
    line = f"matmul a.npy b.npy --device {device}"
    assert command(line).stdout == f"{A @ B}\n"
    facts = {"shape": [2, 4], "dtype": "float32", "device": device, "emulated": None}
    assert command.json(line) == facts | {"values": (A @ B).tolist()}
    assert command.json(line + " -o d.npy") == facts | {"output": "d.npy"}
    np.testing.assert_array_equal(np.load("d.npy"), A @ B, strict=True)


@pytest.mark.parametrize(
    "a", [np.asfortranarray(A), A.astype(">f4"), A[0], np.stack([A, -A]), A[:0]], ids=range(5)
)
def test_arrays_as_numpy_saves_them(command, a):
    np.save("a.npy", a)
    command(LINE + " -o d.npy")
    np.testing.assert_array_equal(np.load("d.npy"), a @ B, strict=True)


def test_bfloat16_is_read_when_named_and_written_as_float32(command):
    np.save("a.npy", A.astype(bfloat16))
    assert "add --type bfloat16" in command.error(LINE)
    assert command.json(LINE + " --type bfloat16 -o d.npy")["dtype"] == "bfloat16"
    np.testing.assert_array_equal(np.load("d.npy"), A @ B, strict=True)


def test_emulation_gives_the_chips_bits(command, rng):
    x = rng.standard_normal((8, 64))
    np.save("a.npy", x)
    np.save("b.npy", x.T)
    command("matmul a.npy b.npy --emulate sm_90 --type float16 --out-type float32 -o d.npy")
    x = x.astype(np.float16)
    with jm.emulate("sm_90"):
        np.testing.assert_array_equal(np.load("d.npy"), jm.matmul(x, x.T, out_dtype=jm.float32), strict=True)
    assert (np.load("d.npy") != x.astype(np.float32) @ x.T).any()
    command("matmul a.npy b.npy --emulate sm_90 --device cuda", status=2)


def test_json_has_no_bare_nan(command):
    np.save("a.npy", np.float32([[np.inf, 0, 0]]))
    np.save("b.npy", np.float32([[1, -1, 0]] * 3))
    assert command.json(LINE)["values"] == [["Infinity", "-Infinity", "NaN"]]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, "", "a.npy: No such file"),
        (b"", "", "a.npy is not a whole .npy file"),
        (saved(A)[:40], "", "a.npy is not a whole .npy file"),
        (saved(A)[:-1], "", "it is cut short"),
        (saved(A).replace(b"(2, 3)", b"(2, 3 "), "", "a.npy is not a whole .npy file"),
        (saved(A).replace(b"(2, 3)", b"(-2,3)"), "", "a.npy is not a whole .npy file"),
        (saved(np.array([Trap()])), "", "Python objects"),
        (pickle.dumps(Trap()), "", "write it with numpy.save"),
        (saved(A, np.savez), "", "write it with numpy.save"),
        (saved(A, np.savetxt), "", "write it with numpy.save"),
        (saved(A + 0j), "", "a.npy holds complex64"),
        (saved(A.astype(str)), "", "a.npy holds <U32"),
        (saved(A.astype(int)), "", "add --type"),
        (saved(A.T), "", "(3, 2)"),
        (saved(A * 2e4), "--type float16", "a.npy has 80000.0 at [1, 1], too large for float16"),
        (saved(A), "--emulate sm_70", "the targets are"),
        (saved(A), "--precision high", "precision must be"),
        (saved(A), "-o d.csv", "must end in .npy"),
        (saved(A), "-o b.npy", "b.npy is an input"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_gives_one_line_and_loses_nothing(command, content, options, message):
    Path("a.npy").unlink() if content is None else Path("a.npy").write_bytes(content)
    Path("d.npy").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in command.error(f"{LINE} -o d.npy {options}")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_pipe_is_refused_before_it_is_opened(command):
    os.mkfifo("pipe.npy")
    assert "pipe.npy is a pipe" in command.error("matmul pipe.npy b.npy")


@pytest.mark.parametrize("line", ["matmul a.npy a.npy --device cpu", "--version"])
def test_a_reader_that_has_gone_ends_it_quietly(line, command, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    np.save("a.npy", np.ones((2, 2), np.float32))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        words = [sys.executable, "-m", "jointmatrix", *line.split()]
        ended = subprocess.run(words, stdout=pipe, stderr=subprocess.PIPE, text=True, check=False)
    assert ended.returncode == 1 and "Error" not in ended.stderr


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_8_bit_floats_are_converted_or_read(command, name):
    x = np.asfortranarray([[0.3, -2, 300], [1, 0.01, 7]])
    narrow = x.astype(getattr(jm, name).numpy)
    np.save("a.npy", narrow)
    np.save("b.npy", x.T)
    found = command.json(f"{LINE} --type {name}")
    assert found["dtype"] == "float32"
    np.testing.assert_allclose(found["values"], narrow.astype(float) @ narrow.astype(float).T, rtol=1e-3)
    Path("a.npy").write_bytes(Path("a.npy").read_bytes()[:-1])
    assert "not a whole .npy file" in command.error(f"{LINE} --type {name}")
    np.save("a.npy", 1000 * x)
    assert f"too large for {name}" in command.error(f"{LINE} --type {name}")
