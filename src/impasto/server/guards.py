"""Middleware that checks a request's Host, Origin and password, and limits the size of its body."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from impasto._units import format_bytes
from impasto.server.config import MAX_BODY_BYTES, MAX_BODY_ITEMS, Access
from impasto.server.http_errors import RefusedError, respond
from impasto.server.request_log import PROBES
from impasto.server.users import identify

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]
# The names by which a container reaches its host. Nobody can register a name under .internal.
_OWN_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class GuardMiddleware:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._hosts = {*_OWN_NAMES, *(host.lower() for host in access.hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["path"] = "/" + scope["path"].lstrip("/")  # Open WebUI's documented address ends in a slash
        headers, state, items = Headers(scope=scope), scope.setdefault("state", {}), 0
        state["body_bytes"], is_form = 0, headers.get("content-type", "").startswith("multipart/form-data")

        async def receive_within_limits() -> Message:
            nonlocal items
            message = await receive()
            part = message.get("body", b"")
            state["body_bytes"] += len(part)
            _check_length(state["body_bytes"])
            if not is_form and (items := items + part.count(b",")) > MAX_BODY_ITEMS:
                raise RefusedError(413, f"A body has at most {MAX_BODY_ITEMS:,} items. Send pictures in base64.")
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
                MutableHeaders(scope=message).setdefault("cache-control", "no-store")
            await send(message)

        try:
            self._check_host(headers.get("host", ""))
            self._check_site(headers, opens_page=(scope["method"], scope["path"]) == ("GET", "/"))
            if scope["path"] not in PROBES:
                state["user"] = identify(headers, self._access)
            _check_length(int(headers.get("content-length", 0)))
        except RefusedError as refusal:
            return await respond(refusal, scope["path"])(scope, receive, send_with_headers)
        await self._app(scope, receive_within_limits, send_with_headers)

    def _check_host(self, host: str) -> None:
        """Accept known names and any address. Another site can point its own name at this machine, but no address."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name in self._hosts or ipaddress.ip_address(name):
                return
        raise RefusedError(403, f"This server does not go by the name {host[:100]!r}. Start it with --allow-host NAME.")

    def _check_site(self, headers: Headers, *, opens_page: bool) -> None:
        if (origin := headers.get("origin", "").lower()) in self._access.origins:
            return
        if origin:
            foreign = origin.partition("://")[2] != headers["host"].lower()
        else:  # browsers send no Origin for pictures, scripts and links
            foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not opens_page
        if foreign:
            raise RefusedError(403, "Other sites' pages may not call this server. Start it with --allow-origin URL.")


def _check_length(nbytes: int) -> None:
    if nbytes > MAX_BODY_BYTES:
        raise RefusedError(413, f"A request's body is at most {format_bytes(MAX_BODY_BYTES)}. Send smaller pictures.")
