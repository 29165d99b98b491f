"""The entry point: whatever goes wrong becomes one short message and an exit status."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from impasto.cli.signals import stopping_as_on_ctrl_c
from impasto.errors import ImpastoError

FAILED, MISUSED, INTERRUPTED = 1, 2, 130
_EXTRA_ARGUMENT_HINTS = {
    "generate": "Put the prompt in quotes.",
    **dict.fromkeys(("bench", "explain", "export", "memory", "serve"), "Name a model with -m."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a file's name may not fit the terminal's encoding
    if arguments is None:  # the process is Impasto's own. At the usual pace, collecting takes a fifth of torch's import
        gc.set_threshold(20_000)
    with stopping_as_on_ctrl_c():
        try:
            status = _run(list(sys.argv[1:] if arguments is None else arguments))
        except KeyboardInterrupt:
            status = INTERRUPTED
        if status == INTERRUPTED:
            with suppress(OSError):
                print("Stopped.", file=sys.stderr)
        _abandon_unwritable_output()
    if arguments is None:  # the process ends now, and searching torch's objects for garbage would take half a second
        gc.freeze()
    return status


def _run(arguments: list[str]) -> int:
    import typer

    from impasto.cli import console
    from impasto.cli.app import app, usable_in

    try:
        # Given the arguments, typer does not expand a prompt's * and ? into file names on Windows.
        return int(app(arguments, prog_name="impasto", standalone_mode=False) or 0)
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        # BadParameter is the only usage error that typer exports. Its base class is the base of them all.
        misused = isinstance(error, typer.BadParameter.__mro__[1])
        with suppress(OSError):
            console.error(_usage_message(error) if misused else usable_in(arguments, _failure_message(error)))
        return MISUSED if misused else FAILED


def _usage_message(error: Exception) -> str:
    context = getattr(error, "ctx", None)
    message = error.format_message()[:400].rstrip()  # type: ignore[attr-defined]
    stop = "" if message.endswith((".", "?", "?)")) else "."
    command = context.command_path if context else "impasto"
    name = command.rpartition(" ")[2]
    if name == "generate" and (flag := getattr(error, "option_name", None)) in ("-p", "--prompt"):
        return f'No such option: {flag}. The prompt needs no flag: impasto generate "a red circle"'
    if "extra argument" in message and name in _EXTRA_ARGUMENT_HINTS:
        return f"{message}{stop} {_EXTRA_ARGUMENT_HINTS[name]}"
    return f"{message}{stop} See `{command} --help`."


def _failure_message(error: Exception) -> str:
    if isinstance(error, ImpastoError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, ask for a smaller size, or pass --max-memory."
    if isinstance(error, OSError):
        return f"{error.filename or 'Cannot read or write'}: {error.strerror or error}."
    cause = str(error).strip().partition("\n")[0][:300]
    return (
        f"Unexpected {type(error).__name__}: {cause}\n"
        "`impasto doctor` checks the installation; `python -X dev -m impasto ...` shows where this happened."
    )


def _abandon_unwritable_output() -> None:
    """Discard output that cannot be written, or Python would try again as it exits and print a long complaint."""
    for stream in (sys.stdout, sys.stderr):
        try:
            if stream:
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
