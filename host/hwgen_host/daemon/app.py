"""The daemon's HTTP routes, as an ASGI application.

A framework's middleware and request objects would take longer than a small inference does.
"""

import asyncio
import functools
import hmac
import logging
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from uvicorn._types import ASGIReceiveCallable, ASGISendCallable, HTTPScope

from hwgen_common.errors import DeviceError, HwgenError, wrap_validation_errors
from hwgen_host import get_version
from hwgen_host.daemon import protocol
from hwgen_host.daemon.connections import BufferBudget, HttpConnection, Reservation
from hwgen_host.daemon.protocol import RequestError
from hwgen_host.daemon.service import InferenceService
from hwgen_host.daemon.settings import is_loopback

# The status that nginx logs for a client that disconnected. It is only counted, never sent.
CLIENT_DISCONNECTED = 499
_SEND_CHUNK_BYTES = 1 << 18
_MODEL_PATH = r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_JSON_LENGTH_HEADER = protocol.JSON_LENGTH_HEADER.lower().encode()
_ERROR_HEADERS = {
    401: ((b"www-authenticate", b"Bearer"),),
    429: ((b"retry-after", b"1"),),
    503: ((b"retry-after", b"1"),),
}
log = logging.getLogger(__name__)


@dataclass(slots=True)
class _HttpRequest:
    headers: dict[bytes, bytes]
    receive: ASGIReceiveCallable
    reservation: Reservation
    path_parameters: dict[str, str | None]

    def get_header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")


@dataclass(slots=True)
class _HttpResponse:
    body: bytes
    status: int = 200
    content_type: bytes = b"application/json"
    headers: tuple[tuple[bytes, bytes], ...] = ()


_Handler = Callable[[_HttpRequest], Awaitable[_HttpResponse]]


