"""A kernel whose constants keep changing."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from support import run_cell

import jointmatrix as jm


@pytest.mark.parametrize(
    ("read", "change", "name"),
    [
        ("rate", "rate = i / 7", "rate"),
        ("scaled(1)", "rate = i / 7", "rate"),
        ("options.rates[1]", "options.rates[1] = i", r"options.rates\[1\]"),
        ("step", "given = i", "step"),
    ],
)
def test_one_warning_names_the_constant_that_keeps_changing(read, change, name):
    cell = run_cell(
        f"""
        steady, rate, given = 2, 1.0, 0
        scaled = lambda x: x * rate

        @jm.kernel
        def decay(out, step: jm.Const):
            out[0] = {read} * steady

        def train(out, steps):
            global rate, given
            for i in steps:
                {change}
                decay[1](out, given)
        """
    )
    cell["options"], out = SimpleNamespace(rates=[0, 0]), np.zeros(1)
    with jm.emulate("sm_90", check=True):
        with warnings.catch_warnings(action="error"):
            cell["train"](out, [*range(63)] * 2)
        with pytest.warns(jm.PerformanceWarning, match=f"decay .* values of {name};") as caught:
            cell["train"](out, range(63, 200))
    assert len(caught) == 1
    assert out[0] == 2 * (199 / 7 if name == "rate" else 199)
