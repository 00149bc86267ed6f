"""Hopper's additions to the kernel language. Each function emits the IR operation of its name.

As everywhere, a call happens once for each sub-group that reaches it. TMA and `wgmma` reach shared memory
through the asynchronous proxy: they go on after the call returns, until something has waited for them.

The passes emit the same operations, in some more forms:
    wgmma(a, b, c, accumulate, top, *metadata) [row, depth]     A is the 64 × `depth` part of its tile from
                                    row `top`, or else a band in registers. With [copies], it reads copies
                                    of its registers, which are made just before it
    wgmma_wait(c, *arrays)          the arrays are those that the finished products read
    tma_load, tma_store [axes]      the array's axes in the order of the corner; the last is contiguous
                        [ragged]    the corner is (stop, ..., n + row - stop, col), for an array of n rows:
                                    those from `stop` on are outside it. The row must not be negative
    tma_store_wait [written]        the stores have also reached global memory
    fence_shared [everywhere]       also for writes to global memory
                 [after_wait]       for the copies that this sub-group has waited for at an mbarrier
    tma_load_pixels(tile, array, barriers, index, n, h, w, c, down, across) [box, left]
                                    `tma_load` in im2col mode, of the tile's panel from column `left`. Its
                                    rows walk from (n, h, w) across, down, and then through the images, and
                                    are read `down` and `across` from there. `box` has three (h, w) pairs of
                                    parameters: the walk's start, its overhang and its strides
    copy_rows, gather [by_producers]                    by the warpgroup after the workers
    mbarrier_arrive_after_copies(barriers, index)       one arrival, once this sub-group's copies have landed.
                                    With [stores], some of them went through registers
    mbarrier_init [copiers]         so many of its arrivals are of that kind
    take_turn(*arrays), pass_turn   a warpgroup waits until the one before it has passed the turn on; the
                                    arrays are those that it will read meanwhile
"""

from __future__ import annotations

from math import prod
from typing import Any

from jointmatrix import ir
from jointmatrix.dtypes import bit, boolean
from jointmatrix.errors import CompileError
from jointmatrix.frontend import arrays, scalars
from jointmatrix.frontend.tracing import current, emit, emit_effect, intrinsic
from jointmatrix.isa.layouts import PANEL_BYTES
from jointmatrix.isa.table import instructions

WARPGROUP = 4  # sub-groups, starting at a multiple of four
WARP_M = 16  # the rows of a `wgmma` that one sub-group holds
WARPGROUP_M = WARPGROUP * WARP_M
BOX_SIDE = 256


def _emit(name: str, *operands: Any, writes: ir.Value | None = None, **attrs: Any) -> None:
    if current().target.name != "sm_90":
        raise CompileError(f"{name} needs sm_90, but the target is {current().target.name}")
    values = [
        x if isinstance(x, ir.Value) and not scalars.is_scalar(x) else scalars.index(x) for x in operands
    ]
    emit_effect(name, *values, writes=writes, **attrs)


def _check_tile(tile: ir.Value) -> None:
    kind = tile.type
    rows, cols = kind.storage[-2:]
    last_two = {len(kind.storage) - 2, len(kind.storage) - 1}
    width = cols * kind.dtype.itemsize
    if set(kind.axes) != last_two or rows % 8 or (width % PANEL_BYTES and width not in (16, 32, 64)):
        raise CompileError(f"TMA and wgmma need 8n rows of 16, 32, 64 or {PANEL_BYTES}n bytes, not {kind}")


@intrinsic
def set_registers(count: int, grow: bool) -> None:
    """Gives up or takes registers, so that each lane has `count`. The whole warpgroup calls it."""
    _emit("set_registers", count=count, grow=grow)


@intrinsic
def cluster_barrier() -> None:
    """Every sub-group of the cluster meets here, and then sees the mbarriers that were set up. It orders no
    other access to memory."""
    _emit("cluster_barrier")


@intrinsic
def mbarrier_init(barriers: Any, index: Any, arrivals: int) -> None:
    """Makes an element of a shared uint64 array an mbarrier. Others may use it after `cluster_barrier`.

    A phase ends when it has had `arrivals` arrivals and all the bytes that they announced.
    """
    _emit("mbarrier_init", barriers, index, arrivals=arrivals)


@intrinsic
def mbarrier_arrive(barriers: Any, index: Any, expect_bytes: int = 0, cluster: bool = False) -> None:
    """One arrival. With `cluster`, one at that mbarrier of each work-group, which must not have ended."""
    _emit("mbarrier_arrive", barriers, index, expect_bytes=expect_bytes, cluster=cluster)


@intrinsic
def mbarrier_wait(barriers: Any, index: Any, parity: Any) -> None:
    """Waits until the current phase's parity differs from `parity`. So at first, 1 passes and 0 waits."""
    _emit("mbarrier_wait", barriers, index, parity)