class Application:
    def __init__(self, service: InferenceService) -> None:
        self._service, self._settings, self._metrics = service, service.settings, service.metrics
        self._buffers = BufferBudget(service.settings)
        self._metrics.buffered_bytes.set_function(lambda: self._buffers.used_bytes)
        routes: list[tuple[str, str, _Handler]] = [
            ("POST", f"{_MODEL_PATH}/infer", self._infer),
            ("GET", f"{_MODEL_PATH}/ready", self._get_model_readiness),
            ("GET", _MODEL_PATH, self._get_model_metadata),
            ("GET", "/v2", self._get_server_metadata),
            ("GET", "/v2/health/live", self._get_liveness),
            ("GET", "/v2/health/ready", self._get_server_readiness),
            ("POST", "/v2/repository/index", self._list_models),
            ("POST", "/v2/repository/models/(?P<name>[^/]+)/load", self._load_model),
            ("GET", "/metrics", self._get_metrics),
        ]
        self._routes = [(method, re.compile(f"{path}/?"), call) for method, path, call in routes]

    async def __call__(
        self, scope: HTTPScope, receive: ASGIReceiveCallable, send: ASGISendCallable
    ) -> None:
        connection: HttpConnection = scope["state"]["connection"]
        reservation = Reservation(connection, time.monotonic())
        try:
            try:
                handler, path_parameters = self._find_route(scope["method"], scope["path"])
                request = _HttpRequest(
                    dict(scope["headers"]), receive, reservation, path_parameters
                )
                response = await handler(request)
            except Exception as error:
                response = _create_error_response(error)
            await self._send_response(response, connection, send)
        finally:
            self._buffers.release(reservation)

    def _find_route(self, method: str, path: str) -> tuple[_Handler, dict[str, str | None]]:
        for route_method, pattern, handler in self._routes:
            if match := pattern.fullmatch(path):
                if route_method != ("GET" if method == "HEAD" else method):
                    raise RequestError(405, f"this route takes {route_method}, not {method}")
                return handler, match.groupdict()
        raise RequestError(404, f"no route matches {path!r:.200}")

    async def _infer(self, request: _HttpRequest) -> _HttpResponse:
        start, reservation = time.perf_counter(), request.reservation
        try:
            self._check_access(request)
            self._service.check_queue()
            body = await self._read_body(request)
            reservation.transfer_start = None
            reservation.connection.start_inference()
            result = await self._service.infer(
                body,
                request.get_header(_JSON_LENGTH_HEADER),
                (request.get_header(b"content-encoding") or "identity").lower(),
            )
            self._buffers.resize(reservation, len(result.body))
        except asyncio.CancelledError:
            self._metrics.count_request(CLIENT_DISCONNECTED)
            return _HttpResponse(b"", 503)  # received only if the daemon's drain timed out
        except Exception as error:
            response = _create_error_response(error)
            self._metrics.count_request(response.status)
            return response
        finally:
            reservation.connection.inference_task = None
            reservation.transfer_start = time.monotonic()
        self._metrics.count_request(200)
        self._metrics.request_seconds.observe(time.perf_counter() - start)
        if result.json_length is None:
            return _HttpResponse(result.body)
        headers = ((_JSON_LENGTH_HEADER, b"%d" % result.json_length),)
        return _HttpResponse(result.body, 200, b"application/octet-stream", headers)

    async def _load_model(self, request: _HttpRequest) -> _HttpResponse:
        self._check_access(request)
        self._service.check_queue()
        protocol.check_load_request(await self._read_body(request))
        self._buffers.release(request.reservation)
        with self._service.occupy_queue():
            await self._service.swap_model()
        return _HttpResponse(b"")

    async def _get_liveness(self, request: _HttpRequest) -> _HttpResponse:
        return _create_json_response({"live": True})

    async def _get_server_readiness(self, request: _HttpRequest) -> _HttpResponse:
        is_ready = self._service.is_ready
        return _create_json_response({"ready": is_ready}, 200 if is_ready else 503)

    async def _get_model_readiness(self, request: _HttpRequest) -> _HttpResponse:
        self._check_access(request)
        is_ready = self._service.is_ready
        fields = {"name": self._settings.name, "ready": is_ready}
        return _create_json_response(fields, 200 if is_ready else 503)

    async def _get_metrics(self, request: _HttpRequest) -> _HttpResponse:
        self._check_access(request)
        body = generate_latest(self._metrics.registry)
        return _HttpResponse(body, content_type=CONTENT_TYPE_LATEST.encode())

    async def _get_server_metadata(self, request: _HttpRequest) -> _HttpResponse:
        self._check_access(request)
        return _create_json_response(
            {"name": "hwgen", "version": get_version(), "extensions": self._service.extensions}
        )

    async def _list_models(self, request: _HttpRequest) -> _HttpResponse:
        self._check_access(request)
        state = "READY" if self._service.is_ready else "UNAVAILABLE"
        return _create_json_response(
            [{"name": self._settings.name, "version": "1", "state": state}]
        )

    async def _get_model_metadata(self, request: _HttpRequest) -> _HttpResponse:
        self._check_access(request)
        return _create_json_response(self._service.describe_model())

    def _check_access(self, request: _HttpRequest) -> None:
        """Reject an unauthorised client, and a model name or version that is not served."""
        if (token := self._settings.token) is not None:
            scheme, _, credentials = request.headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(credentials, token.encode()):
                raise RequestError(401, "send the daemon's token as 'Authorization: Bearer TOKEN'")
        # Binding to loopback does not exclude a web page in the user's own browser.
        elif b"origin" in request.headers or not _is_local_host(request.get_header(b"host")):
            raise RequestError(403, "without a token, only local programs are served, as localhost")
        name, parameters = self._settings.name, request.path_parameters
        if parameters.get("name", name) != name or parameters.get("version") not in (None, "1"):
            raise RequestError(404, f"no such model; this daemon serves {name!r}, version 1")

    async def _read_body(self, request: _HttpRequest) -> bytes:
        max_bytes, timeout = (
            self._settings.max_request_bytes,
            self._settings.transfer_timeout_seconds,
        )
        protocol.check_body_length(int(request.headers.get(b"content-length", 0)), max_bytes)
        body = bytearray()
        has_arrived = not request.reservation.connection.cycle.more_body  # a timer is then wasted
        try:
            async with nullcontext() if has_arrived else asyncio.timeout(timeout):
                while (message := await request.receive())["type"] == "http.request":
                    length = len(body) + len(message["body"])
                    protocol.check_body_length(length, max_bytes)
                    self._buffers.resize(request.reservation, length)
                    body += message["body"]
                    if not message["more_body"]:
                        return bytes(body)
        except TimeoutError:
            raise RequestError(408, f"the body did not arrive within {timeout:g} s") from None
        raise RequestError(CLIENT_DISCONNECTED, "the client disconnected during the upload")

    async def _send_response(
        self, response: _HttpResponse, connection: HttpConnection, send: ASGISendCallable
    ) -> None:
        body = response.body
        headers = [
            (b"content-type", response.content_type),
            (b"content-length", b"%d" % len(body)),
            *response.headers,
        ]
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        if len(body) <= _SEND_CHUNK_BYTES:
            await send({"type": "http.response.body", "body": body, "more_body": False})
            return
        # `send` waits for the socket, so the reservation lasts until the client has read the body.
        timeout = self._settings.transfer_timeout_seconds
        timer = connection.loop.call_later(timeout, connection.abort)
        for start in range(0, len(body), _SEND_CHUNK_BYTES):
            end = start + _SEND_CHUNK_BYTES
            await send(
                {
                    "type": "http.response.body",
                    "body": body[start:end],
                    "more_body": end < len(body),
                }
            )
            connection.last_activity = time.monotonic()
        timer.cancel()


@functools.lru_cache(16)
def _is_local_host(host_header: str | None) -> bool:
    with wrap_validation_errors("the Host header"):
        return host_header is None or is_loopback(urlsplit(f"//{host_header}").hostname or "")


def _create_json_response(fields: object, status: int = 200) -> _HttpResponse:
    return _HttpResponse(
        msgspec.json.encode(fields), status, headers=_ERROR_HEADERS.get(status, ())
    )


def _create_error_response(error: Exception) -> _HttpResponse:
    match error:
        case RequestError():
            status, message = error.status, str(error)
        case DeviceError():
            status, message = 503, f"the device failed: {error}"
        case HwgenError():
            status, message = 400, str(error)
        case _:
            log.error("a request failed", exc_info=error)
            status, message = 500, "internal error; the daemon's log has the cause"
    return _create_json_response({"error": message}, status)
