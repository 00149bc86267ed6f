#!/usr/bin/env bash
# Installs the last commit into empty environments, from a wheel and from a git URL, and runs it with nothing
# else on the PATH. It needs a package index, and `build` in the Python that runs it.
set -euo pipefail
root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
python=$(command -v "${PYTHON:-python3}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

git clone --quiet "$root" clone
"$python" -m build --outdir dist clone > build.log  # the wheel is built from the source distribution
mkdir only-git && ln -s "$(command -v git)" only-git/

for source in dist/*.whl "git+file://$work/clone"; do
    echo "== $source"
    "$python" -m venv --clear env
    PATH=$work/env/bin:$work/only-git pip install --quiet "$source"
    (
        export PATH=$work/env/bin JOINTMATRIX_CACHE=$work/env/cache
        python -c "
import time
start = time.perf_counter(), time.process_time()
import jointmatrix as jm
print(f'import took {time.perf_counter() - start[0]:.2f} s, {time.process_time() - start[1]:.2f} s on the CPU')
print(jm.__file__)
import numpy as np
a = np.arange(6, dtype=np.float32).reshape(2, 3)
assert jm.matmul(a, a.T).tolist() == [[5, 14], [14, 50]]
"
        jointmatrix info
    )
done
