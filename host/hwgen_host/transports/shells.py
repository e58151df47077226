"""The shells' registers and link protocols, shared by the gateware and the transports.

Every shell discards its buffered data when the host writes `Control.RESET` to the core.
"""

import struct
from enum import IntEnum

from hwgen_common.formats.manifest import Manifest

LINE_BYTES = 64  # the transfer unit of the PCIe and AXI DMA links
COUNTER_MASK = (1 << 32) - 1
MAX_TRANSFER_BYTES = 8 << 20  # one descriptor chain of the XDMA driver
MAX_TRANSFER_SECONDS = 2  # below the timeouts of that driver (10 s) and of F2's DMA engine (5 s)


class ShellRegister(IntEnum):
    KIND = 0x100
    # DMA shells: tlast marks the end of each packet of this many lines. At 0, samples are dropped.
    PACKET_LINES = 0x104
    # F2's Small Shell: the physical address of the host's page.
    PAGE_LOW = 0x108
    PAGE_HIGH = 0x10C
    # F2's Small Shell: the device writes to the page while this is not 0. A reset clears it.
    SESSION = 0x110
    # DDR on the device: while this is 1, the sample stream is written to DDR from address 0.
    UPLOAD = 0x114
    UPLOADED_LINES = 0x118  # the lines that DDR has acknowledged since the last reset
    # Zynq: the physical address of the weights, divided by MEMORY_PAGE_BYTES. A reset keeps it.
    MEMORY_BASE_PAGE = 0x11C


MEMORY_PAGE_BYTES = 4096  # an AXI burst cannot cross this boundary


class ShellKind(IntEnum):
    XDMA = int.from_bytes(b"XDMA", "little")
    F2 = int.from_bytes(b"AWF2", "little")
    ZYNQ = int.from_bytes(b"ZYNQ", "little")


# F2. BAR4 holds the sample ring, then the doorbells. The host's page holds the result ring, then
# the status report. Doorbells and report count lines since the last reset, modulo 2**32.
SAMPLE_RING_BYTES = 1 << 16
RESULT_RING_BYTES = 1 << 20
PAGE_BYTES = 1 << 21
SAMPLE_RING_LINES = SAMPLE_RING_BYTES // LINE_BYTES
RESULT_RING_LINES = RESULT_RING_BYTES // LINE_BYTES


class Doorbell(IntEnum):
    """Indices of the 32-bit words that the host writes."""

    SAMPLES_WRITTEN = 0
    RESULTS_READ = 1


class ReportWord(IntEnum):
    """Indices of the 32-bit words that the device writes."""

    SAMPLES_READ = 0
    RESULTS_WRITTEN = 1
    SESSION = 2


# Zynq. An agent on the board serves a Unix socket. Each message is this header, with an
# `AgentRequest` or an `AgentStatus` and a byte count, and then that many bytes.
AGENT_SOCKET = "/run/hwgen-agent.sock"
AGENT_HEADER = struct.Struct("<BI")


class AgentRequest(IntEnum):
    READ_REGISTER = 1  # a 32-bit offset; the reply is the value
    WRITE_REGISTERS = 2  # pairs of 32-bit offset and value
    EXCHANGE = 3  # samples; the reply is the results
    WRITE_EXTERNAL_MEMORY = 4
    RESET = 5


class AgentStatus(IntEnum):
    """The agent sends OK or BUSY on connection. The bytes of an error are its UTF-8 message."""

    OK = 0
    BUSY = 1
    TIMEOUT = 2
    ERROR = 3


# The serial link. Numbers are little-endian, and each CRC is zlib's CRC-32.
SERIAL_BUFFER_WORDS = 2048
CREDIT_WORDS = 256
MAX_PACKET_WORDS = 255


class UartRequest(IntEnum):
    """A packet from the host: this byte, an argument byte, any 32-bit words, and their CRC.

    The device skips other bytes between packets, so enough zeros end any truncated packet.
    """

    READ = 0xA1  # the argument is the register's offset divided by 4
    WRITE = 0xA2  # the same argument, and one word
    SAMPLES = 0xA3  # the argument is the word count


class UartReply(IntEnum):
    """A frame from the device: this byte and a 32-bit word."""

    DONE = 0xB1  # a packet arrived intact; the word is the value read or written
    CRC_ERROR = 0xB2
    RESULT = 0xB3
    CREDIT = 0xB4  # the count of words read from the device's buffer since the last reset
    CHECKSUM = 0xB5  # sent before the link goes idle: the CRC of the frames since the last one


def get_timeout_seconds(manifest: Manifest) -> float:
    """Return the time without progress after which a device has failed."""
    return 2 + 2 * len(manifest.engines) * _get_worst_sample_seconds(manifest)


def get_max_transfer_samples(manifest: Manifest) -> int:
    """Return the most samples that one DMA transfer may carry."""
    record_bytes = max(manifest.wire.sample_bytes, manifest.wire.result_bytes)
    time_limit = int(MAX_TRANSFER_SECONDS / _get_worst_sample_seconds(manifest))
    return max(1, min(MAX_TRANSFER_BYTES // record_bytes, time_limit))


def _get_worst_sample_seconds(manifest: Manifest) -> float:
    return manifest.worst_cycles_per_sample / (manifest.clock_mhz * 1e6)
