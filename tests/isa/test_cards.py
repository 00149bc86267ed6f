"""A card's name stands for its target."""

from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import jointmatrix as jm
from jointmatrix.cli.main import app
from jointmatrix.isa.targets import CARDS, TARGETS, as_target


@pytest.mark.parametrize(
    ("card", "target"),
    [
        ("T4", "sm_75"),
        ("a100", "sm_80"),
        ("rtx3090", "sm_86"),
        ("L4", "sm_89"),
        ("H200", "sm_90"),
        ("B200", "sm_100"),
        ("RTX-5090", "sm_120"),
        ("Mi250x", "gfx90a"),
        ("MI300X", "gfx942"),
        ("AMD Instinct MI355X", "gfx950"),
        ("Radeon RX 7900 XTX", "gfx1100"),
        ("AMD Radeon AI PRO R9700", "gfx1201"),
        ("NVIDIA GeForce RTX 4090", "sm_89"),
    ],
)
def test_a_card_has_its_targets_instructions(card, target):
    assert as_target(card) is TARGETS[target]
    assert jm.instructions(card) == jm.instructions(target)


def test_emulate_and_compile_take_a_card():
    a, b = np.full(16, 3 * 2.0**-13, np.float16), np.full(16, 2.0**-13, np.float16)
    a[0] = b[0] = 1
    for card, last_bits in ("A100", 0), ("h100", 3), ("MI250X", 6):
        with jm.emulate(card):
            assert jm.matmul(a, b, out_dtype=jm.float32) == 1 + last_bits * 2.0**-23

    @jm.kernel
    def clear(x):
        x[0] = 0

    assert ".target sm_89" in clear.compile(a, target="L4").asm


def test_the_command_takes_a_card():
    by_card, by_target = (CliRunner().invoke(app, ["instructions", "--target", n]) for n in ("h100", "sm_90"))
    assert by_card.exit_code == 0 and by_card.output == by_target.output


@pytest.mark.parametrize("name", ["V100", "", 90, None])
def test_an_unknown_name_lists_the_targets_and_cards(name):
    with pytest.raises(ValueError, match=r"sm_90.*H100"):
        jm.emulate(name)


def test_the_docs_list_every_card():
    page = (Path(__file__).parents[2] / "docs/reference/devices.md").read_text()
    for target, cards in CARDS.items():
        assert f"| `{target}` | {', '.join(cards)} |" in page
