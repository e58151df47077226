"""A serial port. Credits provide flow control, and CRCs protect both directions."""

import os
import secrets
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import serial

from hwgen_common.errors import DeviceError, DeviceTimeout, HwgenError
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.registers import Control, Register
from hwgen_host.transports.shells import (
    COUNTER_MASK,
    MAX_PACKET_WORDS,
    SERIAL_BUFFER_WORDS,
    ShellRegister,
    UartReply,
    UartRequest,
    get_timeout_seconds,
)

FRAME = struct.Struct("<BI")
MAX_PACKET_BYTES = 2 + 4 * MAX_PACKET_WORDS + 4


class UartTransport:
    def __init__(self, manifest: Manifest, path: str | Path | None = None) -> None:
        if manifest.baud is None:
            raise HwgenError(f"board={manifest.board!r} has no serial link; use another device")
        self._path = str(path or "/dev/ttyUSB0")
        self._result_bytes = manifest.wire.result_bytes
        timeout = get_timeout_seconds(manifest) + 10 * 4 * SERIAL_BUFFER_WORDS / manifest.baud
        with ExitStack() as stack:
            try:
                self.port = serial.Serial(
                    self._path,
                    manifest.baud,
                    timeout=timeout,
                    write_timeout=timeout,
                    exclusive=True,
                )
            except (OSError, ValueError) as error:
                code = getattr(error, "errno", None)
                raise HwgenError(
                    f"{self._path}: {os.strerror(code) if code else error}; set the path of the "
                    "serial port, check its permissions, and stop any program that has it open"
                ) from error
            stack.enter_context(self.port)
            # This removes a USB adapter's 16 ms delay. Other ports and systems reject it.
            with suppress(ValueError, NotImplementedError, AttributeError):
                self.port.set_low_latency_mode(True)
            self.reset()
            stack.pop_all()

    def read_register(self, offset: int) -> int:
        values, _ = self._transact([_create_packet(UartRequest.READ, offset // 4)])
        return values[0]

    def write_registers(self, offsets: np.ndarray, values: np.ndarray) -> None:
        self._transact(map(_create_write_packet, offsets.tolist(), values.tolist()))

    def exchange(self, samples: np.ndarray) -> np.ndarray:
        data, size = samples.tobytes(), 4 * MAX_PACKET_WORDS
        chunks = (data[start : start + size] for start in range(0, len(data), size))
        packets = (_create_packet(UartRequest.SAMPLES, len(chunk) // 4, chunk) for chunk in chunks)
        _, words = self._transact(packets, len(samples) * self._result_bytes // 4)
        return np.array(words, "<u4").view(np.uint8).reshape(len(samples), self._result_bytes)

    def write_external_memory(self, image: np.ndarray) -> None:
        raise HwgenError(f"{self._path}: the serial shell has no external memory")

    def reset(self) -> None:
        reset = _create_write_packet(Register.CONTROL, Control.RESET)
        # Writing this register changes nothing, and the echo shows where the new frames begin.
        marker = secrets.randbits(32)
        echo = FRAME.pack(UartReply.DONE, marker) + bytes([UartReply.CHECKSUM])
        with self._wrap_port_errors():
            self.port.write(
                bytes(MAX_PACKET_BYTES) + reset + _create_write_packet(ShellRegister.KIND, marker)
            )
            self._skip_past_marker(echo, 4)
        self._sent_words = self._credited_words = self._crc = 0
        self._transact([reset])  # the first reset's reply was skipped without a CRC check

    def close(self) -> None:
        self.port.close()

    def _skip_past_marker(self, marker: bytes, trailing_bytes: int) -> None:
        received = b""
        deadline = time.monotonic() + self.port.timeout
        while not 0 <= received.find(marker) <= len(received) - len(marker) - trailing_bytes:
            if time.monotonic() > deadline:
                raise DeviceTimeout(
                    f"no hwgen design responds on {self._path} at {self.port.baudrate} baud; "
                    "program the bitstream"
                )
            received = received[-len(marker) - trailing_bytes :] + self.port.read(
                max(1, self.port.in_waiting)
            )

    def _transact(
        self, packets: Iterable[bytes], result_words: int = 0
    ) -> tuple[list[int], list[int]]:
        """Send `packets`; return the reply values and the result words, once a CRC covers them."""
        replies: list[int] = []
        results: list[int] = []
        unsent = iter(packets)
        packet = next(unsent, None)
        packet_count, is_checked = 0, True
        with self._wrap_port_errors():
            while (
                packet
                or len(replies) < packet_count
                or len(results) < result_words
                or not is_checked
            ):
                # Short writes, so that the kernel's 4 KiB of input is read before it fills.
                burst = b""
                while packet and len(burst) < 1000 and self._consume_credit(packet):
                    burst, packet = burst + packet, next(unsent, None)
                    packet_count += 1
                if burst:
                    self.port.write(burst)
                for reply_type, word in self._read_frames(min_count=0 if burst else 1):
                    is_checked = reply_type == UartReply.CHECKSUM
                    if reply_type == UartReply.DONE:
                        replies.append(word)
                    elif reply_type == UartReply.RESULT:
                        results.append(word)
                    elif reply_type == UartReply.CREDIT:
                        self._credited_words = word
        if (len(replies), len(results)) != (packet_count, result_words):
            raise DeviceError(f"{self._path} sent more frames than were requested; reset the board")
        return replies, results

    def _consume_credit(self, packet: bytes) -> bool:
        words = packet[1] if packet[0] == UartRequest.SAMPLES else 0
        if (self._sent_words + words - self._credited_words) & COUNTER_MASK > SERIAL_BUFFER_WORDS:
            return False
        self._sent_words += words
        return True

    def _read_frames(self, min_count: int) -> Iterator[tuple[int, int]]:
        size = max(min_count, self.port.in_waiting // FRAME.size) * FRAME.size
        data = self.port.read(size)
        if len(data) < size:
            raise DeviceTimeout(f"{self._path} was silent for {self.port.timeout:.3g} s")
        for reply_type, word in FRAME.iter_unpack(data):
            if reply_type in (UartReply.DONE, UartReply.RESULT, UartReply.CREDIT):
                self._crc = zlib.crc32(FRAME.pack(reply_type, word), self._crc)
            elif (reply_type, word) == (UartReply.CHECKSUM, self._crc):
                self._crc = 0
            else:
                raise DeviceError(f"data was corrupted on {self._path}; check the cable")
            yield reply_type, word

    @contextmanager
    def _wrap_port_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DeviceError(f"{self._path}: {error}; check the cable") from error


def _create_packet(request: UartRequest, argument: int, words: bytes = b"") -> bytes:
    body = bytes([request, argument]) + words
    return body + zlib.crc32(body).to_bytes(4, "little")


def _create_write_packet(offset: int, value: int) -> bytes:
    return _create_packet(UartRequest.WRITE, offset // 4, value.to_bytes(4, "little"))
