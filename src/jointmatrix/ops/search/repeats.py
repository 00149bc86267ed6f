"""Replays the launches of a short search, which take less time than working them out."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import HOST, View
from jointmatrix.operands.array import allocator
from jointmatrix.ops.caches import keep
from jointmatrix.ops.search.launch import Made, recording
from jointmatrix.ops.search.ranks import Metric
from jointmatrix.ops.search.rows import Rows
from jointmatrix.ops.search.streaming import search_all
from jointmatrix.runtime.places import host_place

_MOST_LAUNCHES = 32
_replays: dict[Hashable, _Replay] = {}


class _Replay:
    """Each value of a launch is an offset from a base: 0, an input, a result or a scratch array."""

    def __init__(self, made: list[Made], inputs: tuple[View, View], results: tuple[Any, Any]) -> None:
        owners = [x.owner for _, args in made for x in args if isinstance(x, View)]
        own = {id(x): x for x in (*results, *owners) if all(x is not view.owner for view in inputs)}
        views = [*inputs, *(as_view(x, "scratch") for x in own.values())]
        bases = {id(view.owner): (number, view.address) for number, view in enumerate(views, 1)}

        def relative(x: View | int) -> tuple[int, int]:
            if not isinstance(x, View):
                return 0, x
            number, address = bases[id(x.owner)]
            return number, x.address - address

        self.allocators = [allocator(x.geometry.shape, x.geometry.dtype, inputs[0]) for x in views[2:]]
        self.launches = [(launch, [*map(relative, args)]) for launch, args in made]

    def __call__(self, queries: View, database: View) -> tuple[Any, Any]:
        arrays, addresses = zip(*[allocate() for allocate in self.allocators])
        bases = 0, queries.address, database.address, *addresses
        stream = 0 if queries.device == HOST else queries.library.stream(queries.device)
        for launch, values in self.launches:
            launch([bases[number] + offset for number, offset in values], stream)
        return arrays[0], arrays[1]


def search_again(queries: Rows, database: Rows, k: int, metric: Metric) -> tuple[Any, Any]:
    """`search_all`, for less if a call of this kind came before."""
    x, y = queries.view, database.view
    if x.device != y.device or x.library is not y.library or not x.library.frees_in_stream_order:
        return search_all(queries, database, k, metric)
    arrays = x.geometry, y.geometry, x.address & 15, y.address & 15, x.owner is y.owner, x.library, x.device
    key = arrays, queries.bits, k, metric, host_place()
    if replay := _replays.get(key):
        return replay(x, y)
    with recording(_MOST_LAUNCHES + 1) as made:
        results = search_all(queries, database, k, metric)
    if len(made) <= _MOST_LAUNCHES:
        keep(_replays, key, _Replay([*made], (x, y), results))
    return results
