"""Bounds the modules that are loaded on a GPU.

A module may be unloaded only after its launches have ended, and when no graph refers to it. To know that
costs time at each launch. So a GPU's first modules stay for good, and only later ones are followed.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Any, Protocol

from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.gpu import Gpu
from jointmatrix.backends.interface import Executable, Grid, Launch

RESIDENT = 1024


class Loaded(Executable, Protocol):
    handle: Any  # the driver's function


class _Modules:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.numbers = gpu, count()
        self.tail = 0  # a stream that waits for each launch that is followed
        # A finaliser may run while a graph is being captured, so it only leaves its module here.
        self.unused: deque[Any] = deque()
        self.lock = threading.RLock()

    def launched(self, owner: object, stream: int) -> None:
        gpu = self.gpu
        with gpu.current():
            if gpu._capturing(stream):
                gpu.keep_for_graph(owner, stream)
                return
            with self.lock:
                if self.unused or not self.tail:
                    self._unload()
                gpu.order(first=stream, then=self.tail)

    def _unload(self) -> None:
        gpu = self.gpu
        with gpu.relaxed():  # another thread may be capturing
            self.tail = self.tail or gpu._new_stream()
            gpu.release_graphs()
            ready = [self.unused.popleft() for _ in range(len(self.unused))]
            gpu.finish(self.tail)
            for function in ready:
                gpu.unload(function)


class _Followed:
    def __init__(self, loaded: Loaded, modules: _Modules) -> None:
        self.loaded, self.modules = loaded, modules
        weakref.finalize(self, modules.unused.append, loaded.handle).atexit = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loaded, name)

    def bind(self, grid: Grid, geometries: Sequence[Geometry]) -> Launch:
        start = self.loaded.bind(grid, geometries)

        def launch(values: Sequence[Any], stream: int) -> None:
            try:
                start(values, stream)
            finally:
                self.modules.launched(self, stream)

        return launch


_modules = cache(_Modules)


def bounded(loaded: Loaded, gpu: Gpu) -> Executable:
    """If it is not to stay, it is unloaded some time after the result and its launches are dropped."""
    modules = _modules(gpu)
    return loaded if next(modules.numbers) < RESIDENT else _Followed(loaded, modules)
