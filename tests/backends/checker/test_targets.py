"""Every kind of report, and every limit, on every target."""

import re

import numpy as np
import pytest

import jointmatrix as jm
from jointmatrix.isa.targets import TARGETS

pytestmark = [pytest.mark.parametrize("target", TARGETS), pytest.mark.thorough(but="cpu|sm_|gfx9|gfx1201")]


@jm.kernel(subgroups=2)
def reverse(x, out, mistake: jm.Const):
    row = jm.shared(256, jm.float32)
    for i in jm.parallel(255 if mistake == "unwritten" else 256):
        row[i] = x[i + (mistake == "range")]
    if mistake != "race":
        jm.barrier()
    while mistake == "deadlock" and x[0] == 0:
        pass
    for i in jm.parallel(256):
        out[i] = row[255 - i]


def run(target, mistake):
    x, out = np.arange(256, dtype=np.float32), np.zeros(256, np.float32)
    with jm.emulate(target, check=True):
        reverse[1](x, out, mistake)
    np.testing.assert_array_equal(out, x[::-1])


def test_each_report_has_its_element_and_lines(target):
    run(target, None)
    last = 255 // TARGETS[target].lanes % 2
    reports = {
        "range": rf"x\[256\] is out of range .* iteration 255 in sub-group {last} .*row\[i\] = x",
        "unwritten": r"row\[255\], which is unwritten.*line \d+.*out\[i\] = row",
        "race": r"race on row\[\d+\].*the write .*row\[i\] = x.*the read .*out\[i\] = row",
        "deadlock": r"deadlock.*line \d+.*while mistake",
    }
    for mistake, pattern in reports.items():
        with pytest.raises(jm.KernelFault, match=re.compile(pattern, re.DOTALL)):
            run(target, mistake)


@pytest.mark.parametrize("check", [False, True])
def test_the_chips_limits_hold(target, check):
    chip = TARGETS[target]

    def use(out, size: jm.Const):
        memory = jm.shared(size, jm.uint8)
        if jm.subgroup_id() == 0:
            memory[size - 1] = 7
        jm.barrier()
        out[jm.subgroup_id()] = memory[size - 1]

    most = 16 if chip.lanes == 64 else 32
    out = np.zeros(most, np.uint8)
    with jm.emulate(target, check):
        jm.kernel(subgroups=most)(use)[1](out, chip.shared_bytes)
        assert (out == 7).all()
        with pytest.raises(jm.CompileError, match=f"{target} has {chip.shared_bytes:,}"):
            jm.kernel(use)[1](out, chip.shared_bytes + 1)
        if most < 32:
            with pytest.raises(jm.CompileError, match="not 17"):
                jm.kernel(subgroups=17)(use)[1](out, 1)
