import functools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

import hwgen
from support.networks import create_spiking_mlp, wrap_as_model

# A board file's text, and the options of the build.
DESIGNS = {
    "alveo": ('extends = "alveo-u200"', {}),
    "nitefury": ('extends = "nitefury"\nclock_mhz = 90', {"fault_masks": "ram"}),
    "f2": ('extends = "aws-f2"', {"prefix": "snn"}),
    "slow-f2": ('extends = "aws-f2"\nclock_mhz = 50', {"fault_masks": "ram"}),
    "f2-xdma": ('extends = "aws-f2-xdma"', {}),
    "kv260": ('extends = "kv260"', {}),
    "serial": ('extends = "ulx3s"\nclock_mhz = 25\nbaud = 2_500_000', {"target_cycles": 900}),
}
SERIAL_BUFFER_WORDS = 512  # filling the real 2,048 takes minutes of simulation


@pytest.fixture(autouse=True)
def small_serial_buffer(monkeypatch):
    monkeypatch.setattr("hwgen_host.transports.uart.SERIAL_BUFFER_WORDS", SERIAL_BUFFER_WORDS)


@pytest.fixture(scope="session")
def model():
    """One layer, whose currents change with every input bit."""
    return wrap_as_model(create_spiking_mlp(40, 40))


@pytest.fixture(scope="session")
def build_design(model, tmp_path_factory):
    @functools.cache
    def build(name, **overrides):
        text, options = DESIGNS[name]
        directory = tmp_path_factory.mktemp(name)
        (directory / "board.toml").write_text(text)
        options = {"board": directory / "board.toml", "target_cycles": 170} | options | overrides
        with mock.patch("hwgen.hardware.shells.uart.SERIAL_BUFFER_WORDS", SERIAL_BUFFER_WORDS):
            return hwgen.build(model, directory / "design", **options).path

    return build


@pytest.fixture
def vivado(tmp_path, monkeypatch):
    """Put a `vivado` on PATH that records its commands. Return a function that reads them."""
    if not shutil.which("tclsh"):
        pytest.skip("needs tclsh")
    program = tmp_path / "bin" / "vivado"
    program.parent.mkdir()
    shutil.copy(Path(__file__).parents[2] / "support" / "devices" / "vivado.tcl", program)
    program.chmod(0o755)
    record = tmp_path / "commands"
    record.touch()
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("RECORD", str(record))
    return lambda: [line.split("\t") for line in record.read_text().splitlines()]
