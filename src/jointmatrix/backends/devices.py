"""Finds the back end of a GPU. Each is imported when it is first needed, which keeps our import light."""

from __future__ import annotations

from functools import cache

from jointmatrix import ir
from jointmatrix.arrays.libraries import device_index
from jointmatrix.backends.gpu import Gpu
from jointmatrix.backends.interface import Compiled, Executable
from jointmatrix.backends.modules import bounded
from jointmatrix.errors import CompileError


def count(kind: str) -> int:
    """How many GPUs the driver of "cuda" or "hip" has, those that we do not support included."""
    if kind == "hip":
        from jointmatrix.backends.amd import driver as hip

        return hip.count()
    from jointmatrix.backends.nvidia import driver

    return driver.count()


@cache
def gpu(device: str) -> Gpu:
    """The GPU "cuda:N" or "hip:N"."""
    if device.startswith("hip"):
        from jointmatrix.backends.amd import driver as hip

        return hip.gpu(device_index(device))
    from jointmatrix.backends.nvidia import driver

    return driver.gpu(device_index(device))


def _refuse_print(program: ir.Program) -> None:
    for message in (x for x in program.messages if not x.is_assertion):
        name = program.target.name
        raise CompileError(
            f"print does not work on {name}; run the kernel on CPU arrays under jm.emulate({name!r})",
            message.location,
        )


def load(program: ir.Program, device: str) -> Executable:
    if program.target.vendor == "amd":
        from jointmatrix.backends.amd.launch import Function

        _refuse_print(program)
        return bounded(Function(program, device_index(device)), gpu(device))
    from jointmatrix.backends.nvidia import launch

    return bounded(launch.load(program, device_index(device)), gpu(device))


def inspect(program: ir.Program) -> Compiled:
    if program.target.vendor == "amd":
        from jointmatrix.backends.amd import code_object

        _refuse_print(program)
        return code_object.inspect(program)
    from jointmatrix.backends.nvidia import ptx

    return ptx.inspect(program)
