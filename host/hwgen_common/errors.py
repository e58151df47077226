"""Errors that a user can correct."""

from collections.abc import Iterator
from contextlib import contextmanager


class HwgenError(Exception):
    """A mistake or a refusal. The message is one line that names the cause and the remedy."""


class DeviceError(HwgenError):
    """The link to the device failed. The device needs a reset before it is used again."""


class DeviceTimeout(DeviceError):
    """The device did not accept or return data within the timeout."""


@contextmanager
def wrap_validation_errors(source: object) -> Iterator[None]:
    """Turn a parser's or pydantic's `ValueError` into one line about `source`."""
    from pydantic import ValidationError  # keeps pydantic out of `hwgen --help`

    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise HwgenError(f"{source}: {field}{': ' if field else ''}{first['msg']}") from error
    except (ValueError, RecursionError) as error:
        raise HwgenError(f"{source}: {error}") from error
