"""program.sh against a mock sysfs tree, with stubs for sudo, setpci and Vivado."""

import os
import shutil
import subprocess
import sys

import pytest

import hwgen

BRIDGE, ADDRESS = "0000:3a:00.0", "0000:3b:00.0"
STUBS = {
    "sudo": '#!/bin/sh\nexec "$@"\n',
    # The bridge starts with both error-reporting bits set.
    "setpci": """#!/bin/sh
printf 'setpci\\t%s\\t%s\\n' "$2" "$3" >> "$RECORD"
case $3 in COMMAND) echo 0547 ;; CAP_EXP+8.w) echo 002f ;; esac
""",
    # Stands for the kernel's response to a write to `remove` or `rescan`.
    "tee": f"""#!{sys.executable}
import os, sys
from pathlib import Path
path = Path(sys.argv[1])
assert sys.stdin.read() == "1\\n" and path.is_relative_to(os.environ["SYSFS_ROOT"])
print(path.name, path.parent.name, sep="\\t", file=open(os.environ["RECORD"], "a"))
link = Path(os.environ["SYSFS_ROOT"], "bus/pci/devices/{ADDRESS}")
if path.name == "remove":
    link.unlink(missing_ok=True)
elif "LINK_STAYS_DOWN" not in os.environ:
    link.symlink_to(path.parent / "{ADDRESS}")
""",
}
MASK = [["setpci", BRIDGE, "COMMAND=0000:0100"], ["setpci", BRIDGE, "CAP_EXP+8.w=0000:0004"]]
RESTORE = [["setpci", BRIDGE, "COMMAND=0547:0100"], ["setpci", BRIDGE, "CAP_EXP+8.w=002f:0004"]]


@pytest.fixture
def sysfs(tmp_path):
    root = tmp_path.resolve() / "sys"
    bridge = root / "devices" / "pci0000:3a" / BRIDGE
    (root / "bus/pci/devices").mkdir(parents=True)
    for directory, vendor in ((bridge, "0x8086"), (bridge / ADDRESS, "0x10ee")):
        directory.mkdir(parents=True)
        (directory / "vendor").write_text(f"{vendor}\n")
        (root / "bus/pci/devices" / directory.name).symlink_to(directory)
    return root


@pytest.fixture
def run_script(build_design, vivado, sysfs, tmp_path):
    for name, text in STUBS.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    project = shutil.copytree(build_design("alveo") / "xdma", tmp_path / "a project")
    (project / "out").mkdir()
    for suffix in ("bit", "mcs"):
        (project / "out" / f"hwgen_top.{suffix}").touch()

    def run(*arguments, **variables):
        variables |= {"SYSFS_ROOT": str(sysfs), "LINK_TRAINING_SECONDS": "0"}
        command = ["sh", project / "program.sh", *arguments]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("options", "last_command"), [([], "program_hw_devices"), (["--flash"], "boot_hw_device")]
)
def test_errors_are_masked_while_the_link_is_down(run_script, vivado, options, last_command):
    process = run_script(*options, "3B:00.0")
    assert (process.returncode, process.stderr) == (0, "")
    commands = vivado()
    assert commands[2:6] == [*MASK, ["remove", ADDRESS], ["open_hw_manager"]]
    assert commands[-4:] == [[last_command, "xcu200*"], ["rescan", BRIDGE], *RESTORE]


def test_a_failed_programming_restores_the_device(run_script, vivado):
    process = run_script(ADDRESS, JTAG_CABLES="first second")
    assert process.returncode and "2 JTAG cables match" in process.stdout
    assert vivado()[-3:] == [["rescan", BRIDGE], *RESTORE]


def test_errors_stay_masked_if_the_device_does_not_return(run_script, vivado):
    process = run_script(ADDRESS, LINK_STAYS_DOWN="1")
    assert process.returncode and "reboot without a power cycle" in process.stderr
    assert vivado()[-1] == ["rescan", BRIDGE]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        (BRIDGE, "not a Xilinx device"),
        ("0000:01:00.0", "no PCI device"),
        ("../x", "not a PCI address"),
        (ADDRESS, "driver is in use"),
    ],
)
def test_nothing_changes_before_the_checks_pass(run_script, vivado, sysfs, address, cause):
    (sysfs / "module/xdma").mkdir(parents=True)
    (sysfs / "module/xdma/refcnt").write_text("3\n")
    process = run_script(address)
    assert (process.returncode, cause in process.stderr, vivado()) == (1, True, [])


def test_vcu118_selects_its_quad_and_writes_two_flash_images(model, vivado, tmp_path):
    build_directory = hwgen.build(
        model, tmp_path / "design", board="vcu118", target_cycles=900
    ).path
    hwgen.bitstream(build_directory)
    text = " ".join(map(" ".join, vivado()))
    assert "CONFIG.pcie_blk_locn X1Y2" in text and "CONFIG.select_quad GTY_Quad_227" in text
    assert "-size 256 -interface SPIx8" in text
    script = (build_directory / "xdma" / "program.tcl").read_text()
    assert "{out/hwgen_top_primary.mcs out/hwgen_top_secondary.mcs}" in script
