"""`hwgen serve`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import hwgen
from hwgen.cli import device
from hwgen.cli.output import json_option, print_result

if TYPE_CHECKING:
    from hwgen.builds.deployment import ServerInfo


@click.command("serve", context_settings={"show_default": True})
@device.build_directory_argument
@device.device_options()
@device.model_option
@device.cut_option
@click.option(
    "--host", default="127.0.0.1", help="The address to listen on. Any but loopback needs a token."
)
@click.option("--port", default=8000, help="The TCP port to listen on; 0 selects a free one.")
@click.option("--name", default="hwgen", help="The model's name in URLs.")
@click.option(
    "--token-file",
    type=click.Path(path_type=Path),
    help="Read the bearer token that clients must send from this file, instead of HWGEN_TOKEN.",
)
@click.option("--queue", default=32, help="The most requests that wait or run; more get 429.")
@click.option("--max-request-mb", default=32, help="The largest request body, in MiB.")
@device.inject_faults_option
@json_option
def command(build_directory: Path, as_json: bool, **options: Any) -> None:
    """Serve a design over the Open Inference Protocol (KServe v2)."""
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("hwgen_host").setLevel(logging.INFO)

    def print_address(server: "ServerInfo") -> None:
        print_result(server, as_json, f"Serving {server.name} from {server.device} at {server.url}")

    hwgen.serve(build_directory, on_ready=print_address, **options)
