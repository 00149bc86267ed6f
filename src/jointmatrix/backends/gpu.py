"""What the runtime asks of a GPU's driver. Addresses and streams are integers; 0 is the default stream."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from jointmatrix.isa.targets import Target


class Gpu(ABC):
    name: str
    target: Target
    processors: int

    def __init__(self) -> None:
        self._kept: deque[tuple[Any, Any]] = deque()
        self._lock = threading.Lock()

    @abstractmethod
    def current(self) -> AbstractContextManager[Any]:
        """Makes this the thread's device."""

    # Memory, in the order of the default stream

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int, used_elsewhere: bool) -> None:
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
    def _has_passed(self, event: Any) -> bool: ...

    @abstractmethod
    def _destroy(self, event: Any) -> None: ...

    @abstractmethod
    def _capturing(self, stream: int) -> bool:
        """Whether work on `stream` goes into a graph."""

    # Streams

    def order(self, first: int, then: int) -> None:
        """Makes later work on `then` wait for the work now on `first`. A graph that is being captured
        cannot wait for work outside it: there, as in PyTorch, the caller orders the replay."""
        with self.current():
            if not self._capturing(first) and not self._capturing(then):
                event = self._mark(first)
                self._wait(then, event)
                self._destroy(event)

    def keep_until_done(self, owners: Any, stream: int) -> None:
        """Holds `owners` at least until the work now on `stream` has finished."""
        with self.current(), self._lock:
            if self._capturing(stream):
                return
            while self._kept and self._has_passed(self._kept[0][0]):
                self._destroy(self._kept.popleft()[0])
            self._kept.append((self._mark(stream), owners))
