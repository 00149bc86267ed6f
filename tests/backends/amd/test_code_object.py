"""The machine code, as LLVM's own tools read it, and the kernels that LLVM must never be given."""

import re
import shutil
import struct

import numpy as np
import pytest
from harness import tools
from harness.backend import CHIPS
from harness.instructions import FAMILIES, wave

import jointmatrix as jm
from jointmatrix.backends.amd.code_object import machine
from jointmatrix.isa.targets import TARGETS
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.plan import Recorder

hip = pytest.importorskip("harness.hip")


@jm.kernel(subgroups=2)
def reverse(x, scale, out):
    local = jm.shared((100,), x.dtype)
    for i in jm.parallel(100):
        local[i] = x[0, i] * scale
    jm.barrier()
    for i in jm.parallel(100):
        out[i] = local[99 - i]


def sample(chip):
    return reverse.compile(np.zeros((1, 1), np.float32), 2.0, np.zeros(1, np.float16), target=chip)


def tool(name, *args):
    if not shutil.which(name):
        pytest.skip(f"needs LLVM's {name}")
    return tools.run(name, *args)


@pytest.mark.thorough(but="gfx90a|gfx1151")
@pytest.mark.parametrize("chip", FAMILIES)
def test_the_metadata_describes_what_the_launcher_passes(chip):
    lanes = wave(FAMILIES[chip])
    notes = hip.metadata(sample(chip).binary)
    [kernel] = notes["amdhsa.kernels"]
    size = 8 * (3 + 3 + 2 * 3 + 3)  # values, the grid, sizes and strides, the first work-group
    assert notes["amdhsa.target"] == f"amdgcn-amd-amdhsa--{chip}"
    assert kernel[".args"] == [{".name": "block", ".offset": 0, ".size": size, ".value_kind": "by_value"}]
    assert (kernel[".symbol"], kernel[".kernarg_segment_size"]) == ("kernel.kd", size)
    assert (kernel[".max_flat_workgroup_size"], kernel[".wavefront_size"]) == (2 * lanes, lanes)
    assert kernel[".group_segment_fixed_size"] == 400


@pytest.mark.parametrize("chip", FAMILIES)
def test_llvms_tools_read_each_chips_code(tmp_path, chip):
    if not tools.knows(chip):
        pytest.skip(f"needs an llvm-objdump that knows {chip}")
    assert "s_endpgm" in tools.disassembly(sample(chip).binary, chip, tmp_path)


def test_relocations_reach_the_code_and_its_constants(tmp_path):
    code = sample("gfx90a")
    (tmp_path / "kernel").write_bytes(code.binary)
    report = tool("llvm-readelf", "--all", tmp_path / "kernel")
    assert "DYN (Shared object file)" in report and "There are no relocations" in report

    def address(pattern):
        return int(re.search(pattern, report, re.MULTILINE)[1], 16)

    entry, descriptor = (address(rf"(\w{{16}}) .* {name}$") for name in ("kernel", "kernel.kd"))
    assert descriptor + struct.unpack_from("<q", hip.sections(code.binary)[".rodata"], 16)[0] == entry
    assert entry % 256 == descriptor % 64 == 0
    listing = tool("llvm-objdump", "-d", "--mcpu=gfx90a", tmp_path / "kernel")
    listing = re.sub(r"lit\((\w+)\)", r"\1", listing)
    sums = re.findall(r"s_getpc.*\n\s*s_add_u32 .* (\w+) +// (\w+):.*\n\s*s_addc_u32 .* (\S+) +//", listing)
    targets = {(int(here, 16) + int(low, 0) + (int(high, 0) << 32)) % 2**64 for low, here, high in sums}
    assert targets == {address(r"\.rodata\.cst16 +PROGBITS +(\w+)")}


