"""The passes that fit a work-group kernel's tiles to a CPU, whose caches want far larger ones than a GPU's.

They change no result. They add these operations to the IR:

    fill_part(value, rows, cols, skip)  a matrix of which only so many rows and columns exist, as in all that
                                        is made from it. If `skip` holds, its elements are unspecified
    empty_part(rows, cols)              as `fill_part`, but its elements are unspecified
    gather_part(array, rows, cols, inside) of_row, of_column [run]
                                        what `gather` would copy, of which the columns from `inside` on are
                                        zeros. A run need not be aligned
    mad_step(a, b, c, is_first, is_last, array, row, col)
                                        one step of a long product. The first takes `c` as zeros; the last is
                                        stored in the array, if there is one, and its result is unspecified
    part(matrix, count) [axis]          only its first `count` rows or columns exist
    append(matrix, more, start) [axis]  the first `start` rows or columns of `matrix`, and then `more`
    disjoint(*arrays) [written, alike]  true only if no byte of the arrays at the positions `written` belongs
                                        to any other element; but each pair in `alike` may be one array
    mad [long]                          it is one step of a long product, and nothing else touches its sums
"""

from __future__ import annotations

from jointmatrix import ir
from jointmatrix.backends.cpu.isa import InstructionSet
from jointmatrix.backends.cpu.passes.batch_k import batch_products
from jointmatrix.backends.cpu.passes.first_last_k import fuse_ends
from jointmatrix.backends.cpu.passes.merge_tiles import merge_into_blocks
from jointmatrix.backends.cpu.passes.patches import gather_patches
from jointmatrix.backends.cpu.passes.transposes import is_narrow, transpose_narrow
from jointmatrix.ir.analysis import is_array
from jointmatrix.ir.verifier import verify
from jointmatrix.isa.targets import CPU
from jointmatrix.passes.facts import Facts, MemoryLayout
from jointmatrix.passes.fold import fold
from jointmatrix.passes.tile_order import order_tiles


def _folded(program: ir.Program) -> ir.Program:
    """Strides are not known here."""
    unknown = MemoryLayout(0, aligned=False, unit=1, in_reach=False)
    layouts = tuple((i, unknown) for i, x in enumerate(program.body.params) if is_array(x))
    facts = Facts(layouts, (), (), few_tiles=False, paired=False)
    program = fold(program, facts)
    return fold(transpose_narrow(program), facts) if any(map(is_narrow, program.body.walk())) else program


def prepare(program: ir.Program, isa: InstructionSet, threads: int) -> ir.Program:
    is_tiled_product = program.options.work_group and any(op.name == "mad" for op in program.body.walk())
    # The emulation of a GPU's kernel is what `fold` is tested against, and so does without it.
    if program.options.for_host or (is_tiled_product and program.target is CPU):
        program = _folded(program)
    if is_tiled_product:
        program = merge_into_blocks(batch_products(program, isa), isa, threads)
        program = verify(fuse_ends(program) if program.target is CPU else program)
    return order_tiles(gather_patches(program))
