"""hwgen-host as it is installed."""

import json
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
PROJECTS = [
    tomllib.loads((path / "pyproject.toml").read_text())["project"]
    for path in (ROOT, ROOT / "host")
]

# Runs `hwgen-host` from the unpacked wheel on a null device. Only its dependencies are importable.
SCRIPT = """
import json, sys
from pathlib import Path
site, tests, blocked, *arguments = sys.argv[1:]
sys.path[:0] = [site, tests]
sys.modules.update(dict.fromkeys(json.loads(blocked)))
import hwgen
assert hwgen.__file__.startswith(site)
from hwgen.cli.host import main
from hwgen_host.transports import DeviceAddress
from support.null_device import NullDevice
DeviceAddress.open_transport = lambda self, manifest: NullDevice(Path(arguments[1]))
main(arguments)
"""


def list_dependencies(requirements):
    names = set()
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            names.add(canonicalize_name(requirement.name))
            names |= list_dependencies(metadata.requires(requirement.name) or ())
    return names


def build_distribution(function, source, output_directory):
    code = f"from hatchling import build; print(build.{function}({str(output_directory)!r}))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=source, text=True)
    return output_directory / output.strip()


def test_the_two_distributions_agree():
    full, host = PROJECTS
    assert set(host["dependencies"]) < set(full["dependencies"])
    assert (host["version"], host["requires-python"]) == (full["version"], full["requires-python"])


def test_the_wheel_runs_with_only_its_dependencies(ram_build, other_model, images, tmp_path):
    with tarfile.open(build_distribution("build_sdist", ROOT / "host", tmp_path)) as sdist:
        sdist.extractall(tmp_path / "sdist", filter="data")
    [source] = (tmp_path / "sdist").iterdir()
    with zipfile.ZipFile(build_distribution("build_wheel", source, tmp_path)) as wheel:
        wheel.extractall(tmp_path / "site")
    allowed = list_dependencies(PROJECTS[1]["dependencies"])
    blocked = {"hwgen_sim", "hwgen_rtl_templates"} | {
        module
        for module, distributions in metadata.packages_distributions().items()
        if allowed.isdisjoint(map(canonicalize_name, distributions))
        and not module.startswith("hwgen")
        and module not in sys.stdlib_module_names
    }
    assert {"torch", "amaranth", "dask", "cocotb"} < blocked
    other_model.save(model_file := tmp_path / "other.safetensors")
    np.save(inputs := tmp_path / "x.npy", images[:3])

    def run_command(*arguments):
        prefix = [sys.executable, "-c", SCRIPT, tmp_path / "site", ROOT / "tests"]
        command = [*prefix, json.dumps(list(blocked)), *arguments, "--json"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    process = run_command("run", ram_build, inputs, "--device", "xdma", "--model", model_file)
    assert (process.stderr, json.loads(process.stdout or "0")) == ("", {"predictions": [0, 0, 0]})
    process = run_command(
        "calibrate", model_file, "--faults", "saf:0.2:cluster=4", "-o", "out.safetensors"
    )
    assert (process.stderr, (tmp_path / "out.safetensors").is_file()) == ("", True)
    assert "needs the full hwgen distribution" in run_command("run", ram_build, inputs).stderr
