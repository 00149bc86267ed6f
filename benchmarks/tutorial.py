"""The kernels of the tutorial beside cuBLAS. It needs PyTorch with CUDA: python benchmarks/tutorial.py"""

import re
import runpy
import tempfile
from functools import partial
from pathlib import Path

import torch
from gpu import check, operands
from timing import compare, device_seconds, report

import jointmatrix as jm

PAGE = Path(__file__).parent.parent / "docs/guide/tutorial.md"
SIDE = 4096


def main():
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    x, b = operands((SIDE,) * 3, torch.float16)
    bias, out, exact = torch.randn_like(x[:1]), torch.empty_like(x), x.double() @ b.double()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "page.py")
        blocks = re.findall(r"^@jm\.kernel.*?\n\n\n", PAGE.read_text(), re.S | re.M)
        source.write_text("import jointmatrix as jm\n" + "".join(blocks))
        kernels = runpy.run_path(str(source))
        fused = [bias, out, lambda v: max(v, 0)], (exact + bias).relu()
        for name, grid, arguments, expected in [
            ("product", jm.persistent, [out], exact),
            ("layer", jm.persistent, *fused),
            ("tiled", (SIDE // 64,) * 2, [out], exact),
            ("staged", (SIDE // 128,) * 2, [out], exact),
            ("linear", (SIDE // 128,) * 2, *fused),
        ]:
            ours = partial(kernels[name][grid], x, b.T, *arguments)
            out.zero_()
            ours()
            check(out, expected, torch.float16)
            times = compare(ours, lambda: x @ b, device_seconds)
            report(f"{name}, float16 {SIDE}x{SIDE}x{SIDE}", "cuBLAS, product alone", 2 * SIDE**3, times)


if __name__ == "__main__":
    main()
