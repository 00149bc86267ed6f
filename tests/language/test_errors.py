"""Bad kernels and bad launches: each is refused with its reason, and nothing is written."""

import re
import textwrap

import numpy as np
import pytest
from support import assert_same, poisoned, run_cell

import jointmatrix as jm

# Each case is the rest of this kernel. The line that the error must show is its last, or is marked "# here".
PRELUDE = """
@jm.kernel(subgroups=2)
def bad(x, out, n):
    a, b = jm.load(x, (0, 0), (16, 16), use="a"), jm.load(x, (0, 0), (16, 16), use="b")
    c, tile = jm.fill(0, (16, 16), jm.float32), jm.shared((16, 16), jm.float16)
    out[0, 0] = 1
"""

SYNTAX = [
    ("for i in jm.parallel(n):  # here\n    break", "no break; use continue"),
    ("for at in jm.tiles((n,), (8,)):  # here\n    if n:\n        break", "no break; use continue"),
    ("try:  # here\n    pass\nfinally:\n    pass", "Try syntax"),
    ("with x:  # here\n    pass", "With syntax"),
    ("raise ValueError", "Raise syntax"),
    ("import math", "Import syntax"),
    ("del a", "Delete syntax"),
    ("class Inner: pass", "ClassDef syntax"),
    ("y = {1: 2}", "Dict syntax"),
    ("y = 1j", "cannot use the constant 1j"),
    ("yield n", "Yield syntax"),
    ("y = a @ b", "use jm.mad"),
    ("y = np.sum(x)", "np.sum"),
    ("y = np.exp(n)", "use the functions of jm or math"),
    ("jm.emulate('sm_90')", "only outside kernels"),
    ("y = missing", "'missing' is not defined"),
    ("y = x.strides", "no attribute 'strides'"),
    ("y = x[0:4:2]", "can have no step"),
    ("y = x[:-1]", "do not count from the end"),
    ("x[0:4, 0] = 1", "not a slice"),
    ("y = x[0, -1]", "do not count from the end"),
    ("y = x[0, 1, 2]", "3 indices are too many"),
    ("y = x[0.5, 0]", "must be an integer"),
    ("out[0] = 1", "needs 2 indices"),
    ("y = c[n, 0]", "known at compile time; load that part"),
    ("y = c[:, n:]", "known at compile time; load that part"),
    ("y = x[0][:, None]", "or x[:, None] for a column, at the launch"),
    ("y = x[jm.fill(0, (8, 1), jm.int32)]", "gathers rows"),
    ("jm.load(x, (x, 0), (8, 8))", "load them from an integer array"),
    ("y, z = 1, 2, 3", "cannot unpack 3 values into 2"),
    ("out[0, 0] = jm.parallel(n)", "not jm.parallel(...)"),
    ("n()", "cannot be called"),
    ("(lambda y: y)(1, 2)", "cannot take 2 arguments"),
    ("jm.load(x)", "missing 2 required"),
]

FLOW = [
    ("if n > 0:\n    y = 1\nout[0, 0] = y", "y has no value on some path"),
    ("for i in range(n):\n    c = jm.convert(c, jm.float16)  # here", "must keep its type"),
    ("y = a if n > 0 else b", "must keep its type"),
    ("y = 256 if n > 0 else jm.uint8(n)", "256 on one path and a scalar of uint8"),
    ("y = -1\nfor i in range(n):  # here\n    y = jm.uint32(i)", "-1 on one path and a scalar of uint32"),
    ("if range(n): pass", "neither true nor false"),
    ("y = (1, 2)[n]", "must be known at compile time"),
    ("y = []\nfor i in range(n):\n    y.append(i)", "length is fixed"),
    ("y = [0, 1]\nif n > 0:\n    y = [1, 0]\ny[0] = 2", "copy it with list(...)"),
    ("y = [0, 1]\nif n > 0:  # here\n    y[0] = 2\nelse:\n    y = [1, 0]", "is also rebound"),
    ("y, z = [0], [1]\nwhile n > 0:  # here\n    z = y\n    z[0] = n\n    n -= 1", "is also rebound"),
    ("for i in range(n):  # here\n    return", "run-time loop cannot return"),
    ("for i in range(0, 8, 0): pass", "must not be 0"),
    ("for row in x: pass", "cannot iterate"),
    ("if c > 0: pass", "as in m[0, 0], or choose for each with jm.where"),
    ("y = 0\nfor i in jm.parallel(n):\n    y += i", "assigned inside jm.parallel"),
]

