"""Matrices share and overwrite scratch memory, and are read late. No program may be able to tell."""

import random

import numpy as np
import pytest
from support import assert_same, random_bits, run_cell

import jointmatrix as jm
from jointmatrix.backends import cpu

NAMES = "pqrs"


def expression(choose):
    x, y, z = (choose.choice(NAMES) for _ in range(3))
    load = f"jm.load(data, ({choose.randint(-2, 5)}, {choose.randint(-2, 5)}), (16, 16))"
    return choose.choice([
        x,
        f"{x}.T",
        f"{x} + {y}",
        f"({x} * 3 + n) ^ ({y}.T + 1)",
        load,
        f"{load} * 5 + {x}",
        f"{x} - (jm.reduce({y}, 'sum', {choose.randint(0, 1)}) + 1)",
        f"jm.apply(lambda x, i, j: x + data[i, j + n] + data[j, i], {x}, coords=True)",
        f"jm.mad(jm.convert({x}, use='a'), jm.convert({y}, use='b'), {z})",
        f"jm.mad(jm.convert({load}, use='a'), jm.convert({y}.T, use='b'), {x})",
    ])  # fmt: skip


def statements(choose, count, depth):
    for _ in range(count):
        x, y, z = choose.sample(NAMES, 3)
        kind = choose.random()
        if depth and kind < 0.3:
            heads = choose.choice([["for _ in range(n):"], ["if n % 2:"], ["if n > 1:", "else:"]])
            for head in heads:
                yield head
                yield from ("    " + line for line in statements(choose, choose.randint(1, 4), depth - 1))
        elif kind < 0.45:
            yield f"{x}, {y}, {z} = {y}, {choose.choice([x, z])}, {choose.choice([x, z])}"
        elif kind < 0.55:
            corner = choose.choice([(1, 2), (0, 0), (-1, 2), (3, 9)])
            yield from ("jm.barrier()", f"jm.store(data, {corner}, {expression(choose)})", "jm.barrier()")
        else:
            yield f"{x} = {expression(choose)}"


@pytest.mark.thorough(but="[0-4]")
@pytest.mark.parametrize("seed", range(10))
def test_random_programs_match_the_checker(seed, rng):
    choose = random.Random(seed)
    lines = [
        *(f"{name} = jm.load(data, ({i}, 0), (16, 16))" for i, name in enumerate(NAMES)),
        *statements(choose, 12, depth=3),
        *(f"jm.store(out[{i}], (0, 0), {name})" for i, name in enumerate(NAMES[: choose.randint(2, 4)])),
    ]
    source = "@jm.kernel\ndef program(data, out, n):\n" + "\n".join("    " + line for line in lines)
    program = run_cell(source)["program"]
    for n in range(4):
        data = random_bits(rng, (24, 24), np.int32)
        actual, expected = np.zeros((2, 4, 16, 16), np.int32)
        program[1](changed := data.copy(), actual, n)
        with jm.emulate("cpu", check=True):
            program[1](data, expected, n)
        for pair in (actual, expected), (changed, data):
            assert_same(*pair, f"n = {n} in\n{source}\n")


def test_a_long_chain_reuses_its_scratch_memory(monkeypatch):
    @jm.kernel
    def chain(x, steps: jm.Const):
        m = jm.load(x, (0, 0), (256, 256))
        for step in (1,) * steps:
            m = (m + step).T
        jm.store(x, (0, 0), m)

    sizes, build = [], cpu.entry.build
    monkeypatch.setattr(cpu.entry, "build", lambda *args: sizes.append(build(*args)) or sizes[-1])
    x = np.zeros((256, 256), np.float32)
    chain[1](x, 20)
    assert_same(x, 20)
    assert sizes[0].scratch_bytes < 3 * x.nbytes
