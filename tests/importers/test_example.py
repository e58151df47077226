"""The example that takes a SpikingJelly network from training to verified RTL."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "spikingjelly_to_rtl.py"


def test_example_keeps_its_accuracy_and_matches_in_rtl(tmp_path, monkeypatch, capsys):
    arguments = ["--data", "sample:samples=400", "--epochs", "4", "-o", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *arguments])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    source, imported = map(float, re.search(r"([\d.]+)% float, ([\d.]+)% integer", output).groups())
    assert source > 50 and abs(imported - source) <= 1
    assert "RTL: 0 mismatches in 20 samples" in output
