"""A kernel's entry point, in which a thread claims work-groups and runs them.

    void run_groups(const void *arguments, void *scratch, uint64_t *claimed, int64_t microseconds)

`claimed` counts the work-groups that any thread has taken. The call returns when none is left, or soon
after its time is up.
"""

from __future__ import annotations

from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.backends.cpu import interrupts
from jointmatrix.backends.cpu.coroutine import Scheduler
from jointmatrix.backends.cpu.isa import CACHE_LINE, InstructionSet
from jointmatrix.backends.cpu.lowering import SUBGROUP, CpuLowering
from jointmatrix.backends.cpu.vectors import VectorBuilder, round_up
from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.llvm.lowering import ScalarVariable

ENTRY = "run_groups"
CLAIM_US = 10  # a claim doubles until it holds this much work, which hides the atomic's cost


class Module(NamedTuple):
    text: str
    scratch_bytes: int  # for each thread


def build(program: ir.Program, isa: InstructionSet) -> Module:
    lowering = CpuLowering(program, isa)
    lowering.define()
    code, subgroups = VectorBuilder(isa, lowering.code), program.options.subgroups
    block, scratch, claimed = (Val(code, "ptr", name) for name in ("%block", "%scratch", "%claimed"))
    microseconds = Val(code, "i64", "%microseconds")

    # Sub-groups that never suspend run one after another, in the same tiles.
    packed_at = round_up(program.shared_bytes, CACHE_LINE)
    tiles_at = packed_at + lowering.packed_bytes
    tiles_pitch = lowering.storage.size if lowering.suspends else 0

    def arguments(ids: list[Val], subgroup: Val) -> list[Val]:
        tiles = code.offset(scratch, tiles_at + subgroup * tiles_pitch)
        return [block, scratch, code.offset(scratch, packed_at), tiles, *ids, subgroup]

    zero = code.const("i64", 0)
    scheduler = (
        Scheduler(code, SUBGROUP, subgroups, arguments([zero] * 3, zero)) if lowering.suspends else None
    )
    sizes = code.offset(block, 8 * len(program.body.params))
    grid = [code.load("i64", code.offset(sizes, 8 * axis), 8) for axis in range(3)]
    total = grid[0] * grid[1] * grid[2]

    def run_group(number: Val) -> None:
        ids = [number % grid[0], number // grid[0] % grid[1], number // grid[0] // grid[1]]
        with code.range(0, subgroups) as subgroup:
            if scheduler:
                scheduler.start(subgroup, arguments(ids, subgroup))
            else:
                code.call(SUBGROUP, "void", *arguments(ids, subgroup))
        if scheduler:
            scheduler.finish()

    def clock() -> Val:
        return code.call("llvm.readcyclecounter", "i64")

    claim, goes_on, started = ScalarVariable(code, "i64"), ScalarVariable(code, "i1"), clock()
    if lowering.watch.costs:
        interrupts.enter(code, scratch, claimed, started)
    claim.write(1)
    goes_on.write(True)
    with code.repeat(goes_on.read):
        before, count = clock(), claim.read()
        first = code.emit("i64", f"atomicrmw add {claimed}, {count} monotonic, align 8")
        with code.range(first, code.least(first + count, total)) as number:
            run_group(number)
        now = clock()
        brief = code.compare("ult", now - before, CLAIM_US * isa.ticks_per_us)
        claim.write(code.select(brief, count * 2, (count + 1) >> 1))
        in_time = code.compare("ult", now - started, microseconds * isa.ticks_per_us)
        goes_on.write(code.all(in_time, code.compare("slt", first + count, total)))
    code.define(ENTRY, [block, scratch, claimed, microseconds], linkage="")
    return Module(code.text(), tiles_at + (subgroups - 1) * tiles_pitch + lowering.storage.size)
