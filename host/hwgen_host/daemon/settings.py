"""The daemon's settings and their validation."""

import ipaddress
import re
from dataclasses import dataclass, field

from hwgen_common.errors import HwgenError
from hwgen_host.pipeline.pipeline import check_cut

MIN_TOKEN_LENGTH = 16


@dataclass(frozen=True, kw_only=True)
class DaemonSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    name: str = "hwgen"
    cut: str = "stored"
    token: str | None = field(default=None, repr=False)
    queue: int = 32  # received requests that are waiting or running
    max_request_mb: int = 32
    max_idle_connections: int = 1024  # connections beyond those of the queued requests
    transfer_timeout_seconds: float = 30  # for the upload of a request, or the download of a reply
    eviction_delay_seconds: float = 1  # before a transfer may be aborted to free its buffer
    sequence_timeout_seconds: float = 60  # between two requests of a sequence
    check_interval_seconds: float = 1
    device_timeout_seconds: float = 60  # without a working device, before the daemon exits

    def __post_init__(self) -> None:
        check_cut(self.cut)
        for name, value, low, high in (
            ("port", self.port, 0, 65_535),
            ("queue", self.queue, 1, 10_000),
            ("max_request_mb", self.max_request_mb, 1, 2048),
        ):
            if not low <= value <= high:
                raise HwgenError(f"{name}={value} must be from {low} to {high}")
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", self.name):
            raise HwgenError(
                f"name={self.name!r} is not valid in a URL; use letters, digits, '_', '.' and '-'"
            )
        if self.token is None and not is_loopback(self.host):
            raise HwgenError(
                f"host={self.host!r} exposes the device to the network; set a token in a token "
                "file or in HWGEN_TOKEN"
            )
        if self.token is not None and not re.fullmatch(f"[!-~]{{{MIN_TOKEN_LENGTH},}}", self.token):
            raise HwgenError(
                f"the token needs at least {MIN_TOKEN_LENGTH} ASCII characters and no spaces; "
                "generate one with `openssl rand -hex 32`"
            )

    @property
    def max_request_bytes(self) -> int:
        return self.max_request_mb << 20


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
