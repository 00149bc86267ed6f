"""Which stream a launch goes on, when its arrays come from several libraries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jointmatrix.arrays.libraries import capturing_stream
from jointmatrix.arrays.view import HOST, View
from jointmatrix.backends import devices
from jointmatrix.backends.interface import Launch


def submit(launch: Launch, values: Sequence[Any], views: Sequence[View]) -> None:
    """Launches on the first array's current stream, in order with the work of each other library."""
    if not views or views[0].device == HOST:
        launch(values, 0)
        return
    library, device = views[0].library, views[0].device
    for view in views:
        if view.library is not library or not library.frees_in_stream_order:
            _submit_across(launch, values, views)
            return
    launch(values, library.stream(device))


def _submit_across(launch: Launch, values: Sequence[Any], views: Sequence[View]) -> None:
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
        launch(values, stream)
        if foreign:
            gpu.keep_for_graph(foreign, stream)
        return
    for other in others:
        gpu.order(first=other, then=stream)
    launch(values, stream)
    for other in others:
        gpu.order(first=stream, then=other)
    if foreign:  # DLPack cannot tell their library to wait before it reads, reuses or frees them
        gpu.finish(stream)
