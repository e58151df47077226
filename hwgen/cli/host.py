"""The `hwgen-host` command: the commands that need neither torch nor the hardware generator."""

import click

from hwgen.cli.main import COMMANDS, Commands
from hwgen_host import get_version

HOST_COMMANDS = ("calibrate", "selftest", "run", "load", "serve")


class HostCommands(Commands):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in COMMANDS if name in HOST_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, cmd_name) if cmd_name in HOST_COMMANDS else None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            raise click.ClickException(
                f"this input needs the package {error.name}, which hwgen-host does not install; "
                "install it, or use the full hwgen distribution"
            ) from error


@click.group(cls=HostCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(get_version())
def main() -> None:
    """Run and serve a design that hwgen built, on a real device."""
