"""Compiles a kernel's AMD IR for this processor, with calls to lanes.c in place of what only a GPU has."""

import ctypes
import re
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
from support import c_library

from harness.instructions import CDNA2, CDNA3, FAMILIES, INSTRUCTIONS, wave
from jointmatrix.backends.llvm.codegen import LOCK, Machine, binding

_TYPE = r"(<\d+ x \w+>|ptr addrspace\(\d\)|\w+)"
_POINTER = r"ptr addrspace\(([134])\) ([%@]?\w+)"
# The groups are the type if loaded, if stored, then the space, the pointer, and the type of an atomic.
_ACCESS = re.compile(
    rf"(?:= load {_TYPE}, |^store {_TYPE} .*, |= atomicrmw \w+ |= cmpxchg ){_POINTER}, (\w+)"
)
_INTRINSIC = re.compile(r"(.*)call (.+) @llvm\.amdgcn\.([\w.]+)\((.*)\)")
_ELEMENTS = ("i4", "u4", "i8", "u8", "fp8", "bf8", "fp8z", "bf8z", "f16", "bf16", "f32", "f64")
_library_numbers = count()


class Fault(AssertionError):
    """The kernel did what a card would not survive, or would not repeat."""


class _Product(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_int32 * 7), ("layouts", ctypes.c_void_p * 3))


@cache
def _runtime():
    runtime = c_library(Path(__file__).with_suffix(".c"))
    runtime.harness_run.restype = ctypes.c_char_p
    return runtime, binding().create_lljit_compiler(use_jit_link=True)


@cache
def _describe(chip, intrinsic, signed):
    """`signed` is for an instruction that takes the signs of A and B as operands."""
    product = INSTRUCTIONS[chip][intrinsic]
    layouts = [np.ascontiguousarray(product.layout(operand), np.int32) for operand in "ABD"]
    elements = [x.replace("iu", "ui"[flag]) for x, flag in zip(product.elements, signed)]
    elements = [x + "z" * (x in ("fp8", "bf8") and product.family == CDNA3) for x in elements]
    model = 0 if product.sparse else {CDNA2: 2, CDNA3: 3}.get(product.family, 0)
    numbers = model, *map(_ELEMENTS.index, elements), product.side, product.k, layouts[0].shape[1]
    record = _Product((*numbers, product.sparse), tuple(layout.ctypes.data for layout in layouts))
    record.owned = layouts
    return record


def _size(type):
    if vector := re.fullmatch(r"<(\d+) x (\w+)>", type):
        return int(vector[1]) * _size(vector[2])
    return {"float": 4, "double": 8, "ptr addrspace(1)": 8}.get(type) or int(type[1:]) // 8


def _access(line, number, found):
    loaded, stored, space, pointer, swapped = found.groups()
    size, align = _size(loaded or stored or swapped), line.rpartition("align ")[2]
    zero = "@zero" if loaded else "null"
    reach = f"i32 {number}, i32 {space}, ptr {pointer}, i32 {size}, i32 {align}, ptr {zero}"
    yield f"%reached{number} = call ptr @harness_reach({reach})"
    yield f"{line[: found.start(4)]}%reached{number}{line[found.end(4) :]}"


def _intrinsic(chip, number, found, declarations):
    result, type, name, operands = found.groups()
    if not re.match(r"s?mfma|s?wmma", name):
        function = "@harness_" + name.replace(".", "_")
        types = ", ".join(["i32", *re.findall(r"\bi\d+(?= )", operands)])
        declarations.add(f"declare {type} {function}({types})")
        yield f"{result}call {type} {function}({', '.join(filter(None, [f'i32 {number}', operands]))})"
        return
    product, operands, signed = INSTRUCTIONS[chip][name], operands.split(", "), (True, True)
    if product.elements[0].startswith("iu"):
        first, a, second, *others, clamp = operands
        assert clamp == "i1 0"
        operands, signed = [a, *others], (first != "i1 0", second != "i1 0")
    indices = operands.pop(3) if product.sparse else "i32 0"
    if indices.startswith("i16"):
        yield f"%indices{number} = zext {indices} to i32"
        indices = f"i32 %indices{number}"
    assert {*operands[3:]} <= {"i32 0"}, "a modifier is set"
    yield from (f"store {value}, ptr %{name}, align 1" for value, name in zip(operands, "ABC"))
    record = f"ptr inttoptr (i64 {ctypes.addressof(_describe(chip, name, signed))} to ptr)"
    yield f"call void @harness_product(i32 {number}, {record}, ptr %A, ptr %B, ptr %C, {indices})"
    yield f"{result}load {type}, ptr %C, align 1"


def _for_host(lines, chip):
    """Shared memory starts at address 0, as on the chip. A lane runs alone, so a fence has nothing to do."""
    declarations = {
        "declare ptr @harness_reach(i32, i32, ptr, i32, i32, ptr)",
        "declare void @harness_product(i32, ptr, ptr, ptr, ptr, i32)",
    }
    output = []
    for number, line in enumerate(lines):
        if line.startswith(("fence ", "@shared ")) or re.match(r"declare .*@llvm\.amdgcn", line):
            continue
        line = line.replace("@shared", "null").removesuffix(", addrspace(5)")
        line = re.sub(r'call float asm "", "=v,0"\((.*?)\).*', r"freeze \1", line)
        if line.startswith("define "):
            output.append("define void @kernel(ptr %block) {")
        elif line == "entry:":
            output += [line, *(f"%{name} = alloca [64 x i8], align 16" for name in "ABC")]
        elif found := _INTRINSIC.fullmatch(line):
            output += _intrinsic(chip, number, found, declarations)
        elif found := _ACCESS.search(line):
            output += _access(line, number, found)
        else:
            output.append(line)
    return re.sub(r" addrspace\(\d\)", "", "\n".join([*sorted(declarations), *output]))


class Kernel:
    def __init__(self, llvm, chip):
        self.lines, self.wave, host = llvm.splitlines(), wave(FAMILIES[chip]), binding()
        self.declared_bytes = sum(map(int, re.findall(r"^@shared .*?\[(\d+) x", llvm, re.MULTILINE)))
        cpu = host.get_process_triple(), host.get_host_cpu_name(), host.get_host_cpu_features().flatten()
        image = Machine(*cpu, reloc="pic", codemodel="small", level=0).object(_for_host(self.lines, chip))
        with LOCK:
            builder = host.JITLibraryBuilder().add_object_img(image).add_current_process()
            linked = builder.export_symbol("kernel").link(_runtime()[1], f"amd{next(_library_numbers)}")
        linked.detach()
        self.entry = ctypes.c_void_p(linked["kernel"])

    def run(self, arguments, grid, threads, shared_bytes, allocations):
        """`allocations` gives the first and the end address of all the memory that it may touch."""
        runtime, block = _runtime()[0], np.frombuffer(arguments, np.uint8).copy()
        span = np.uint64([block.ctypes.data, block.ctypes.data + block.size])
        shared_bytes = shared_bytes or self.declared_bytes  # LLVM drops it if all that reads it is dead code
        sizes, memory = np.uint32(grid), np.uint64(allocations)
        fault = runtime.harness_run(
            self.entry,
            span.ctypes,
            sizes.ctypes,
            self.wave,
            threads,
            shared_bytes,
            memory.ctypes,
            len(memory),
        )
        if fault:
            number = ctypes.c_int.in_dll(runtime, "harness_fault_line").value
            raise Fault(f"{fault.decode()}, at line {number + 1} of the IR: {self.lines[number]}")
