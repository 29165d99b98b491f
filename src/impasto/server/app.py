"""Assembles the routes, the page and the middleware into one application."""

from pathlib import Path

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from impasto._version import __version__
from impasto.errors import ImpastoError
from impasto.server import inputs, openai, routes, unsupported_routes
from impasto.server.a1111 import lists
from impasto.server.a1111 import routes as a1111
from impasto.server.guards import GuardMiddleware
from impasto.server.http_errors import AsciiJsonResponse, as_refusal, respond
from impasto.server.metrics import MetricsMiddleware
from impasto.server.service import Service, ServiceDep

_PAGE = {path.name: path for path in (Path(__file__).parent / "web").iterdir()}
# The system's table is not used: on Windows it often calls JavaScript plain text, which browsers refuse to run.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_REFUSED = "Refused. The cause is the text in `detail`, or under /v1 in `error.message`."

_router = APIRouter(tags=["Operations"])


@_router.get("/health")
@_router.head("/health", include_in_schema=False)
async def health() -> dict[str, str]:
    """Whether the server is up. This route needs no password."""
    return {"status": "ok"}


@_router.get("/metrics")
async def metrics(service: ServiceDep) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@_router.get("/", include_in_schema=False)
@_router.get("/web/{name}", include_in_schema=False)
def page(name: str = "index.html") -> Response:
    if name not in _PAGE:
        raise HTTPException(404)
    return Response(_PAGE[name].read_bytes(), media_type=_TYPES[_PAGE[name].suffix])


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
    # The guard wraps the application, because FastAPI answers an unexpected error from outside all added middleware.
    guarded: ASGIApp = GuardMiddleware(app, service.config.access)
    # CORS goes outside the guard, because a browser's preflight request has no password.
    if origins := service.config.access.origins:
        guarded = CORSMiddleware(guarded, origins, allow_methods=("*",), allow_headers=("*",), allow_credentials=True)
    return MetricsMiddleware(guarded, service.metrics)
