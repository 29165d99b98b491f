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
    return " ".join(word if re.fullmatch(r"[\w.:/\\+-]+", word) else f'"{word}"' for word in words)


def words_of(line: str, platform: str = sys.platform) -> list[str]:
    """The words that `command_line` made this line of."""
    if platform != "win32":
        return shlex.split(line)
    return [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', line)]
