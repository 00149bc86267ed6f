"""Runs a random work-group kernel, and notes which of the compiler's paths it took."""

import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import support

import jointmatrix as jm
from hunt import reading
from hunt.generator import Pin
from hunt.trial import Trial, instruction, random_values, unpacked
from hunt.work_groups import Alias, Array, WorkGroupKernel
from jointmatrix.backends import pipelines
from jointmatrix.backends.checker.launch import PROCESSORS

PATHS = {
    "TMA": lambda op: op.name == "tma_load",
    "multicast": lambda op: op.name == "tma_load" and op.attrs["multicast"],
    "wgmma": lambda op: op.name == "wgmma",
    "rotated": lambda op: op.name == "not_before",
    "TMA-store": lambda op: op.name == "tma_store",
    "copied-ahead": lambda op: op.name == "copy" and op.attrs["ahead"],
    "gathered-ahead": lambda op: op.name == "copy_rows",
    "exchange": lambda op: op.name == "shared" and "padded" in op.attrs,
    "chunked": lambda op: op.name == "store" and op.attrs.get("checked"),
}


def make_array(rng, array, rough):
    """An argument's values, and the argument."""
    dtype, role, own = array.dtype, array.role, getattr(jm, array.dtype.name, None)
    values = random_values(rng, array.shape, dtype, role == "small" or (role == "sparse" and not rough))
    if role == "sparse":
        keep = support.random_pattern(rng, array.shape, own)
        values = np.where(keep, values, np.zeros_like(values))
        return values, jm.compress(values, own, keep)
    transposed = array.layout == "transposed"
    layout = array.layout if array.layout in support.LAYOUTS else "row-major"
    if array.layout == "reversed" and dtype.bits >= 8:
        return values, support.arranged(values[..., ::-1, :], layout)[..., ::-1, :]
    if dtype.bits < 8:
        return values, support.packed(values, own, -1 - transposed, layout)
    return values, support.arranged(values.mT, layout).mT if transposed else support.arranged(values, layout)


@contextmanager
def small_device():
    """A few tiles then fill the device: they are taken in waves, and neighbours share their loads."""
    with ExitStack() as stack:
        for name, value in {
            "runtime.kernel._USUAL_PROCESSORS": PROCESSORS,
            "runtime.device.Device.processors": lambda _: PROCESSORS,
            "backends.nvidia.launch.Function.resident": lambda _: PROCESSORS,
        }.items():
            stack.enter_context(mock.patch(f"jointmatrix.{name}", value))
        yield


class WorkGroupTrial(Trial):
    def __init__(self, seed):
        self.seed, self.kernel = seed, (kernel := WorkGroupKernel(seed))
        self.reading = run = reading.Run()
        self.outputs = [name for name in kernel.arguments if name[0] == "y"]
        given = dict(kernel.arguments)
        with np.errstate(all="ignore"):
            given.update({x: run.array(v, given[x].dtype) for x, (v, _) in self.arrays().items()})
        for name, x in self.aliases():
            given[name] = reading.Array(x.view(given[x.of].data), given[x.of].dtype, run)
        run.launch(kernel.source, kernel.grid or (1, 1, 1), 1, given.values())
        self.exact, self.expected = run.exact, {name: given[name].data for name in self.outputs}
        function = support.run_cell(kernel.source)["kernel"]
        self.compiled = jm.kernel(scope="work_group", stages=kernel.stages)(function)

    def arrays(self):
        rng, arguments = np.random.default_rng(self.seed), self.kernel.arguments.items()
        return {name: make_array(rng, x, self.kernel.rough) for name, x in arguments if isinstance(x, Array)}

    def aliases(self):
        return [(name, x) for name, x in self.kernel.arguments.items() if isinstance(x, Alias)]

    def arguments(self, target):
        given = {
            k: instruction(x, target) if isinstance(x, Pin) else x for k, x in self.kernel.arguments.items()
        }
        given.update({name: array for name, (_, array) in self.arrays().items()})
        return given | {name: x.view(given[x.of]) for name, x in self.aliases()}

    def results(self, backend, target):
        given = self.arguments(target)
        backend.run(self.compiled, self.kernel.grid or jm.persistent, *given.values())
        for name in self.outputs:
            memory = given[name].data if isinstance(given[name], jm.Packed) else given[name]
            support.assert_margin_intact(memory.view(f"u{memory.itemsize}"), name)
        return {name: unpacked(given[name]) for name in self.outputs}

    def check(self, name):
        def schedule(*arguments, real=pipelines.schedule):
            program = real(*arguments)
            self.paths = [path for path, takes in PATHS.items() if any(map(takes, program.body.walk()))]
            return program

        self.paths = []
        with small_device(), mock.patch.object(pipelines, "schedule", schedule), warnings.catch_warnings():
            warnings.simplefilter("ignore", jm.PerformanceWarning)
            try:
                super().check(name)
            except jm.CompileError as error:
                if not any(text in str(error) for text in ("bytes of shared memory", "bytes in each lane")):
                    raise
                self.paths = ["too-large"]
