"""The emulation of NVIDIA's `ex2.approx`, on scalars and vectors."""

from __future__ import annotations

from jointmatrix.backends.llvm.builder import Builder, Val, mangle, with_element
from jointmatrix.isa import ex2


def _look_up(code: Builder, name: str, table: tuple[int, ...], index: Val) -> Val:
    entries = ", ".join(f"i32 {entry}" for entry in table)
    code.globals[name] = f"@{name} = private constant [{len(table)} x i32] [{entries}]"
    address = code.emit(with_element(index.type, "ptr"), f"getelementptr i32, ptr @{name}, {index}")
    if address.type == "ptr":
        return code.load("i32", address)
    gather = f"llvm.masked.gather.{mangle(index.type)}.{mangle(address.type).replace('ptr', 'p0')}"
    everywhere = code.const(with_element(index.type, "i1"), 1)
    return code.call(gather, index.type, address, code.const("i32", 4), everywhere, code.const(index.type, 0))


def exp2(code: Builder, x: Val) -> Val:
    words = with_element(x.type, "i32")
    bits = code.cast("bitcast", x, words)
    # From 128 on, every result is 0 or infinite.
    magnitude = code.intrinsic("umin", bits & 0x7FFFFFFF, code.const(words, 0x43000000))
    fixed = code.cast("fptosi", code.binary("fmul", code.cast("bitcast", magnitude, x.type), 2.0**23), words)
    negated = code.select(code.compare("eq", fixed & 2**23 - 1, 0), 0 - fixed, fixed ^ -1)
    fixed = code.select(code.compare("slt", bits, 0), negated, fixed)
    segment, t = fixed >> 17 & 63, fixed & 2**17 - 1
    c0, c1, c2 = (
        _look_up(code, f"ex2.c{i}", table, segment) for i, table in enumerate((ex2.C0, ex2.C1, ex2.C2))
    )
    # Only c1 * t needs more than 32 bits. c0 has 13 zeros below it, so the sum can drop that many first.
    low = ex2.BIAS + c1 * (t & 2**13 - 1) + c2 * ex2.truncated_square(t)
    fraction = (c0 + c1 * (t >> 13) + (low >> 13)) >> 2
    result = fraction + (fixed & -(2**23)) + (127 << 23)
    finite = code.intrinsic("smin", result, code.const(words, 0x7F800000))
    result = code.select(code.compare("slt", result, 2**23), code.const(words, 0), finite)
    is_number = code.emit(with_element(x.type, "i1"), f"fcmp ord {x}, {x.text}")
    return code.cast("bitcast", code.select(is_number, result, 0x7FFFFFFF), x.type)
