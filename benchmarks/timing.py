"""The timers of `jointmatrix bench`, and the lines that a benchmark prints."""

from jointmatrix.cli.timing import compare, device_seconds, rested_seconds, wall_seconds

__all__ = ["compare", "device_seconds", "report", "require", "rested_seconds", "show", "wall_seconds"]


def report(work, peer, operations, times, unit=("TOP/s", 1e12)):
    ours, theirs = (operations / seconds / unit[1] for seconds in times[:2])
    print(f"{work:44} {ours:8.1f} {unit[0]}   {peer:22} {theirs:8.1f}   ratio {times[2]:.2f}", flush=True)


def show(work, peer, times):
    ours, theirs, ratio = times
    print(
        f"{work:50} {ours * 1e3:8.3f} ms   {peer:32} {theirs * 1e3:8.3f} ms   ratio {ratio:.2f}", flush=True
    )


def require(same):
    if not same:
        raise SystemExit("a result is wrong")
