"""The harness fails where a card would."""

import re
from pathlib import Path

import numpy as np
import pytest
from harness.backend import stand_in
from harness.lanes import Fault, Kernel

MEMORY = np.zeros(4, np.int64)


def run(body, threads=64):
    stand_in()
    lines = [
        "@zero = internal addrspace(1) constant i64 0, align 8",
        "define protected amdgpu_kernel void @kernel(ptr addrspace(4) %block) {",
        "entry:",
        "%id = call i32 @llvm.amdgcn.workitem.id.x()",
        "%wide = zext i32 %id to i64",
        "%array = load ptr addrspace(1), ptr addrspace(4) %block, align 8",
        *body.split("; "),
        "ret void }",
    ]
    start = MEMORY.ctypes.data
    Kernel("\n".join(lines), "gfx90a").run(
        np.uint64(start).tobytes(), (1, 1, 1), threads, 32, [(start, start + 32)]
    )


def only_below(count, call):
    return f"%c = icmp ult i32 %id, {count}; br i1 %c, label %y, label %n; y:; {call}; br label %n; n:"


ELEMENT = "%p = getelementptr i8, ptr addrspace(1) %array, i64 %wide"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{ELEMENT}; store i8 1, ptr addrspace(1) %p, align 1", "outside the device's memory"),
        (f"{ELEMENT}; " + only_below(2, "%x = load i16, ptr addrspace(1) %p, align 2"), "misaligned"),
        ("%p = inttoptr i32 %id to ptr addrspace(3); %x = load i8, ptr addrspace(3) %p, align 1", "shared"),
        ("%x = load <2 x i64>, ptr addrspace(4) %block, align 8", "outside the device's memory"),
        ("%x = call i64 @llvm.amdgcn.readfirstlane.i64(i64 %wide)", "the lanes disagree"),
        (only_below(9, "%x = call i32 @llvm.amdgcn.ds.bpermute(i32 0, i32 0)"), "not all lanes.*bpermute"),
        (only_below(64, "call void @llvm.amdgcn.s.barrier()"), "not all wavefronts.*barrier"),
    ],
    ids=["global", "alignment", "shared", "arguments", "uniform", "lanes", "wavefronts"],
)
def test_faults(body, message):
    with pytest.raises(Fault, match=message):
        run(body, threads=128)


def test_it_runs_again_after_a_fault():
    add = "%x = atomicrmw add ptr addrspace(1) %array, i64 %wide monotonic, align 8"
    with pytest.raises(Fault):
        run(only_below(1, "call void @llvm.amdgcn.wave.barrier()"))
    MEMORY[0] = 0
    run(add, threads=1024)
    assert MEMORY[0] == sum(range(1024))


def test_the_subset_names_tests_that_exist():
    tests = Path(__file__).parents[2]
    chosen = set(re.findall(r"^test_\w+", (tests / "harness/subset.txt").read_text(), re.MULTILINE))
    assert chosen <= {
        x for path in tests.rglob("test_*.py") for x in re.findall(r"def (\w+)", path.read_text())
    }
