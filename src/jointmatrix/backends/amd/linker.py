"""Links LLVM's one object file into the shared object that HIP loads, since llvmlite has no linker.

The result is arranged as lld arranges it: a read-only segment, then the code, then the dynamic table.
"""

from __future__ import annotations

import struct
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

# The records and numbers of 64-bit ELF
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_SHARED_OBJECT = 3
_PROGBITS, _SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTE, _DYNSYM = 1, 2, 3, 4, 5, 6, 7, 11
_WRITE, _ALLOC, _EXECUTE = 1, 2, 4
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_PHDR = 1, 2, 4, 6
_X, _W, _R = 1, 2, 4
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_SEGMENTS, _DYNAMIC_BYTES, _PAGE = 6, 6 * 16, 4096

# The bytes of `symbol + addend - place` that R_AMDGPU_REL64, REL32_LO and REL32_HI write.
_RELATIVE = {5: slice(0, 8), 10: slice(0, 4), 11: slice(4, 8)}


@dataclass
class _Section:
    """A header's fields after the name, in order, then the name and contents."""

    type: int
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    align: int = 1
    entry_size: int = 0
    name: bytes = b""
    data: bytes = b""


class _Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


def _string(table: bytes, start: int) -> bytes:
    return table[start : table.index(0, start)]


def _string_table(names: list[bytes]) -> tuple[bytes, list[int]]:
    table = b"\0".join([b"", *names, b""])
    return table, [table.index(name + b"\0") for name in names]


def _read_sections(image: bytes) -> list[_Section]:
    *_, start, _, _, _, _, _, count, names = _HEADER.unpack_from(image)
    headers = [_SECTION.unpack_from(image, start + i * _SECTION.size) for i in range(count)]
    contents = [image[offset : offset + size] for _, _, _, _, offset, size, *_ in headers]
    return [
        replace(_Section(*fields), name=_string(contents[names], name), data=data)
        for (name, *fields), data in zip(headers, contents)
    ]


def link(image: bytes) -> bytes:
    inputs = _read_sections(image)
    [table] = (section for section in inputs if section.type == _SYMTAB)
    symbols = [*map(_Symbol._make, _SYMBOL.iter_unpack(table.data))]
    exported = symbols[table.info :]
    strings, names = _string_table([_string(inputs[table.link].data, symbol.name) for symbol in exported])
    count = 1 + len(exported)

    loaded = [section for section in inputs if section.flags & _ALLOC]
    [note] = (section for section in loaded if section.type == _NOTE)
    [text] = (section for section in loaded if section.flags & _EXECUTE)
    constants = [section for section in loaded if section.type == _PROGBITS and section is not text]
    assert len(loaded) == 2 + len(constants) and not any(section.flags & _WRITE for section in loaded)
    # One bucket, whose chain goes through every symbol.
    buckets = struct.pack(f"<{3 + count}I", 1, count, count - 1, 0, *range(count - 1))
    dynsym = _Section(_DYNSYM, _ALLOC, info=1, align=8, entry_size=_SYMBOL.size, name=b".dynsym")
    dynsym.data = bytes(count * _SYMBOL.size)
    hashes = _Section(_HASH, _ALLOC, align=4, entry_size=4, name=b".hash", data=buckets)
    dynstr = _Section(_STRTAB, _ALLOC, name=b".dynstr", data=strings)
    dynamic = _Section(_DYNAMIC, _ALLOC | _WRITE, align=8, entry_size=16, name=b".dynamic")
    dynamic.data = bytes(_DYNAMIC_BYTES)
    symtab = replace(dynsym, type=_SYMTAB, flags=0, name=b".symtab")
    strtab = replace(dynstr, flags=0, name=b".strtab")
    shstrtab = _Section(_STRTAB, name=b".shstrtab")
    read_only = [note, dynsym, hashes, dynstr, *constants]
    sections = [*read_only, text, dynamic, symtab, shstrtab, strtab]
    shstrtab.data, section_names = _string_table([section.name for section in sections])
    number = {id(section): index for index, section in enumerate(sections, 1)}
    for section, other in (dynsym, dynstr), (hashes, dynsym), (dynamic, dynstr), (symtab, strtab):
        section.link = number[id(other)]
    end = _place(sections, new_segments=(text, dynamic))

    dynsym.data = symtab.data = bytes(_SYMBOL.size) + b"".join(
        _SYMBOL.pack(name, info, other, number[id(inputs[home])], inputs[home].address + value, size)
        for name, (_, info, other, home, value, size) in zip(names, exported)
    )
    dynamic.data = struct.pack(
        "<12Q", _DT_SYMTAB, dynsym.address, _DT_SYMENT, _SYMBOL.size, _DT_STRTAB, dynstr.address,
        _DT_STRSZ, dynstr.size, _DT_HASH, hashes.address, 0, 0,
    )  # fmt: skip
    output = bytearray(end)
    for section in sections:
        output[section.offset : section.offset + section.size] = section.data
    _relocate(output, inputs, symbols)
    output += bytes(_SECTION.size)
    output += b"".join(_SECTION.pack(name, *astuple(x)[:9]) for name, x in zip(section_names, sections))

    identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack_from(image)
    _HEADER.pack_into(
        output, 0, identity, _SHARED_OBJECT, machine, version, 0, _HEADER.size, end, flags, _HEADER.size,
        _SEGMENT.size, _SEGMENTS, _SECTION.size, 1 + len(sections), number[id(shstrtab)],
    )  # fmt: skip
    segments = _segments(note, read_only[-1], text, dynamic)
    output[_HEADER.size : _HEADER.size + len(segments)] = segments
    return bytes(output)


