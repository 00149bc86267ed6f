"""The first `matmul` of a process, and the memory after many: python benchmarks/overhead.py cpu|cuda"""

import os
import subprocess
import sys
import tempfile

import torch
from timing import wall_seconds

import jointmatrix as jm

CALLS = 100_000


def operand(side, device):
    return torch.ones(side, side, device=device, dtype=torch.float32 if device == "cpu" else torch.float16)


def first_call(device):
    """The whole call, at a size that gets the tuned kernel."""
    a = operand(4096 if device == "cuda" else 512, device)
    a[0, 0].item()

    def call():
        assert jm.matmul(a, a)[0, 0].item() == len(a)

    print(f"{wall_seconds(call):.2f}")


def used_bytes(device):
    with open("/proc/self/statm") as file:
        host = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return host, 0 if device == "cpu" else -torch.cuda.mem_get_info()[0]


def growth(device, side):
    a, bias = operand(side, device), operand(side, device)[0]

    def run(count):
        for i in range(count):
            jm.matmul(a, a, bias, epilogue=lambda x: x + i) if i % 2 else jm.matmul(a, a)
        return used_bytes(device)

    before, after = run(2000), run(CALLS)
    host, card = ((y - x) / 1024 for x, y in zip(before, after))
    print(f"growth over {CALLS:,} calls of size {side}: {host:.0f} KiB of RAM, {card:.0f} KiB on the GPU")


def main(device):
    with tempfile.TemporaryDirectory() as folder:
        caches = {"JOINTMATRIX_CACHE": f"{folder}/ours", "CUDA_CACHE_PATH": f"{folder}/driver"}
        for name in "empty caches", "from the disk cache":
            command = [sys.executable, __file__, device, "first"]
            seconds = subprocess.check_output(command, env=os.environ | caches, text=True).strip()
            print(f"first matmul on {device}, {name}: {seconds} s")
    growth(device, 256 if device == "cuda" else 32)


if __name__ == "__main__":
    (first_call if "first" in sys.argv else main)(sys.argv[1])
