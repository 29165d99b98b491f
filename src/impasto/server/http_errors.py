"""Turns any error into an HTTP status and a body in the form that the client expects."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from impasto.errors import EngineError, ImpastoError, ModelError, OutOfMemoryError, RequestError
from impasto.server.request_log import current_entry, log

_STATUSES = {RequestError: 422, ModelError: 422, EngineError: 422, OutOfMemoryError: 507, ImpastoError: 500}
_MOST_PROBLEMS = 8


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Write ASCII, because UTF-8 cannot hold the lone surrogates of some prompts and file names."""
        return json.dumps(content, separators=(",", ":")).encode()


class RefusedError(HTTPException):
    def __init__(self, status: int, text: str, *, field: str | None = None, headers: Mapping[str, str] | None = None):
        super().__init__(status, text, headers)
        self.field = field


def unsupported(field: str, value: object, way_out: str = "Leave it out.") -> RefusedError:
    shown = json.dumps(value, default=str)[:80]
    return RefusedError(422, f"{field[:80]} = {shown} is not supported. {way_out}", field=field[:80])


def as_refusal(error: BaseException) -> RefusedError:
    if isinstance(error, RefusedError):
        return error
    if isinstance(error, HTTPException):
        hint = ": see /openapi.json for the routes." if error.status_code in (404, 405) else "."
        return RefusedError(error.status_code, error.detail + hint, headers=error.headers)
    if isinstance(error, RequestValidationError):
        return invalid(error.errors())
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return RefusedError(status, str(error))
    if isinstance(error, MemoryError):
        return RefusedError(507, "The server ran out of memory. Ask for a smaller size or batch.")
    log.error("A request failed.", exc_info=error)
    return RefusedError(500, f"The request failed with {type(error).__name__}. The server's log says where.")


def invalid(problems: Sequence[Mapping[str, Any]], within: str = "") -> RefusedError:
    """The error for the problems that pydantic found. `within` is the path of the enclosing field."""
    found = {}
    for problem in problems[:_MOST_PROBLEMS]:
        place = [within, *(str(part)[:60] for part in problem["loc"] if part not in ("body", "query"))]
        if problem["type"] == "json_invalid" or not any(place):
            return RefusedError(400, "The body must be a JSON object, sent as Content-Type: application/json.")
        found[".".join(filter(None, place))] = problem["msg"]
    return RefusedError(422, " ".join(map(_sentence, found.items())), field=next(iter(found)))


def _sentence(problem: tuple[str, str]) -> str:
    name, text = problem
    text = text.replace("less than or equal to", "at most").replace("greater than or equal to", "at least")
    demand = re.fullmatch(r"\w+ should (.*?)(, unable to parse .*| after validation.*)?", text)
    return f"{name} must {demand[1]}." if demand else f"{name}: {text}."


def respond(refusal: RefusedError, path: str, for_client: Callable[[str], str] = str) -> AsciiJsonResponse:
    status, text = refusal.status_code, for_client(refusal.detail)
    current_entry().cause = text
    if not path.startswith("/v1/"):
        body = {"error": "HTTPException", "detail": text, "body": "", "errors": text}  # as A1111's errors
        return AsciiJsonResponse(body, status, refusal.headers)
    return AsciiJsonResponse(openai_error(refusal, text), 400 if status == 422 else status, refusal.headers)


def openai_error(refusal: RefusedError, text: str) -> dict[str, Any]:
    status = refusal.status_code
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": text, "type": kind, "param": refusal.field, "code": None}}
