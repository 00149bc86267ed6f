"""A function's source is found wherever Python keeps it."""

import inspect
import os
import py_compile
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jointmatrix as jm

PACKAGE = Path(jm.__file__).parent
PRODUCT = """
import numpy as np, jointmatrix as jm
print(jm.__file__)
with jm.emulate("cpu", check=True):
    print(jm.matmul(np.ones((2, 3)), np.ones((3, 2)))[0, 0])
"""


def python(*args, path=PACKAGE.parent, **options):
    env = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True, **options)
    return done.stdout.split(), done.stderr


def test_lambdas_on_one_line_are_told_apart_without_columns(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import numpy as np, jointmatrix as jm
@jm.kernel
def call(out, functions):
    for i, function in enumerate(functions):
        out[i] = function(5)
hooks = lambda x: x + 1, lambda x: x * 2, lambda x: x + 1, (lambda k: lambda x: x - k)(2), lambda x: -x
with jm.emulate("cpu", check=True):
    call[1](out := np.zeros(5, int), hooks)
print(*out)
""")
    assert python("-X", "no_debug_ranges", "-B", script) == (["6", "10", "6", "3", "-5"], "")


def test_threads_read_source_beside_garbage_with_finalisers(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import gc, linecache, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np, jointmatrix as jm

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(1e-5)
        if not done:
            Garbage()

def first_call(number, depth):
    if depth:
        return first_call(number, depth - 1)
    text, name = f"def put(out):\\n    out[0] = {number}\\n" + "x = [1, (2, 3)]\\n" * 100, f"<{number}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile(text, name, "exec"), cell := {})
    with jm.emulate("cpu", check=True):
        jm.kernel(cell["put"])[1](out := np.zeros(1, int))
    return out[0]

first_call(-1, 0)
done = False
Garbage()
gc.set_threshold(50, 1000, 1000)
with ThreadPoolExecutor(4) as pool:
    print(sum(pool.map(first_call, range(24), range(24))), gc.isenabled())
done = True
""")
    assert python(script) == (["276", "True"], "")


def test_the_package_runs_from_a_zip_file(tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "library.zip", "w") as zipped:
        for path in PACKAGE.rglob("*.py"):
            zipped.write(path, path.relative_to(PACKAGE.parent))
    assert python("-c", PRODUCT, path=archive) == ([f"{archive}/jointmatrix/__init__.py", "3.0"], "")


def test_a_package_without_sources_says_so(tmp_path):
    for path in PACKAGE.rglob("*.py"):
        target = tmp_path / path.relative_to(PACKAGE.parent)
        py_compile.compile(path, f"{target}c", str(target), doraise=True)
    assert "install it with its sources" in python("-c", PRODUCT, path=tmp_path)[1]


HOOK = "hook = lambda x: x + 4\n"


@pytest.mark.skipif(sys.version_info < (3, 13), reason="an older prompt forgets its source")
def test_a_hook_may_be_typed_at_the_prompt():
    typed = f"import numpy as np, jointmatrix as jm\n{HOOK}"
    typed += "print(jm.matmul(np.ones(3), np.ones(3), epilogue=hook))\n"
    assert python("-i", input=typed)[0] == ["7.0"]


def test_a_hook_may_have_source_that_only_inspect_finds(monkeypatch):
    """That is how it is at the prompt of Python 3.13."""
    exec(compile(HOOK, "<python-input-0>", "exec"), typed := {})
    monkeypatch.setattr(
        inspect, "findsource", lambda function: {typed["hook"].__code__: ([HOOK], 0)}[function.__code__]
    )
    with jm.emulate("cpu", check=True):
        assert jm.matmul(np.ones(3), np.ones(3), epilogue=typed["hook"]) == 7
