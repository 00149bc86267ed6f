"""Runs a grid, one cluster after another, and schedules the sub-groups of each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from jointmatrix import ir
from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.checker import arrays, collectives, hopper, matrices  # noqa: F401 (they register)
from jointmatrix.backends.checker.groups import Cluster, SubGroup, Wait, WorkGroup
from jointmatrix.backends.checker.interpreter import Stopped, run
from jointmatrix.backends.checker.memory import Storage, View
from jointmatrix.backends.checker.races import UnwrittenRead, watch
from jointmatrix.backends.checker.scalars import cast
from jointmatrix.backends.interface import Executable, Grid, Launch
from jointmatrix.dtypes import DType
from jointmatrix.errors import KernelFault, Location

# How long the other sub-groups may run on after a read of unwritten memory, in search of its write.
_ROUNDS_OF_GRACE = 100
PROCESSORS = 4  # the size of a persistent grid


def load(program: ir.Program) -> Executable:
    return _Interpreted(program)


@dataclass(frozen=True)
class _Interpreted:
    program: ir.Program

    def resident(self) -> int:
        return PROCESSORS

    def bind(self, grid: Grid, geometries: Sequence[Geometry]) -> Launch:
        if grid[0] % (size := self.program.options.cluster):
            raise ValueError(
                f"the grid's first axis must be a multiple of the cluster, {size}, not {grid[0]}"
            )
        return partial(self._launch, grid, tuple(geometries))

    @np.errstate(all="ignore")
    def _launch(self, grid: Grid, geometries: Sequence[Geometry], values: Sequence[Any], stream: int) -> None:
        program, size = self.program, self.program.options.cluster
        arguments = _arguments(program, geometries, values)
        storages = {i: x.storage for i, x in enumerate(arguments) if isinstance(x, View)}
        shadows = watch(storages.values(), {storages[i] for i in program.written})
        positions = product(range(grid[2]), range(grid[1]), range(0, grid[0], size))
        for number, (z, y, x) in enumerate(positions):
            cluster = Cluster(program, grid, number, dict(shadows))
            cluster.groups = [WorkGroup(cluster, (x + rank, y, z)) for rank in range(size)]
            if not _schedule(cluster, arguments):
                return
            cluster.finish()


def _arguments(program: ir.Program, geometries: Sequence[Geometry], values: Sequence[Any]) -> list[Any]:
    remaining = iter(geometries)
    return [
        View.of(Storage.at(name, value, next(remaining)), range(param.type.ndim))
        if isinstance(param.type, ir.Global)
        else _scalar(value, param.type.dtype)
        for param, name, value in zip(program.body.params, program.names, values, strict=True)
    ]


def _scalar(number: Any, dtype: DType) -> Any:
    return cast(np.float64(number) if dtype.is_float else np.uint64(int(number) % 2**64), dtype)


def _schedule(cluster: Cluster, arguments: Sequence[Any]) -> bool:
    """Runs each sub-group in turn until it has to wait. Returns whether none failed an assertion."""
    running = {sub: run(sub, cluster.program.body, *arguments) for sub in cluster.subgroups}
    waits: dict[SubGroup, Wait] = {}
    unwritten, grace, moved = None, _ROUNDS_OF_GRACE, True
    stopped = False
    while moved and grace:
        moved = False
        for sub, steps in list(running.items()):
            if sub in waits and not waits[sub].is_over():
                continue
            moved = True
            try:
                waits[sub] = next(steps)
            except StopIteration:
                del running[sub]
            except Stopped:
                if not cluster.program.options.work_group:
                    return False
                stopped = True  # the sub-group that writes the log may be yet to come
                del running[sub]
            except UnwrittenRead as fault:
                # If another sub-group is about to write there, the race is the better report.
                unwritten = unwritten or fault
                del running[sub]
        grace -= unwritten is not None
    if stopped:
        return False
    if unwritten:
        raise KernelFault(unwritten.args[0], unwritten.location)
    if running:
        raise _deadlock({sub: waits[sub] for sub in running})
    return True


def _deadlock(waits: dict[SubGroup, Wait]) -> KernelFault:
    places: dict[tuple[str, Location], list[SubGroup]] = {}
    for sub, wait in waits.items():
        places.setdefault((wait.reason, wait.location), []).append(sub)
    lines: list[Any] = ["deadlock: every sub-group has ended or is waiting."]
    for (reason, location), (first, *others) in places.items():
        lines += [f"Waiting {reason}: {first.name}" + f" and {len(others)} more" * bool(others), location]
    return KernelFault("\n".join(map(str, lines[:-1])), lines[-1])
