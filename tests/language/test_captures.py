"""Constants and captures: what is compiled again, and what never is."""

import ast
import enum
import functools
import linecache
import math
import types
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from support import LAYOUTS, arranged, assert_same, poisoned, run_cell

import jointmatrix as jm
from jointmatrix.frontend import entry


@pytest.fixture
def builds(monkeypatch):
    """The target of each compilation during a test."""
    targets, build = [], entry.build

    def counting(*args):
        program = build(*args)
        targets.append(program.target.name)
        return program

    monkeypatch.setattr(entry, "build", counting)
    return targets


def result_of(kernel, *args, **kwargs):
    out = poisoned(1, np.float64)
    kernel[1](out, *args, **kwargs)
    return out[0]


def test_a_const_is_compiled_in_and_another_argument_is_not(builds):
    @jm.kernel
    def scale(out, x, factor: jm.Const = 2):
        out[0] = x * factor

    assert [result_of(scale, 5), result_of(scale, 6, 2), result_of(scale, factor=2, x=7)] == [10, 12, 14]
    assert len(builds) == 1
    assert [result_of(scale, 5, 3), result_of(scale, 5)] == [15, 10]
    assert len(builds) == 2


def test_constants_that_are_equal_in_python_are_told_apart(builds):
    @jm.kernel
    def invert(out, x: jm.Const):
        out[0] = 1 / x + jm.convert(2**30, jm.int32) * (x + 3)

    assert [result_of(invert, x) for x in (0.0, -0.0, 1, 1.0)] == [math.inf, -math.inf, 1, 2**32]
    assert all(math.isnan(result_of(invert, float("nan"))) for _ in range(2))
    assert len(builds) == 5


def test_a_const_may_be_a_record_a_string_or_any_librarys_type():
    torch = pytest.importorskip("torch")

    class Pair(NamedTuple):
        value: float
        mode: str

    @dataclass(frozen=True)
    class Config:
        pair: Pair
        dtype: object

    @jm.kernel
    def choose(out, config: jm.Const):
        if config.pair.mode == "convert":
            out[0] = jm.convert(config.pair.value, config.dtype)
        else:
            out[0] = config.dtype.bits

    for dtype in jm.float16, np.float16, np.dtype("float16"), torch.float16:
        assert result_of(choose, Config(Pair(2049.0, "convert"), dtype)) == 2048
    assert result_of(choose, Config(Pair(0.0, "bits"), jm.bfloat16.numpy.type)) == 16


def test_captures_are_read_again_at_each_call():
    number, items, settings = 1, [10], types.SimpleNamespace(inner=types.SimpleNamespace(offset=100))

    def thousands():
        return 1000 * number

    helper = thousands

    @jm.kernel
    def total(out):
        out[0] = number + items[0] + settings.inner.offset + helper()

    assert result_of(total) == 1111
    number = 2
    assert result_of(total) == 2112
    items[0], settings.inner.offset = 20, 200
    assert result_of(total) == 2222
    helper = functools.partial(lambda x, by: x * by, 3, by=1000)
    assert result_of(total) == 3222


def test_fresh_functions_with_the_same_code_compile_nothing_new(builds):
    def launch(x, step):
        @jm.kernel
        def call(out, function, x):
            out[0] = function(x)

        return result_of(call, lambda value: value + step, x)

    assert [launch(x, 1) for x in range(3)] == [1, 2, 3]
    assert len(builds) == 1
    assert launch(5, 2) == 7


def test_lambdas_on_one_line_are_told_apart():
    @jm.kernel
    def call(out, function):
        out[0] = function(10)

    functions = lambda x: x + 1, lambda x: x + 2, (lambda y: lambda x: x * y)(3), lambda x: x, lambda x: 7
    assert [result_of(call, function) for function in functions] == [11, 12, 30, 10, 7]


def test_sizes_strides_and_grids_compile_nothing_new(backend, builds, rng):
    @jm.kernel
    def double(x, out):
        corner = (8 * jm.group_id(0), 0)
        jm.store(out, corner, 2 * jm.load(x, corner, (8, 16)))

    for layout, shape in zip(LAYOUTS, ((16, 16), (1, 1), (35, 7), (0, 3))):
        x, out = arranged(rng.standard_normal(shape), layout), poisoned(shape, np.float64)
        backend.run(double, jm.cdiv(shape[0], 8), x, out)
        assert_same(out, 2 * x, f"a {layout} array")
    assert len(builds) == len(set(builds))


def test_captured_arrays_are_hidden_arguments(backend, builds, rng):
    @jm.kernel
    def call(function):
        function()

    for size in 3, 50:
        values, result = rng.standard_normal(size), poisoned(size, np.float64)
        with backend.holding(values, result) as (table, out):

            def reverse():
                for i in range(len(table)):
                    out[i] = table[len(table) - 1 - i]

            call[1](reverse)
        assert_same(result, values[::-1])
    assert len(builds) == len(set(builds))


