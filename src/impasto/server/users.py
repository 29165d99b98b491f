"""Who sends a request: a name in --api-auth or, without passwords, a browser."""

import base64
import hashlib
import hmac
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response
from starlette.datastructures import Headers
from starlette.requests import cookie_parser

from impasto.server.config import Access
from impasto.server.http_errors import RefusedError

_COOKIE = "impasto_browser"
_COOKIE_SECONDS = 400 * 24 * 3600  # the longest that browsers allow; each visit to the page renews it


@dataclass(frozen=True)
class User:
    id: str  # the owner of jobs, as the store has it
    name: str = ""  # in --api-auth. Options go by this, so without passwords all share them
    is_admin: bool = True


ANONYMOUS = User("anonymous")  # all programs that call a server without passwords


def identify(headers: Headers, access: Access) -> User:
    if not access.credentials:
        token = _browser_token(headers)
        return User(f"browser:{hashlib.sha256(token.encode()).hexdigest()[:32]}") if token else ANONYMOUS
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = token.encode("latin-1") if scheme.lower() == "bearer" else b""
    if scheme.lower() == "basic":
        with suppress(ValueError):
            given = base64.b64decode(token)
    if not (matching := [known for known in access.credentials if hmac.compare_digest(given, known.encode())]):
        text = "The user or password is missing or wrong. Send USER:PASSWORD by basic auth, or as the API key."
        raise RefusedError(401, text, headers={"WWW-Authenticate": 'Basic realm="Impasto", charset="UTF-8"'})
    name = matching[0].partition(":")[0]
    return User(f"name:{name}", name, name == access.names[0])


def mark_browser(headers: Headers, response: Response) -> None:
    """Give a browser that opens the page the cookie by which it owns its jobs.

    With SameSite=Strict, a link from another site would arrive without the cookie, and a new one would replace it.
    """
    if "text/html" in headers.get("accept", ""):
        token = _browser_token(headers) or secrets.token_hex(16)
        response.set_cookie(_COOKIE, token, max_age=_COOKIE_SECONDS, httponly=True, samesite="lax")


def _browser_token(headers: Headers) -> str:
    token = cookie_parser(headers.get("cookie", "")).get(_COOKIE, "")
    return token if re.fullmatch("[0-9a-f]{32}", token) else ""


@dataclass(frozen=True)
class Client:
    """One request's sender, as the guard found it."""

    request: Request

    @property
    def user(self) -> User:
        user: User = self.request.state.user
        return user

    @property
    def body_bytes(self) -> int:
        return int(self.request.state.body_bytes)

    async def until_gone(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass


async def _client(request: Request) -> Client:
    return Client(request)


async def _admin(request: Request) -> Client:
    if not (client := Client(request)).user.is_admin:
        raise RefusedError(403, "Only the server's first user may change engines or unload models. Ask its operator.")
    return client


ClientDep = Annotated[Client, Depends(_client)]
AdminDep = Annotated[Client, Depends(_admin)]
