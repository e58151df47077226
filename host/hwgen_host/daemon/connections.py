"""Limits on what HTTP connections hold: headers, sockets and body buffers."""

import asyncio
import resource
import time
from dataclasses import dataclass
from typing import ClassVar, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hwgen_host.daemon.protocol import RequestError
from hwgen_host.daemon.settings import DaemonSettings

MAX_HEADER_BYTES = 1 << 16
MAX_HEADER_COUNT = 128
MAX_PIPELINED_REQUESTS = 128
_RESERVED_DESCRIPTORS = 128  # for the device, files and connections that are being accepted


class HttpConnection(HttpToolsProtocol):
    """Uvicorn's connection, with the limits that httptools lacks.

    The application finds it as `scope["state"]["connection"]`. While a request is queued or
    running, `inference_task` is its task, which is cancelled if the client disconnects.
    """

    max_count: ClassVar[int]
    inference_task: asyncio.Task[object] | None = None
    last_activity = 0.0
    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}
        self.last_activity = time.monotonic()
        if len(self.connections) > self.max_count:
            connections = cast(set[HttpConnection], self.connections)
            idle = (connection for connection in connections if not connection.inference_task)
            min(idle, key=lambda connection: connection.last_activity).abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.inference_task:
            self.inference_task.cancel()

    def data_received(self, data: bytes) -> None:
        self.last_activity = time.monotonic()
        self._header_bytes += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._header_bytes > MAX_HEADER_BYTES or len(self.headers or ()) > MAX_HEADER_COUNT:
            self.send_400_response("The request's headers are too large.")
        elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
            self.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if len(self.headers) <= MAX_HEADER_COUNT:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def start_inference(self) -> None:
        self.inference_task = asyncio.current_task()
        if not self.pipeline:
            self.flow.resume_reading()  # a paused socket does not report a disconnection

    def abort(self) -> None:
        self.connections.discard(self)
        self.transport.abort()


def create_connection_class(settings: DaemonSettings) -> type[HttpConnection]:
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor_limit == resource.RLIM_INFINITY:
        descriptor_limit = 1 << 20

    class LimitedConnection(HttpConnection):
        max_count = min(
            settings.queue + settings.max_idle_connections,
            max(descriptor_limit - _RESERVED_DESCRIPTORS, descriptor_limit // 2),
        )

    return LimitedConnection


@dataclass(eq=False, slots=True)
class Reservation:
    connection: HttpConnection
    transfer_start: float | None  # None while the request is queued or running
    size: int = 0


class BufferBudget:
    """Counts the bytes of request and response bodies in memory, up to `capacity`.

    An upload is charged as its bytes arrive, so a stalled one holds only what it has sent. When
    the budget is exhausted, the transfers that have been idle longest are aborted.
    """

    def __init__(self, settings: DaemonSettings) -> None:
        self.capacity = settings.queue * settings.max_request_bytes
        self.used_bytes = 0
        self._eviction_delay = settings.eviction_delay_seconds
        self._reservations: set[Reservation] = set()

    def resize(self, reservation: Reservation, size: int) -> None:
        """A response that is larger than `capacity` is allowed while it is the only body."""
        while (other_bytes := self.used_bytes - reservation.size) and (
            other_bytes + size > self.capacity
        ):
            self._evict_transfer(reservation)
        self.used_bytes, reservation.size = other_bytes + size, size
        self._reservations.add(reservation)

    def release(self, reservation: Reservation) -> None:
        self.used_bytes -= reservation.size
        reservation.size = 0
        self._reservations.discard(reservation)

    def _evict_transfer(self, requester: Reservation) -> None:
        latest_start = time.monotonic() - self._eviction_delay
        candidates = [
            reservation
            for reservation in self._reservations - {requester}
            if reservation.transfer_start is not None and reservation.transfer_start < latest_start
        ]
        if not candidates:
            raise RequestError(
                429, f"the request buffers are full ({self.capacity >> 20} MiB); retry later"
            )
        evicted = min(candidates, key=lambda reservation: reservation.connection.last_activity)
        self.release(evicted)
        evicted.connection.abort()
