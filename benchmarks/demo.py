"""The README's kernel, checked and timed beside a peer: on the GPU if there is one, else on the CPU."""

import re
import runpy
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from timing import compare, device_seconds, report, rested_seconds, wall_seconds

import jointmatrix as jm

README = Path(__file__).parent.parent / "README.md"


def readmes_kernel(folder):
    [source] = re.findall(r"^@jm\.kernel.*?\n\n\n", README.read_text(), re.S | re.M)
    path = Path(folder, "readme.py")
    path.write_text("import jointmatrix as jm\n" + source)
    return runpy.run_path(str(path))["linear"]


def gpu_peer(x, w):
    """Its name, a call of it, and the timer."""
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            a, b = torch.from_dlpack(x), torch.from_dlpack(w)
            return "cuBLAS", lambda: a @ b.T, device_seconds
    print("The peer is our own tuned product. For cuBLAS, install PyTorch with CUDA into .venv.")
    marker = jm.to_device(np.zeros(1), "cuda")

    def queued_seconds(function):
        """Copying the marker waits for the calls before it."""
        return wall_seconds(lambda: ([function() for _ in range(20)], jm.to_device(marker, "cpu"))) / 20

    return "jm.matmul", lambda: jm.matmul(x, w.T), queued_seconds


def main(cpu_side=2048):
    try:
        jm.to_device(np.zeros(1), "cuda")
        device, side, dtype = "cuda", 4096, np.float16
    except jm.DeviceError as error:
        print(f"Running on the CPU: {error}.")
        device, side, dtype = "cpu", cpu_side, np.float32
    host = np.random.default_rng(0).standard_normal((2, side, side), np.float32).astype(dtype)
    x, w, out = (jm.to_device(array, device) for array in (*host, np.zeros_like(host[0])))
    name, peer, timer = gpu_peer(x, w) if device == "cuda" else ("NumPy", lambda: x @ w.T, rested_seconds)
    with tempfile.TemporaryDirectory() as folder:
        linear = readmes_kernel(folder)
        times = compare(lambda: linear[jm.persistent](x, w, out), peer, timer, rounds=5)
    exact = host[0, ::31].astype(np.float64) @ host[1].T
    if not np.linalg.norm(jm.to_device(out, "cpu")[::31] - exact) < 1e-3 * np.linalg.norm(exact):
        raise SystemExit("the result is wrong")
    unit = ("TOP/s", 1e12) if device == "cuda" else ("GOP/s", 1e9)
    report(f"The README's kernel, {np.dtype(dtype)} {side}³", name, 2 * side**3, times, unit)
    print("Every 31st row was checked against float64.")


if __name__ == "__main__":
    main()
