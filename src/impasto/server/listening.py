"""Opens the listening socket, and runs uvicorn on it."""

import asyncio
import ipaddress
import signal
import socket
import time
from types import FrameType

import uvicorn

from impasto.errors import RequestError
from impasto.server.app import make_app
from impasto.server.service import Service

_REPLY_SECONDS = 5  # for the last replies to be sent


def listen(host: str, port: int, *, may_expose: bool) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # prefers IPv4
        if not may_expose and not ipaddress.ip_address(address[0]).is_loopback:
            raise RequestError(
                f"On {host}, anyone who can reach this machine could use the server. "
                "Pass --api-auth USER:PASSWORD, or --no-auth if that is what you want."
            )
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise RequestError(f"Cannot listen on {host}, port {port}: {cause}. Pass another --host or --port.") from error
    # Connections inherit this option, without which a reply waits 40 ms. asyncio sets it only on sockets that it makes.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, service: Service, listener: socket.socket, *, warm_up: bool = False) -> None:
        """Without `warm_up`, the first checkpoint is loaded when a job or /ready asks for it."""
        self._service, self._listener, self._warm_up = service, listener, warm_up
        self._deadline = 0.0  # until when running jobs may go on
        options = uvicorn.Config(
            make_app(service),
            lifespan="off",
            ws="none",
            log_level="warning",
            server_header=False,
            timeout_graceful_shutdown=_REPLY_SECONDS,
        )
        super().__init__(options)

    def serve_until_stopped(self) -> None:
        try:
            self.run([self._listener])
        finally:
            self._service.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._warm_up:
            self._service.warm_up()
        self._service.resume()
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM leaves running jobs their grace period, and Ctrl-C ends it."""
        if sig != signal.SIGTERM:
            self._deadline = 0.0
        elif not self.should_exit:
            self._deadline = time.monotonic() + self._service.config.grace
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open while jobs finish, so that their clients can follow them."""
        jobs = self._service.jobs
        jobs.close(spare_running=True)
        while jobs.all and not self.force_exit:
            if time.monotonic() >= self._deadline:
                jobs.close()
            await asyncio.sleep(0.02)
        await super().shutdown(sockets)
