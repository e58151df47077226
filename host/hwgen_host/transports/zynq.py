"""A Zynq board, through the agent that `hwgen build` writes for the board's own Python."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from hwgen_common.errors import DeviceError, DeviceTimeout
from hwgen_common.formats.manifest import Manifest
from hwgen_host.transports.shells import (
    AGENT_HEADER,
    AGENT_SOCKET,
    MAX_TRANSFER_SECONDS,
    AgentRequest,
    AgentStatus,
    get_max_transfer_samples,
    get_timeout_seconds,
)

_NETWORK_TIMEOUT_SECONDS = 10  # added to the agent's own timeout, for a forwarded socket
_WRITES_PER_REQUEST = 1 << 14


class ZynqTransport:
    """`path` is the agent's Unix socket. A reset reconnects if the connection has failed."""

    def __init__(self, manifest: Manifest, path: str | Path | None = None) -> None:
        self._path = str(path or AGENT_SOCKET)
        self._result_bytes = manifest.wire.result_bytes
        self._batch_size = get_max_transfer_samples(manifest)
        self.timeout = (
            get_timeout_seconds(manifest) + MAX_TRANSFER_SECONDS + _NETWORK_TIMEOUT_SECONDS
        )
        self._socket: socket.socket | None = None
        with ExitStack() as stack:
            stack.callback(self.close)
            self.reset()
            stack.pop_all()

    def read_register(self, offset: int) -> int:
        reply = self._call(AgentRequest.READ_REGISTER, np.array([offset], "<u4"))
        return int(reply.view("<u4")[0])

    def write_registers(self, offsets: np.ndarray, values: np.ndarray) -> None:
        writes = np.stack([offsets, values], axis=1).astype("<u4")
        for start in range(0, len(writes), _WRITES_PER_REQUEST):
            self._call(AgentRequest.WRITE_REGISTERS, writes[start : start + _WRITES_PER_REQUEST])

    def exchange(self, samples: np.ndarray) -> np.ndarray:
        results = np.empty((len(samples), self._result_bytes), np.uint8)
        for start in range(0, len(samples), self._batch_size):
            batch = slice(start, start + self._batch_size)
            results[batch] = self._call(AgentRequest.EXCHANGE, samples[batch]).reshape(
                -1, self._result_bytes
            )
        return results

    def write_external_memory(self, image: np.ndarray) -> None:
        self._call(AgentRequest.WRITE_EXTERNAL_MEMORY, image)

    def reset(self) -> None:
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.settimeout(self.timeout)
            with self._use_socket() as connection:
                connection.connect(self._path)
                status, _ = _receive_message(connection)
            if status == AgentStatus.BUSY:
                self.close()
                raise DeviceError(f"{self._path} is busy; stop the program that is using it")
        self._call(AgentRequest.RESET, np.empty(0, np.uint8))

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _call(self, request: AgentRequest, payload: np.ndarray) -> np.ndarray:
        data = np.ascontiguousarray(payload).reshape(-1).view(np.uint8).data
        with self._use_socket() as connection:
            connection.sendall(AGENT_HEADER.pack(request, len(data)))
            while data:  # the timeout of `sendall` would limit the whole upload
                data = data[connection.send(data) :]
            status, reply = _receive_message(connection)
        if status != AgentStatus.OK:
            error_type = DeviceTimeout if status == AgentStatus.TIMEOUT else DeviceError
            raise error_type(f"{self._path}: {reply.tobytes().decode(errors='replace')}")
        return reply

    @contextmanager
    def _use_socket(self) -> Iterator[socket.socket]:
        if self._socket is None:
            raise DeviceError(f"{self._path} is disconnected")
        try:
            yield self._socket
        except BaseException as error:
            self.close()  # the stream may be in the middle of a message
            if isinstance(error, TimeoutError):
                raise DeviceTimeout(f"{self._path} was silent for {self.timeout:.3g} s") from error
            if isinstance(error, OSError):
                raise DeviceError(
                    f"{self._path}: {error.strerror or error}; start the build's agent on the board"
                ) from error
            raise


def _receive_message(connection: socket.socket) -> tuple[int, np.ndarray]:
    status, byte_count = AGENT_HEADER.unpack(_receive_bytes(connection, AGENT_HEADER.size).data)
    return status, _receive_bytes(connection, byte_count)


def _receive_bytes(connection: socket.socket, byte_count: int) -> np.ndarray:
    data = np.empty(byte_count, np.uint8)
    remaining = data.data
    while remaining:
        if not (received := connection.recv_into(remaining)):
            raise ConnectionError("the agent closed the connection")
        remaining = remaining[received:]
    return data
