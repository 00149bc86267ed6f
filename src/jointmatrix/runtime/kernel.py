"""`@jm.kernel`."""

from __future__ import annotations

import enum
import functools
import inspect
import linecache
import math
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Final, NamedTuple, overload

from jointmatrix import ir
from jointmatrix.arrays.interception import outside_graphs
from jointmatrix.arrays.view import Geometry
from jointmatrix.backends.interface import ClusterRefused, Compiled, Grid, Launch
from jointmatrix.frontend import entry
from jointmatrix.frontend.capture import Capture, Key
from jointmatrix.isa.targets import CPU, Target, as_target
from jointmatrix.language import Const
from jointmatrix.passes import checks
from jointmatrix.passes.facts import Call, Facts, Probe
from jointmatrix.runtime import log
from jointmatrix.runtime.device import Device, Loaded, compiled, device_of
from jointmatrix.runtime.streams import submit
from jointmatrix.runtime.variants import note_compilation
from jointmatrix.runtime.writes import Write, note_writes, writes_of

MAX_SUBGROUPS = 32
MAX_GROUPS = 2**63 - 1
_KEPT_VARIANTS = 1024
_USUAL_PROCESSORS = 132  # `compile` has no device, and takes the grid to be persistent on one of this size


class Persistent(enum.Enum):
    """The grid of as many work-groups as the device runs at once."""

    persistent = "persistent"

    def __repr__(self) -> str:
        return "jm.persistent"


persistent: Final = Persistent.persistent


class _Traced(NamedTuple):
    program: ir.Program
    writes: Sequence[Write]
    probe: Probe | None  # where the passes want to know more of the arguments than their types


@functools.lru_cache(maxsize=_KEPT_VARIANTS)
def _program(keys: tuple[Key, ...], target: Target, options: ir.Options) -> _Traced:
    function, arguments, names = keys
    program = entry.build(function, dict(arguments), names, target, options)
    checks.complete(program)
    note_compilation(function, arguments)
    is_pipelined = any(op.name == "barrier" and op.attrs["pending"] for op in program.body.walk())
    wants_facts = options.work_group or (is_pipelined and not options.unchecked)
    probe = Probe(program) if wants_facts and target is not CPU and not options.for_host else None
    return _Traced(program, writes_of(program), probe)


@functools.lru_cache(maxsize=_KEPT_VARIANTS)
def _executable(program: ir.Program, device: Device, facts: Facts | None) -> Loaded:
    return device.load(program, facts)


@functools.lru_cache(maxsize=_KEPT_VARIANTS)
def _bound(
    program: ir.Program,
    device: Device,
    grid: Grid | Persistent,
    geometries: tuple[Geometry, ...],
    probe: Probe | None,
    call: Call | None,
) -> Launch:
    facts = None
    if probe and call:
        facts = probe.facts(
            call,
            geometries,
            device.processors() if grid is persistent else math.prod(grid),
            grid is persistent,
        )
    executable, tile_cluster = _executable(program, device, facts)
    if probe and tile_cluster:
        grid = probe.tile_grid(geometries, tile_cluster)
    launch = executable.bind((executable.resident(), 1, 1) if grid is persistent else grid, geometries)
    return log.logged(launch, program, device.name) if program.messages else launch


def _with_log(program: ir.Program, capture: Capture) -> tuple[list[Any], tuple[Geometry, ...]]:
    """The values and geometries of all parameters. A log has no address until the launch."""
    geometries = tuple([x.geometry for x in capture.views])
    if program.messages:
        return [*capture.values, 0], (*geometries, log.geometry(program))
    return capture.values, geometries


