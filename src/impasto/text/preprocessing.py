"""What is taken out of a prompt before anything else reads it: comments, and the options of `{a|b}` that lose."""

import re
from dataclasses import dataclass, field
from random import Random

from impasto.text.lora_tags import TAG
from impasto.text.prompts import check_nesting

# ComfyUI also cuts at a // within a word, which would halve every address.
SLASHES = r"(?<![^\s,])//"
_KEPT = rf"(?i:{TAG.pattern})|\\[^<]"  # a LoRA's name may hold any of the marks
_COMMENT = re.compile(rf"{_KEPT}|(?P<comment>(?:#|{SLASHES})[^\n]*|/\*(?:(?!/\*).)*?\*/)", re.DOTALL)
_CHOICE_LEXEME = re.compile(rf"{_KEPT}|.", re.DOTALL)


@dataclass
class _Braces:
    options: list[str] = field(default_factory=lambda: [""])
    squares: int = 0  # the square brackets that are open in it, within which a bar is an alternation's


def cut_comments(text: str) -> tuple[str, list[str]]:
    """The text without A1111's `# comment` and ComfyUI's `// comment` and `/* comment */`, and those comments."""
    comments = [match["comment"] for match in _COMMENT.finditer(text) if match["comment"]]
    return _COMMENT.sub(lambda match: "" if match["comment"] else match[0], text), comments


def make_choices(text: str, random: Random) -> str:
    """The text with one option in place of each of ComfyUI's `{a|b}`. Braces without a bar are text."""
    if "|" not in text:
        return text
    stack = [_Braces()]
    for match in _CHOICE_LEXEME.finditer(text):
        lexeme, top = match[0], stack[-1]
        if lexeme == "{":
            check_nesting(len(stack))
            stack.append(_Braces())
        elif lexeme == "}" and len(stack) > 1:
            options = stack.pop().options
            chosen = options[int(random.random() * len(options))]
            stack[-1].options[-1] += chosen if len(options) > 1 else f"{{{chosen}}}"
        elif lexeme == "|" and not top.squares:
            top.options.append("")
        else:
            top.options[-1] += lexeme
            top.squares = max(0, top.squares + (lexeme == "[") - (lexeme == "]"))
    return "{".join("|".join(unclosed.options) for unclosed in stack)
