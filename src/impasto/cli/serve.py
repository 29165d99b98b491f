"""`impasto serve`."""

import logging
import re
import socket
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option
from typer.core import TyperCommand

from impasto._files import user_path
from impasto._units import parse_bytes
from impasto.cli import console, options
from impasto.errors import ImpastoError, RequestError

if TYPE_CHECKING:
    from impasto.server.config import Access

_EXTRAS = {
    "server": ("fastapi", "uvicorn", "prometheus_client", "psutil", "pybase64", "python_multipart"),
    "ray": ("ray",),
}


class ServeCommand(TyperCommand):
    """Reads a bare `--ray` as `--ray=local`. typer has no annotation for a flag whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        following = [*args[1:], "-"]
        bare = (word == "--ray" and after.startswith("-") for word, after in zip(args, following, strict=False))
        return super().parse_args(ctx, ["--ray=local" if b else word for word, b in zip(args, bare, strict=True)])


def serve(
    models: Annotated[
        Path | None, Option("--models", metavar="DIR", help="A folder of checkpoints, or A1111's or ComfyUI's models.")
    ] = None,
    model: Annotated[
        str | None,
        Option("-m", "--model", metavar="MODEL", help="The checkpoint in use at first. Default: the folder's first."),
    ] = None,
    text_encoders: options.TextEncoders = None,
    variant: options.Variant = None,
    host: Annotated[str, Option("--host", metavar="ADDRESS", help="Any but loopback needs --api-auth.")] = "127.0.0.1",
    port: Annotated[int, Option("--port", metavar="N", min=0, max=65535, help="0 takes any free one.")] = 7860,
    api_auth: Annotated[
        str | None,
        Option("--api-auth", metavar="USER:PASSWORD", envvar="IMPASTO_API_AUTH", help="Commas separate several."),
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Listen on another address without a password.")] = False,
    hosts: Annotated[
        list[str] | None, Option("--allow-host", metavar="NAME", help="A name that the server is reached by.")
    ] = None,
    origins: Annotated[
        list[str] | None, Option("--allow-origin", metavar="URL", help="A site whose pages may call the server.")
    ] = None,
    outputs: Annotated[
        Path | None,
        Option("--outputs", metavar="DIR", help="Where jobs and pictures are kept. Default: your data folder."),
    ] = None,
    quota: Annotated[str, Option("--quota", metavar="SIZE", help="How much each user may keep there.")] = "10GiB",
    grace: Annotated[
        float, Option("--grace", metavar="SECONDS", min=0, help="How long running jobs go on after SIGTERM.")
    ] = 25,
    max_queue: Annotated[int, Option("--max-queue", metavar="N", min=1, help="Requests that may wait or run.")] = 64,
    max_batch: Annotated[
        int, Option("--max-batch", metavar="N", min=1, max=64, help="Images of waiting requests that run together.")
    ] = 8,
    ray: Annotated[
        str | None, Option("--ray", metavar="[ADDRESS]", help="Run on a Ray cluster; without an address, a new one.")
    ] = None,
    replicas: Annotated[
        str | None, Option("--replicas", metavar="N|MIN:MAX", help="With --ray. Default: one for each device.")
    ] = None,
    devices: Annotated[
        list[str] | None, Option("--device", metavar="NAME", help="auto, cpu, cuda:N... Repeat it for more workers.")
    ] = None,
    precision: options.Precision = "auto",
    attention: options.Attention = "auto",
    block_type: options.Type = None,
    conv: options.Conv = "auto",
    threads: options.Threads = None,
    max_memory: options.MaxMemory = None,
) -> None:
    """Serve a web page, A1111's API and OpenAI's."""
    _require_extra("server")
    if ray:
        _require_extra("ray")
    from impasto.server.cluster import RayPool
    from impasto.server.config import ServerConfig, WorkerOptions
    from impasto.server.job_store import JobStore
    from impasto.server.listening import Server, listen, url_of
    from impasto.server.local import LocalPool
    from impasto.server.model_index import ModelChoice, ModelIndex
    from impasto.server.service import Service

    if replicas and not ray:
        raise RequestError("--replicas is for --ray. Without Ray, repeat --device.")
    if ray and devices and (len(devices) > 1 or ":" in devices[0]):
        raise RequestError("Ray hands out the devices. Give --device only their kind, such as cuda, and --replicas.")
    access = _access(api_auth, host, hosts or [], origins or [])
    config = ServerConfig(_folder(outputs) or _data_folder() / "outputs", access, max_queue, parse_bytes(quota), grace)
    counts = _replicas(replicas) if replicas else None
    with listen(host, port, may_expose=bool(api_auth) or no_auth) as listener:
        model_index = ModelIndex(_folder(models), model, text_encoders or (), variant)
        first = model_index.reference(ModelChoice(model_index.first))
        if model is not None or text_encoders or variant:
            first.open(whole=False)  # what the operator names has to open
        shared = (precision, threads, conv, block_type, attention)
        work = WorkerOptions(
            tuple(options.device_options(name, *shared) for name in devices or ["auto"]),
            None if max_memory is None else parse_bytes(max_memory),
            max_batch,
        )
        store = JobStore(config.outputs, config.quota)
        pool = RayPool(ray, work, first, counts) if ray else LocalPool(work)
        server = Server(Service(config, model_index, pool, store), listener, warm_up=True)
        if store.path.stem != "jobs":
            console.note(f"Another server uses {config.outputs}, so this one's jobs are in {store.path.name}.")
        for text in () if ray else work.devices[0].notes:
            console.note(text)
        if model_index.first.path is None:
            console.note("There is only the demo model, which draws coloured shapes. Name yours with --models DIR.")
        console.say(f"Serving {model_index.first.file} at {url_of(listener)}")
        _log_to_stderr()
        server.serve_until_stopped()


def _require_extra(extra: str) -> None:
    if not all(map(find_spec, _EXTRAS[extra])):
        raise ImpastoError(f'This needs more packages. In the source folder, run: pip install ".[{extra}]"')


def _log_to_stderr() -> None:
    (handler := logging.StreamHandler()).setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log = logging.getLogger("impasto.server")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


def _data_folder() -> Path:
    """This is not IMPASTO_HOME, which is a cache that people delete."""
    from platformdirs import user_data_path

    with suppress(OSError):  # the store says why
        (folder := user_data_path("impasto", appauthor=False)).mkdir(0o700, parents=True, exist_ok=True)
    return folder


def _folder(given: Path | None) -> Path | None:
    return given and user_path(given).absolute()


def _access(api_auth: str | None, host: str, hosts: list[str], origins: list[str]) -> "Access":
    from impasto.server.config import Access

    credentials = () if api_auth is None else tuple(pair.strip() for pair in api_auth.split(","))
    if not all(re.fullmatch("[^:]+:.+", pair) for pair in credentials):
        raise RequestError("--api-auth takes USER:PASSWORD, with neither empty. Commas separate several.")
    sites = tuple(origin.lower().rstrip("/") for origin in origins)
    if malformed := [site for site in sites if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", site)]:
        raise RequestError(f"--allow-origin takes one site, such as https://example.com, not {malformed[0]!r}.")
    own_names = [] if host in ("127.0.0.1", "::1", "localhost") else [host, socket.gethostname()]
    return Access(credentials, (*own_names, *hosts), sites)


def _replicas(text: str) -> tuple[int, int]:
    """The fewest and the most replicas that --replicas allows."""
    if found := re.fullmatch(r"(\d{1,4})(?::(\d{1,4}))?", text):
        fewest, most = int(found[1]), int(found[2] or found[1])
        if fewest <= most and most:
            return fewest, most
    raise RequestError(f"--replicas takes a count, or the fewest and the most such as 1:4, not {text[:40]!r}.")