@pytest.mark.thorough(but="gfx942|gfx1201")
@pytest.mark.parametrize("chip", CHIPS)
def test_lld_makes_the_same_code(tmp_path, chip):
    code = sample(chip)
    (tmp_path / "kernel.o").write_bytes(machine(chip).object(code.llvm))
    tool("ld.lld", "-shared", tmp_path / "kernel.o", "-o", tmp_path / "kernel")
    ours, theirs = hip.sections(code.binary), hip.sections((tmp_path / "kernel").read_bytes())
    assert ours[".note"] == theirs[".note"]
    words = [np.frombuffer(sections[".text"], np.uint32) for sections in (ours, theirs)]
    assert np.sum(words[0] != words[1]) <= code.asm.count("@rel32@lo")


@pytest.mark.parametrize("chip", CHIPS)
def test_a_product_is_rounded_before_it_is_narrowed_and_a_barrier_waits_for_memory(chip):
    @jm.kernel
    def scale(x, out):
        for i in jm.parallel(8):
            out[i] = x[i] * x[i + 8]

    asm = scale.compile(np.zeros(1, np.float32), np.zeros(1, np.float16), target=chip).asm
    assert "mul_f32" in asm and "v_fma_mix" not in asm
    assert ".amdhsa_float_denorm_mode_32 3" in asm and ".amdhsa_float_denorm_mode_16_64 3" in asm
    store, wait, load = r"ds_(write|store)", r"(lgkmcnt\(0\)|s_wait\w*_dscnt 0x0)", r"ds_(read|load)"
    assert re.search(f"{store}.*{wait}.*s_barrier.*{load}", sample(chip).asm, re.DOTALL)


@pytest.mark.parametrize(
    ("chip", "dtype", "instruction"),
    [
        ("gfx90a", np.float16, "v_mfma_f32_16x16x16f16"),
        ("gfx90a", np.float64, "v_mfma_f64_16x16x4f64"),
        ("gfx942", np.int8, "v_mfma_i32_16x16x32_i8"),
    ],
)
@pytest.mark.usefixtures("fresh_plans")
def test_two_work_groups_of_a_large_product_fit_a_compute_unit(monkeypatch, chip, dtype, instruction):
    def compile_instead(plan, kernel, groups, *args):
        found.append(kernel.compile(*args, target=chip))

    found = []
    monkeypatch.setattr(Recorder, "launch", compile_instead)
    monkeypatch.setattr(Device, "processors", lambda device: 304)
    with jm.emulate(chip, check=True):
        jm.matmul(np.empty((4096, 64), dtype), np.empty((64, 4096), dtype))
    [kernel] = hip.metadata(found[0].binary)["amdhsa.kernels"]
    assert instruction in found[0].asm
    assert kernel[".private_segment_fixed_size"] == 0, "it spills"
    wavefronts = kernel[".max_flat_workgroup_size"] / 256  # on each of four SIMDs of 512 registers
    assert 2 * wavefronts * kernel[".vgpr_count"] <= 512
    assert 2 * kernel[".group_segment_fixed_size"] <= TARGETS[chip].shared_bytes


def test_what_the_chip_cannot_hold_is_refused():
    def large_shared(x):
        jm.shared((65, 1024), jm.uint8)[0, 0] = 1

    def large_matrices(x):
        a, b = jm.load(x, (0, 0), (256, 1024), use="a"), jm.load(x, (0, 0), (1024, 8), use="b")
        x[0, 0] = 0  # so the loads cannot be cut and moved to the product
        jm.store(x, (0, 0), jm.mad(a, b, jm.fill(0, (256, 8), jm.int64)))

    for kernel, message in (
        (jm.kernel(large_shared), "66,560 bytes of shared memory.*65,536"),
        (jm.kernel(large_matrices), "bytes in each lane.*use smaller matrices"),
        (jm.kernel(subgroups=17)(large_shared), "at most 16 sub-groups, not 17"),
    ):
        with pytest.raises(jm.CompileError, match=message):
            kernel.compile(np.zeros((1, 1), np.int64), target="gfx90a")