@intrinsic
def tma_load(
    tile: Any,
    array: Any,
    corner: tuple[Any, ...],
    barriers: Any,
    index: Any,
    multicast: bool = False,
    whole_rows: bool = False,
    evict_first: bool = False,
) -> None:
    """Starts to fill a shared tile from the last two axes of `array`, with zeros outside it.

    `corner` has a coordinate for each axis. The array is a kernel parameter that is aligned along its last
    axis, and the tile is not transposed. The bytes count at the mbarrier. With `multicast`, the work-group
    of rank r (`group_id(0) % cluster`) fetches only the r-th of `cluster` equal bands of rows, but sends
    it to the tile and the mbarrier of each work-group.

    A 3-D tile is a stack of tiles one panel wide, which take the rows in turn.
    TMA takes as long for a short row as for a long one. With `whole_rows`, the tile's rows of 8 or 16 bytes
    are the array's, which touch, so that it copies them as one.
    With `evict_first`, the L2 cache evicts what is read before anything else.
    """
    if not whole_rows:
        _check_tile(tile if tile.type.ndim == 2 else arrays.get(tile, 0))
    *rows, width = tile.type.shape
    if prod(rows) * (width * tile.type.dtype.itemsize // 8 if whole_rows else 1) > BOX_SIDE:
        raise CompileError(f"TMA copies at most {BOX_SIDE} rows, or words of whole rows, not {tile.type}")
    _emit(
        "tma_load",
        tile,
        array,
        barriers,
        index,
        *corner,
        writes=tile,
        multicast=multicast,
        whole_rows=whole_rows,
        evict_first=evict_first,
    )


@intrinsic
def tma_send(tile: Any, source: Any, rank: Any, barriers: Any, index: Any) -> None:
    """Starts to copy a whole shared tile to one of the same shape in the cluster's work-group of that rank,
    which is another one. The bytes count at its mbarrier, and this work-group must outlive that phase."""
    _emit("tma_send", tile, source, rank, barriers, index, writes=tile)


@intrinsic
def fence_shared() -> None:
    """Shows this sub-group's ordinary writes to shared memory to the asynchronous proxy."""
    _emit("fence_shared")


@intrinsic
def tma_store(array: Any, corner: tuple[Any, ...], tile: Any, evict_first: bool = False) -> None:
    """Starts the reverse of `tma_load`. The work-group must not end while the tile is still being read."""
    _check_tile(tile)
    _emit("tma_store", array, tile, *corner, writes=array, evict_first=evict_first)


@intrinsic
def tma_store_wait(pending: int) -> None:
    """Waits until all but the last `pending` stores of this sub-group have read their tiles."""
    _emit("tma_store_wait", pending=pending)


@intrinsic
def wgmma(a: Any, b: Any, c: Any, accumulate: Any = True, bits: bool = False, metadata: Any = None) -> Any:
    """Starts `a @ b + c`, or `a @ b`, on shared 64 × K and K × N tiles. The whole warpgroup calls it.

    `c` and the result are the sub-group's 16 × N band: rows from `16 * (subgroup_id() % 4)`. Until
    `wgmma_wait` has finished it, the result may only go into another `wgmma`. With `bits`, the tiles are
    bytes, and each product is the population count of `x & y`. With the band's `metadata`, as a sparse
    `mad` has it, `a` has half of K.
    """
    _check_tile(a)
    _check_tile(b)
    types = (bit, bit) if bits else (a.type.dtype, b.type.dtype)
    wanted = (WARPGROUP, a.type.shape[0], c.type.shape[1], *types, c.type.dtype, metadata is not None)
    rows = instructions(current().target)
    row = next((r for r in rows if (r._subgroups, r.m, r.n, r.a, r.b, r.c, r.sparse) == wanted), None)
    k_major = a.type.axes[0] < a.type.axes[1] and b.type.axes[0] > b.type.axes[1]
    if (
        row is None
        or b.type.shape != (a.type.shape[1] << row.sparse, row.n)
        or not (k_major or row.a.bits == 16)
    ):
        raise CompileError(f"no wgmma multiplies {a.type} by {b.type} into {c.type}")
    operands = a, b, c, scalars.convert(accumulate, boolean), scalars.index(0), *[metadata] * row.sparse
    return emit("wgmma", c.type, *operands, row=row, depth=a.type.shape[1])


@intrinsic
def not_before(x: Any) -> Any:
    """`x`. Nothing that is computed from the result moves up out of a loop, where it would hold registers."""
    return emit("not_before", x.type, x)


@intrinsic
def wgmma_wait(c: Any, pending: int) -> Any:
    """Waits for all but the last `pending` of this sub-group's `wgmma` calls. Returns `c`."""
    return emit("wgmma_wait", c.type, c, pending=pending)
