"""The daemon's socket, signal handling and shutdown."""

import asyncio
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
import uvloop

from hwgen_common.errors import DeviceError, HwgenError
from hwgen_host.daemon.app import Application
from hwgen_host.daemon.connections import create_connection_class
from hwgen_host.daemon.service import InferenceService
from hwgen_host.daemon.settings import DaemonSettings

DRAIN_TIMEOUT_SECONDS = 60
log = logging.getLogger(__name__)


def open_listener(settings: DaemonSettings) -> socket.socket:
    """Call this before opening the device, which a running daemon may be using."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise HwgenError(
            f"cannot listen on host={settings.host!r}, port={settings.port}: {error.strerror}"
        ) from error
    # Connections inherit this. Without it each small response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Daemon(uvicorn.Server):
    """Serves until `stop`, SIGTERM or SIGINT, and then completes the accepted requests."""

    def __init__(self, service: InferenceService) -> None:
        self._service = service
        self._swap_tasks: set[asyncio.Task[None]] = set()
        super().__init__(
            uvicorn.Config(
                Application(service),
                interface="asgi3",
                http=create_connection_class(service.settings),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=75,  # longer than the 60 s of most proxies and clients
                timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS,
            )
        )

    def serve_on(self, listener: socket.socket, on_ready: Callable[[], object]) -> None:
        """`on_ready` is called once, when the device has passed its start-up checks."""
        try:
            uvloop.run(self._serve_and_monitor(listener, on_ready))
        finally:
            self._service.close()

    def stop(self) -> None:
        self.should_exit = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's version raises SIGTERM again after the drain, before the device is closed."""
        yield

    async def _serve_and_monitor(
        self, listener: socket.socket, on_ready: Callable[[], object]
    ) -> None:
        if threading.current_thread() is threading.main_thread():
            loop = asyncio.get_running_loop()
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(signal_number, self.handle_exit, signal_number, None)
            loop.add_signal_handler(signal.SIGHUP, self._start_swap)
        monitor = asyncio.create_task(self._service.monitor_device(on_ready))
        monitor.add_done_callback(lambda _: self.stop())
        await self.serve([listener])
        if monitor.done():
            raise DeviceError(f"the device did not recover: {monitor.result()}")

    def _start_swap(self) -> None:
        # The loop keeps only a weak reference to a task.
        task = asyncio.create_task(self._swap_model())
        self._swap_tasks.add(task)
        task.add_done_callback(self._swap_tasks.discard)

    async def _swap_model(self) -> None:
        try:
            await self._service.swap_model()
        except (HwgenError, OSError) as error:
            log.error("the model was not swapped: %s", error)
