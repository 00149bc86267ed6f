"""Runs the code of every instruction set on this processor."""

import ctypes
import os
import re
from dataclasses import dataclass, fields
from pathlib import Path

import pytest
from support import c_library

from jointmatrix.backends.cpu import isa
from jointmatrix.backends.llvm.codegen import Machine
from jointmatrix.runtime import kernel
from jointmatrix.runtime.plan import PLANS


def dot_in_plain_ir(lanes, operands):
    """pmaddwd and vpdpbusd as Intel's manual defines them: each lane sums the products of its parts."""
    total = f"<{lanes} x i32>"
    adds = operands[0] == total
    narrow = operands[-1]
    count = int(narrow[1:].split()[0])
    wide, group = f"<{count} x i32>", count // lanes
    lines = [
        f"%x = {'zext' if adds else 'sext'} {narrow} %a to {wide}",
        f"%y = sext {narrow} %b to {wide}",
        f"%products = mul {wide} %x, %y",
        f"%sum0 = add {total} {'%c' if adds else 'zeroinitializer'}, zeroinitializer",
    ]
    for i in range(group):
        order = ", ".join(f"i32 {group * lane + i}" for lane in range(lanes))
        lines.append(f"%part{i} = shufflevector {wide} %products, {wide} poison, {total} <{order}>")
        lines.append(f"%sum{i + 1} = add {total} %sum{i}, %part{i}")
    params = f"{total} %c, " * adds + f"{narrow} %a, {narrow} %b"
    return f"({params}) noinline {{\n" + "\n".join(lines) + f"\nret {total} %sum{group}\n}}"


def lookup_in_plain_ir(lanes):
    """pshufb, for indices below 16: each group of 16 bytes is a table for its own lanes."""
    type, lines = f"<{lanes} x i8>", []
    for i in range(lanes):
        before = f"%result{i - 1}" if i else "poison"
        lines += [
            f"%index{i} = extractelement {type} %indices, i32 {i}",
            f"%place{i} = add i8 %index{i}, {i // 16 * 16}",
            f"%found{i} = extractelement {type} %table, i8 %place{i}",
            f"%result{i} = insertelement {type} {before}, i8 %found{i}, i32 {i}",
        ]
    return (
        f"({type} %table, {type} %indices) noinline {{\n" + "\n".join(lines) + f"\nret {type} %result{i}\n}}"
    )


def logic_in_plain_ir(type):
    """vpternlog: bit 4x + 2y + z of the table is the result for the bits x, y and z."""
    lines = [f"%not{name} = xor {type} %{name}, splat (i32 -1)" for name in "xyz"]
    for i in range(8):
        x, y, z = (f"%{'' if i >> bit & 1 else 'not'}{name}" for bit, name in zip((2, 1, 0), "xyz"))
        lines += [
            f"%shifted{i} = lshr i32 %table, {i}",
            f"%wanted{i} = trunc i32 %shifted{i} to i1",
            f"%xy{i} = and {type} {x}, {y}",
            f"%xyz{i} = and {type} %xy{i}, {z}",
            f"%term{i} = select i1 %wanted{i}, {type} %xyz{i}, {type} zeroinitializer",
            f"%any{i} = or {type} %term{i}, {f'%any{i - 1}' if i else 'zeroinitializer'}",
        ]
    params = ", ".join(f"{type} %{name}" for name in "xyz")
    return f"({params}, i32 %table) noinline {{\n" + "\n".join(lines) + f"\nret {type} %any7\n}}"


def call_to_model(match):
    """Defines one of the intrinsics that `dot_products.c` has."""
    c_library(Path(__file__).with_name("dot_products.c"))
    sums, intrinsic, name, factors = match.groups()
    operands = dict(zip("cab", (sums, factors, factors)))
    lines = [f"%{x}.at = alloca {type}\nstore {type} %{x}, ptr %{x}.at" for x, type in operands.items()]
    lines += [f"call void @model_{name}(ptr %c.at, ptr %a.at, ptr %b.at)", f"%d = load {sums}, ptr %c.at"]
    params = ", ".join(f"{type} %{x}" for x, type in operands.items())
    header = f"declare void @model_{name}(ptr, ptr, ptr)\ndefine internal {sums} @{intrinsic}({params})"
    return "\n".join([header + " noinline {", *lines, f"ret {sums} %d", "}"])


def amx_counter(name):
    """Loads the model of AMX."""
    return ctypes.c_int64.in_dll(c_library(Path(__file__).with_name("amx_model.c")), name)


class StandIn(Machine):
    def object(self, text):
        def define(match):
            type, lanes, name, operands = match.groups()
            if "pternlog" in name:
                return f"define internal {type} @{name}" + logic_in_plain_ir(type)
            if "pshuf" in name:
                return f"define internal {type} @{name}" + lookup_in_plain_ir(int(lanes))
            return f"define internal {type} @{name}" + dot_in_plain_ir(int(lanes), operands.split(", "))

        text = re.sub(r"@llvm\.x86\.(?=ldtile|tile|tdp)", "@amx_", text).replace("@llvm.x86.", "@plain.")
        text = text.replace("@llvm.aarch64.neon.", "@plain.neon.")
        text = re.sub(
            r"declare (<.*>) @(plain\.(?:neon|avx512bf16)\.(\w+).*)\(.*, (<.*>)\)", call_to_model, text
        )
        return super().object(re.sub(r"declare (<(\d+) x i\d+>) @(plain\.[\w.]+)\((.*)\)", define, text))


@dataclass(frozen=True)
class Modelled(isa.InstructionSet):
    """A set's vector widths, blocks and layouts, compiled for this processor."""

    def machine(self):
        native = next(x for x in isa.BY_NAME.values() if not isa.missing(x)).machine()
        return StandIn(*(getattr(native, field.name) for field in fields(native)))


def forget_code():
    kernel._executable.cache_clear()
    kernel._bound.cache_clear()
    PLANS.clear()


@pytest.fixture(params=isa.BY_NAME)
def instruction_set(request, monkeypatch):
    """Kernels run as each set: natively if this processor has it, and as a model if not."""
    chosen = isa.BY_NAME[request.param]
    if only := os.environ.get("JOINTMATRIX_TEST_CPU"):
        assert isa.selected().name == only and not isa.missing(isa.selected())
        if chosen.name != only:
            pytest.skip(f"JOINTMATRIX_TEST_CPU is {only}")
    if isa.missing(chosen):
        chosen = Modelled(*(getattr(chosen, field.name) for field in fields(chosen)))
        monkeypatch.setattr(isa, "require", lambda _: None)
    monkeypatch.setattr(isa, "selected", lambda: chosen)
    forget_code()
    is_modelled = chosen.has_tiles and isinstance(chosen, Modelled)
    faults = amx_counter("amx_faults") if is_modelled else ctypes.c_int64()
    faults.value = 0
    yield chosen
    forget_code()
    assert faults.value == 0


@pytest.fixture
def tile_products(instruction_set):
    """How many products the model of AMX has made in this test. None on the processor itself."""
    if not isinstance(instruction_set, Modelled):
        return lambda: None
    products = amx_counter("amx_products")
    products.value = 0
    return lambda: products.value
