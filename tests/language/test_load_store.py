"""`load`, `store`, `fill` and `prefetch`, in global and shared memory."""

import numpy as np
import pytest
from support import (
    LAYOUTS,
    OTHER_CHIPS,
    arranged,
    assert_margin_intact,
    assert_same,
    poisoned,
    random_bits,
)

import jointmatrix as jm

USES = ("a", "b", "accumulator")
TILE = (16, 32)
ARRAY = (40, 72)
WIDTHS = [jm.uint8, jm.float16, jm.float32, jm.int64]

# Inside (aligned, then not), over each edge and corner, just outside, and where 32 bits would wrap to inside.
CORNERS = np.array([
    (0, 0), (16, 32), (24, 40), (3, 5), (8, 4), (-1, 0), (0, -1), (-8, -16), (25, 0), (0, 41), (32, 64),
    (39, 71), (-15, -31), (-16, 0), (0, -32), (40, 0), (0, 72), (2**32, 0), (0, -(2**32)), (-(2**62), 2**62),
])  # fmt: skip


def overlap(shape, corner, tile):
    """The part that an array and a tile have in common, as an index into each."""
    in_array, in_tile = [], []
    for size, start, length in zip(shape, map(int, corner), tile):
        low = max(start, 0)
        count = max(0, min(start + length, size) - low)
        in_array.append(slice(low, low + count))
        in_tile.append(slice(low - start, low - start + count))
    return tuple(in_array), tuple(in_tile)


def window(array, corner, shape):
    tile = np.zeros(shape, array.dtype)
    in_array, in_tile = overlap(array.shape, corner, shape)
    tile[in_tile] = array[in_array]
    return tile


def pasted(array, corner, tile):
    result = array.copy()
    in_array, in_tile = overlap(array.shape, corner, tile.shape)
    result[in_array] = tile[in_tile]
    return result


@jm.kernel
def cut_and_paste(source, tile, corners, tiles, targets):
    t = jm.group_id(0)
    corner = (corners[t, 0], corners[t, 1])
    for u, use in enumerate(USES):
        jm.prefetch(source, corner, TILE)
        jm.store(tiles[t, u], (0, 0), jm.load(source, corner, TILE, use=use))
        jm.store(targets[t, u], corner, jm.load(tile, (0, 0), TILE, use=use))


def check_cut_and_paste(source, tile, tiles, targets, background, where):
    for t, corner in enumerate(CORNERS):
        for u, use in enumerate(USES):
            what = f"of use={use!r} at {corner} in {where}"
            assert_same(tiles[t, u], window(source, corner, TILE), f"the load {what}")
            assert_same(targets[t, u], pasted(background, corner, tile), f"the store {what}")


@pytest.mark.thorough(but="cpu|checker|uint8|float32")
@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_global_memory_in_every_layout_and_at_every_edge(backend, rng, dtype):
    source, tile = random_bits(rng, ARRAY, dtype), random_bits(rng, TILE, dtype)
    for layout in LAYOUTS:
        tiles = poisoned((len(CORNERS), 3, *TILE), dtype)
        if layout == "column-major":
            targets = poisoned((len(CORNERS), 3, *ARRAY[::-1]), dtype).mT
        else:
            targets = poisoned((len(CORNERS), 3, *ARRAY), dtype, layout)
        also = OTHER_CHIPS if dtype is jm.float16 else ()
        args = arranged(source, layout), tile, CORNERS, tiles, targets
        backend.run(cut_and_paste, len(CORNERS), *args, also=also)
        check_cut_and_paste(source, tile, tiles, targets, poisoned(ARRAY, dtype), f"a {layout} array")
        assert_margin_intact(targets, f"stores to a {layout} array")


@pytest.mark.parametrize(
    "view",
    [lambda x: x[::-1, ::-1], lambda x: np.broadcast_to(x[3], ARRAY), lambda x: x[:0], lambda x: x[:1, :1]],
    ids=["reversed", "broadcast", "empty", "one element"],
)
def test_unusual_sources(backend, rng, view):
    source, tile = view(random_bits(rng, ARRAY, np.float32)), random_bits(rng, TILE, np.float32)
    tiles, targets = (poisoned((len(CORNERS), 3, *shape), np.float32) for shape in (TILE, ARRAY))
    backend.run(cut_and_paste, len(CORNERS), source, tile, CORNERS, tiles, targets)
    check_cut_and_paste(source, tile, tiles, targets, poisoned(ARRAY, np.float32), "global memory")


