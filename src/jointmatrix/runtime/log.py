"""Gives a kernel that prints or asserts its log, waits for it, and shows what it wrote."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jointmatrix import ir
from jointmatrix.arrays.view import HOST, Geometry
from jointmatrix.backends import devices
from jointmatrix.backends.interface import Launch
from jointmatrix.dtypes import uint64
from jointmatrix.errors import KernelFault
from jointmatrix.ir.messages import FAILED, HEADER_WORDS, USED, filled

MAX_WORDS = 1 << 20
Log = NDArray[np.uint64]


def geometry(program: ir.Program) -> Geometry:
    """Without `print`, there is room for one failure."""
    prints = not all(x.is_assertion for x in program.messages)
    words = max(MAX_WORDS * prints, *(x.words for x in program.messages))
    return Geometry.dense(uint64, (HEADER_WORDS + words,))


def logged(launch: Launch, program: ir.Program, device: str) -> Launch:
    """`launch` takes the log's address after the other values."""
    shape = geometry(program).shape

    def run(values: Sequence[Any], stream: int) -> None:
        def start(address: int) -> None:
            launch([*values, address], stream)

        log = np.zeros(shape, np.uint64)
        try:
            start(log.ctypes.data) if device == HOST else _on_gpu(start, log, device, stream)
        finally:  # also before the checker's fault, or Ctrl-C
            fault = _show(log, program)
        if fault:
            raise fault

    return run


def _on_gpu(start: Callable[[int], None], log: Log, device: str, stream: int) -> None:
    gpu = devices.gpu(device)
    gpu.refuse_capture(
        stream,
        "a kernel that prints or asserts, since its launch waits for it; remove them, or use python -O",
    )
    address, copy = gpu.allocate(log.nbytes, pooled=True), partial(gpu.copy, stream=stream)
    try:
        gpu.order(first=0, then=stream)
        gpu.start_copy(address, log.ctypes.data, log.nbytes, stream)
        start(address)
        copy(log.ctypes.data, address, log[:HEADER_WORDS].nbytes)
        if log[USED]:
            copy(log.ctypes.data, address, log[: HEADER_WORDS + int(log[USED])].nbytes)
    finally:
        gpu.free(address, pooled=True, used_elsewhere=False)


def _show(log: Log, program: ir.Program) -> KernelFault | None:
    """Prints the records in order, and returns the first failure."""
    words, failures = iter(log[HEADER_WORDS:][: log[USED]].tolist()), []
    while number := next(words, 0):
        message = program.messages[number - 1]
        text = str(filled(message.text, words))
        failures.append((text, message)) if message.is_assertion else sys.stdout.write(text)
    if log[USED] + HEADER_WORDS > len(log) > MAX_WORDS:
        print(f"{program.name} printed over {MAX_WORDS:,} values; the rest is left out", file=sys.stderr)
    if not log[FAILED]:
        return None
    text, message = failures[0] if failures else ("", program.messages[log[FAILED] - 1])
    return KernelFault(f"an assertion in {program.name} failed" + f": {text}" * bool(text), message.location)
