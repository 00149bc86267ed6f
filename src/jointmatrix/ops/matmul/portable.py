"""The product for any GPU, type and strides."""

from __future__ import annotations

from typing import Any

from jointmatrix.language import Const, copy, group_id, store
from jointmatrix.language.packed import in_whole_bytes
from jointmatrix.language.private import aligned
from jointmatrix.ops.matmul.tiles import (
    batch_index,
    finish,
    rows_per_metadata_byte,
    tile_origin,
    without_negative_zeros,
)
from jointmatrix.ops.ring import my_part, ring_product


def portable_matmul(a: Any, b: Any, d: Any, metadata: Any, tail: Any, config: Const) -> None:
    batch, row, col = tile_origin(group_id(0), d, config.tile[:2], config.group_m)
    a, b = a[batch_index(a, batch)], b[batch_index(b, batch)]
    if config.aligned:
        a, b = aligned(a, 1 if config.a_k_major else 0), aligned(b, 0 if config.b_k_major else 1)

    def fetch(x: Any, y: Any, k: Any, slots: Any = None) -> None:
        copy(x, a, (row, k >> config.form.sparse))
        copy(y, b, (k, col))
        if slots is not None:
            source = aligned(metadata[batch_index(metadata, batch)], 1)
            copy(slots, source, (row, k // rows_per_metadata_byte(config.a_type)))

    sums, (top, left) = ring_product(config, b.shape[0], fetch), my_part(config)
    row, col = row + top, col + left
    result = finish(without_negative_zeros(sums), d, batch, row, col, tail)
    store(in_whole_bytes(d[batch]), (row, col), result)
