"""Proves the Verilog of small cores equivalent to Amaranth's netlist, where a test is too slow.

python benchmarks/equivalence.py [CASE...]
"""

import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.equivalence import build_with_library, check_equivalence, is_proved
from support.small_designs import create_saturating_mlp

CASES = {
    "ram": {"fault_masks": "ram"},
    "streaming": {"streaming": True, "pipeline": "on-chip"},
}


def prove_case(name: str) -> bool:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, start = Path(temporary_directory) / "design", sum(os.times()[:4])
        library = build_with_library(create_saturating_mlp(5, 3, 2), directory, **CASES[name])
        verdict = check_equivalence(library, library.verilog(), directory / "mem")
    outcome = "equivalent" if is_proved(verdict) else f"not proved:\n{verdict}"
    print(f"{name:<10} {sum(os.times()[:4]) - start:5.0f} CPU s  {outcome}", flush=True)
    return is_proved(verdict)


if __name__ == "__main__":
    outcomes = [prove_case(name) for name in sys.argv[1:] or CASES]
    sys.exit(not all(outcomes))