MATRICES = [
    ("jm.load(x, (0, 0), (16, 16), use='A')", "'a' or 'b' or 'accumulator', not 'A'"),
    ("jm.mad(b, a, c)", "a must have use='a'"),
    ("jm.mad(a, a, c)", "b must have use='b'"),
    ("jm.mad(a, b, a)", "c must have use='accumulator'"),
    ("jm.mad(a, b, 0)", "must be a matrix"),
    ("jm.load(x, (0, 0), (16, 264))", "limit of 256"),
    ("jm.load(x, (0, 0), (8, 1032), use='a')", "1024 for the K"),
    ("jm.fill(0, (0, 8), jm.int8)", "at least 1"),
    ("jm.fill(0, (8, 8, 8), jm.int8)", "(rows, columns)"),
    ("jm.fill(0, (n, 8), jm.int8)", "jm.Const"),
    ("jm.fill(0, (8, 8), 4)", "element type"),
    ("jm.convert(jm.fill(0, (8, 512), jm.int8, use='a'), use='accumulator')", "limit of 256"),
    ("jm.load(x[0], (0, 0), (8, 8))", "needs a 2-D array"),
    ("jm.load(x, 0, (8, 8))", "(row, col)"),
    ("jm.store(out, (0, 0), 1.0)", "must be a matrix"),
    ("jm.mad(a, jm.fill(0, (32, 16), jm.float16, use='b'), c)", "(16, 16), (32, 16) and (16, 16)"),
    ("jm.mad(a, b, jm.fill(0, (16, 8), jm.float32))", "(16, 16), (16, 16) and (16, 8)"),
    ("c + jm.fill(0, (8, 16), jm.float32)", "(16, 16) and (8, 16) do not fit"),
    ("jm.mad(a, jm.convert(b, jm.int8), c)", "int8 + float32 has no meaning"),
    ("jm.mad(a, b, jm.convert(c, jm.int32))", "float16 + int32 has no meaning"),
    ("jm.mad(jm.convert(a, jm.tf32), b, c)", "tf32 by float16 has no meaning"),
    ("jm.mad(a, b, c, saturate=True)", "for 8-bit integers"),
    ("jm.mad(a, b, c, op='xor')", "not 'xor'"),
    ("jm.mad(a, b, c, instruction='wmma.m16n16k16.f32.f16.f16.f32')", "cpu has no instruction"),
    ("jm.reduce(c, 'mean', 0)", "not 'mean'"),
    ("jm.reduce(c, 'sum', 2)", "not 2"),
    ("jm.apply(lambda y: x, c)", "must return numbers"),
    ("jm.bitcast(a, jm.uint32)", "float16 has 16 bits and uint32 has 32; use jm.uint16"),
    ("a & 0xFFFFFFFF", "jm.bitcast(x, jm.uint16)"),
    ("jm.bitcast(a, jm.uint16) & 0xFFFF0000", "the mask 0xffff0000 has 32 bits, but uint16 has 16"),
    ("jm.round_to_tf32(a)", "takes float32, not float16"),
    ("jm.atomic_add(jm.shared(8, jm.int16), 0, 1)", "32 or 64 bits"),
]

GROUPS = [
    ("jm.apply(lambda y: jm.load(x, (0, 0), (8, 8)), c)", "cannot stand inside apply"),
    ("jm.apply(lambda y: y + c, c)", "cannot stand inside apply"),
    ("jm.apply(lambda y: jm.barrier(), c)", "cannot stand inside apply"),
    ("for i in jm.parallel(n):\n    jm.mad(a, b, c)", "cannot stand inside parallel"),
    ("for i in jm.parallel(n):\n    jm.barrier()", "cannot stand inside parallel"),
    ("for i in jm.parallel(n):\n    for j in jm.parallel(n): pass", "cannot stand inside parallel"),
    ("if jm.subgroup_id() == 0:\n    jm.barrier()", "depends on subgroup_id()"),
    ("for i in range(jm.subgroup_id()):\n    jm.copy(tile, x, (0, 0))", "depends on subgroup_id()"),
    ("if jm.subgroup_id() > 0:\n    return\nfor i in jm.parallel(n): pass", "depends on subgroup_id()"),
    ("while n > 0:\n    n -= 1 + jm.subgroup_id()\n    jm.barrier()", "depends on subgroup_id()"),
    ("if x[jm.subgroup_id(), 0] > 0:\n    jm.barrier()", "depends on subgroup_id()"),
    ("jm.copy(tile, x, (8 * jm.subgroup_id(), 0))", "arguments depend on subgroup_id()"),
    ("jm.copy(tile, x if jm.subgroup_id() else x.T, (0, 0))", "arguments depend on subgroup_id()"),
    ("jm.copy(jm.shared((2, 8, 8), x.dtype)[jm.subgroup_id()], x, (0, 0))", "arguments depend"),
    ("jm.copy(out, x, (0, 0))", "from jm.shared"),
    ("jm.copy(tile, out, (0, 0))", "from float32 to float16"),
    ("jm.group_id(3)", "not 3"),
    ("jm.shared((0, 8), jm.int8)", "positive size"),
    ("jm.shared((2**20, 2**20), jm.int8)", "bytes of shared memory"),
]

LIMITS = [
    ("def again(y):\n    return again(y + 1)\nagain(n)  # here", "nest past the limit of 32"),
    ("def twice(d): return n if d == 0 else twice(d - 1) + twice(d - 1)\ntwice(30)", "too large"),
    ("for i in range(10**9):\n    y = (1, 2)[i % 2]", "limit of 1024 turns"),
    ("y = [i for i in range(10**12)]", "more than 1024 items"),
    ("y = [0] * 10**12", "more than 1024 items"),
    ("y = [[n + i + j for i in range(1000)] for j in range(1000)]", "limit of 400,000 steps"),
    ("y = 10**10**10", "limit of 4096 bits"),
    ("out[0, 0] = n + 2**70", "71 bits"),
]


