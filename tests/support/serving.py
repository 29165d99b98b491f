"""A real server on a free loopback port: in this process, or as `impasto serve`."""

import base64
import http.client
import io
import json
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from support.signals import feeling_ctrl_c

QUICK = {"prompt": "a red circle", "width": 64, "height": 64, "steps": 2, "seed": 7}
ENDLESS = {**QUICK, "width": 128, "height": 128, "steps": 500, "n_iter": 1000}


@contextmanager
def serving(models=None, *, devices=("cpu",), threads=1, max_batch=8, first=(), **config):
    """Yields the URL and the service."""
    from impasto.pipeline.devices import DeviceOptions
    from impasto.server.config import ServerConfig, WorkerOptions
    from impasto.server.job_store import JobStore
    from impasto.server.listening import Server, listen, url_of
    from impasto.server.local import LocalPool
    from impasto.server.model_index import ModelIndex
    from impasto.server.service import Service

    model_index = ModelIndex(models, *first)
    options = tuple(DeviceOptions(device, threads=threads if device == "cpu" else None) for device in devices)
    work = WorkerOptions(options, None, max_batch)
    with tempfile.TemporaryDirectory() as outputs, listen("127.0.0.1", 0, may_expose=False) as listener:
        config = ServerConfig(**{"outputs": Path(outputs)} | config)
        service = Service(config, model_index, LocalPool(work), JobStore(config.outputs, config.quota))
        server = Server(service, listener)
        thread = threading.Thread(target=server.serve_until_stopped)
        thread.start()
        try:
            yield url_of(listener), service
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving_command(*flags, **options):
    """Yields the URL and the process, and ends it as Ctrl-C would."""
    outputs = tempfile.TemporaryDirectory()  # a later --outputs takes its place
    command = [sys.executable, "-m", "impasto", "serve", "--port", "0", "--outputs", outputs.name, *map(str, flags)]
    with feeling_ctrl_c():
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
    try:
        announcement = next((line for line in process.stdout if line.startswith("Serving")), None)
        assert announcement, "the server did not start"
        yield announcement.split()[-1], process
    finally:
        process.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGINT)
        try:
            process.communicate(timeout=120)
        finally:
            process.kill()
            outputs.cleanup()


def connect(url):
    return http.client.HTTPConnection(url.removeprefix("http://"), timeout=600)


def translated(body, service):
    """The pipeline's request for an A1111 body."""
    from impasto.server.a1111.translate import translate_body

    return translate_body(body, service.options[""], service.validator).request


def send(connection, body, path="/sdapi/v1/txt2img", user=None):
    """Does not wait for the reply. Closing the connection abandons the request."""
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"} | bearer(user))
    return connection


def bearer(user):
    """The header of a user whose password is `secret`."""
    return {"Authorization": f"Bearer {user}:secret"} if user else {}


def reply(connection):
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def metric(url, sample, user=None):
    """`sample` is a name with its labels, as /metrics spells them. The models' counts are added up."""
    connection = connect(url)
    connection.request("GET", "/metrics", headers=bearer(user))
    lines = connection.getresponse().read().decode().splitlines()
    connection.close()
    plain = (re.sub(r',?model="[^"]*",?', "", line).replace("{}", "") for line in lines)
    return sum(float(line.split()[-1]) for line in plain if line.startswith(f"{sample} "))


def until(condition, patience=120):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def to_base64(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return base64.b64encode(buffer.getvalue()).decode()


def from_base64(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))
