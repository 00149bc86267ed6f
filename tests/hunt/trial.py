"""Runs a random kernel on one back end, and compares every array that it writes with the reading's."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import support
from floats import spread, sprinkled
from harness import backend as amd

import jointmatrix as jm
from hunt import reading
from hunt.generator import Kernel, Operand, Pin
from hunt.reading import T
from jointmatrix.backends.cpu import unmodelled


class Emulator(support.Cpu):
    def __init__(self, target, check):
        self.target, self.check = target, check

    @contextmanager
    def holding(self, *args):
        """Where a chip has no model, the emulator is let through with the checker's plain arithmetic."""
        with jm.emulate(self.target, check=self.check), mock.patch.object(unmodelled, "refuse"):
            yield args


class Assembler(Emulator):
    """For a chip that is not at hand: ptxas must accept the code, and the checker gives the results."""

    def run(self, kernel, grid, *args):
        report = support.ptxas(kernel.compile(*args, target=self.target).asm)
        assert "C75" not in report, report  # it would run each wgmma alone
        super().run(kernel, grid, *args)


class Card(amd.Amd):
    """An NVIDIA GPU, without the time that PyTorch takes to start."""

    device = "cuda:0"


def find_backend(name, strayed):
    """A back end and its target. The checker would report a kernel that strays, so that is only emulated."""
    kind, _, target = name.partition(":")
    if kind in ("check", "emulate"):
        return Emulator(target, kind == "check" and not strayed), target
    if kind == "ptxas":
        return Assembler(target, not strayed), target
    if kind == "gpu":
        return Card(name), support.card_target()
    return amd.Amd(name) if name.startswith("gfx") else support.Cpu(), name


def random_values(rng, shape, dtype, small):
    if dtype.kind == "f":
        if small:
            return support.whole_numbers(rng, shape, dtype, 2)
        if rng.random() < 0.15:
            return support.random_bits(rng, shape, dtype)
        specials = [0.0, -0.0, 1.0, 2.5, -0.5, *[np.inf, -np.inf, np.nan] * (rng.random() < 0.3)]
        return sprinkled(rng, spread(rng, shape, dtype, -3, rng.choice([2, 8, 14])), specials, 0.05)
    low, high = dtype.limits
    near = rng.integers(max(low, -2 if small else -9), min(high, 2 if small else 9) + 1, shape)
    if small or dtype.bits < 8 or dtype is T.bool:
        return near.astype(dtype.numpy)
    ends = np.array([0, low, high], dtype.numpy)[(near < 0) + 2 * (near > 4)]
    kinds = [near.astype(dtype.numpy), support.random_bits(rng, shape, dtype), ends]
    return np.choose(rng.choice(3, shape, p=rng.dirichlet([1, 1, 0.3])), kinds)


def make_array(rng, operand, rough):
    """An argument's values, and the argument."""
    dtype, role, own = operand.dtype, operand.role, getattr(jm, operand.dtype.name, None)
    small = role == "small" or (role == "sparse" and dtype.kind == "f" and not rough)
    values = random_values(rng, operand.shape, dtype, small)
    layout = rng.choice([*support.LAYOUTS, "row-major", "column-major", "row-major"])
    if role == "sparse":
        keep = support.random_pattern(rng, operand.shape, own)
        values = np.where(keep, values, np.zeros_like(values))
        return values, jm.compress(values, own, keep)
    if dtype.bits < 8:
        return values, support.packed(values, own, rng.choice([-1, -2]), layout)
    if rng.random() < 0.1:
        return values, support.arranged(values[..., ::-1], layout)[..., ::-1]
    return values, support.arranged(values, layout)


def instruction(pin, target):
    rows = [
        row
        for row in jm.instructions(target)
        if [x.name for x in (row.a, row.b, row.c, row.d)] == [x.name for x in pin.types]
        and (row.op == "xor", row.sparse, row.saturate) == (pin.xor, pin.sparse, False)
        and not row.name.startswith("wgmma")
    ]
    return rows[pin.number % len(rows)] if rows else None


def unpacked(x):
    if not isinstance(x, jm.Packed):
        return x
    bits = np.unpackbits(np.moveaxis(x.data, x.axis, -1), -1, bitorder="little")
    bits = bits.reshape(*bits.shape[:-1], bits.shape[-1] // x.dtype.bits, x.dtype.bits)[
        ..., : x.shape[x.axis], :
    ]
    weights = [1, 2, 4, -8 if x.dtype is jm.int4 else 8][: x.dtype.bits]
    return np.moveaxis(bits @ weights, -1, x.axis)


class Trial:
    def __init__(self, seed):
        self.seed, self.kernel = seed, (kernel := Kernel(seed))
        self.reading = run = reading.Run()
        self.outputs = [name for name in kernel.arguments if name[0] == "y"]
        given = dict(kernel.arguments)
        with np.errstate(all="ignore"):
            given.update({x: run.array(v, given[x].dtype) for x, (v, _) in self.arrays().items()})
        run.launch(kernel.source, kernel.grid, kernel.subgroups, given.values())
        self.exact, self.expected = run.exact, {name: given[name].data for name in self.outputs}
        self.compiled = jm.kernel(subgroups=kernel.subgroups)(support.run_cell(kernel.source)["kernel"])

    def arrays(self):
        rng, arguments = np.random.default_rng(self.seed), self.kernel.arguments.items()
        return {
            name: make_array(rng, x, self.kernel.rough) for name, x in arguments if isinstance(x, Operand)
        }

    def results(self, backend, target):
        given = {
            k: instruction(x, target) if isinstance(x, Pin) else x for k, x in self.kernel.arguments.items()
        }
        given.update({name: array for name, (_, array) in self.arrays().items()})
        backend.run(self.compiled, self.kernel.grid, *given.values())
        for name in self.outputs:
            memory = given[name].data if isinstance(given[name], jm.Packed) else given[name]
            support.assert_margin_intact(memory.view(f"u{memory.itemsize}"), name)
        return {name: unpacked(given[name]) for name in self.outputs}

    def check(self, name):
        """Where a product's bits depend on the chip, a second implementation of that chip decides."""
        backend, target = find_backend(name, self.reading.strayed)
        expected = self.expected
        if not self.exact:
            second = "emulate" if name.startswith(("check", "ptxas")) else "check"
            expected = self.results(*find_backend(f"{second}:{target}", self.reading.strayed))
        for output, values in self.results(backend, target).items():
            support.assert_same(values, expected[output], output)
