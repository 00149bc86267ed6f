"""`jointmatrix bench`."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.bar import Bar
from rich.table import Table

from jointmatrix.arrays.libraries import device_index
from jointmatrix.arrays.view import HOST
from jointmatrix.backends import devices
from jointmatrix.cli import pictures, terminal, timing
from jointmatrix.cli.options import Device, Json
from jointmatrix.cli.workloads import Machine, Workload, optional, workloads

_SIZE_STEP, _MAX_SIZE = 64, 8192
_QUEUED = 10  # calls that are timed together on a GPU without PyTorch's events


class Op(StrEnum):
    matmul = "matmul"
    conv2d = "conv2d"
    nearest = "nearest"


class Measure(NamedTuple):
    work: str
    operations: int
    seconds: float
    peer: str
    peer_seconds: float | None = None
    ratio: float | None = None
    needs: str | None = None  # what must be installed for the peer


def bench(
    ops: Annotated[list[Op] | None, typer.Argument(help="By default, all.", show_default=False)] = None,
    device: Device = "auto",
    size: Annotated[
        int | None,
        typer.Option(
            min=_SIZE_STEP,
            max=_MAX_SIZE,
            help="The side of a product; the other ops grow with it. By default 4096, and 1024 on the CPU.",
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="The median of so many is shown.")] = 5,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, help="Chart it in an .svg or .png file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check our ops, and time them beside the libraries that are installed here."""
    if size and size % _SIZE_STEP:
        raise typer.BadParameter(f"--size must be a multiple of {_SIZE_STEP}, not {size}")
    with terminal.reporting_errors():
        with pictures.drawing(output) if output else nullcontext() as figure:
            device = terminal.choose_device(device)
            device += ":0" * (device != HOST and ":" not in device)
            size = size or (1024 if device == HOST else 4096)
            measures = [*_measure_all([*dict.fromkeys(ops or Op)], device, size, rounds)]
            name = "the CPU" if device == HOST else devices.gpu(device).name
            if as_json:
                terminal.show_json({"device": device, "results": [x._asdict() for x in measures]})
            else:
                _show(f"jointmatrix on {name}", measures)
            for needs in dict.fromkeys(x.needs for x in measures if x.needs):
                terminal.say(f"A peer is missing. Install {needs}")
            if figure:
                bars = [(x.work, x.peer, x.ratio) for x in measures if x.ratio]
                if not bars:
                    raise ValueError(f"{output} is not written: a chart needs a peer")
                pictures.draw_ratios(figure, f"jointmatrix on {name}", bars)
        if output:
            terminal.say(f"Wrote {output}.")


def _measure_all(ops: Sequence[Op], device: str, size: int, rounds: int) -> Iterator[Measure]:
    makers = [(op, make) for op in ops for make in workloads(op, device != HOST)]
    with terminal.progress_bars() as bars:
        task = bars.add_task("Starting", total=len(makers) * rounds)
        with _machine(device, ops) as (machine, timer):

            def counting(function: timing.Call) -> float:
                bars.advance(task, 0.5)
                return timer(function)

            for done, (op, make) in enumerate(makers, 1):
                bars.update(task, description=op.value)
                yield _measure(make(machine, size), counting, rounds)
                bars.update(task, completed=done * rounds)


@contextmanager
def _machine(device: str, ops: Sequence[Op]) -> Iterator[tuple[Machine, timing.Timer]]:
    torch: Any = optional("torch") if device != HOST or Op.conv2d in ops else None
    if device == HOST:
        yield Machine(device, torch), timing.rested_seconds
    elif torch and torch.cuda.is_available() and bool(torch.version.hip) == device.startswith("hip"):
        with torch.cuda.device(device_index(device)):
            yield Machine(device, torch), timing.device_seconds
    else:
        yield Machine(device, None), partial(_queued_seconds, device)


def _queued_seconds(device: str, function: timing.Call) -> float:
    def run() -> None:
        for _ in range(_QUEUED):
            function()
        devices.gpu(device).finish(0)

    return timing.wall_seconds(run) / _QUEUED


def _measure(work: Workload, timer: timing.Timer, rounds: int) -> Measure:
    work.check()
    if isinstance(work.peer, str):
        seconds = statistics.median(timer(work.ours) for _ in range(rounds))
        return Measure(work.name, work.operations, seconds, work.peer_name, needs=work.peer)
    seconds, peer_seconds, ratio = timing.compare(work.ours, work.peer, timer, rounds)
    return Measure(work.name, work.operations, seconds, work.peer_name, peer_seconds, ratio)


def _show(title: str, measures: Sequence[Measure]) -> None:
    """Two bars for each: ours and the peer's speed, with the faster at full length."""
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(width=min(32, max(8, terminal.width() - 68)))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(style="bold", justify="right", no_wrap=True)
    for x in measures:
        times = {"jointmatrix": x.seconds, x.peer: x.peer_seconds}
        best = min(filter(None, times.values()))
        table.add_row(x.work, style="bold")
        for (who, seconds), colour, ratio in zip(times.items(), ("blue", "bright_black"), (x.ratio, None)):
            if seconds:
                speed = x.operations / seconds
                rate = f"{speed / 1e12:,.1f} TOP/s" if speed >= 1e13 else f"{speed / 1e9:,.1f} GOP/s"
                bar = Bar(1, 0, best / seconds, color=colour)
                table.add_row(f"  {who}", bar, rate, f"{pictures.ratio_text(ratio)}×" if ratio else "")
    terminal.show(f"{title}. Each result was checked.\n")
    terminal.show(table)
