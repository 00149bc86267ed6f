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


class Device(NamedTuple):
    """The back ends are imported when they are first needed, which keeps `import jointmatrix` light."""

    name: str  # as a user gives it: "cpu", "cuda:0" or "hip:1"
    target: Target
    check: bool = False

    @property
    def runs_cpu_kernels(self) -> bool:
        """Whether an op picks its CPU kernel. Emulation needs only a chip's order of summation, and the
        target's `mad`; the checker is there to watch the chip's own kernels."""
        return self.name == HOST and (self.target is CPU or not self.check)

    def without_clusters(self) -> Device:
        return self._replace(target=limited(self.target, cluster=1))

    def load(self, program: ir.Program, facts: Facts | None) -> Loaded:
        """Emulation runs the plain program, but refuses what the chip's passes refuse."""
        if self.name == HOST and not self.check:
            from jointmatrix.backends import cpu

            if facts is not None:
                _scheduled(program, facts)
            return Loaded(cpu.load(program))
        program = _scheduled(program, facts)
        tile_cluster = program.options.cluster if facts and facts.one_each else 0
        if self.check:
            from jointmatrix.backends import checker

            return Loaded(checker.load(program), tile_cluster)
        return Loaded(devices.load(program, self.name), tile_cluster)

    def processors(self) -> int:
        """How many work-groups of a persistent kernel keep the device busy."""
        if self.check:
            from jointmatrix.backends.checker.launch import PROCESSORS

            return PROCESSORS
        if self.name == HOST:
            from jointmatrix.backends import cpu

            return cpu.thread_count()
        return devices.gpu(self.name).processors


def _scheduled(program: ir.Program, facts: Facts | None) -> ir.Program:
    from jointmatrix.backends.pipelines import schedule

    return schedule(program, facts)


def compiled(program: ir.Program, facts: Facts | None) -> Compiled:
    if program.target is CPU:
        from jointmatrix.backends import cpu

        return cpu.inspect(program)
    return devices.inspect(_scheduled(program, facts))


_NATIVE = Device(HOST, CPU)
_HOST_DEVICE: ContextVar[Device] = ContextVar("emulated", default=_NATIVE)
host_device = _HOST_DEVICE.get
Companion = Callable[[], AbstractContextManager[None]]
_companions: list[Companion] = []
_OUTERMOST: ContextVar[ExitStack | None] = ContextVar("outermost block", default=None)


def emulated() -> Device | None:
    device = _HOST_DEVICE.get()
    return None if device is _NATIVE else device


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
    return _emulating(Device(HOST, as_target(target), bool(check)))


@contextmanager
def _emulating(device: Device) -> Iterator[None]:
    with standing_in(device), ExitStack() as block:
        block.callback(_OUTERMOST.reset, _OUTERMOST.set(_OUTERMOST.get() or block))
        for companion in _companions:
            block.enter_context(companion())
        yield


@contextmanager
def standing_in(device: Device) -> Iterator[None]:
    token = _HOST_DEVICE.set(device)
    try:
        yield
    finally:
        _HOST_DEVICE.reset(token)


gpu_of = devices.gpu  # for an op that copies to a device on streams of its own


@cache
def _gpu(name: str) -> Device:
    return Device(name, devices.gpu(name).target)


def device_of(views: Sequence[View]) -> Device:
    name = views[0].device if views else HOST
    for view in views:
        if view.device != name:
            raise ValueError(
                f"all arrays must be on one device, captured ones too, but one of shape "
                f"{views[0].geometry.shape} is on {name} and one of shape {view.geometry.shape} is on "
                f"{view.device}; move one with jm.to_device"
            )
    host = _HOST_DEVICE.get()
    if name == HOST:
        return host
    if host is not _NATIVE:
        raise ValueError(f"jm.emulate takes CPU arrays, but these are on {name}; use jm.to_device(x, 'cpu')")
    return _gpu(name)
