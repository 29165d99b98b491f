"""Running what may crash or hang, a driver or its compiler, in a process of its own."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import Any

_MARK = "impasto:"  # drivers print what they like, so replies are marked
_MOST_OUTPUT = 2000
# The child imports from where this process does, and never from the user's folder.
_START = (
    "import sys; sys.path = [path for path in sys.path if path]; import importlib, json; "
    "sys.path, request = json.load(sys.stdin); importlib.import_module(sys.argv[1]).serve(request)"
)


class ChildDiedError(Exception):
    def __init__(self, how: str, output: str) -> None:
        super().__init__(how)
        self.output = output


def reply(message: Any) -> None:
    """Send a message from the child to its parent."""
    print(f"\n{_MARK}{json.dumps(message)}", flush=True)


def ask(
    module: str, request: Any, patience: float, variables: Mapping[str, str] | None = None
) -> Generator[Any, None, None]:
    """The replies of the module's `serve(request)`. `patience` is the seconds allowed for each."""
    output, overdue, child = "", threading.Event(), _spawn(module, request, variables or {})

    def start_timer() -> threading.Timer:
        def give_up() -> None:
            overdue.set()
            child.kill()

        started = threading.Timer(patience, give_up)
        started.daemon = True
        started.start()
        return started

    timer = start_timer()
    with child:
        try:
            assert child.stdout
            for line in child.stdout:
                if line.startswith(_MARK):
                    timer.cancel()
                    output, timer = "", start_timer()
                    yield json.loads(line.removeprefix(_MARK))
                elif line.strip():
                    output = (output + line)[-_MOST_OUTPUT:]
            status = child.wait()
        finally:
            timer.cancel()
            child.kill()
    if overdue.is_set():
        raise ChildDiedError(f"hung for {patience:g} s", output)
    if status:
        raise ChildDiedError(f"crashed ({_name_of(status)})", output)


def _spawn(module: str, request: Any, variables: Mapping[str, str]) -> subprocess.Popen[str]:
    with tempfile.TemporaryFile() as given:
        given.write(json.dumps([list(map(str, sys.path)), request]).encode())
        given.seek(0)
        try:
            return subprocess.Popen(
                [sys.executable, "-c", _START, module],
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, **variables},
                errors="replace",
            )
        except OSError as error:
            raise ChildDiedError("could not be started", str(error)) from error


def _name_of(status: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-status).name
    return f"exit status {status}"
