"""Transports to real devices. The simulator's is in `hwgen_sim`, a layer above this package."""

from dataclasses import dataclass
from pathlib import Path

from hwgen_common.errors import HwgenError
from hwgen_common.formats.manifest import Manifest
from hwgen_host.transports.base import Transport

DEVICES = ("verilator", "xdma", "f2", "zynq", "uart")
_DEVICES_WITH_PATH = ("xdma", "zynq", "uart")


@dataclass(frozen=True)
class DeviceAddress:
    """A device type, and its `path` or `slot` if that is not the default."""

    device: str
    path: str | Path | None = None
    slot: int | str | None = None

    def __post_init__(self) -> None:
        if self.device not in DEVICES:
            raise HwgenError(f"device={self.device!r} must be one of {', '.join(DEVICES)}")
        if self.path is not None and self.device not in _DEVICES_WITH_PATH:
            raise HwgenError(
                f"path='{self.path}' is for the devices {', '.join(_DEVICES_WITH_PATH)}, "
                f"not for device={self.device!r}"
            )
        if self.slot is not None and self.device != "f2":
            raise HwgenError(f"slot={self.slot!r} is for the device f2, not device={self.device!r}")

    def open_transport(self, manifest: Manifest) -> Transport:
        # Each transport imports modules that only some operating systems have.
        if self.device == "xdma":
            from hwgen_host.transports.xdma import XdmaTransport

            return XdmaTransport(manifest, self.path)
        if self.device == "f2":
            from hwgen_host.transports.f2 import F2Transport

            return F2Transport(manifest, self.slot)
        if self.device == "zynq":
            from hwgen_host.transports.zynq import ZynqTransport

            return ZynqTransport(manifest, self.path)
        from hwgen_host.transports.uart import UartTransport

        return UartTransport(manifest, self.path)
