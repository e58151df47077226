"""The options that select a device, shared by `run`, `load`, `serve` and `selftest`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]
_DEVICES = click.Choice(["verilator", "xdma", "f2", "zynq", "uart"], case_sensitive=False)

build_directory_argument = click.argument(
    "build_directory", metavar="DIR", type=click.Path(path_type=Path)
)
cut_option = click.option(
    "--cut",
    type=click.Choice(["stored", "batch"], case_sensitive=False),
    default="stored",
    show_default=True,
    help="Fragment images with the model's stored cut, or with one searched on each request.",
)
model_option = click.option(
    "--model",
    type=click.Path(path_type=Path),
    help="Load this model file into a `ram` design, instead of the build directory's own.",
)
inject_faults_option = click.option(
    "--inject-faults",
    metavar="SPEC",
    multiple=True,
    help="Put faults in the verilator device's memory cells, unknown to design and driver. "
    "With `:after=N` they appear after N samples. May be repeated.",
)


def device_options(*, required: bool = False) -> Callable[[Command], Command]:
    presence: dict[str, Any] = {"required": True} if required else {"default": "verilator"}
    device = click.option(
        "--device",
        type=_DEVICES,
        show_default=True,
        help="The type of device; verilator simulates the build directory's RTL.",
        **presence,
    )
    path = click.option(
        "--path",
        help="The prefix of XDMA's nodes (/dev/xdma0), the Zynq agent's socket "
        "(/run/hwgen-agent.sock), or the serial port (/dev/ttyUSB0).",
    )
    slot = click.option("--slot", help="The slot number (0) or PCI address of an F2 device.")
    return lambda command: device(path(slot(command)))