class Kernel:
    """A function in the kernel language. `kernel[grid](*args)` runs it on a grid of work-groups."""

    def __init__(self, function: Callable[..., Any], options: ir.Options) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@jm.kernel takes a plain Python function, not {type(function).__name__}")
        functools.update_wrapper(self, function)
        self._function, self._options = function, options
        self._signature = inspect.signature(function, follow_wrapped=False)
        parameters = self._signature.parameters.values()
        self._varies = {x.name: not _is_const(x.annotation) for x in parameters}
        self._positional = all(x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters)
        linecache.getlines(function.__code__.co_filename, function.__globals__)  # before the file can change

    def __getitem__(self, grid: int | Sequence[int] | Persistent) -> Callable[..., None]:
        return functools.partial(self._launch, grid if grid is persistent else _as_grid(grid))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        name = self._function.__name__
        raise TypeError(f"a kernel is launched with a grid: {name}[groups](...), not {name}(...)")

    def compile(self, /, *args: Any, target: str, **kwargs: Any) -> Compiled:
        """The code for these arguments on `target`. It needs no GPU, and runs nothing."""
        capture = Capture()
        keys = self._freeze(capture, args, kwargs)
        program, _, probe = _program(keys, as_target(target), self._options)
        values, geometries = _with_log(program, capture)
        call = probe.call(values, geometries) if probe else None
        facts = probe.facts(call, geometries, _USUAL_PROCESSORS, True) if probe and call else None
        return compiled(program, facts)

    def _freeze(self, capture: Capture, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        varies = self._varies
        if kwargs or len(args) != len(varies) or not self._positional:
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self._function.__name__}({', '.join(varies)}): {error}") from None
            bound.apply_defaults()
            args = [*bound.arguments.values()]
        keys = tuple([(name, capture.freeze(x, name, vary)) for (name, vary), x in zip(varies.items(), args)])
        for name, key in keys:
            if key[0] == "unusable":
                raise TypeError(f"the argument {name} {key[1]}")
        return capture.freeze(self._function, "", vary=False), keys, tuple(capture.names)

    @outside_graphs
    def _launch(self, grid: Grid | Persistent, /, *args: Any, **kwargs: Any) -> None:
        capture = Capture()
        launch, writes = self._prepare(capture, grid, args, kwargs)
        if not launch:
            return
        note_writes(writes, capture.views)
        try:
            submit(launch, capture.values, capture.views)
        except ClusterRefused:  # the stream has no room for those that the passes chose
            device = device_of(capture.views).without_clusters()
            launch, _ = self._prepare(Capture(), grid, args, kwargs, device)
            assert launch
            submit(launch, capture.values, capture.views)

    def _record(
        self, grid: int | Sequence[int] | Persistent, args: Sequence[Any], device: Device
    ) -> tuple[Launch | None, Capture]:
        """For a plan: the launch, and the values that it takes."""
        capture = Capture()
        launch, _ = self._prepare(capture, grid if grid is persistent else _as_grid(grid), args, {}, device)
        return launch, capture

    def _prepare(
        self,
        capture: Capture,
        grid: Grid | Persistent,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        device: Device | None = None,
    ) -> tuple[Launch | None, Sequence[Write]]:
        """The launch that takes `capture.values`, or others of the same geometry. None for an empty grid."""
        keys = self._freeze(capture, args, kwargs)
        device = device or device_of(capture.views)
        program, writes, probe = _program(keys, device.target, self._options)
        for index, name in writes:
            if not capture.views[index].writable:
                raise ValueError(f"{program.name} writes to {name}, which is read-only; pass a copy")
        for demand in program.demands:
            if (number := capture.values[demand.param]) % demand.size:
                need = f"{program.names[demand.param]} must be a multiple of {demand.size}"
                raise ValueError(f"{demand.rule}, so {need}, but is {number}\n{demand.location}")
        values, geometries = _with_log(program, capture)
        if grid is not persistent and 0 in grid:
            return None, writes
        call = probe and probe.call(values, geometries)
        return _bound(program, device, grid, geometries, probe, call), writes


def _is_const(annotation: object) -> bool:
    return annotation.rpartition(".")[2] == "Const" if isinstance(annotation, str) else annotation is Const


def _as_grid(grid: Any) -> Grid:
    try:
        sizes = [*map(operator.index, grid if isinstance(grid, tuple | list) else [grid])]
    except TypeError:
        raise TypeError(f"a grid is one to three integers, or jm.persistent, not {grid!r}") from None
    x, y, z = [*sizes, 1, 1, 1][:3]
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0 or x * y * z > MAX_GROUPS:
        raise ValueError(
            f"a grid is one to three sizes, none negative, of under 2**63 groups in all, not {grid!r}"
        )
    return x, y, z


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(
    *, subgroups: int = 1, scope: str = "sub_group", stages: int | None = None
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    subgroups: int = 1,
    scope: str = "sub_group",
    stages: int | None = None,
) -> Any:
    """Makes a function a kernel. Its body runs once for each of a work-group's `subgroups` sub-groups.

    With `scope="work_group"` it runs once for each work-group, and the compiler chooses the sub-groups, the
    shared memory and the waits. `stages` then hints how many turns of a loop to keep in shared memory.
    """
    if not isinstance(subgroups, int) or not 1 <= subgroups <= MAX_SUBGROUPS:
        raise ValueError(f"subgroups must be an integer from 1 to {MAX_SUBGROUPS}, not {subgroups!r}")
    if scope not in ("sub_group", "work_group"):
        raise ValueError(f"scope must be 'sub_group' or 'work_group', not {scope!r}")
    if stages is not None and (type(stages) is not int or stages < 1):
        raise ValueError(f"stages must be a positive integer or None, not {stages!r}")
    if scope == "work_group" and subgroups != 1:
        raise ValueError("with scope='work_group' the compiler chooses the sub-groups; leave out subgroups")
    if scope == "sub_group" and stages is not None:
        raise ValueError("stages is for scope='work_group'; a sub-group kernel stages its own tiles")
    options = ir.Options(subgroups, work_group=scope == "work_group", stages=stages)
    decorate = functools.partial(Kernel, options=options)
    return decorate if function is None else decorate(function)
