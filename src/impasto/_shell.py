"""Commands that are printed for a user to copy into their shell."""

import re
import shlex
import sys
from collections.abc import Iterable


def command_line(words: Iterable[str], platform: str = sys.platform) -> str:
    if platform != "win32":
        return shlex.join(words)
    # subprocess.list2cmdline quotes only for the program; cmd and PowerShell also act on & ( ) ; and commas.
    # No word holds a double quote: neither a path nor a profile can.
    return " ".join(word if re.fullmatch(r"[\w.:/\\+-]+", word) else _quoted(word) for word in words)


def _quoted(word: str) -> str:
    """A backslash before the closing quote would escape it, so those at the end of a folder's name are doubled."""
    return '"' + re.sub(r"(\\+)$", r"\1\1", word) + '"'


def words_of(line: str, platform: str = sys.platform) -> list[str]:
    """The words that `command_line` made this line of."""
    if platform != "win32":
        return shlex.split(line)
    return [re.sub(r'(\\+)\1"$', r"\1", word).strip('"') for word in re.findall(r'"[^"]*"|\S+', line)]
