"""Lets bytes go from a packed array into a product, or into another such array, without being unpacked."""

from __future__ import annotations

from jointmatrix import ir

_MOVES = ("relabel", "flip")


def cancel_unpacking(body: ir.Region) -> None:
    ops = [*body.walk()]
    if not any(op.name == "unpack" for op in ops):
        return
    makers = {result: op for op in ops for result in op.results}
    for op in (op for op in ops if op.name == "pack"):
        source, flipped = makers.get(op.operands[0]), False
        while source and source.name in _MOVES:
            flipped ^= source.name == "flip"
            source = makers.get(source.operands[0])
        if source and source.name == "unpack" and source.attrs["axis"] ^ flipped == op.attrs["axis"]:
            op.name, op.operands, op.attrs = _MOVES[flipped], source.operands[:], {}
    _drop_unused(body, set())


def _drop_unused(region: ir.Region, used: set[ir.Value]) -> None:
    used.update(region.yields)
    kept = []
    for op in reversed(region.ops):
        if op.name not in (*_MOVES, "unpack") or op.results[0] in used:
            kept.append(op)
            used.update(op.operands)
            for inner in op.regions:
                _drop_unused(inner, used)
    region.ops = kept[::-1]
