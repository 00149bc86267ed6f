"""Where a call runs: the arrays' device, and the chip that `emulate` stands in for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

from jointmatrix import ir
from jointmatrix.arrays.view import HOST, View
from jointmatrix.backends import devices
from jointmatrix.backends.interface import Compiled, Executable
from jointmatrix.isa.targets import CPU, Target, as_target, limited
from jointmatrix.passes.facts import Facts


class Loaded(NamedTuple):
    executable: Executable
    tile_cluster: int = 0  # if the passes took `Facts.one_each`, the work-groups that share a tile


class Place(NamedTuple):
    """The back ends are imported when they are first needed, which keeps `import jointmatrix` light."""

    device: str
    target: Target
    check: bool = False

    @property
    def runs_cpu_kernels(self) -> bool:
        """Whether an op picks its CPU kernel. Emulation needs only a chip's order of summation, and the
        target's `mad`; the checker is there to watch the chip's own kernels."""
        return self.device == HOST and (self.target is CPU or not self.check)

    def without_clusters(self) -> Place:
        return self._replace(target=limited(self.target, cluster=1))

    def load(self, program: ir.Program, facts: Facts | None) -> Loaded:
        """Emulation runs the plain program, but refuses what the chip's passes refuse."""
        if self.device == HOST and not self.check:
            from jointmatrix.backends import cpu

            if facts is not None:
                _scheduled(program, facts)
            return Loaded(cpu.load(program))
        program = _scheduled(program, facts)
        tile_cluster = program.options.cluster if facts and facts.one_each else 0
        if self.check:
            from jointmatrix.backends import checker

            return Loaded(checker.load(program), tile_cluster)
        return Loaded(devices.load(program, self.device), tile_cluster)

    def processors(self) -> int:
        """How many work-groups of a persistent kernel keep the device busy."""
        if self.check:
            from jointmatrix.backends.checker.launch import PROCESSORS

            return PROCESSORS
        if self.device == HOST:
            from jointmatrix.backends import cpu

            return cpu.thread_count()
        return devices.gpu(self.device).processors


def _scheduled(program: ir.Program, facts: Facts | None) -> ir.Program:
    from jointmatrix.backends.pipelines import schedule

    return schedule(program, facts)


def inspect(program: ir.Program, facts: Facts | None) -> Compiled:
    if program.target is CPU:
        from jointmatrix.backends import cpu

        return cpu.inspect(program)
    return devices.inspect(_scheduled(program, facts))


_NATIVE = Place(HOST, CPU)
_HOST_PLACE: ContextVar[Place] = ContextVar("emulated", default=_NATIVE)
host_place = _HOST_PLACE.get
Companion = Callable[[], AbstractContextManager[None]]
_companions: list[Companion] = []
_OUTERMOST: ContextVar[ExitStack | None] = ContextVar("outermost block", default=None)


def emulated() -> Place | None:
    place = _HOST_PLACE.get()
    return None if place is _NATIVE else place


def add_to_emulation(companion: Companion) -> None:
    """Each `emulate` block enters this context too, and so does one that is open now."""
    if companion not in _companions:
        _companions.append(companion)
        if (block := _OUTERMOST.get()) is not None:
            block.enter_context(companion())


def emulate(target: str, check: bool = False) -> AbstractContextManager[None]:
    """Inside this block, kernels and ops on CPU arrays give the bits of `target`.

    With `check`, they also raise `KernelFault` on an element access out of range, a read of unwritten
    shared memory, a race or a deadlock.
    """
    return _emulating(Place(HOST, as_target(target), bool(check)))


@contextmanager
def _emulating(place: Place) -> Iterator[None]:
    with standing_in(place), ExitStack() as block:
        block.callback(_OUTERMOST.reset, _OUTERMOST.set(_OUTERMOST.get() or block))
        for companion in _companions:
            block.enter_context(companion())
        yield


@contextmanager
def standing_in(place: Place) -> Iterator[None]:
    token = _HOST_PLACE.set(place)
    try:
        yield
    finally:
        _HOST_PLACE.reset(token)


gpu_of = devices.gpu  # for an op that copies to a device on streams of its own


@cache
def _gpu(device: str) -> Place:
    return Place(device, devices.gpu(device).target)


def place_of(views: Sequence[View]) -> Place:
    device = views[0].device if views else HOST
    for view in views:
        if view.device != device:
            raise ValueError(
                f"all arrays must be on one device, captured ones too, but one of shape "
                f"{views[0].geometry.shape} is on {device} and one of shape {view.geometry.shape} is on "
                f"{view.device}; move one with jm.to_device"
            )
    host = _HOST_PLACE.get()
    if device == HOST:
        return host
    if host is not _NATIVE:
        raise ValueError(
            f"jm.emulate takes CPU arrays, but these are on {device}; use jm.to_device(x, 'cpu')"
        )
    return _gpu(device)
