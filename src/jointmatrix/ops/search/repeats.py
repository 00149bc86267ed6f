"""Replays the launches of a short search, which take less time than working them out."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from jointmatrix.arrays.libraries import as_view
from jointmatrix.arrays.view import HOST, View
from jointmatrix.operands.array import allocator
from jointmatrix.ops.caches import keep
from jointmatrix.ops.search.launch import Made, recording
from jointmatrix.runtime.places import host_place

_MOST_LAUNCHES = 48
_replays: dict[Hashable, _Replay] = {}


class _Replay:
    """Each value of a launch is an offset from a base: 0, an input, a result or a scratch array."""

    def __init__(self, made: list[Made], inputs: list[View], results: tuple[Any, ...]) -> None:
        owners = [x.owner for _, args in made for x in args if isinstance(x, View)]
        own = {id(x): x for x in (*results, *owners) if all(x is not view.owner for view in inputs)}
        views = [*inputs, *(as_view(x, "scratch") for x in own.values())]
        bases = {id(view.owner): (number, view.address) for number, view in enumerate(views, 1)}

        def relative(x: View | float) -> tuple[int, float]:
            if not isinstance(x, View):
                return 0, x
            number, address = bases[id(x.owner)]
            return number, x.address - address

        self.allocators = [
            allocator(x.geometry.shape, x.geometry.dtype, inputs[0]) for x in views[len(inputs) :]
        ]
        self.results = len(results)
        self.launches = [(launch, [*map(relative, args)]) for launch, args in made]

    def __call__(self, inputs: list[View]) -> tuple[Any, ...]:
        arrays, addresses = zip(*[allocate() for allocate in self.allocators])
        bases, first = (0, *[x.address for x in inputs], *addresses), inputs[0]
        stream = 0 if first.device == HOST else first.library.stream(first.device)
        for launch, values in self.launches:
            launch([bases[number] + offset for number, offset in values], stream)
        return arrays[: self.results]


def replayed(search: Callable[[], tuple[Any, ...]], inputs: list[View], options: Hashable) -> tuple[Any, ...]:
    """`search()`, for less if a call of this kind came before. It must only allocate and `launch`."""
    device, library = inputs[0].device, inputs[0].library
    if not library.frees_in_stream_order or any(
        x.device != device or x.library is not library for x in inputs
    ):
        return search()
    arrays = [(x.geometry, x.address & 15, x.owner is inputs[0].owner) for x in inputs]
    key = *arrays, library, device, options, host_place()
    if replay := _replays.get(key):
        return replay(inputs)
    with recording(_MOST_LAUNCHES + 1) as made:
        results = search()
    if len(made) <= _MOST_LAUNCHES:
        keep(_replays, key, _Replay([*made], inputs, results))
    return results
