"""`print` and `assert`. pytest rewrites the assertions of this file's kernels, as it does those of users'."""

import subprocess
import sys

import numpy as np
import pytest
from support import BACKENDS

import jointmatrix as jm

PRINTING = pytest.mark.parametrize(
    "on", ["cpu", "checker", "ptxas", pytest.param("gpu", marks=pytest.mark.gpu)]
)
SCOPES = pytest.mark.parametrize("scope", ["sub_group", "work_group"])


def talk(x, big, n):
    print("100% of {n}:", n, x.shape, x.dtype, n > 2, [x[0, 1], -n], big[0], None)
    print(f"{x[0, 1]:.9f} {n:>4} {n=} {'a'!r}", 1.0 * n, sep=" | ", end="!\n")
    for i in range(n):
        if i != 1:
            print(i, end=" ")
    print()
    print(jm.load(x, (0, 0), (2, 3)) * 2, jm.reduce(jm.load(x, (0, 0), (16, 256)) > 0, "sum", 0)[0, 1])


@PRINTING
@SCOPES
def test_print_is_pythons(capsys, on, scope):
    x = np.float32([[0, 0.1, np.inf], [np.nan, 2, -3]])
    BACKENDS[on].run(jm.kernel(scope=scope)(talk), 1, x, np.uint64([2**64 - 1]), 3)
    assert capsys.readouterr().out == (
        f"100% of {{n}}: 3 (2, 3) float32 True [0.1, -3] {2**64 - 1} None\n"
        f"0.100000001    3 n=3 'a' | 3.0!\n0 2 \n{x * 2} 2\n"
    )


@PRINTING
def test_each_subgroup_and_element_prints_a_whole_line(capsys, on):
    @jm.kernel(subgroups=2)
    def each(x):
        m = jm.load(x, (0, 0), (3, 5))
        jm.apply(
            lambda v, i, j: print(jm.group_id(0), jm.subgroup_id(), i, j) if v < 0 else None, m, coords=True
        )

    BACKENDS[on].run(each, 3, -np.eye(3, 5, 2))
    expected = [f"{g} {s} {i} {i + 2}" for g in range(3) for s in range(2) for i in range(3)]
    assert sorted(capsys.readouterr().out.splitlines()) == expected


def test_a_format_applies_to_each_element_of_a_matrix(capsys):
    @jm.kernel
    def formatted(x):
        m = jm.load(x, (0, 0), (1, 2))
        print(f"{m:.2f} {jm.int8(m):02x}")

    formatted[1](np.array([[0.5, 11]], jm.bfloat16.numpy))
    assert capsys.readouterr().out == "[[0.50 11.00]] [[00 0b]]\n"


def test_too_much_is_cut_off_with_a_word(capsys):
    @jm.kernel
    def flood():
        for i in range(10**6):
            print(jm.fill(0, (128, 256), jm.int8), i)
            assert i < 50

    with pytest.raises(jm.KernelFault, match="assertion in flood failed"):
        flood[1]()
    out, err = capsys.readouterr()
    assert out.endswith("]] 30\n") and "printed over 1,048,576 values" in err


def test_amd_points_to_emulate(capsys):
    @jm.kernel
    def hello(x):
        print("hello", x[0])

    with pytest.raises(jm.CompileError, match=r"jm.emulate\('gfx942'\)"):
        hello.compile(np.ones(1), target="gfx942")
    with jm.emulate("gfx942"):
        hello[1](np.ones(1))
    assert capsys.readouterr().out == "hello 1.0\n"


def guarded(x, out, step):
    assert step > 0, f"a step of {step} never ends"
    k = 0
    while k < x.shape[1]:
        k += step

    def checked(v, i, j):
        assert v == v, (i, j)
        return v

    jm.store(out, (0, 0), jm.apply(checked, jm.load(x, (0, 0), (16, 40)), coords=True))


@SCOPES
def test_a_failed_assertion_names_its_line_and_stops(backend, scope):
    kernel, (x, out) = jm.kernel(scope=scope)(guarded), np.zeros((2, 16, 40), np.float32)
    x[...] = 1
    with pytest.raises(
        jm.KernelFault, match=r"guarded failed: a step of 0 never ends\n.*\n *assert step > 0"
    ):
        backend.run(kernel, 1, x, out, 0)
    assert not out.any()
    backend.run(kernel, 1, x, out, 1)
    assert out.all()
    x[13, 7] = np.nan
    with pytest.raises(jm.KernelFault, match=r"failed: \(13, 7\)\n(.|\n)*assert v == v"):
        backend.run(kernel, 1, x, out, 1)


@jm.kernel(scope="work_group")
def linear(x, w, out, inner: jm.Const):
    assert x.shape[1] == w.shape[1], "K differs"
    acc = jm.fill(0, (128, 128), jm.float32)
    for k in range(0, x.shape[1], 64):
        acc = jm.mad(jm.load(x, (0, k), (128, 64), "a"), jm.load(w.T, (k, 0), (64, 128), "b"), acc)
        if inner:
            assert acc[100, 3] < 200, k
    jm.store(out, (0, 0), acc)


def test_assertions_in_a_pipeline(backend):
    x, out = np.ones((128, 512), np.float16), np.zeros((128, 128), np.float32)
    with pytest.raises(jm.KernelFault, match="K differs"):
        backend.run(linear, 1, x, x[:, :256], out, False)
    with pytest.raises(jm.KernelFault, match="failed: 192"):
        backend.run(linear, 1, x, x, out, True)
    backend.run(linear, 1, x, x, out, False)
    assert (out == 512).all()


def test_an_assertion_on_the_arguments_keeps_hoppers_pipeline():
    x, out = np.ones((128, 512), np.float16), np.zeros((128, 128), np.float32)
    first, second = (
        linear.compile(x, x, out, inner, target="sm_90").report.loads[0] for inner in (False, True)
    )
    assert first.path == "TMA" and "the assert of line" in second.reason


def test_what_was_printed_comes_before_the_checkers_fault(capsys):
    @jm.kernel
    def stray(x):
        print("at", 5)
        x[5] = 1

    with pytest.raises(jm.KernelFault, match="out of range"):
        BACKENDS["checker"].run(stray, 1, np.zeros(2))
    assert capsys.readouterr().out == "at 5\n"


def test_python_o_removes_assertions(tmp_path):
    source = "import jointmatrix as jm\n@jm.kernel\ndef k(n):\n    assert n < 0\n    print(n)\nk[1](4)\n"
    (tmp_path / "k.py").write_text(source)
    assert subprocess.check_output([sys.executable, "-O", tmp_path / "k.py"], text=True) == "4\n"


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda x: print(x), "print an element, or a tile"),
        (lambda x: print(f"{x[0]:d}"), "Unknown format code 'd'"),
        (lambda x: print(f"{x[0]:{len(x)}}"), "known at compile time"),
        (lambda x: print(1, end=len(x)), "constant strings"),
    ],
)
def test_errors(use, words):
    @jm.kernel
    def wrong(x):
        use(x)

    with pytest.raises(jm.CompileError, match=words):
        wrong[1](np.zeros(8))


@pytest.mark.gpu
def test_a_graph_refuses_a_kernel_that_waits():
    import torch

    x = torch.ones(2, 64, 64, device="cuda")
    launch = jm.kernel(guarded)[1]
    launch(*x, 1)
    with pytest.raises(jm.DeviceError, match="prints or asserts"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        launch(*x, 1)
