import re
import runpy
from pathlib import Path


def test_three_chips_give_three_results(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "three_chips.py"), run_name="__main__")
    results = dict(re.findall(r"^(\w+) +(0x\w+)", capsys.readouterr().out, re.MULTILINE))
    assert results == {"sm_80": "0x3f800000", "sm_90": "0x3f800003", "gfx90a": "0x3f800006"}
