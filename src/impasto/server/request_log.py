"""One line in the log for each request, with an id that the client gets too, and never a prompt."""

import json
import logging
import re
import secrets
import time
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger("impasto.server")

PROBES = ("/health", "/ready")  # they need no password, and are logged only when they fail
_WORD = re.compile(r"\w+")
_ESCAPE = re.compile(r"\\(?:u[0-9a-f]{4}|.)")


@dataclass
class LogEntry:
    id: str = "-"
    cause: str = ""  # of a refusal
    prompts: list[str] = field(default_factory=list)


_entry = ContextVar[LogEntry]("log entry")


def current_entry() -> LogEntry:
    return _entry.get(LogEntry())


def without_prompts(text: str, prompts: Iterable[str]) -> str:
    """A message may quote a part of a prompt, so each of its words that a prompt has too is blanked."""
    private = {word for prompt in prompts for word in _WORD.findall(prompt.casefold())}

    def is_private(word: str) -> bool:
        return word in private or (len(word) > 3 and any(word in own for own in private))

    plain = _ESCAPE.sub(" ", text[:1000]) if private else text[:1000]
    return _WORD.sub(lambda word: "*" if is_private(word[0].casefold()) else word[0], plain)


def log_line(**fields: object) -> None:
    """Log `name=value` pairs. A value is quoted unless it is plain, so that no client can forge a line."""
    texts = {name: str(value) for name, value in fields.items() if value not in ("", None)}
    quoted = (text if re.fullmatch(r"[\w./:-]+", text, re.ASCII) else json.dumps(text) for text in texts.values())
    log.info("%s", " ".join(f"{name}={text}" for name, text in zip(texts, quoted, strict=True)))


class LogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given, began = Headers(scope=scope).get("x-request-id", ""), time.perf_counter()
        _entry.set(entry := LogEntry(given if re.fullmatch(r"[\w.-]{1,64}", given, re.ASCII) else secrets.token_hex(8)))

        async def logged(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", entry.id.encode())]
                if scope["path"] not in PROBES or message["status"] != 200:
                    user = scope.get("state", {}).get("user")
                    log_line(
                        request=entry.id,
                        user=user and (user.name or user.id[:16]),
                        method=scope["method"],
                        path=scope["path"][:200],
                        status=message["status"],
                        ms=round(1000 * (time.perf_counter() - began)),
                        cause=entry.cause and without_prompts(entry.cause, entry.prompts),
                    )
            await send(message)

        await self._app(scope, receive, logged)
