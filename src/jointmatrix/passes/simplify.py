"""Lets bytes go from a packed array into a product, or into another such array, without being unpacked."""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.dtypes import uint8

_MOVES = ("relabel", "flip")


def cancel_unpacking(body: ir.Region) -> None:
    ops = [*body.walk()]
    if not any(op.name == "pack" for op in ops):
        return
    makers = {result: op for op in ops for result in op.results}
    _pack_constants(body, makers)
    for op in (op for op in ops if op.name == "pack"):
        source, flipped = makers.get(op.operands[0]), False
        while source and source.name in _MOVES:
            flipped ^= source.name == "flip"
            source = makers.get(source.operands[0])
        if source and source.name == "unpack" and source.attrs["axis"] ^ flipped == op.attrs["axis"]:
            op.name, op.operands, op.attrs = _MOVES[flipped], source.operands[:], {}
    _drop_unused(body, set())


def _pack_constants(region: ir.Region, makers: dict[ir.Value, ir.Op]) -> None:
    """A matrix of one constant becomes one of a constant byte."""
    for op in [*region.ops]:
        for inner in op.regions:
            _pack_constants(inner, makers)
        if op.name != "pack" or not (fill := makers.get(op.operands[0])) or fill.name != "fill":
            continue
        kind, value = op.operands[0].type, makers.get(fill.operands[0])
        if value and value.name == "const" and kind.shape[op.attrs["axis"]] % kind.dtype.per_byte == 0:
            mask, byte = (1 << kind.dtype.bits) - 1, ir.Value(ir.Scalar(uint8))
            attrs = {"value": (value.attrs["value"] & mask) * (255 // mask)}
            region.ops.insert(region.ops.index(op), ir.Op("const", [], [byte], attrs, [], op.location))
            op.name, op.operands, op.attrs = "fill", [byte], {}


def _drop_unused(region: ir.Region, used: set[ir.Value]) -> None:
    used.update(region.yields)
    kept = []
    for op in reversed(region.ops):
        if op.name not in (*_MOVES, "unpack", "fill") or op.results[0] in used:
            kept.append(op)
            used.update(op.operands)
            for inner in op.regions:
                _drop_unused(inner, used)
    region.ops = kept[::-1]
