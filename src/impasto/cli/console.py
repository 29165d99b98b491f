"""All that the commands print. Results go to stdout and the rest to stderr; no text is ever markup or an escape."""

import json
import re
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.console import Console

# These are printed escaped: control characters other than the line break, marks that reorder text, and the bytes of a
# file's name that are not text.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNWRAPPED_COLUMNS = 100_000  # the width given to a file or a pipe, so that a row stays one line


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def terminal(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream and stream.isatty() else _UNWRAPPED_COLUMNS
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def say(text: str = "") -> None:
    """Print a result without wrapping it, so that a command or a path can be copied whole."""
    _print_line(printable(text), sys.stdout)


def paragraph(text: str) -> None:
    """Print a result, wrapped to the terminal's width."""
    _print_line(_wrapped(text, sys.stdout), sys.stdout)


def note(text: str) -> None:
    """Print a remark to stderr."""
    _print_line(_wrapped(text, sys.stderr), sys.stderr)


def error(text: str) -> None:
    from rich.text import Text

    message = Text(_wrapped(f"Error: {text}", sys.stderr))
    message.stylize("bold red", 0, len("Error:"))
    terminal(stderr=True).print(message, soft_wrap=True)


def _print_line(text: str, stream: TextIO) -> None:
    """`print` writes a line's end by itself, and Ctrl-C before that would join the line to the next."""
    print(f"{text}\n", end="", file=stream, flush=True)


def _wrapped(text: str, stream: TextIO | None) -> str:
    """Wrap text between words if the stream is a terminal. A line with a profile stays whole, to be copied."""
    if not (stream and stream.isatty()):
        return printable(text)
    width = terminal(stderr=stream is sys.stderr).width
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(line if "name=" in line else wrapper.fill(line) for line in printable(text).split("\n"))


def emit(value: object) -> None:
    """Print the one value of a --json command. The text is ASCII, so it is the same in every encoding."""
    _print_line(json.dumps(value, indent=2), sys.stdout)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, right: Collection[int] = ()) -> None:
    """Print a table, with the columns in `right` aligned right. If all headings are empty, they are left out."""
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, show_header=any(headings))
    for index, heading in enumerate(headings):
        grid.add_column(heading, justify="right" if index in right else "left", no_wrap=index in right, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell).replace("\n", "\\n")) for cell in row))
    screen = terminal()
    with screen.capture() as captured:
        screen.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
