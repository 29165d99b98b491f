"""Assembles the routes, the page and the middleware into one application."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from impasto._version import __version__
from impasto.errors import ImpastoError
from impasto.server import inputs, job_routes, routes, unsupported_routes
from impasto.server.a1111 import extras, lists, memory, progress
from impasto.server.a1111 import routes as a1111
from impasto.server.guards import GuardMiddleware
from impasto.server.http_errors import AsciiJsonResponse, RefusedError, as_refusal, respond
from impasto.server.metrics import MetricsMiddleware
from impasto.server.openai import routes as openai
from impasto.server.request_log import LogMiddleware
from impasto.server.service import Service, ServiceDep
from impasto.server.users import mark_browser

_PAGE = {path.name: path for path in (Path(__file__).parent / "web").iterdir()}
# The system's table is not used: on Windows it often calls JavaScript plain text, which browsers refuse to run.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_REFUSED = "Refused. The cause is the text in `detail`, or under /v1 in `error.message`."

_SCHEMES = {
    "basic": {"type": "http", "scheme": "basic"},
    "bearer": {"type": "http", "scheme": "bearer", "bearerFormat": "USER:PASSWORD"},
}
_NO_PASSWORD: dict[str, Any] = {"security": []}

_router = APIRouter(tags=["Operations"])


@_router.get("/health", openapi_extra=_NO_PASSWORD)
@_router.head("/health", include_in_schema=False)
async def health() -> dict[str, str]:
    """Whether the server is up. This route needs no password."""
    return {"status": "ok"}


@_router.get("/ready", openapi_extra=_NO_PASSWORD)
@_router.head("/ready", include_in_schema=False)
async def ready(service: ServiceDep) -> dict[str, str]:
    """Whether the server has a warm model and takes work; otherwise 503. This route needs no password."""
    if service.jobs.is_closed:
        raise RefusedError(503, "The server is stopping.")
    if not service.warm_up():
        raise RefusedError(
            503, "No model is loaded yet. If that lasts, the log says why.", headers={"Retry-After": "1"}
        )
    return {"status": "ready"}


@_router.get("/metrics")
async def metrics(service: ServiceDep) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@_router.get("/", include_in_schema=False)
@_router.get("/web/{name}", include_in_schema=False)
def page(request: Request, name: str = "index.html") -> Response:
    if name not in _PAGE:
        raise HTTPException(404)
    response = Response(_PAGE[name].read_bytes(), media_type=_TYPES[_PAGE[name].suffix])
    if name == "index.html" and not request.state.user.name:
        mark_browser(request.headers, response)
    return response


def make_app(service: Service) -> ASGIApp:
    async def refuse(request: Request, error: Exception) -> Response:
        return respond(as_refusal(error), request.scope["path"], service.for_client)

    # FastAPI's pages of documentation load their scripts from another site, so only /openapi.json is served.
    app = FastAPI(
        title="Impasto", version=__version__, docs_url=None, redoc_url=None, default_response_class=AsciiJsonResponse
    )
    app.state.service = service
    for router in (
        a1111.router,
        job_routes.router,
        progress.router,
        extras.router,
        memory.router,
        openai.router,
        routes.router,
        inputs.router,
        lists.router,
        unsupported_routes.router,
        _router,
    ):
        app.include_router(router, responses={"4XX": {"description": _REFUSED}})
    for kind in (HTTPException, RequestValidationError, ImpastoError, Exception):
        app.add_exception_handler(kind, refuse)
    _declare_passwords(app, needed=bool(service.config.access.credentials))
    # The guard wraps the application, because FastAPI answers an unexpected error from outside all added middleware.
    guarded: ASGIApp = GuardMiddleware(app, service.config.access)
    # CORS goes outside the guard, because a browser's preflight request has no password.
    if origins := service.config.access.origins:
        guarded = CORSMiddleware(
            guarded,
            origins,
            ("*",),
            ("*",),
            allow_credentials=True,
            expose_headers=("Location", "Retry-After", "X-Request-Id"),
        )
    return LogMiddleware(MetricsMiddleware(guarded, service.metrics))


def _declare_passwords(app: FastAPI, *, needed: bool) -> None:
    """FastAPI knows only of the checks that routes make themselves, and not of the guard's."""
    describe = app.openapi

    def with_security() -> dict[str, Any]:
        document = describe()
        document["components"]["securitySchemes"] = _SCHEMES
        return document | {"security": [{name: []} for name in _SCHEMES] + ([] if needed else [{}])}

    app.openapi = with_security  # type: ignore[method-assign]
