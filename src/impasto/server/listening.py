"""Opens the listening socket, and runs uvicorn on it."""

import ipaddress
import socket

import uvicorn

from impasto.errors import RequestError
from impasto.server.app import make_app
from impasto.server.service import Service

_GRACE_SECONDS = 5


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
    def __init__(self, service: Service, listener: socket.socket) -> None:
        self._service, self._listener = service, listener
        options = uvicorn.Config(
            make_app(service),
            lifespan="off",
            ws="none",
            log_level="warning",
            server_header=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(options)

    def serve_until_stopped(self) -> None:
        try:
            self.run([self._listener])
        finally:
            self._service.validator.close()
            self._service.pool.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.jobs.close()
        await super().shutdown(sockets)
