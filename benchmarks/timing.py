"""Times ours beside a peer: alternating rounds in one process, and the median of their ratios."""

import statistics
import time
from functools import cache

ROUNDS = 7


def wall_seconds(function, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats


@cache
def _flush_buffer():
    import torch

    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def device_seconds(function, repeats=10, head_start=0):
    """The median time between events round a call, with the L2 cache flushed before each.

    The card first idles for `head_start` cycles, if a call needs long on the host.
    """
    import torch

    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        if head_start:
            torch.cuda._sleep(head_start)
        _flush_buffer().zero_()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def compare(ours, peer, timer, rounds=ROUNDS):
    """Our median time, the peer's, and our speed as a share of the peer's."""
    ours(), peer()
    pairs = []
    for turn in range(rounds):
        order = 1 if turn % 2 else -1
        pairs.append([timer(function) for function in (ours, peer)[::order]][::order])
    mine, theirs = zip(*pairs)
    return statistics.median(mine), statistics.median(theirs), statistics.median(y / x for x, y in pairs)


def report(work, peer, operations, times, unit=("TOP/s", 1e12)):
    ours, theirs = (operations / seconds / unit[1] for seconds in times[:2])
    print(f"{work:44} {ours:8.1f} {unit[0]}   {peer:22} {theirs:8.1f}   ratio {times[2]:.2f}", flush=True)
