"""What is shipped, and what importing it loads. `tools/check_install.sh` installs it as a user would."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*args, cwd=None):
    return subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True)


def test_the_wheel_has_every_file(tmp_path):
    source = tmp_path / "src"
    shutil.copytree(
        ROOT / "src/jointmatrix", source / "jointmatrix", ignore=shutil.ignore_patterns("__pycache__")
    )
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    built = python("-m", "build", "--wheel", "--no-isolation", cwd=tmp_path)
    assert built.returncode == 0, built.stdout + built.stderr

    (path,) = tmp_path.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        about = {
            name.split("/", 1)[1]: wheel.read(name) for name in wheel.namelist() if ".dist-info/" in name
        }
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
    assert "jointmatrix/py.typed" in files
    assert (
        b"License-Expression: Apache-2.0" in about["METADATA"]
        and b"Apache License" in about["licenses/LICENSE"]
    )


def test_importing_loads_no_framework_driver_or_compiler():
    loaded = python("-c", "import sys, jointmatrix; print(*sys.modules)").stdout.split()
    assert "jointmatrix" in loaded
    assert not {"torch", "cuda", "cupy", "llvmlite.binding", "typer", "rich", "dask", "matplotlib"} & {
        *loaded
    }


def test_a_missing_pytorch_says_how_to_install_it():
    failed = python("-c", "import sys; sys.modules['torch'] = None; import jointmatrix as jm; jm.torch")
    assert failed.stderr.rstrip().endswith("pip install torch")


def test_nothing_says_to_install_the_package_from_an_index():
    paths = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("src/**/*.py")]
    assert not [path for path in paths if re.search(r"pip install ['\"]?jointmatrix", path.read_text())]


def test_the_demo_installs_no_extra():
    steps = subprocess.check_output(["make", "--dry-run", "--always-make", "demo"], cwd=ROOT, text=True)
    assert re.findall(r"pip install .* (\S+)", steps) == ["."]


def test_each_source_folder_is_a_package():
    """`lint-imports` skips one that is not."""
    folders = {path.parent for path in (ROOT / "src/jointmatrix").rglob("*.py")}
    assert not [folder for folder in folders if not (folder / "__init__.py").exists()]