def define(body):
    return run_cell(PRELUDE + textwrap.indent(body, "    ") + "\n")["bad"]


def arguments():
    return np.ones((16, 16), np.float16), poisoned((16, 16), np.float32), 3


@pytest.mark.parametrize(("body", "reason"), SYNTAX + FLOW + MATRICES + GROUPS + LIMITS)
def test_a_bad_kernel_is_refused_with_its_line(body, reason):
    kernel, args = define(body), arguments()
    with pytest.raises(jm.CompileError, match=re.escape(reason)) as caught:
        kernel[1](*args)
    lines = (PRELUDE + body).splitlines()
    number = next((i for i, line in enumerate(lines, 1) if line.endswith("# here")), len(lines))
    assert f'>", line {number}\n    {lines[number - 1].strip()}' in str(caught.value)
    assert_same(args[1], poisoned((16, 16), np.float32), "the output")


@pytest.mark.parametrize(
    ("body", "target", "reason"),
    [
        ("jm.mad(a, b, c, instruction='{m16n8k16}')", "sm_75", "sm_75 has no instruction"),
        ("jm.mad(a, b, c, instruction='{m16n8k16}', out_dtype=jm.float16)", "sm_90", "+ float32 to float16"),
        ("jm.shared(64 * 1024, jm.int8)", "sm_75", "66,048 bytes of shared memory, but sm_75 has 65,536"),
        ("jm.shared(227 * 1024, jm.int8)", "sm_90", "sm_90 has 232,448"),
    ],
)
def test_what_a_target_lacks_is_refused(body, target, reason):
    body = body.format(m16n8k16="mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
    with pytest.raises(jm.CompileError, match=re.escape(reason)) as caught:
        define(body).compile(*arguments(), target=target)
    assert body in str(caught.value)


def test_an_error_in_a_helper_shows_the_call_too():
    def halve(value):
        return value // 2

    @jm.kernel
    def call(out):
        out[0] = halve(out[0])

    with pytest.raises(jm.CompileError) as caught:
        call[1](np.zeros(1))
    assert re.search(r"out\[0\] = halve\(out\[0\]\)\n.*\n    return value // 2$", str(caught.value))
    assert __file__ in str(caught.value)


def test_a_kernel_returns_nothing():
    with pytest.raises(jm.CompileError, match="a kernel returns nothing"):
        define("return n")[1](*arguments())


def test_a_function_without_source_is_refused():
    with pytest.raises(jm.CompileError, match="cannot be read"):
        jm.kernel(eval("lambda x: None"))[1](np.zeros(1))


@jm.kernel
def move(x, out):
    out[0] = x[0]


@pytest.mark.parametrize(
    ("launch", "error", "reason"),
    [
        (lambda out: move(out, out), TypeError, "launched with a grid"),
        (lambda out: move[1.5](out, out), TypeError, "not 1.5"),
        (lambda out: move[-1](out, out), ValueError, "not -1"),
        (lambda out: move[1, 1, 1, 1](out, out), ValueError, "(1, 1, 1, 1)"),
        (lambda out: move[2**40, 2**40](out, out), ValueError, "2**63"),
        (lambda out: move[1](out), TypeError, "missing a required argument: 'out'"),
        (lambda out: move[1](object(), out), TypeError, "the argument x is a object"),
        (lambda out: move[1](np.zeros(1, complex), out), TypeError, "complex128"),
        (lambda out: move[1](np.zeros(1, ">f4"), out), TypeError, "byte order"),
        (lambda out: move[1]([[[0] * 1000] * 1000] * 1000, out), ValueError, "limit of 16384 items"),
        (lambda out: move[1](2**64, out), ValueError, "x has 65 bits"),
        (lambda out: move[1](np.zeros(1), np.broadcast_to(out, 1)), ValueError, "out, which is read-only"),
        (lambda out: move.compile(out, out, target="sm_70"), ValueError, "sm_75"),
        (lambda out: jm.kernel(subgroups=33), ValueError, "not 33"),
        (lambda out: jm.kernel(print), TypeError, "plain Python function"),
        (lambda out: jm.load(out, (0, 0), (8, 8)), TypeError, "only inside a @jm.kernel"),
    ],
)
def test_a_bad_launch_is_refused(launch, error, reason):
    out = np.ones(1)
    with pytest.raises(error, match=re.escape(reason)):
        launch(out)
    assert out[0] == 1


def test_an_input_may_be_read_only():
    out = np.zeros(1)
    move[1](np.broadcast_to(5.0, 1), out)
    assert out[0] == 5


@pytest.mark.gpu
def test_arrays_on_two_devices_are_refused():
    out = np.ones(1)
    with pytest.raises(ValueError, match=r"is on cuda:\d+ and .* is on cpu"):
        move[1](jm.to_device(np.zeros(1), "cuda"), out)
    assert out[0] == 1
