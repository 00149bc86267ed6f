"""LLVM's own readers of code objects."""

import shutil
import subprocess


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not done.stderr
    return done.stdout


def knows(chip):
    """Whether llvm-objdump is installed, and as new as the chip."""
    if not shutil.which("llvm-objdump"):
        return False
    command = "llvm-objdump", "--triple=amdgcn", "--mcpu=help"
    return f" {chip} " in subprocess.run(command, capture_output=True, text=True).stderr


def disassembly(binary, chip, folder):
    """None where the tools do not know the chip."""
    if not knows(chip):
        return None
    (path := folder / "kernel").write_bytes(binary)
    assert chip in run("llvm-readelf", "--all", path)
    listing = run("llvm-objdump", "-d", f"--mcpu={chip}", path)
    assert ".long" not in listing and "<unknown>" not in listing, "some words are no instruction"
    return listing
