"""Which stream a launch goes on, when its arrays come from several libraries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jointmatrix.arrays.interception import refuse_recording
from jointmatrix.arrays.libraries import capturing_stream
from jointmatrix.arrays.view import HOST, View
from jointmatrix.backends import devices

T = TypeVar("T")


def submit(launch: Callable[[Sequence[Any], int], T], values: Sequence[Any], views: Sequence[View]) -> T:
    """Launches on the first array's current stream, in order with the work of each other library."""
    refuse_recording(views)
    if not views or views[0].device == HOST:
        return launch(values, 0)
    library, device = views[0].library, views[0].device
    for view in views:
        if view.library is not library or not library.frees_in_stream_order:
            return _submit_across(launch, values, views)
    return launch(values, library.stream(device))


def _submit_across(
    launch: Callable[[Sequence[Any], int], T], values: Sequence[Any], views: Sequence[View]
) -> T:
    device = views[0].device
    gpu = devices.gpu(device)
    stream, *others = dict.fromkeys(view.library.stream(device) for view in views)
    foreign = [view.owner for view in views if not view.library.frees_in_stream_order]
    if capture := capturing_stream(device):
        if others or stream != capture:
            raise ValueError(
                "CuPy is capturing a graph, but a tensor works on PyTorch's stream, outside that graph; "
                "pass cupy.from_dlpack of the tensor, made before the capture"
            )
        result = launch(values, stream)
        if foreign:
            gpu.keep_for_graph(foreign, stream)
        return result
    for other in others:
        gpu.order(first=other, then=stream)
    result = launch(values, stream)
    for other in others:
        gpu.order(first=stream, then=other)
    if foreign:  # DLPack cannot tell their library to wait before it reads, reuses or frees them
        gpu.finish(stream)
    return result