def _place(sections: list[_Section], new_segments: tuple[_Section, ...]) -> int:
    """Gives each its offset and address, with each segment on pages of its own. Returns the end."""
    offset, gap = _HEADER.size + _SEGMENTS * _SEGMENT.size, 0
    for section in sections:
        gap += _PAGE * any(section is first for first in new_segments)
        section.offset, section.size = offset + -offset % section.align, len(section.data)
        section.address = section.offset + gap if section.flags & _ALLOC else 0
        offset = section.offset + section.size
    return offset + -offset % 8


def _relocate(output: bytearray, inputs: list[_Section], symbols: list[_Symbol]) -> None:
    for table in inputs:
        section = inputs[table.info] if table.type == _RELA else None
        if section is None or not section.flags & _ALLOC:
            continue
        for place, kind, index, addend in _RELOCATION.iter_unpack(table.data):
            home = inputs[symbols[index].section]
            assert home.flags & _ALLOC, "the code refers to a symbol that it does not define"
            distance = home.address + symbols[index].value + addend - section.address - place
            patch = struct.pack("<q", distance)[_RELATIVE[kind]]
            output[section.offset + place : section.offset + place + len(patch)] = patch


def _segments(note: _Section, last_constant: _Section, text: _Section, dynamic: _Section) -> bytes:
    table = _Section(0, address=_HEADER.size, offset=_HEADER.size, size=_SEGMENTS * _SEGMENT.size)
    read_only = _Section(0, size=last_constant.offset + last_constant.size)
    segments = [
        (_PT_PHDR, _R, table, 8),
        (_PT_LOAD, _R, read_only, _PAGE),
        (_PT_LOAD, _R | _X, text, _PAGE),
        (_PT_LOAD, _R | _W, dynamic, _PAGE),
        (_PT_DYNAMIC, _R | _W, dynamic, 8),
        (_PT_NOTE, _R, note, 4),
    ]
    return b"".join(
        _SEGMENT.pack(kind, flags, x.offset, x.address, x.address, x.size, x.size, align)
        for kind, flags, x, align in segments
    )
