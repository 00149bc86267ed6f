"""The passes that fit a work-group kernel's tiles to a CPU, whose caches want far larger ones than a GPU's.

They change no result. They add these operations to the IR, beside `fill_part` and `empty_part`:

    part(matrix, count) [axis]          only its first `count` rows or columns exist
    append(matrix, more, start) [axis]  the first `start` rows or columns of `matrix`, and then `more`
    disjoint(*arrays) [written]         true only if no byte of the arrays at the positions `written` belongs
                                        to any other element
    mad [long]                          it is one step of a long product, and nothing else touches its sums
"""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.passes.batch_k import batch_products
from jointmatrix.backends.cpu.passes.merge_tiles import merge_tiles
from jointmatrix.ir.verifier import verify
from jointmatrix.passes.tile_order import order_tiles


def prepare(program: ir.Program, isa: InstructionSet, threads: int) -> ir.Program:
    if program.options.work_group and any(op.name == "mad" for op in program.body.walk()):
        program = verify(merge_tiles(batch_products(program), isa, threads))
    return order_tiles(program)
