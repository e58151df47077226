"""The product as it is installed."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest

import hwgen
from hwgen.cli.main import COMMANDS

ROOT = Path(__file__).resolve().parents[2]
PACKAGE_DIRECTORIES = {
    "hwgen": "hwgen",
    "boards": "hwgen_boards",
    "host/hwgen_common": "hwgen_common",
    "host/hwgen_host": "hwgen_host",
    "rtl_templates": "hwgen_rtl_templates",
    "sim/hwgen_sim": "hwgen_sim",
}


def run_python(code, **options):
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, **options
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_help_imports_nothing_heavy():
    code = f"""
import sys
from hwgen.cli.main import main
for command in [[], *([name] for name in {COMMANDS})]:
    main([*command, "--help"], standalone_mode=False)
print("loaded", [name for name in ("torch", "numpy", "amaranth") if name in sys.modules])
"""
    assert run_python(code).endswith("loaded []\n")


@pytest.mark.parametrize("name", hwgen.__all__)
def test_every_public_name_loads_and_is_documented(name):
    assert getattr(hwgen, name).__doc__


def test_no_two_classes_share_a_name():
    files = (file for directory in PACKAGE_DIRECTORIES for file in (ROOT / directory).rglob("*.py"))
    statements = (statement for file in files for statement in ast.parse(file.read_text()).body)
    counts = Counter(node.name for node in statements if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_wheel_holds_every_file_and_runs_the_main_job(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignored = shutil.ignore_patterns("__pycache__")
    for directory in PACKAGE_DIRECTORIES:
        shutil.copytree(ROOT / directory, source / directory, ignore=ignored)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    expected = {
        f"{package}/{file.relative_to(source / directory)}"
        for directory, package in PACKAGE_DIRECTORIES.items()
        for file in (source / directory).rglob("*")
        if file.is_file()
    }
    run_python("from setuptools import build_meta; build_meta.build_wheel('.')", cwd=source)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        assert expected - set(wheel.namelist()) == set()
        wheel.extractall(site)
    code = """
import hwgen
hwgen.train("m", model="mlp:784-16-10", faults="saf:0.3", epochs=1, samples=500)
hwgen.build("m", "design")
print(hwgen.__file__, hwgen.verify("design", samples=50).mismatches)
"""
    output = run_python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert output == f"{site / 'hwgen' / '__init__.py'} 0\n"
