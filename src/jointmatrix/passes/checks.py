"""What can be said only of a whole program: its shared memory, its writes and its divergence."""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.errors import CompileError
from jointmatrix.ir.analysis import CONTROL, carried, deciders, nested, reach
from jointmatrix.passes import divisibility, shared_memory, simplify

MAX_LANES = 1024  # of a work-group, on every GPU
_OF_THE_GROUP = ("barrier", "parallel", "copy")


def complete(program: ir.Program) -> None:
    simplify.cancel_unpacking(program.body)
    ops, target = [*program.body.walk()], program.target
    if program.options.subgroups * target.lanes > MAX_LANES:
        raise CompileError(
            f"a work-group on {target.name} has at most {MAX_LANES // target.lanes} sub-groups, "
            f"not {program.options.subgroups}; use more work-groups",
            program.location,
        )
    _refuse_nested_tiles(ops)
    if any(op.name == "multiple" for op in ops):
        divisibility.prove(program)
    if not shared_memory.place(program):
        raise shared_memory.too_large(program)
    program.written = _written(program, ops)
    if any(op.name in _OF_THE_GROUP for op in ops):
        _refuse_divergence(program, ops)


def _refuse_nested_tiles(ops: list[ir.Op]) -> None:
    for outer in (op for op in ops if op.name == "tiles"):
        for inner in (op for op in outer.regions[0].walk() if op.name == "tiles"):
            raise CompileError(
                f"jm.tiles shares out its turns among all work-groups, but only one runs each turn of line "
                f"{outer.location.line}; give one jm.tiles all the axes, or use a range here",
                inner.location,
            )


def _written(program: ir.Program, ops: list[ir.Op]) -> frozenset[int]:
    origins: dict[ir.Value, list[ir.Value]] = {}
    for op in ops:
        if op.name in CONTROL:
            for source, result in carried(op):
                origins.setdefault(result, []).append(source)
        elif op.results and isinstance(op.results[0].type, ir.Global):
            origins[op.results[0]] = op.operands[:1]
    written = reach({op.writes for op in ops if op.writes}, origins)
    return frozenset(index for index, param in enumerate(program.body.params) if param in written)


def _refuse_divergence(program: ir.Program, ops: list[ir.Op]) -> None:
    users: dict[ir.Value, list[ir.Value]] = {}
    for op in ops:
        if op.name in CONTROL:
            edges = [
                *carried(op),
                *((x, y) for x in deciders(op) for y in op.results + op.regions[0].params),
            ]
        else:
            inner = [value for region in op.regions for value in region.yields]
            edges = [(x, y) for x in op.operands + inner for y in op.results]
        for source, user in edges:
            users.setdefault(source, []).append(user)
    # Each sub-group runs an atomic on its own, and so gets its own answer.
    sources = ("subgroup_id", "atomic") if program.options.subgroups > 1 else ("subgroup_id",)
    varying = reach({op.results[0] for op in ops if op.name in sources}, users)
    for op in ops:
        if op.name == "copy" and not program.options.unchecked and varying.intersection(op.operands):
            raise CompileError(
                "the whole work-group makes one copy, but its arguments depend on subgroup_id() or an "
                "atomic's result; copy the tiles of all sub-groups, and let each load its own",
                op.location,
            )
        if varying.intersection(deciders(op)):
            for inner_op in nested(op):
                if inner_op.name in _OF_THE_GROUP:
                    raise CompileError(
                        f"{inner_op.name} needs the whole work-group, but the control flow of line "
                        f"{op.location.line} depends on subgroup_id() or an atomic's result; move it outside",
                        inner_op.location,
                    )
