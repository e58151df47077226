"""`hwgen tools`."""

import sys
from functools import partial

import click

import hwgen
from hwgen.cli.output import json_option, print_result


@click.command("tools")
@click.option("--check", is_flag=True, help="Report the installed programs, and install nothing.")
@click.option("--yes", is_flag=True, help="Run the package manager with sudo without asking.")
@json_option
def command(check: bool, yes: bool, as_json: bool) -> None:
    """Install the simulators and Yosys, where they are missing.

    Verilator and Yosys are downloaded from conda-forge into your cache directory. g++, make, Icarus
    Verilog, GHDL and tclsh come from the system's package manager. Each command is shown before it
    runs, and sudo is used only with your consent.
    """

    def confirm_sudo(commands: list[str]) -> bool:
        if yes or not _has_terminal():
            return yes
        listing = "".join(f"  {line}\n" for line in commands)
        return click.confirm(f"The missing programs need:\n{listing}Run these commands?", err=True)

    report = hwgen.install_tools(
        check=check, confirm_sudo=confirm_sudo, on_message=partial(click.echo, err=True)
    )
    lines = [f"{tool.name:<10} {tool.version:<6} {tool.path}" for tool in report.found]
    lines += [f"{name:<10} missing, and optional: {hint}" for name, hint in report.missing.items()]
    print_result(report, as_json, "\n".join(lines))


def _has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()
