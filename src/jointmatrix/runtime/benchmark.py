"""`jm.benchmark`."""

from __future__ import annotations

from collections.abc import Callable
from statistics import median
from time import perf_counter

BATCH_SECONDS = 0.005  # the wait for a GPU takes a few microseconds of this
WARM_UP_SECONDS = 0.025
MEASURED_SECONDS = 0.1
LEAST_BATCHES = 5


def benchmark(function: Callable[[], object]) -> float:
    """The median seconds of `function()`, after a warm-up. Its work on GPUs counts, on any stream."""
    from jointmatrix.backends import waiting

    if not callable(function):
        raise TypeError(
            f"benchmark takes a function, as in jm.benchmark(lambda: jm.matmul(a, b)), "
            f"not {type(function).__name__}"
        )
    function()  # it may compile, and open a device
    waits = waiting.waits()

    def batch(calls: int) -> float:
        start = perf_counter()
        for _ in range(calls):
            function()
        for wait in waits:
            wait()
        return perf_counter() - start

    batch(0)
    calls, warm = 1, perf_counter() + WARM_UP_SECONDS
    while (is_short := batch(calls) < BATCH_SECONDS) or perf_counter() < warm:
        calls *= 2 if is_short else 1
    times: list[float] = []
    while len(times) < LEAST_BATCHES or sum(times) < MEASURED_SECONDS:
        times.append(batch(calls))
    return median(times) / calls
