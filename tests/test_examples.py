"""Each example checks its own result, and says where it ran."""

import os
import re
import runpy
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture(params=["cpu|cuda", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["anywhere", "gpu"])
def devices(request):
    return request.param


@pytest.mark.parametrize(
    ("name", "lines"),
    [("gemm", 1), ("attention", 3), ("fused", 3), ("experts", 1), ("rows", 3), ("ragged_attention", 1)],
)
def test_kernel_example(name, lines, devices, capsys):
    load(name)["main"]()
    assert len(re.findall(rf"on ({devices}): within", capsys.readouterr().out)) == lines


@pytest.mark.thorough(but="aot_eager|gpu")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_attention_trains_a_model(compiler, devices, capsys):
    import_module("attention_backward").main(compiler)
    assert re.search(rf"on ({devices}): within .*\n.* the loss fell", capsys.readouterr().out)


def test_attention_with_large_scores_and_an_odd_width(backend, rng):
    example = load("attention")
    q, k, v = (rng.standard_normal((2, length, 20)).astype(np.float16) for length in (21, 131, 131))
    q *= 40
    out = np.full_like(q, np.nan)
    backend.run(example["attend"], 2, q, k, v, out, 20**-0.5, 32)
    np.testing.assert_allclose(out, example["reference"](q, k, v), atol=3e-3, rtol=0)


def test_the_demo_times_the_readmes_kernel(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES.parent / "benchmarks")
    runpy.run_path(str(EXAMPLES.parent / "benchmarks/demo.py"))["main"](cpu_side=256)
    assert re.search(r"The README's kernel, .* ratio \d", capsys.readouterr().out)


def test_minilm(devices, capsys):
    pytest.importorskip("transformers")
    example = load("minilm")
    example["main"](os.environ.get("JOINTMATRIX_MINILM", example["MODEL"]))
    tokens = re.findall(rf"(\d+) tokens of \S+ on (?:{devices}): within", capsys.readouterr().out)
    assert tokens
    assert min(map(int, tokens)) >= 1024


def test_sparse_gpt2(capsys):
    pytest.importorskip("transformers")
    load("sparse_gpt2")["main"](length=8, count=2)
    assert len(re.findall(r"within .* of [\d,]+ bytes saved; \d+ µs", capsys.readouterr().out)) == 2


def test_molecules(devices, capsys):
    pytest.importorskip("rdkit")
    load("molecules")["main"]()
    assert re.search(rf"in 49\d\d molecules on ({devices}): the same", capsys.readouterr().out)


def test_clusters(devices, capsys, monkeypatch, tmp_path):
    pytest.importorskip("rdkit")
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(EXAMPLES)
    load("clusters")["main"](tmp_path / "sizes.svg", count=500)
    assert re.search(rf"clusters of \d+ molecules on ({devices}): the same", capsys.readouterr().out)
    assert "Molecules in a cluster" in (tmp_path / "sizes.svg").read_text()


def test_sentences(devices, capsys):
    pytest.importorskip("transformers")
    pytest.importorskip("faiss")
    example = load("sentences")
    example["main"](os.environ.get("JOINTMATRIX_MINILM", example["MODEL"]), count=128)
    out = capsys.readouterr().out
    assert re.search(rf"in 128 sentences on ({devices}): the same", out)
    alone, rescored = map(int, re.findall(r"find (\d+)%", out))
    assert rescored > alone


@pytest.mark.thorough
def test_quantized_model(capsys):
    found = load("quantized_model")["main"](new_tokens=3)
    assert found[None] < 30 and found["int8"] < 1.02 * found[None]
    assert found["int8"] < found["float8"] < found["int4"] < 1.5 * found[None]
    assert len(re.findall(r"\d+ MB .* perplexity .*The sky", capsys.readouterr().out)) == 4


@pytest.mark.thorough
def test_drift(tmp_path):
    distances = load("drift")["main"](tmp_path / "drift.png", "distilbert/distilgpt2")
    assert len(distances) == 3 and all(0 < x[0].mean() < x[-1].mean() < 0.01 for x in distances.values())
    assert (tmp_path / "drift.png").stat().st_size


@pytest.mark.thorough
def test_fault_campaign(tmp_path):
    example = load("fault_campaign")
    np.testing.assert_allclose(
        example["wilson"](np.array([0, 5]), 10), [[0, 0.2366], [0.2775, 0.7634]], atol=1e-4
    )
    results = example["main"](tmp_path / "campaign.png", trials=4, sites=["accumulator"])
    assert all(changed["accumulator"][30] > changed["accumulator"][:10].sum() for changed in results.values())
    assert (tmp_path / "campaign.png").stat().st_size
