"""Which passes a program goes through, on its way from the frontend to a GPU's back end or the checker."""

from __future__ import annotations

from collections.abc import Generator, Iterator

from jointmatrix import ir
from jointmatrix.errors import CompileError
from jointmatrix.ir.analysis import Graph
from jointmatrix.ir.verifier import verify
from jointmatrix.isa.targets import CPU
from jointmatrix.passes import prefetch, shared_memory
from jointmatrix.passes.aligned_copies import align_copies
from jointmatrix.passes.distribute import distribute
from jointmatrix.passes.divisions import narrow_divisions
from jointmatrix.passes.facts import Facts
from jointmatrix.passes.fold import fold
from jointmatrix.passes.gathers import lower_gathers, view_gathers
from jointmatrix.passes.masks import skip_masks
from jointmatrix.passes.partition import Partition, SubgroupGrid
from jointmatrix.passes.patches import lower_patches
from jointmatrix.passes.slice_k import fit_registers, fit_stages
from jointmatrix.passes.stage import Accesses, stage
from jointmatrix.passes.synchronize import synchronize
from jointmatrix.passes.tidy import tidy
from jointmatrix.passes.tile_order import order_tiles

_STORE_BUFFER_BYTES = 32 << 10
_NO_ROOM = "TMA's rings do not fit in shared memory"
# Each try at fitting shared memory: what stages and buffers are divided by, and whether to stage only the
# loads that are themselves operands.
_TRIES = ((1, False), (2, False), (2, True), (4, True), (16, True))


def schedule(program: ir.Program, facts: Facts | None) -> ir.Program:
    """`facts` is for a work-group kernel, or one that leaves copies pending. The program is not changed."""
    if program.target is CPU or program.options.unchecked:
        return lower_patches(order_tiles(program))
    if facts is None or not program.options.work_group:
        program = program if facts is None else align_copies(program, facts)
        return lower_patches(fit_registers(order_tiles(program), (), always=False))
    tried = []
    simplified = skip_masks(narrow_divisions(view_gathers(fold(program, facts), facts), facts))
    for candidate in map(lower_patches, map(lower_gathers, _candidates(simplified, facts))):
        if shared_memory.place(candidate):
            return verify(tidy(candidate))
        tried.append(candidate)
    raise shared_memory.too_large(min(tried, key=lambda candidate: candidate.shared_bytes), program)


def _candidates(program: ir.Program, facts: Facts) -> Iterator[ir.Program]:
    """The fastest first, and then ones that take less shared memory."""
    if program.target.name != "sm_90":
        no_tma = f"{program.target.name} has no TMA"
    elif program.options.portable:
        no_tma = "Hopper's instructions are turned off"
    else:
        from jointmatrix.backends.nvidia.hopper.edges import move_back
        from jointmatrix.backends.nvidia.hopper.products import needs_wgmma
        from jointmatrix.backends.nvidia.hopper.transposes import transposed

        moved = move_back(Accesses(program, facts))
        if other := transposed(Accesses(moved, facts)):
            yield from _for_hopper(other, facts)
        product = needs_wgmma(program)
        no_tma = yield from _for_hopper(moved, facts, at_any_cost=product is not None)
        if product and no_tma == _NO_ROOM:
            return
        if product:
            remedy = "use smaller tiles, or load the operands with dtype=jm.float16"
            raise CompileError(f"8-bit floats need wgmma on sm_90, but {no_tma}; {remedy}", product.location)
    yield from _for_any_gpu(program, facts, no_tma)


def _for_hopper(
    program: ir.Program, facts: Facts, at_any_cost: bool = False
) -> Generator[ir.Program, None, str]:
    """Returns why there are no more. With `at_any_cost`, what TMA cannot read is loaded directly, and
    registers may spill."""
    from jointmatrix.backends.nvidia.hopper import products, rings, specialize

    target, constant = program.target, {*program.body.params} - facts.written(program)
    for divisor, only_operands in _TRIES:
        most_bytes = (target.shared_bytes - _STORE_BUFFER_BYTES) // 3 // divisor
        accesses = Accesses(fit_stages(program, constant, most_bytes), facts)
        grid = (not at_any_cost and accesses.obstacle()) or products.warpgroup_grid(accesses.program)
        if isinstance(grid, str):
            return grid
        staged = stage(accesses, None, only_operands)
        if facts.paired and target.cluster > 1:
            rings.mark_multicast(staged)
        specialized = specialize.specialize(
            _distributed(staged, grid, facts, most_bytes // 2), facts, at_any_cost
        )
        if isinstance(specialized, str):
            return specialized
        yield specialized
    return _NO_ROOM


def _for_any_gpu(program: ir.Program, facts: Facts, no_tma: str) -> Iterator[ir.Program]:
    target, constant = program.target, {*program.body.params} - facts.written(program)
    # Where copies go through registers, a deep ring hides nothing.
    ahead = 3 if target.vendor == "nvidia" and target.generation >= 80 else 1
    for divisor, only_operands in _TRIES:
        most_bytes = target.shared_bytes // min(3, 1 + ahead) // divisor
        accesses = Accesses(fit_stages(program, constant, most_bytes), facts)
        staged = stage(accesses, no_tma, only_operands)
        parts = fit_registers(_distributed(staged, None, facts, most_bytes // 2), constant, always=True)
        for pipelined in prefetch.schedules(parts, facts, ahead):
            yield synchronize(pipelined, facts)


def _distributed(program: ir.Program, grid: SubgroupGrid | None, facts: Facts, most_bytes: int) -> ir.Program:
    partition = Partition(Graph(order_tiles(program, facts.few_tiles, facts.one_each)))
    return distribute(partition, grid or partition.grid(), facts.written(program), most_bytes)
