"""What the runtime asks of a GPU's driver. Addresses and streams are integers; 0 is the default stream."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from jointmatrix.errors import DeviceError
from jointmatrix.isa.targets import Target


class Gpu(ABC):
    name: str
    target: Target
    processors: int

    def __init__(self) -> None:
        # By the capture's number: the test of whether its graph is gone, and what it keeps alive.
        self.graphs: dict[int, tuple[Callable[[], bool], list[Any]]] = {}
        self._lock = threading.RLock()  # a finaliser may ask for it again

    @abstractmethod
    def current(self) -> AbstractContextManager[Any]:
        """Makes this the thread's device."""

    @abstractmethod
    def unload(self, function: Any) -> None:
        """Unloads a function's module, which no launch or graph may need. The device is current."""

    # Memory, in the order of the default stream

    @abstractmethod
    def allocate(self, size: int, pooled: bool) -> int:
        """Unless it is `pooled`, this leaves the default stream alone, as a capture may need."""

    @abstractmethod
    def free(self, address: int, pooled: bool, used_elsewhere: bool) -> None:
        """`used_elsewhere` says that other streams may still work on it."""

    @abstractmethod
    def start_copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Between the host and this vendor's GPUs, after the work on `stream`."""

    @abstractmethod
    def finish(self, stream: int) -> None: ...

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """`start_copy`, which has finished on return."""
        self.start_copy(target, source, size, stream)
        self.finish(stream)

    @contextmanager
    def upload_lane(self, size: int) -> Iterator[tuple[int, int]]:
        """Page-locked host memory, and a stream of its own: what a copy needs to run beside other work."""
        with self.current(), ExitStack() as cleanup:
            address = self._lock_pages(size)
            cleanup.callback(self._free_pages, address)
            stream = self._new_stream()
            cleanup.callback(self._end_stream, stream)
            cleanup.callback(self.finish, stream)
            yield address, stream

    @abstractmethod
    def _lock_pages(self, size: int) -> int: ...

    @abstractmethod
    def _free_pages(self, address: int) -> None: ...

    @abstractmethod
    def _new_stream(self) -> int:
        """One that does not wait for the default stream."""

    @abstractmethod
    def _end_stream(self, stream: int) -> None: ...

    # Events. The device is current when these are called.

    @abstractmethod
    def _mark(self, stream: int) -> Any:
        """A new event, after the work now on `stream`."""

    @abstractmethod
    def _wait(self, stream: int, event: Any) -> None: ...

    @abstractmethod
    def _destroy(self, event: Any) -> None: ...

    # Streams

    def order(self, first: int, then: int) -> None:
        """Makes later work on `then` wait for the work now on `first`. A graph that is being captured
        cannot wait for work outside it: there, as in PyTorch, the caller orders the replay."""
        with self.current():
            if self._capturing(then):
                return
            self.refuse_capture(first, "a copy from the host; move the array with jm.to_device")
            event = self._mark(first)
            self._wait(then, event)
            self._destroy(event)

    # Graphs

    @abstractmethod
    def _capturing(self, stream: int) -> bool:
        """Whether work on `stream` goes into a graph."""

    def refuse_capture(self, stream: int, what: str) -> None:
        with self.current():
            if self._capturing(stream):
                raise DeviceError(f"a graph cannot capture {what}")

    @abstractmethod
    def relaxed(self) -> AbstractContextManager[None]:
        """Lets this thread allocate memory while a graph is being captured."""

    @abstractmethod
    def _capture_of(self, stream: int) -> tuple[int, Any]:
        """The capture's number, and its graph."""

    @abstractmethod
    def _watch(self, graph: Any) -> Callable[[], bool]:
        """A test that passes after the graph can no longer run."""

    def keep_for_graph(self, owner: Any, stream: int) -> None:
        """Holds `owner` for as long as the graph that is being captured on `stream` can run."""
        with self.current(), self._lock:
            number, graph = self._capture_of(stream)
            entry = self.graphs.get(number) or self.graphs.setdefault(number, (self._watch(graph), []))
            entry[1].append(owner)

    def release_graphs(self) -> None:
        """Lets go of what was held for graphs that are gone."""
        with self._lock:
            for number in [number for number, (is_gone, _) in [*self.graphs.items()] if is_gone()]:
                del self.graphs[number]
