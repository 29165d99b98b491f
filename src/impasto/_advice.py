"""The flags that a message suggests. Its author does not know which command, or which client, will show it.

A message's first sentence gives the cause. Later ones give ways out, with ", or " between alternatives.
"""

import re
from collections.abc import Callable

# The flags within a whole command, quoted or at the end of a line, are that command's own.
_FLAG = re.compile(r"`[^`]*`|: impasto .*|(?<![^\s(])(--[a-z][a-z0-9-]*|-[A-Za-z])(?![\w-])")
_BEFORE_SENTENCE = re.compile(r"((?<=[.?]) (?=[A-Z])|\n)")


def flags_in(text: str) -> list[str]:
    return list(filter(None, _FLAG.findall(text)))


def with_flags_renamed(text: str, rename: Callable[[str], str]) -> str:
    return _FLAG.sub(lambda found: rename(found[1]) if found[1] else found[0], text)


def usable_advice(text: str, is_usable: Callable[[str], bool]) -> str:
    """The message without the ways out that need a flag which its reader cannot give."""
    kept, *rest = _BEFORE_SENTENCE.split(text)
    for space, sentence in zip(rest[::2], rest[1::2], strict=True):
        ways = sentence.removesuffix(".").split(", or ")
        usable = [way for way in ways if all(map(is_usable, flags_in(way)))]
        if usable == ways:
            kept += space + sentence
        elif shortened := ", or ".join(usable):
            kept += f"{space}{shortened[0].upper()}{shortened[1:]}."
    return kept