@jm.kernel
def cut_and_paste_shared(source, tile, corners, tiles, targets, transposed: jm.Const):
    """Shared memory is filled and emptied by element, so a fault in `load` cannot undo one in `store`."""
    t = jm.group_id(0)
    corner = (corners[t, 0], corners[t, 1])
    rows, cols = ARRAY
    storage = jm.shared((3, cols, rows) if transposed else (3, rows, cols), source.dtype)
    for u, use in enumerate(USES):
        view = storage[u].T if transposed else storage[u]
        for i in jm.parallel(rows * cols):
            view[i // cols, i % cols] = source[i // cols, i % cols]
        jm.barrier()
        jm.store(tiles[t, u], (0, 0), jm.load(view, corner, TILE, use=use))
        jm.barrier()
        jm.store(view, corner, jm.load(tile, (0, 0), TILE, use=use))
    jm.barrier()
    for i in jm.parallel(3 * rows * cols):
        which, row, col = i // (rows * cols), i // cols % rows, i % cols
        targets[t, which, row, col] = storage[which, col, row] if transposed else storage[which, row, col]


@pytest.mark.thorough(but="cpu|checker|True")
@pytest.mark.parametrize(
    ("dtype", "transposed"),
    [(jm.uint8, False), (jm.float16, False), (jm.float16, True), (jm.float32, True)],
    ids=str,
)
def test_shared_memory_at_every_edge(backend, rng, dtype, transposed):
    source, tile = random_bits(rng, ARRAY, dtype), random_bits(rng, TILE, dtype)
    tiles, targets = (poisoned((len(CORNERS), 3, *shape), dtype) for shape in (TILE, ARRAY))
    backend.run(cut_and_paste_shared, len(CORNERS), source, tile, CORNERS, tiles, targets, transposed)
    check_cut_and_paste(source, tile, tiles, targets, source, "shared memory")


def test_load_and_store_convert(backend, rng):
    @jm.kernel
    def convert_on_the_way(x, narrowed, halves, bytes_):
        jm.store(narrowed, (0, 0), jm.load(x, (0, 0), (8, 24), use="a", dtype=jm.bfloat16))
        jm.store(halves, (0, 0), jm.load(x, (0, 0), (8, 24), use="b"))
        jm.store(bytes_, (0, 0), jm.load(x, (0, 0), (8, 24)))

    x = 100 * rng.standard_normal((7, 21), np.float32)
    narrowed, halves, bytes_ = (poisoned(x.shape, dtype) for dtype in (np.float32, np.float16, np.int8))
    backend.run(convert_on_the_way, 1, x, narrowed, halves, bytes_, also=OTHER_CHIPS)
    assert_same(narrowed, x.astype(jm.bfloat16.numpy), "load(dtype=bfloat16)")
    assert_same(halves, x, "a store to float16")
    assert_same(bytes_, np.clip(x, -128, 127), "a store to int8")


def test_single_rows_and_columns(backend, rng):
    shapes = ((1, 24), (24, 1), (1, 1))

    @jm.kernel
    def move(x, out):
        for s, shape in enumerate(shapes):
            for u, use in enumerate(USES):
                jm.store(out[s, u], (2, 1), jm.load(x, (1, 3), shape, use=use))

    x, out = random_bits(rng, (20, 22), np.int16), poisoned((3, 3, 30, 28), np.int16)
    backend.run(move, 1, x, out)
    for s, shape in enumerate(shapes):
        expected = pasted(poisoned((30, 28), np.int16), (2, 1), window(x, (1, 3), shape))
        assert_same(out[s], expected, f"a {shape} matrix, by use")


def test_fill(backend):
    @jm.kernel
    def fill(out, value):
        for u, use in enumerate(USES):
            jm.store(out[0, u], (0, 0), jm.fill(0.1, (8, 24), jm.float16, use=use))
            jm.store(out[1, u], (0, 0), jm.fill(value, (8, 24), np.int8, use=use))
            jm.store(out[2, u], (0, 0), jm.fill(-0.0, (8, 24), jm.float64, use=use))

    out = poisoned((3, 3, 8, 24), np.float64)
    backend.run(fill, 1, out, -7)
    assert_same(out, np.array([float(np.float16(0.1)), -7, -0.0]).reshape(3, 1, 1, 1))


@jm.kernel
def reach_far(x, tile, row):
    jm.store(tile, (0, 0), jm.load(x, (row, 8), (8, 16)))
    jm.store(x, (row, 32), jm.fill(5, (8, 8), jm.int8))
    x[row, 0] = x[row + 1, 9]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tile_more_than_2_to_the_31_elements_into_an_array(device, rng):
    torch = pytest.importorskip("torch")
    row, values = 2**15 + 8, random_bits(rng, (8, 64), np.int8)
    # Memory that is never touched costs nothing.
    x = torch.empty((row + 8, 2**16), dtype=torch.int8, device=device)
    x[row:, :64] = torch.from_numpy(values)
    tile = torch.zeros((8, 16), dtype=torch.int8, device=device)
    reach_far[1](x, tile, row)
    assert_same(tile.cpu(), values[:, 8:24], "the loaded tile")
    values[:, 32:40], values[0, 0] = 5, values[1, 9]
    assert_same(x[row:, :64].cpu(), values, "the array")
