"""Printing a command's result, as text or as JSON."""

import dataclasses
import json
from typing import Any

import click

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object on standard output."
)


def print_result(result: Any, as_json: bool, text: str) -> None:
    """Print the dataclass `result` as JSON, or else `text`. A value of None is left out."""
    if as_json:
        fields = dataclasses.asdict(result)
        text = json.dumps({k: v for k, v in fields.items() if v is not None}, default=str)
    click.echo(text)
