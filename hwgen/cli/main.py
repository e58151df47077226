"""The `hwgen` command."""

import importlib
from typing import Any

import click

from hwgen.errors import HwgenError

# In the order of use. Each is `command` in the module `hwgen.cli.<name>`.
COMMANDS = (
    "tools",
    "train",
    "import",
    "repair",
    "calibrate",
    "eval",
    "export",
    "explore",
    "build",
    "verify",
    "synth",
    "bitstream",
    "run",
    "load",
    "selftest",
    "serve",
    "sweep",
    "diagnose",
    "campaign",
)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"hwgen.cli.{cmd_name}").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            error.ctx = None  # click would print three lines of usage above the message
            raise
        except (HwgenError, OSError) as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hwgen")
def main() -> None:
    """Turn a spiking network with faulty synapses into verified FPGA hardware."""
