"""Times ours beside a peer: alternating rounds in one process, and the median of their ratios."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any

ROUNDS = 7
Call = Callable[[], object]
Timer = Callable[[Call], float]


def wall_seconds(function: Call, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats


def rested_seconds(function: Call) -> float:
    """A library's threads spin for a while after a call, which would slow the other library's."""
    time.sleep(0.15)
    function()
    return wall_seconds(function, 2)


@cache
def _flush_buffer(device: int) -> Any:
    import torch

    return torch.empty(256 << 20, dtype=torch.uint8, device=device)


def device_seconds(function: Call, repeats: int = 10, head_start: int = 400_000) -> float:
    """The median time between events round a call, with the L2 cache flushed before each.

    The card first idles for `head_start` cycles a call, so that it never waits for the host between events.
    """
    import torch

    cuda: Any = torch.cuda
    events = [[cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    buffer = _flush_buffer(cuda.current_device())
    cuda._sleep(repeats * head_start)
    for start, end in events:
        buffer.zero_()
        start.record()
        function()
        end.record()
    cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events)) / 1e3


def compare(ours: Call, peer: Call, timer: Timer, rounds: int = ROUNDS) -> tuple[float, float, float]:
    """Our median time, the peer's, and our speed as a share of the peer's."""
    ours(), peer()
    pairs = []
    for turn in range(rounds):
        order = 1 if turn % 2 else -1
        pairs.append([timer(function) for function in (ours, peer)[::order]][::order])
    mine, theirs = zip(*pairs)
    return statistics.median(mine), statistics.median(theirs), statistics.median(y / x for x, y in pairs)
