"""Convolution on the Hopper main loop. A stage is one tap's block of channels, which TMA gathers."""

from __future__ import annotations

from typing import Any

from jointmatrix.backends.nvidia.hopper.language import WARPGROUP_M, tma_load, tma_load_pixels, wgmma
from jointmatrix.dtypes import uint32
from jointmatrix.language import Const, shared
from jointmatrix.language.private import columns, unrolled
from jointmatrix.ops.conv.sums import finish, write
from jointmatrix.ops.conv.windows import divide, tap_offset, window_corner
from jointmatrix.ops.hopper import main_loop, tile_writer
from jointmatrix.ops.matmul.tiles import tile_count, tile_origin


def hopper_conv(x: Any, w: Any, out: Any, windows: Any, blocks: Any, config: Const) -> None:
    """`w` is (group, tap, filter, channel), so that both operands have zeros past a tap's last channel."""
    shape, depth, slabs = config.pipeline, config.depth, config.pipeline.rows // WARPGROUP_M
    a_tiles = shared((shape.stages, slabs, WARPGROUP_M, depth), config.a_type)
    b_tiles = shared((shape.stages, shape.cols, depth), config.b_type)
    send, drain = tile_writer(shape, out.d, shape.cols, config.tma_store)
    box = (*windows.start, *windows.overhang, *windows.stride)

    def source(tile: Any) -> Any:
        (group,), row, col = tile_origin(tile, out.d, shape[:2], config.group_m)
        firsts = [window_corner(windows, row + slab * WARPGROUP_M)[:3] for slab in unrolled(slabs)]

        def fetch(step: Any, stage: Any, full: Any) -> None:
            tap, block = divide(step, blocks)
            channel, offset = group * windows.channels.value + block * depth, tap_offset(windows, tap)
            for slab, first in enumerate(firsts):
                tma_load_pixels(a_tiles[stage, slab], x, box, (*first, channel), offset, full, stage)
            tma_load(b_tiles[stage], w, (group, tap, col, block * depth), full, stage)

        return fetch

    def product(stage: Any, slab: Any, sums: Any) -> Any:
        return wgmma(a_tiles[stage, slab], b_tiles[stage].T, sums)

    def epilogue(tile: Any) -> Any:
        (group,), top, col = tile_origin(tile, out.d, shape[:2], config.group_m)

        def band(row: Any, sums: Any) -> None:
            def part(start: int, count: int) -> Any:
                return finish(columns(sums, start, count), out, windows, (group, top + row, col + start))

            if config.tma_store:
                send((group,), top + row, lambda start: col + start, part)
            else:
                for i in unrolled(shape.cols // 32):
                    write(columns(sums, 32 * i, 32), out, windows, (group, top + row, col + 32 * i))

        return band

    stage_bytes = (shape.rows + shape.cols) * depth * x.dtype.itemsize
    main_loop(
        shape,
        tile_count(out.d, shape[:2], uint32),
        w.shape[1] * blocks.value,
        stage_bytes,
        source,
        product,
        epilogue,
    )
    drain()