def test_the_math_module_stands_for_the_kernel_functions():
    @jm.kernel
    def difference(out, x):
        out[0] = (math.exp(x) - jm.exp(x)) + (math.sqrt(x) - jm.sqrt(x)) + math.floor(math.pi)

    assert result_of(difference, np.float32(1.7)) == 3


def test_a_notebook_can_redefine_what_a_kernel_uses():
    notebook = run_cell("""
        OFFSET = 1
        def helper(x):
            return 10 * x
    """)
    run_cell(
        """
        @jm.kernel
        def compute(out, x):
            out[0] = helper(x) + OFFSET
        """,
        notebook,
    )
    assert result_of(notebook["compute"], 4) == 41
    run_cell("OFFSET = 2", notebook)
    assert result_of(notebook["compute"], 4) == 42
    run_cell("helper = lambda x: 100 * x", notebook)
    assert result_of(notebook["compute"], 4) == 402


def test_postponed_annotations_still_mark_constants():
    notebook = run_cell("""
        from __future__ import annotations
        from jointmatrix import Const

        @jm.kernel
        def size(out, rows: jm.Const, cols: Const):
            out[0] = sum(jm.shared((rows, cols), jm.int8).shape)
    """)
    assert result_of(notebook["size"], 3, 4) == 7


EDITS = [
    ("return x + 1", "return x - 1"),
    ("return x < 20", "return x > 20"),
    ("return jm.rint(x)", "return jm.sqrt(x)"),
    ("return x and 2", "return x or  2"),
    ("return -x", "return ~x"),
    ("return 'a' == 'a'", "return 'a' == 'b'"),
    ("return (1, 2)[x is None]", "return (3, 2)[x is None]"),
    ("return (lambda: x + 1)()", "return (lambda: x + 2)()"),
    (
        "if x < 0:\n        x = 1\n    x += 2\n    return x",
        "if x < 0:\n        x = 1\n        x += 2\n    return x",
    ),
]


@pytest.mark.parametrize("bodies", EDITS)
def test_an_edited_file_never_stands_for_other_code_than_its_own(bodies, tmp_path):
    @jm.kernel
    def call(out, function):
        out[0] = function(16)

    def imported(path, body):
        path.write_text(f"def helper(x):\n    {body}\n" + "#" * bodies.index(body))
        exec(compile(path.read_text(), str(path), "exec"), namespace := {"jm": jm})
        return namespace["helper"]

    old, new = (result_of(call, imported(tmp_path / "reloaded.py", body)) for body in bodies)
    assert old != new == result_of(call, imported(tmp_path / "fresh.py", bodies[1]))

    outdated, _ = (imported(tmp_path / "edited.py", body) for body in bodies)
    with pytest.raises(jm.CompileError, match="has changed since it was run"):
        result_of(call, outdated)


def test_a_cell_may_be_compiled_one_statement_at_a_time():
    source, namespace = "import math\ndef root(out):\n    out[0] = math.sqrt(9)\n", {}
    linecache.cache["<apart>"] = len(source), None, source.splitlines(keepends=True), "<apart>"
    for statement in ast.parse(source).body:
        exec(compile(ast.Module([statement], []), "<apart>", "exec"), namespace)
    assert result_of(jm.kernel(namespace["root"])) == 3


@pytest.mark.parametrize("kind", [enum.Enum, enum.IntEnum, enum.StrEnum])
def test_an_enum_selects_a_branch(kind):
    Mode = kind("Mode", "ADD SUBTRACT")

    @jm.kernel
    def choose(out, mode: jm.Const):
        out[0] = 1 if mode == Mode.ADD else -1

    assert [result_of(choose, mode) for mode in Mode] == [1, -1]


@pytest.mark.parametrize(
    "test", ["f is math.exp", "f == math.log", "out.dtype == 'float64'", "[1] == (1,)", "s == 'a'"]
)
def test_constants_compare_as_in_python(test):
    args = {"f": math.exp, "s": np.str_("a")}
    kernel = run_cell(f"def test(out, f, s):\n    out[0] = {test}\n", {"math": math})["test"]
    assert result_of(jm.kernel(kernel), **args) == eval(test, {"math": math, "out": np.zeros(1), **args})


def test_objects_are_not_compared_by_their_stand_ins():
    first = second = types.SimpleNamespace(size=1)

    @jm.kernel
    def same(out):
        out[0] = first.size + second.size + (first == second)

    with pytest.raises(jm.CompileError, match="only an object's attributes"):
        result_of(same)


def test_a_kernel_may_be_decorated():
    def body(out, x):
        out[0] = x

    @functools.wraps(body)
    def wrapper(*args, **kwargs):
        body(*args, **kwargs)

    assert result_of(jm.kernel(wrapper), x=4) == 4


def test_pi_is_a_constant_in_a_hook():
    assert jm.matmul(np.ones(2), np.ones(2), epilogue=lambda x: x * math.cos(math.pi)) == -2
